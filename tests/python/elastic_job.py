"""Runs a job with `min_ranks` on forked processes, which may die and be started again."""

import contextlib
import copy
import multiprocessing
import os
import queue
import signal
import socket
import tempfile
import time
import traceback
import warnings

import pytest
import ranks
import torch
import torch.distributed as dist
from gradsync.torch import DistributedDataParallel

FORK = multiprocessing.get_context("fork")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def wrap(module, **options):
    defaults = {"min_ranks": 2, "deadline": 120, "bucket_cap_mb": 0.0003}
    return DistributedDataParallel(module, **defaults | options)


def batch(rank, step):
    generator = torch.Generator("cpu").manual_seed(100 * step + rank)
    return ranks.to_device(torch.randn(4, ranks.D, generator=generator, device="cpu"))


def checked_step(model, step, twin, get=lambda p: p.grad, tol=1e-5):
    """One backward pass, judged by an unwrapped twin that runs the batch of each rank in it."""
    model.zero_grad()
    ranks.loss(model(batch(model.membership.rank, step))).backward()
    report = model.report()
    twin.load_state_dict(model.module.state_dict())
    twin.zero_grad()
    for rank in report.ranks:
        (ranks.loss(twin(batch(rank, step))) / len(report.ranks)).backward()
    for (name, p), q in zip(model.module.named_parameters(), twin.parameters(), strict=True):
        ranks.assert_close(get(p), q.grad, tol, f"step {step}, {name}")
    return report.step, report.outcome, report.ranks


def twin_of(module):
    return copy.deepcopy(module)


def bits(*states):
    """Nested state in a form that compares bit for bit."""
    return torch.utils._pytree.tree_map_only(
        torch.Tensor,
        lambda t: (str(t.dtype), ranks.wide(t).numpy().tobytes()),
        states,
    )


class Job:
    """A store on loopback, and processes that each run `main(rank)` and return its result."""

    def __init__(self, size):
        self.size = size
        self._results = FORK.Queue()
        self._returned = {}
        self._processes = []
        self._folder = tempfile.TemporaryDirectory()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._port = listener.getsockname()[1]
            self.store = self._fork(self._serve, listener)

    def __enter__(self):
        return self

    def __exit__(self, *_error):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()

    def start(self, main, rank, **environment):
        return self._fork(self._run, main, rank, environment)

    def start_all(self, main, **environment):
        return [self.start(main, rank, **environment) for rank in range(self.size)]

    def result(self, process):
        limit = time.monotonic() + ranks.PATIENCE
        while process.pid not in self._returned:
            has_ended = process.exitcode is not None
            with contextlib.suppress(queue.Empty):
                pid, failure, value = self._results.get(timeout=0.2)
                if failure:
                    pytest.fail(failure, pytrace=False)
                self._returned[pid] = value
                continue
            assert not has_ended, f"a rank ended with {process.exitcode}: see its stderr"
            assert time.monotonic() < limit, "a rank hangs"
        return self._returned[process.pid]

    def common_result(self, processes):
        first, *others = map(self.result, processes)
        assert all(other == first for other in others), "the ranks differ"
        return first

    def await_death(self, process):
        process.join(ranks.PATIENCE)
        if process.exitcode != -signal.SIGKILL:
            pytest.fail(f"the rank outlived its fault, and returned {self.result(process)}")

    def _fork(self, target, *arguments):
        process = FORK.Process(target=target, args=arguments)
        process.start()
        self._processes.append(process)
        return process

    def _serve(self, listener):
        _store = dist.TCPStore(
            "127.0.0.1", self._port, is_master=True, master_listen_fd=listener.fileno()
        )
        signal.pause()

    def _run(self, main, rank, environment):
        try:
            os.environ.update(
                GLOO_SOCKET_IFNAME="lo",
                GRADSYNC_STORE=f"127.0.0.1:{self._port}",
                RANK=str(rank),
                WORLD_SIZE=str(self.size),
            )
            os.environ.update(environment)
            warnings.simplefilter("ignore")
            ranks.use_device(rank, self.size, self._folder.name)
            torch.set_num_threads(1)
            torch.manual_seed(os.getpid())  # so that equal replicas prove a transfer
            self._results.put((os.getpid(), None, main(rank)))
        except BaseException:
            self._results.put((os.getpid(), f"on rank {rank}:\n{traceback.format_exc()}", None))
