"""A steady step through the wrapper does no more than DDP's, and DDP does what we say it does."""

import ctypes
import functools
import inspect
import os
import pickle
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ranks
import simulated as sim
import torch
import torch.distributed as dist
from budget import ddp, page, verdict
from budget.cases import FORMS, MODELS, NATIVE, RANKS, WRAPPER, Case, Counts, cases_of, most, total
from gradsync.torch import DistributedDataParallel, ShardedOptimizer, _gpu
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.distributed.optim import ZeroRedundancyOptimizer

OPTIONS = {"main grad": {"main_grad": True}, "bf16 wire": {"wire_dtype": torch.bfloat16}}
STOCK = nn.parallel.DistributedDataParallel


class Layer(torch.autograd.Function):
    """Launches nothing: its backward only allocates the weight's gradient."""

    @staticmethod
    def forward(ctx, token, weight):
        ctx.weight = weight
        return torch.empty_like(token)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.empty_like(ctx.weight)


class Reentrant(torch.autograd.Function):
    """Uses weights that the graph does not show, as a reentrant checkpoint does."""

    @staticmethod
    def forward(ctx, token, weights):
        ctx.weights = weights
        return torch.empty_like(token)

    @staticmethod
    def backward(ctx, gradient):
        for weight in ctx.weights:
            with torch.enable_grad():
                Layer.apply(gradient, weight).backward(gradient)
        return None, None


class Synthetic(nn.Module):
    def __init__(self, case, rank):
        super().__init__()
        dtype = torch.bfloat16 if case.form == "main grad" else torch.float32
        weights = [nn.Parameter(torch.empty(size, dtype=dtype)) for size in case.sizes]
        for i, weight in enumerate(weights):
            self.register_parameter(f"w{i}", weight)
        for i, channels in enumerate(case.batch_norms):
            self.register_buffer(f"mean{i}", torch.empty(channels))
            self.register_buffer(f"variance{i}", torch.empty(channels))
            self.register_buffer(f"batches{i}", torch.empty((), dtype=torch.long))
        self.used = [weights[i] for i in reversed(case.arrivals(rank))]
        self.late = [weights[i] for i in case.late]

    def forward(self, late):
        token = torch.empty(())
        if late and self.late:
            token = Reentrant.apply(token.requires_grad_(), self.late)
        for weight in self.used:
            token = Layer.apply(token, weight)
        return token


def step(model, late=False):
    model.zero_grad()
    model(late).backward(torch.empty(()))


@functools.cache
def library():
    return ctypes.CDLL(os.environ["GRADSYNC_SIM_LIBRARY"])


def count(work):
    def threads():
        return set(os.listdir("/proc/self/task"))

    sim.synchronize()
    before, old_threads, trips = sim.counts(), threads(), library().sim_round_trips()
    work()
    waits, new_threads = sim.counts()["syncs"] - before["syncs"], threads() - old_threads
    sim.synchronize()
    more = {name: value - before[name] for name, value in sim.counts().items()}
    return Counts(
        read=more["bytes_read"],
        written=more["bytes_written"],
        launches=more["kernels"] + more["copies"] + more["collectives"],
        calls=more["nccl_calls"],
        sent=more["bytes_sent"],
        waits=waits,
        threads=more["threads"] + len(new_threads),
        trips=library().sim_round_trips() - trips,
    )


@ranks.on_ranks(1, grouped=False)
def test_a_simulated_kernel_starts_no_thread_whichever_thread_runs_it(r):
    """Such a thread would be counted as the wrapper's."""
    sim.configure("lazy")
    x, weight = r.batch(0, 1, 128), torch.ones(128, 128)
    with ThreadPoolExecutor(1) as other:
        other.submit(sim.run_queued_work).result()

        def multiply():
            torch.mm(x, weight.t())
            other.submit(sim.run_queued_work).result()

        counts = count(multiply)
    assert (counts.launches, counts.threads) == (1, 0)


