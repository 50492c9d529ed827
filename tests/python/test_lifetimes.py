"""Ranks that die, drop their wrappers, fork, and run out of what the system has to give."""

import contextlib
import ctypes
import gc
import os
import resource
import signal
import time
from pathlib import Path

import gradsync
import pytest
import torch
import torch.distributed as dist
from ranks import D, linear, loss, mlp, on_ranks
from torch import nn

WRAPS = int(os.environ.get("GRADSYNC_TEST_WRAPS", "6"))
# Shared memory, Gloo alone, and shared memory on two pretended hosts.
TRANSPORTS = ["aaa", "", "aba"]


def wrap_on(r, hosts, module=None, **options):
    os.environ["GRADSYNC_HOST"] = hosts[r.rank] if hosts else ""
    model = r.wrap(module or mlp(), shared_memory=bool(hosts), **{"deadline": 60, **options})
    step(r, model)
    return model


def step(r, model):
    loss(model(r.batch(0))).backward()


@contextlib.contextmanager
def child_with_my_descriptors():
    """As a DataLoader's worker is. It outlives a rank that is killed."""
    if (child := os.fork()) == 0:
        time.sleep(60)
        os._exit(0)
    yield child
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)


def count(folder):
    return len(os.listdir(f"/proc/self/{folder}"))


@on_ranks(3, lost=[2])
def test_a_killed_rank_is_named_though_its_child_holds_its_sockets(r):
    models = [wrap_on(r, hosts) for hosts in TRANSPORTS]
    with child_with_my_descriptors() as child:
        orphan = r.gather(child)[2]
        if r.rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        for model in models:
            with pytest.raises(gradsync.PeerError, match="rank 2 left: its process has") as caught:
                step(r, model)
            assert caught.value.ranks == [2]
    store = dist.distributed_c10d._get_default_store()
    if store.add("survivors that are done", 1) == 2:
        os.kill(orphan, signal.SIGKILL)


@on_ranks(3, lost=[0])
def test_a_rank_that_exits_after_its_last_step_fails_only_the_next(r):
    models = [wrap_on(r, hosts) for hosts in TRANSPORTS]
    if r.rank == 0:
        os._exit(0)
    for model in models:
        with pytest.raises(gradsync.PeerError, match="Connection closed by peer") as caught:
            step(r, model)
        assert (caught.value.step, caught.value.ranks) == (1, [0])


@on_ranks(3)
def test_peers_hear_of_a_dropped_wrapper_and_keep_nothing_of_theirs(r):
    held = []
    for hosts in ["aaa", *TRANSPORTS]:
        model = wrap_on(r, hosts)
        with child_with_my_descriptors():
            if r.rank != 1:
                with pytest.raises(gradsync.PeerError, match="rank 1 left") as caught:
                    step(r, model)
                assert (caught.value.step, caught.value.ranks) == (1, [1])
                del caught
            del model
            gc.collect()
            r.barrier()
        held.append((count("task"), count("fd")))
    assert held[-1] == held[0]


@on_ranks(2)
def test_a_forked_child_writes_only_its_own_gradients(r):
    model, twin = r.pair(nn.Sequential(nn.Linear(D, 5000), nn.Linear(5000, 1)))
    r.step(model, twin, 0)
    gradient = model.module[0].weight.grad
    before = gradient.clone()
    for ending in ("quietly", "killed", "closing all"):
        if (child := os.fork()) == 0:
            right = torch.equal(gradient, before) and bool((gradient.fill_(7) == 7).all())
            if ending == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            if ending == "closing all":
                gradsync.torch._process._close_all()
                del model
                gc.collect()
            os._exit(0 if right else 1)
        assert os.waitpid(child, 0)[1] == (signal.SIGKILL if ending == "killed" else 0)
        assert torch.equal(gradient, before)
    r.step(model, twin, 1)
    r.step(*r.pair(mlp()), 0)


@on_ranks(2)
def test_wrapping_and_dropping_leaks_nothing(r):
    store, held = dist.distributed_c10d._get_default_store(), []
    for _ in range(2):
        for turn in range(WRAPS // 2):
            wrap_on(r, TRANSPORTS[turn % 2])
        gc.collect()
        r.barrier()
        mappings = Path("/proc/self/maps").read_text().count("memfd:gradsync")
        held.append((count("task"), count("fd"), store.num_keys(), mappings))
        r.barrier()
    assert held[0] == held[1]


@contextlib.contextmanager
def limited(what, value):
    before = resource.getrlimit(what)
    resource.setrlimit(what, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(what, before)


@on_ranks(2)
def test_wrappers_share_a_device_and_all_ranks_hear_when_descriptors_run_out(r):
    models = [r.wrap(linear(), deadline=60)]
    room = 26 if r.rank else 1000
    with (
        limited(resource.RLIMIT_NOFILE, count("fd") + room),
        pytest.raises(gradsync.ResourceError, match="on rank 1: .*ulimit -n"),
    ):
        while True:
            models.append(r.wrap(linear(), deadline=60))
    assert len(models) > 5
    for model in (models[0], r.wrap(linear())):
        step(r, model)


@contextlib.contextmanager
def room_for_threads(threads):
    """New threads get huge stacks, and the address space has room for only so many."""
    libc, stack = ctypes.CDLL(None), 1 << 32
    attributes = ctypes.create_string_buffer(128)
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(stack))
    libc.pthread_setattr_default_np(attributes)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    with limited(resource.RLIMIT_AS, used + threads * stack + stack // 2):
        yield


@on_ranks(2)
def test_running_out_of_threads_is_a_typed_error_on_every_rank(r):
    step(r, r.wrap(linear()))
    gc.collect()
    for threads in range(4):
        with (
            room_for_threads(threads) if r.rank else contextlib.nullcontext(),
            pytest.raises(gradsync.ResourceError, match="thread"),
        ):
            r.wrap(linear(), deadline=60)
        r.barrier()
    step(r, r.wrap(linear()))


@on_ranks(2)
def test_a_rank_that_cannot_connect_tells_its_peers_what_to_check(r):
    os.environ["GLOO_SOCKET_IFNAME"] = "missing0" if r.rank else "lo"
    kind = gradsync.BackendError if r.rank else gradsync.PeerError
    with pytest.raises(kind, match="missing0.*Set GLOO_SOCKET_IFNAME"):
        r.wrap(linear(), deadline=60)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    step(r, r.wrap(linear()))
