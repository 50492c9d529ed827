"""What scripts and libraries use of DDP beyond its gradients: errors, fields and the profiler."""

import copy
import pickle

import gradsync
import pytest
import torch
import torch.distributed as dist
from ranks import D, assert_close, linear, loss, mlp, on_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel as Stock
from torch.nn.parallel.distributed import _BufferCommHookLocation


@on_ranks(2)
def test_an_error_that_ddp_raises_too_has_its_type_and_its_words(r):
    def with_hooks(wrap, *hooks):
        model = wrap(linear())
        for hook in hooks:
            model.register_comm_hook(None, hook)
        loss(model(r.batch(0))).backward()

    def no_future(state, bucket):
        return bucket.buffer()

    for kind, words, misuse in [
        (TypeError, "Communication hook must be callable", lambda w: with_hooks(w, {})),
        (RuntimeError, "only be called once", lambda w: with_hooks(w, *[allreduce_hook] * 2)),
        (ValueError, "or contain a single element", lambda w: w(linear(), device_ids=[0, 1])),
        (ValueError, "only work with single-device", lambda w: w(linear(), device_ids=[0])),
        (ValueError, "set at the same time", lambda w: w(linear(), param_to_hook_all_reduce=1)),
        (RuntimeError, "parameters can't be used", lambda w: w(nn.LazyLinear(2))),
        (RuntimeError, "is not needed when a module", lambda w: w(nn.Tanh())),
        (RuntimeError, "expects same model", lambda w: w(nn.Linear(2, 2, bias=r.rank == 0))),
        (RuntimeError, "must return a torch.futures.Future", lambda w: with_hooks(w, no_future)),
    ]:
        for wrap in (Stock, r.wrap):
            with pytest.raises(kind, match=words):
                misuse(wrap)
    # DDP raises these only on the ranks that differ from rank 0.
    with pytest.raises(RuntimeError, match="appears not to match sizes of the same param"):
        r.wrap(nn.Linear(2, 2 + r.rank))
    with pytest.raises(RuntimeError, match="appears not to match strides of the same param"):
        r.wrap(nn.Conv2d(2, 2, 2).to(memory_format=[torch.channels_last, None][r.rank]))


def test_a_lost_rank_is_one_of_pytorchs_distributed_errors():
    for kind, words in [
        (gradsync.DeadlineError, "Timed out waiting"),
        (gradsync.PeerError, "Connection closed by peer"),
    ]:
        error = pickle.loads(pickle.dumps(kind("rank 1 is gone.", 3, [1])))
        assert isinstance(error, dist.DistBackendError)
        assert (str(error).count(words), error.ranks) == (1, [1])


@on_ranks(2)
def test_arguments_and_calls_that_only_change_when_ddp_works_are_accepted(r):
    net = mlp()
    model, twin = r.pair(
        net,
        delay_all_reduce_named_params=[("4.weight", net[4].weight)],
        param_to_hook_all_reduce=net[0].weight,
        lazy_bucket_allocation=True,
        output_device=0,
    )
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
    model.require_manual_backward_finalization = True
    r.step(model, twin, 0)
    if hasattr(Stock, "finalize_backward"):
        assert model.should_finalize_after_backward
        model.finalize_backward()
    assert model._get_ddp_logging_data()["iteration"] == 1


@on_ranks(2)
def test_a_buffer_hook_runs_where_ddp_runs_it(r):
    def add_up(calls, buffers):
        calls.append(list(buffers))
        dist.all_reduce(buffers["1.running_mean"])

    for location in _BufferCommHookLocation:
        net, calls = nn.Sequential(linear(), nn.BatchNorm1d(D)), ([], [])
        pair = Stock(copy.deepcopy(net)), r.wrap(net)
        for one, own_calls in zip(pair, calls, strict=True):
            one._register_buffer_comm_hook(own_calls, add_up, location)
            for step in range(5):
                one.require_backward_grad_sync = step != 2
                loss(one(r.batch(step))).backward()
        assert calls[0] == calls[1]
        for theirs, ours in zip(pair[0].buffers(), net.buffers(), strict=True):
            assert_close(ours, theirs, 1e-6)
    with pytest.raises(gradsync.UsageError, match="buffer hook under join"), pair[1].join():
        pair[1](r.batch(0))


@pytest.mark.any_device
@on_ranks(2)
def test_the_profiler_shows_each_buckets_reduction(r):
    for hook in (None, allreduce_hook):
        model, twin = r.pair(mlp())
        if hook:
            model.register_comm_hook(None, hook)
        for step in range(4):
            r.step(model, twin, step)
            if step < 2:
                continue
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as run:
                loss(model(r.batch(step))).backward()
            names = [event.name for event in run.events() if "gradsync::" in event.name]
            buckets = range(len(model.report().buckets))
            assert names == [f"gradsync::reduce bucket {index}" for index in buckets]
