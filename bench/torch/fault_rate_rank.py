"""One rank of fault_rate.py, on gradsync or on torchft. It logs each step that counts."""

import importlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch
from step_time import keep_freed_memory
from torch import nn
from torch._C._distributed_c10d import TCPStore

MIN_RANKS, WIDTH, LAYERS = 2, 1024, 8  # 34 MB of parameters, and 101 MB with Adam's state

Backward = Callable[[nn.Module], None]
Steps = Iterator[tuple[int, int]]  # each counted step's number, and how many ranks gave a batch


def on_gradsync(module: nn.Module, optimizer: torch.optim.Optimizer, backward: Backward) -> Steps:
    from gradsync.torch import DistributedDataParallel

    model = DistributedDataParallel(module, min_ranks=MIN_RANKS)
    assert model.membership is not None
    for step in model.membership.range(1 << 30):
        optimizer.zero_grad()
        backward(model)
        optimizer.step()
        report = model.report()
        if report and report.outcome == "reduced":
            yield step, len(report.ranks)


def on_torchft(module: nn.Module, optimizer: torch.optim.Optimizer, backward: Backward) -> Steps:
    """Each rank is a replica group. The timeouts are far below torchft's defaults of 60 s."""
    torchft = importlib.import_module("torchft")
    transports = importlib.import_module("torchft.checkpointing.pg_transport")
    timeout = timedelta(seconds=float(os.environ["FAULT_RATE_TORCHFT_TIMEOUT"]))
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    group = torchft.ProcessGroupGloo(timeout=timeout)
    manager = torchft.Manager(
        pg=group,
        load_state_dict=None,
        state_dict=None,
        min_replica_size=MIN_RANKS,
        timeout=timeout,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        hostname="127.0.0.1",
        replica_id=f"rank{os.environ['RANK']}",
        checkpoint_transport=transports.PGTransport(group, timeout, torch.device("cpu")),
    )
    manager.register_state_dict_fn("module", module.load_state_dict, module.state_dict)
    manager.register_state_dict_fn("optimizer", optimizer.load_state_dict, optimizer.state_dict)
    # In torchft 0.2.0 on PyTorch 2.16, its DDP wrapper fails an assertion on each survivor when a
    # peer dies. That wrapper waits for each bucket at once, so one flat buffer loses no overlap.
    sizes = [parameter.numel() for parameter in module.parameters()]
    gradients = torch.zeros(sum(sizes))
    for parameter, part in zip(module.parameters(), gradients.split(sizes), strict=True):
        parameter.grad = part.view_as(parameter)
    while True:
        manager.start_quorum()
        gradients.zero_()
        backward(module)
        manager.allreduce(gradients).wait()
        if manager.should_commit():
            optimizer.step()
            yield manager.current_step(), manager.num_participants()


def main() -> None:
    system, log_path, compute_seconds = sys.argv[1:]
    keep_freed_memory()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    module = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-5, fused=True)
    torch.manual_seed(os.getpid())

    def backward(model: nn.Module) -> None:
        loss = (model(torch.randn(2, WIDTH)) - torch.randn(2, WIDTH)).square().mean()
        time.sleep(float(compute_seconds))
        loss.backward()

    train = {"gradsync": on_gradsync, "torchft": on_torchft}[system]
    with open(log_path, "a", buffering=1) as log:
        for step, batches in train(module, optimizer, backward):
            log.write(f"{time.monotonic()} {os.environ['RANK']} {os.getpid()} {step} {batches}\n")


if __name__ == "__main__":
    main()
