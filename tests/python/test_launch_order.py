"""Buckets leave during backward beside other collectives, in an order that all ranks share."""

import random

import gradsync
import pytest
import torch
import torch.distributed as dist
from ranks import Net, linear, loss, mlp, on_ranks, reentrant
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

pytestmark = pytest.mark.any_device


class Summed(torch.autograd.Function):
    """Sums over the ranks in both directions, as SyncBatchNorm and tensor parallelism do."""

    @staticmethod
    def forward(ctx, x):
        x = x.clone()
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return Summed.forward(ctx, gradient.contiguous())


def pair(r, net, **options):
    """On the CPU only a hook puts the buckets on the group that the other collectives use."""
    model, twin = r.pair(net, deadline=20, **options)
    if model.device.type == "cpu":
        model.register_comm_hook(None, allreduce_hook)
    return model, twin


def overlapped(model):
    return sum(bucket.overlapped for bucket in model.report().buckets)


def layers_around_a_sum():
    return Net(lambda m, x: m.b(Summed.apply(m.a(x))), a=mlp(), b=mlp())


@pytest.mark.parametrize("where", ["in the loss", "between layers"])
@on_ranks(2)
def test_overlap_stays_on_beside_collectives(r, where):
    model, twin = pair(r, mlp() if where == "in the loss" else layers_around_a_sum())
    for step in range(4):
        for one in (model, twin):
            one.zero_grad()
            y = one(r.batch(step))
            loss(y * Summed.apply(y) if where == "in the loss" else y).backward()
        r.assert_reduced(model, twin)
    report = model.report()
    assert (report.overlap_off, report.late) == (None, [])
    assert overlapped(model) >= len(report.buckets) - 1 > 0


@on_ranks(3)
def test_ranks_whose_steps_differ_keep_one_order(r):
    def forward(m, x, seed):
        shared, own = random.Random(seed), random.Random(10 * seed + r.rank)
        x = m.stem(x)
        for layer in (m.a, m.b, m.c):
            for _ in range(own.randrange(3)):
                x = reentrant(layer, x) if own.random() < 0.3 else layer(x)
            if shared.random() < 0.6:
                x = Summed.apply(x).tanh()
        return x

    model, twin = pair(r, Net(forward, stem=linear(), a=linear(), b=linear(), c=linear()))
    early = 0
    for step in range(16):
        r.step(model, twin, step, step, tol=1e-4)
        early += overlapped(model)
        assert model.report().overlap_off is None
    assert sum(r.gather(early)) > 0


@pytest.mark.parametrize("older", ["first", "second"])
@on_ranks(2)
def test_two_wrappers_in_one_pass_both_overlap(r, older):
    pairs = [pair(r, mlp()), pair(r, mlp())][:: 1 if older == "first" else -1]
    for step in range(6):
        for first, second in zip(*pairs, strict=True):
            first.zero_grad()
            second.zero_grad()
            loss(second(first(r.batch(step)))).backward()
        for model, twin in pairs:
            r.assert_reduced(model, twin)
    for model, _ in pairs:
        assert model.report().overlap_off is None
        assert overlapped(model) > 0


@on_ranks(2)
def test_a_rank_with_no_batch_keeps_the_order_of_two_wrappers(r):
    pairs = [pair(r, mlp()), pair(r, mlp())]
    for step in range(7):
        rests = r.rank == 1 and step in (3, 5)
        for first, second in zip(*pairs, strict=True):
            first.zero_grad()
            second.zero_grad()
            if not rests:
                loss(second(first(r.batch(step)))).backward()
        for model, _ in pairs * rests:
            model.take_part()
        for model, twin in pairs:
            r.assert_reduced(model, twin, weight=0 if rests else 1)


@on_ranks(2)
def test_a_communication_hook_overlaps(r):
    model, twin = r.pair(layers_around_a_sum(), deadline=20)
    model.register_comm_hook(None, allreduce_hook)
    for step in range(3):
        r.step(model, twin, step)
    assert model.report().overlap_off is None
    assert overlapped(model) > 0


@on_ranks(2)
def test_the_report_says_why_overlap_is_off_and_one_warning_is_logged(r):
    with r.logged() as lines:
        model, twin = pair(r, mlp(), overlap=False)
        for step in range(4):
            r.step(model, twin, step)
    assert overlapped(model) == 0
    assert "overlap=False" in model.report().overlap_off
    assert "overlap=False" in str(model.report())
    assert sum("overlap=False" in line for line in lines) == 1


@on_ranks(2)
def test_a_new_collective_inside_an_accumulation_costs_one_step(r):
    model, twin = pair(r, mlp())
    for step in range(3):
        r.step(model, twin, step)
    for one in (model.module, twin):
        one[4].weight.register_post_accumulate_grad_hook(lambda _: dist.all_reduce(torch.ones(1)))
    # Gradients that are kept are added to in their bucket, which has to leave before the sum.
    with pytest.raises(gradsync.UsageError, match=r"4\.weight.*next step can run"):
        loss(model(r.batch(3))).backward()
    for step in range(4, 7):
        r.step(model, twin, step)