def count_wrapper(case, rank):
    module = Synthetic(case, rank)
    options = OPTIONS.get(case.form, {})
    model = DistributedDataParallel(module, init_sync=False, check_replicas=False, **options)
    step(model)
    step(model)
    counts = count(lambda: step(model, late=True))
    assert model.report().late == [f"w{i}" for i in case.late], case
    assert model.report().buckets[0].overlapped or case.form in ("unused", "late"), case
    return counts


def count_all(r, output):
    sim.configure("lazy", sizes_only=True)
    _gpu.BACKENDS["sim"] = ctypes.cast(library().sim_counting_backend, ctypes.c_void_p).value
    cases = [Case(WRAPPER, form, model, r.world) for form in FORMS[WRAPPER] for model in MODELS]
    everyone = r.gather([count_wrapper(case, r.rank) for case in cases])
    if r.rank == 0:
        counts = map(most, zip(*everyone, strict=True))
        output.write_bytes(pickle.dumps(dict(zip(cases, counts, strict=True))))


@functools.cache
def ours():
    counts = {}
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "counts")
        for world in RANKS:
            ranks.run_on_ranks(functools.partial(count_all, output=output), world)
            counts |= pickle.loads(output.read_bytes())
    return counts


def test_no_count_exceeds_ddps_by_other_than_the_stated_amount():
    faults = [each for form in FORMS[WRAPPER] for each in verdict.faults(WRAPPER, form, ours())]
    assert not faults, "\n" + "\n".join(faults)
    for case in cases_of(WRAPPER, "default"):
        assert ours()[case].written >= 2 * 4 * sum(case.sizes)


def count_one_rank(r):
    sim.configure("lazy", sizes_only=True)
    for model in ("GPT-2", "tiny"):
        case = Case(WRAPPER, "default", model, 2)
        wanted = ours()[case]
        alone = count_wrapper(case, r.rank)
        assert alone == wanted._replace(sent=0, trips=0), model


def test_one_rank_does_the_device_work_of_several():
    """bench/torch/gpu_step_time.py relies on it."""
    ours()
    ranks.run_on_ranks(count_one_rank, 1)


@ranks.on_ranks(2)
def test_the_gradients_of_pytorchs_own_layers_are_copied_a_bucket_at_a_time(r):
    """`Layer` stands for them above, and a gradient that seems to be shared is copied alone."""

    def launches(model):
        def backward():
            model.zero_grad()
            ranks.loss(model(x)).backward()

        backward()
        backward()
        return count(backward).launches

    x = r.batch(0)
    model = DistributedDataParallel(ranks.mlp(), check_replicas=False)
    assert launches(model) == launches(ranks.mlp()) + 2


@ranks.on_ranks(2)
def test_the_replica_check_reads_a_share_of_the_parameters_and_waits_for_nothing(r):
    def counts(check_replicas):
        model = DistributedDataParallel(nn.Linear(1024, 1024), check_replicas=check_replicas)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def train():
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()

        return [count(train) for _ in range(4)][-1]

    x = r.batch(0, 1, 1024)
    off, on = counts(False), counts(True)
    assert on.read - off.read == pytest.approx(4 * 1024 * 1025 / 24, abs=30_000)  # partial sums
    assert on.launches - off.launches == 3
    assert (on.waits, on.calls, on.sent) == (off.waits, off.calls, off.sent)


