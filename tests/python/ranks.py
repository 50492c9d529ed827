"""Runs a test on several forked ranks, and judges gradients against an unwrapped twin."""

import contextlib
import copy
import functools
import inspect
import multiprocessing
import os
import queue
import tempfile
import time
import traceback
import warnings
from dataclasses import dataclass

import pytest
import simulated
import torch
import torch._dynamo  # slow to import, so do it once, before the forks
import torch.distributed as dist
from gradsync.torch import DistributedDataParallel
from torch import nn
from torch.utils.checkpoint import checkpoint

DEVICE = "cpu"  # conftest.py sets it for each test
PATIENCE = int(
    os.environ.get("GRADSYNC_TEST_PATIENCE", "240")
)  # seconds until a test counts as hanging
D = 8
VIEWS = pytest.mark.parametrize("views", [True, False])


@dataclass
class Rank:
    rank: int
    world: int
    oracle: object  # a Gloo group that gradsync knows nothing of

    @property
    def gpu(self):
        """`torch.cuda`, or `torch.sim`."""
        return getattr(torch, DEVICE)

    def wrap(self, module, **options):
        return DistributedDataParallel(module, **{"bucket_cap_mb": 0.0003, **options})

    def batch(self, seed, *shape):
        generator = torch.Generator("cpu").manual_seed(100 * seed + self.rank)
        values = torch.randn(*(shape or (4, D)), generator=generator, device="cpu")
        return to_device(values)

    def gather(self, value):
        values = [None] * self.world
        if isinstance(value, torch.Tensor):
            value = value.detach().cpu().clone()
        with torch.device("cpu"):
            dist.all_gather_object(values, value, group=self.oracle)
        return values

    def barrier(self):
        self.gather(None)

    @contextlib.contextmanager
    def logged(self):
        """Gives a list, which has the lines of the standard error when the block ends."""
        lines, before = [], os.dup(2)
        with tempfile.TemporaryFile("w+") as file:
            os.dup2(file.fileno(), 2)
            try:
                yield lines
            finally:
                os.dup2(before, 2)
                file.seek(0)
                lines += file.read().splitlines()

    def means(self, gradients, weight=1):
        """The weighted mean of each, in float64, or None where no rank with a weight has one."""
        everyone = self.gather((weight, arrays(gradients)))
        divisor = sum(w for w, _ in everyone)
        columns = (
            [w * theirs[i] for w, theirs in everyone if w and theirs[i] is not None]
            for i in range(len(gradients))
        )
        return [torch.as_tensor(sum(p) / divisor, device="cpu") if p else None for p in columns]

    def assert_same_bits(self, tensors):
        mine = [None if a is None else a.tobytes() for a in arrays(tensors)]
        assert all(theirs == mine for theirs in self.gather(mine)), "the ranks differ"

    def assert_reduced(self, module, twin, *, tol=1e-5, get=lambda p: p.grad, **how):
        """Compares with the mean of the twins' gradients, and leaves that mean in the twin."""
        wanted = self.means([q.grad for q in twin.parameters()], **how)
        pairs = zip(module.named_parameters(), twin.parameters(), wanted, strict=True)
        for (name, p), q, want in pairs:
            assert_close(get(p), want, tol, name)
            q.grad = None if want is None else torch.empty_like(q).copy_(want)
        self.assert_same_bits([get(p) for p in module.parameters()])

    def pair(self, module, **options):
        """A wrapper of the module, and an unwrapped copy."""
        model = self.wrap(module, **options)
        return model, copy.deepcopy(module)

    def step(self, model, twin, seed, *args, **how):
        """One plain step on both, which must agree."""
        for one in (model, twin):
            one.zero_grad()
            loss(one(self.batch(seed), *args)).backward()
        self.assert_reduced(model, twin, **how)


def to_device(tensor):
    """With no wait of the host, which would order the streams and so hide a race."""
    return tensor.to(torch.get_default_device(), non_blocking=True)


def wide(tensor):
    tensor = tensor.detach().to_dense().cpu()
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64, copy=True)


def arrays(tensors):
    """They pickle much faster than tensors."""
    return [None if t is None else wide(t).numpy() for t in tensors]


