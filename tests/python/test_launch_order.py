"""Buckets leave during backward beside other collectives, in an order that all ranks share."""

import contextlib
import functools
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
        assert model.report().overlap_off is None or "more coll" in model.report().overlap_off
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
        if step == 0:
            younger = pairs[1 if older == "first" else 0][0]
            assert "still learning" in younger.report().overlap_off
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
def test_a_new_collective_in_a_parameters_hook_is_right_with_accumulation(r):
    model, twin = pair(r, mlp())
    logs = False
    for one in (model, twin):
        for p in one.parameters():
            p.register_post_accumulate_grad_hook(
                lambda p: dist.all_reduce(p.grad.norm()) if logs else None
            )
    for step in range(6):
        logs = step == 4
        for one, no_sync in ((model, model.no_sync), (twin, contextlib.nullcontext)):
            one.zero_grad()
            with no_sync():
                loss(one(r.batch(9))).backward()
            loss(one(r.batch(step))).backward()
        r.assert_reduced(model, twin)
        assert bool(model.report().late) == logs


@on_ranks(2)
def test_a_new_collective_while_a_kernel_has_the_main_grad_costs_one_step(r):
    net = mlp()
    model, _ = pair(r, net, main_grad=True)

    def fused_kernel(_gradient):
        net[4].weight.main_grad.add_(1)
        dist.all_reduce(torch.ones(1))

    failed = []
    for step in range(16):
        model.zero_grad()
        y = model(r.batch(step))
        if step in (3, 14):
            y.register_hook(fused_kernel)
        try:
            loss(y).backward()
        except gradsync.UsageError as error:
            failed.append((step, error.parameters))
    assert failed == [(3, ["4.weight"])]


@pytest.mark.parametrize("period", [2, 10])
@on_ranks(2)
def test_an_occasional_collective_leaves_overlap_on_or_the_report_says_why(r, period):
    model, twin = pair(r, Net(lambda m, x, sums: Summed.apply(m.a(x)) if sums else m.a(x), a=mlp()))
    for step in range(16):
        sums = step % period == period - 1
        r.step(model, twin, step, sums)
        if step > 3 and not sums:
            assert (overlapped(model) > 0) == (period == 10)
            assert ("more collectives" in (model.report().overlap_off or "")) == (period == 2)


@pytest.mark.parametrize("how", ["inputs", "module", "checkpoint"])
@on_ranks(2)
def test_ranks_count_from_the_start_of_a_pass_whose_output_the_wrapper_does_not_see(r, how):
    def forward(m, x):
        x = Summed.apply(m.b(Summed.apply(m.a(x))))
        return x if r.rank else m.head(x)

    model, twin = pair(r, Net(forward, a=linear(), b=linear(), head=linear()))
    for step in range(4):
        for one in (model.module if how == "module" else model, twin):
            one.zero_grad()
            x = r.batch(step).requires_grad_()
            y = reentrant(one, x) if how == "checkpoint" else one(x)
            loss(y).backward(inputs=list(one.parameters()) if how == "inputs" else None)
        r.assert_reduced(model, twin)


@on_ranks(2)
def test_a_pass_with_inputs_through_two_wrappers_keeps_their_overlap(r):
    older, younger = pair(r, mlp())[0], pair(r, mlp())[0]
    for step in range(7):
        inputs = [*older.parameters(), *younger.parameters()] if step == 4 else None
        loss(younger(older(r.batch(step)))).backward(inputs=inputs)
    assert younger.report().overlap_off is None


def can_run_one_at_a_time(launches):
    """`launches[rank]` lists that rank's collectives, each as a name and the ranks in it."""
    while any(launches):
        heads = [each[0] if each else None for each in launches]
        ready = [head for head in heads if head and all(heads[rank] == head for rank in head[1])]
        if not ready:
            return False
        for rank in ready[0][1]:
            launches[rank].pop(0)
    return True


@pytest.mark.parametrize("pairs", ["01 23", "01 23 12"])
@on_ranks(4)
def test_buckets_and_the_collectives_of_smaller_groups_have_one_order(r, pairs):
    """Those groups stay on the CPU, since the simulator wants all ranks in each collective."""
    groups = {pair: dist.new_group(list(map(int, pair)), backend="gloo") for pair in pairs.split()}
    launches = []

    def exchange(name, pair, _gradient):
        dist.all_reduce(torch.ones(1, device="cpu"), group=groups[pair])
        launches.append((name, tuple(map(int, pair))))

    def forward(m, x):
        for name, layer in m.named_children():
            x = layer(x).tanh()
            for pair in reversed([pair for pair in groups if str(r.rank) in pair]):
                x.register_hook(functools.partial(exchange, name, pair))
        return x

    def hook(state, bucket):
        launches.append((bucket.index(), (0, 1, 2, 3)))
        return allreduce_hook(state, bucket)

    model = r.wrap(Net(forward, **{name: linear() for name in "abcd"}), deadline=20)
    model.register_comm_hook(None, hook)
    for step in range(4):
        launches.clear()
        loss(model(r.batch(step))).backward()
    # On the CPU the hook has a thread of its own, which no smaller group waits for.
    assert model.device.type == "cpu" or can_run_one_at_a_time(r.gather(launches))
    if len(groups) == 2:
        assert overlapped(model) > 1
    else:
        assert "smaller groups" in model.report().overlap_off
