"""Hooks and functions that read or write a gradient while backward runs."""

import copy
import itertools

import pytest
import torch
from ranks import VIEWS, D, Net, assert_close, linear, loss, mlp, on_ranks, reentrant
from torch.nn.parallel import DistributedDataParallel as TorchDDP


@VIEWS
@on_ranks(2)
def test_gradient_hooks_see_what_they_see_under_ddp(r, views):
    def run(wrap):
        net, seen = copy.deepcopy(original), []
        model = wrap(net)
        keep = []
        for p in net.parameters():
            p.register_hook(lambda g: seen.append(g.clone()) or 2 * g)
            p.register_post_accumulate_grad_hook(lambda q: seen.append(q.grad.clone()))
            p.register_post_accumulate_grad_hook(
                lambda q: q.grad.clamp_(-0.05, 0.05) is None or None
            )
        net[0].bias.register_post_accumulate_grad_hook(lambda q: setattr(q, "grad", q.grad + 1))
        for step in range(4):
            if step != 2:
                net.zero_grad(set_to_none=step != 3)
            with model.no_sync():
                loss(model(r.batch(step))).backward()
            loss(model(r.batch(step + 9))).backward()
            keep += [p.grad.clone() for p in net.parameters()]
        return seen + keep

    original = mlp()
    ours = run(lambda net: r.wrap(net, gradient_as_bucket_view=views))
    for got, want in zip(ours, run(TorchDDP), strict=True):
        assert_close(got, want, 1e-5)


def accumulator(parameter):
    return torch.autograd.graph.get_gradient_edge(parameter).node


def bend(gradient):
    """Not linear, so it matters whether the mean is taken before it or after."""
    return (30 * gradient).tanh()


def bend_in_place(parameter):
    parameter.grad.copy_(bend(parameter.grad))


HOOKS = [
    lambda p: p.register_hook(bend),
    lambda p: accumulator(p).register_prehook(lambda gradients: (bend(gradients[0]),)),
    lambda p: p.register_post_accumulate_grad_hook(bend_in_place),
    lambda p: accumulator(p).register_hook(lambda *_: bend_in_place(p)),
    lambda p: accumulator(p).register_hook(lambda _, given: setattr(p, "grad", bend(given[0]))),
]


@pytest.mark.any_device
@on_ranks(2)
def test_each_kind_of_hook_runs_before_the_gradient_leaves_whenever_it_was_added(r):
    for views, added_at in itertools.product([True, False], [None, 0, 2]):
        net = mlp()
        twin = copy.deepcopy(net)
        nodes = [accumulator(p) for p in [*net.parameters(), *twin.parameters()]]

        def add_hooks(modules=(net, twin)):
            for module in modules:
                for add, p in zip(HOOKS, module.parameters(), strict=False):
                    add(p)

        if added_at is None:
            add_hooks()
        model = r.wrap(net, gradient_as_bucket_view=views, bucket_cap_mb=0)
        for step in range(4):
            if step == added_at:
                add_hooks()
            r.step(model, twin, step)
        assert model.report().buckets[0].overlapped
        del nodes


@VIEWS
@on_ranks(2)
def test_a_hook_on_a_gradient_that_has_missed_its_bucket_changes_the_late_part(r, views):
    def forward(m, x, repeats):
        x = m.stem(x)
        for _ in range(repeats):
            x = reentrant(m.cell, x)
        return x

    net = Net(forward, stem=linear(), cell=linear())
    model, twin = r.pair(net, gradient_as_bucket_view=views, bucket_cap_mb=0)
    for step in range(3):
        r.step(model, twin, step, 1)
    net.cell.bias.register_post_accumulate_grad_hook(lambda p: p.grad.zero_() is None or None)
    loss(model(r.batch(0), 2)).backward()
    assert "cell.bias" in model.report().late
    assert not net.cell.bias.grad.any()


@on_ranks(2)
def test_a_hook_may_run_a_backward_pass_of_its_own(r):
    def more(net):
        with torch.enable_grad():
            loss(net[0](r.batch(9))).backward()

    model, twin = r.pair(mlp())
    nodes = [accumulator(net[4].bias) for net in (model.module, twin)]
    for net, node in zip((model.module, twin), nodes, strict=True):
        node.register_hook(lambda *_, net=net: more(net))
    for step in range(3):
        r.step(model, twin, step)
    assert model.report().step == 2


@on_ranks(2)
def test_gradients_that_are_slices_of_one_tensor_do_not_count_as_written_to(r):
    net = Net(
        lambda m, x: x * torch.cat([m.a.bias, m.b.bias]).view(2, 1, D), a=linear(), b=linear()
    )
    model, twin = r.pair(net, gradient_as_bucket_view=False)
    for p in [*net.parameters(), *twin.parameters()]:
        p.register_post_accumulate_grad_hook(bend_in_place)
    r.step(model, twin, 0)


class AddsToGrad(torch.autograd.Function):
    """A product that returns no gradient for its weight, and adds that to `.grad` itself."""

    @staticmethod
    def forward(ctx, x, weight, how):
        ctx.save_for_backward(x)
        ctx.weight, ctx.how = weight, how
        return x @ weight

    @staticmethod
    def backward(ctx, g):
        weight, part = ctx.weight, ctx.saved_tensors[0].t() @ g
        if weight.grad is None:
            weight.grad = part
        elif ctx.how == "anew":
            weight.grad = weight.grad + part
        else:
            (weight.grad if ctx.how == "in place" else weight.grad.data).add_(part)
        return None, None, None


@pytest.mark.any_device
@on_ranks(2)
def test_a_function_can_add_to_the_gradient_itself(r):
    for views, how in itertools.product([True, False], ["anew", "in place", "through data"]):
        net = Net(lambda m, x, how=how: AddsToGrad.apply(x, m.a.weight, how), a=linear())
        model, twin = r.pair(net, gradient_as_bucket_view=views)
        for step in range(3):
            for p in (net.a.weight, twin.a.weight) if step == 2 else ():
                p.register_post_accumulate_grad_hook(lambda q: setattr(q, "grad", bend(q.grad)))
            for one in (model, twin):
                one.zero_grad()
                for k in range(3):
                    model.require_backward_grad_sync = k == 2
                    loss(one(r.batch(step + k))).backward()
            r.assert_reduced(model, twin)
