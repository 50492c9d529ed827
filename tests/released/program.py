"""A program written against release 0.1. It must run unchanged, so do not edit it."""

import copy
from datetime import timedelta

import gradsync
import torch
import torch.distributed as dist
from gradsync.torch import DistributedDataParallel, MasterWeights
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook


def main():
    """On each of two ranks, with the default process group started."""
    rank = dist.get_rank()
    net = nn.ModuleDict({"used": nn.Linear(2, 1), "dead": nn.Linear(2, 1)})
    net.forward = net["used"].forward
    net.register_buffer("seen", torch.zeros(()))
    model = DistributedDataParallel(
        net,
        find_unused_parameters=True,
        wire_dtype=torch.bfloat16,
        weighted=True,
        buffer_rules={"seen": "sum_of_changes"},
        deadline=timedelta(seconds=60),
        overlap=None,
        shared_memory=False,
    )
    x = torch.full((1, 2), 4.0 * rank)
    with model.no_sync():
        model(x).backward()
    net.seen += 1
    model.set_weight(1 + 2 * rank)
    model(x).backward()
    report = model.report()
    assert net["used"].weight.grad.tolist() == [[6, 6]]
    assert (report.step, report.total_weight, net.seen.item()) == (0, 4, 2)
    assert report.unused == ["dead.weight", "dead.bias"]
    assert report.bytes_sent == sum(bucket.bytes_sent for bucket in report.buckets) > 0

    model.zero_grad()
    model.take_part() if rank else model(x).backward()
    assert net["used"].bias.grad.item() == 1
    model.abandon() if rank else model(x).backward()
    assert model.report().abandoned_by == [1]
    try:
        model.set_weight(-1)
    except gradsync.UsageError as error:
        assert isinstance(error, gradsync.Error)
    else:
        raise AssertionError("a negative weight is refused")

    hooked = DistributedDataParallel(nn.Linear(2, 1), overlap=True)
    hooked.register_comm_hook(None, allreduce_hook)
    hooked(x).backward()
    assert hooked.module.weight.grad.tolist() == [[2, 2]]

    model = DistributedDataParallel(nn.Linear(2, 1).bfloat16(), main_grad=True)
    masters = MasterWeights(model)
    optimizer = torch.optim.SGD(masters.parameters(), lr=1)
    before = copy.deepcopy(model.module)
    with model.join():
        for _ in range(1 + rank):
            model.zero_grad()
            model(x.bfloat16()).backward()
            masters.step(optimizer)
    assert model.module.bias < before.bias - 1