@ranks.on_ranks(2)
def test_a_sharded_step_sends_what_an_all_reduce_does_and_waits_for_nothing(r):
    """PyTorch's sends half as much again, since it all-reduces before it broadcasts."""

    def counts(wrap, make, **settings):
        model = wrap(nn.Sequential(*(nn.Linear(128, 128) for _ in range(4))))
        optimizer = make(model.parameters(), torch.optim.AdamW, fused=True, **settings)
        stock_clip = functools.partial(nn.utils.clip_grad_norm_, list(model.parameters()))

        def train():
            optimizer.zero_grad()
            model(x).sum().backward()
            getattr(optimizer, "clip_grad_norm_", stock_clip)(1.0)
            optimizer.step()

        return [count(train) for _ in range(3)][-1]

    x, size = r.batch(0, 1, 128), 4 * 4 * 128 * 129
    theirs = counts(
        functools.partial(STOCK, gradient_as_bucket_view=True),
        ZeroRedundancyOptimizer,
        parameters_as_bucket_view=True,
    )
    wrap = functools.partial(DistributedDataParallel, check_replicas=False)
    mine = counts(wrap, ShardedOptimizer, shard_gradients=True)
    assert mine.sent == pytest.approx(size, rel=0.01)
    assert theirs.sent == pytest.approx(1.5 * size, rel=0.01)
    assert (mine.waits, mine.threads) == (0, 0)
    assert mine.calls <= theirs.calls + 1  # for the norm
    print(mine, theirs)


@ranks.on_ranks(2)
def test_comparing_gradients_and_watching_the_optimizers_class_wait_for_nothing(r):
    def counts(shards_gradients):
        model = DistributedDataParallel(ranks.mlp())
        settings = {"momentum": 0.9, "nesterov": True, "foreach": True}
        optimizer = ShardedOptimizer(
            model.parameters(), torch.optim.SGD, shards_gradients, **settings
        )

        def train():
            optimizer.zero_grad()
            model(x).sum().backward()
            model.module[0].weight.grad.div_(tokens)
            optimizer.step()

        return [count(train) for _ in range(3)][-1]

    x, tokens = r.batch(0), torch.full((), 3.0)
    assert [counts(shards_gradients).waits for shards_gradients in (False, True)] == [0, 0]


def test_the_manual_has_these_counts():
    assert page.faults(WRAPPER, page.full_table(WRAPPER, ours())) == []
    assert page.faults("summary", page.summary()) == []


@pytest.mark.parametrize("model", MODELS)
def test_the_derived_buckets_are_pytorchs(model):
    limits = [dist._DEFAULT_FIRST_BUCKET_BYTES, 25 << 20]
    case = Case(WRAPPER, "default", model, 2)
    tensors = [torch.empty(size, device="meta") for size in case.sizes]
    for order in (case.arrivals(0), list(range(len(tensors)))):
        theirs, _ = dist._compute_bucket_assignment_by_size(
            [tensors[i] for i in order], limits, [False] * len(order), order
        )
        assert ddp.assign_buckets(case.sizes, order) == theirs


@ranks.on_ranks(2)
def test_the_derived_counts_are_those_of_pytorchs_ddp(r):
    """With real data, which DDP needs to agree on its buckets, and so on a small model."""
    can_batch = "batched_grad_copy" in inspect.signature(STOCK).parameters
    for form in ("default", "bf16 wire", "sharded", "unused"):
        for batched in (False, True)[: 1 + can_batch]:
            case = Case(NATIVE if form == "sharded" else WRAPPER, form, "sample", r.world)
            model = STOCK(
                Synthetic(case, r.rank),
                gradient_as_bucket_view=True,
                find_unused_parameters=ddp.finds_unused(case),
                **({"batched_grad_copy": True} if batched else {}),
            )
            if form == "bf16 wire":
                model.register_comm_hook(None, bf16_compress_hook)
            step(model)
            step(model)
            counted = count(functools.partial(step, model))
            if form == "sharded":
                optimizer = ZeroRedundancyOptimizer(
                    model.parameters(), torch.optim.SGD, parameters_as_bucket_view=True
                )
                counted = total([counted, count(optimizer._sync_params)])
            derived = total(each.counts for each in ddp.step(case, r.rank, batched))
            if form == "unused":
                # The derivation leaves out three small operations, in DDP's favour. Its round trip
                # is the wait for the device, which no host channel sees.
                assert derived.read < counted.read < derived.read + 1000
                assert derived.written < counted.written < derived.written + 1000
                derived = derived._replace(
                    read=counted.read,
                    written=counted.written,
                    launches=derived.launches + 3,
                    trips=0,
                )
            assert counted == derived, (form, batched)