def assert_close(got, want, tol, name=""):
    assert (got is None) == (want is None), f"{name}: got {got}, but wanted {want}"
    if want is not None:
        error = (wide(got) - wide(want)).norm()
        assert error <= tol * wide(want).norm() + 1e-7, f"{name}: off by {error / want.norm():.1e}"


class Net(nn.Module):
    """Named layers, and a function for `forward`."""

    def __init__(self, forward, **layers):
        super().__init__()
        self.run = forward
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *args):
        return self.run(self, *args)


class BoomError(Exception):
    pass


def boom(x):
    """`x`, whose backward raises."""

    def fail(_gradient):
        raise BoomError

    x = x.clone()
    if x.requires_grad:
        x.register_hook(fail)
    return x


def linear():
    return nn.Linear(D, D)


def mlp():
    return nn.Sequential(linear(), nn.Tanh(), linear(), nn.Tanh(), linear())


def loss(y):
    return y.square().mean()


def reentrant(function, x):
    return checkpoint(function, x, use_reentrant=True)


def _use_gpu(rank, world):
    if torch.cuda.device_count() < world:
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        os.environ.update(
            NCCL_HOSTID=f"rank{rank}",
            NCCL_SOCKET_IFNAME="lo",
            NCCL_NET="Socket",
            NCCL_IB_DISABLE="1",
            NCCL_NVLS_ENABLE="0",
            NCCL_RAS_ENABLE="0",
            NCCL_MAX_CTAS="2",
        )
    torch.cuda.set_device(rank % torch.cuda.device_count())
    torch.set_default_device(f"cuda:{torch.cuda.current_device()}")
    torch.backends.cudnn.allow_tf32 = False


def _use_simulator(rank, grouped, folder):
    os.environ["GRADSYNC_SIM_FOLDER"] = folder
    simulated.install()
    simulated.set_device(rank % simulated.device_count())
    if grouped:
        simulated.attach(dist.group.WORLD)
    torch.set_default_device(f"sim:{simulated.current_device()}")


def use_device(rank, world, folder):
    """For a rank with no process group."""
    if DEVICE == "cuda":
        _use_gpu(rank, world)
    if DEVICE == "sim":
        _use_simulator(rank, False, folder)


def _rank_main(test, rank, world, grouped, folder, results, finished):
    try:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)
        oracle = None
        if DEVICE == "cuda":
            _use_gpu(rank, world)
        if grouped:
            backend = "cpu:gloo,cuda:nccl" if DEVICE == "cuda" else "gloo"
            dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=world)
            oracle = dist.new_group(backend="gloo")
        if DEVICE == "sim":
            _use_simulator(rank, grouped, folder)
        torch.manual_seed(0)
        test(Rank(rank, world, oracle))
        if DEVICE == "sim":
            simulated.run_queued_work()
        results.put((rank, None))
    except BaseException:
        results.put((rank, traceback.format_exc()))
    finished.wait(PATIENCE)  # peers may still need this rank's connections


def run_on_ranks(test, world, *, grouped=True, lost=()):
    """The ranks in `lost` kill or stop themselves, so they give no verdict."""
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    with tempfile.TemporaryDirectory() as folder:
        arguments = (world, grouped, folder, results, context.Event())
        ranks = [
            context.Process(target=_rank_main, args=(test, r, *arguments)) for r in range(world)
        ]
        for process in ranks:
            process.start()
        try:
            waiting, limit = set(range(world)) - set(lost), time.monotonic() + PATIENCE
            while waiting:
                with contextlib.suppress(queue.Empty):
                    rank, failure = results.get(timeout=0.2)
                    if failure:
                        pytest.fail(f"on rank {rank}:\n{failure}", pytrace=False)
                    waiting.discard(rank)
                for rank in waiting:
                    assert ranks[rank].exitcode is None, f"rank {rank} crashed: see its stderr"
                assert time.monotonic() < limit, f"ranks {waiting} hang"
        finally:
            for process in ranks:
                process.kill()
                process.join()


def on_ranks(world, **how):
    """Makes a pytest test of a function whose first parameter is its `Rank`."""

    def decorate(test):
        @functools.wraps(test)
        def run(**parameters):
            run_on_ranks(functools.partial(test, **parameters), world, **how)

        rest = list(inspect.signature(test).parameters.values())[1:]
        run.__signature__ = inspect.Signature(rest)
        return run

    return decorate
