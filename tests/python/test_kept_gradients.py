"""Gradients that the user keeps, swaps, assigns or differentiates."""

import numpy as np
import pytest
import torch
from ranks import VIEWS, D, Net, assert_close, linear, loss, mlp, on_ranks, reentrant

HOLDERS = {
    "itself": lambda g: g,
    "detached": lambda g: g.detach(),
    "data": lambda g: g.data,
    "slice": lambda g: g[1:],
    "storage": lambda g: g.new_empty(0).set_(g.untyped_storage()),
}
ON_THE_HOST = {"numpy": lambda g: g.numpy(), "dlpack": np.from_dlpack}


def values(holder):
    return torch.tensor(holder.tolist())


@pytest.mark.any_device
@VIEWS
@on_ranks(2)
def test_a_kept_gradient_keeps_its_values_however_it_is_held(r, views):
    model, twin = r.pair(mlp(), gradient_as_bucket_view=views)
    weight = model.module[2].weight
    for hold in (HOLDERS | ON_THE_HOST if weight.is_cpu else HOLDERS).values():
        r.step(model, twin, 0)
        kept = hold(weight.grad)
        before = values(kept)
        r.step(model, twin, 1)
        model.zero_grad()
        with model.no_sync():
            loss(model(r.batch(2))).backward()
        model.take_part(weight=1)
        with model.join():
            for _ in range(r.rank):
                loss(model(r.batch(3))).backward()
        assert torch.equal(values(kept), before)
        del kept


@on_ranks(2)
def test_a_kept_gradient_is_whole_in_backward_and_outlives_its_wrapper(r):
    model, twin = r.pair(mlp())
    r.step(model, twin, 0)
    kept, seen = model.module[4].weight.grad, []
    before = kept.clone()
    model.module[0].weight.register_hook(lambda _: seen.append(kept.clone()))
    r.step(model, twin, 1)
    model.close()
    assert torch.equal(seen[0], before)
    assert torch.equal(kept, before)


@on_ranks(2)
def test_a_loop_that_keeps_nothing_gets_the_reducers_own_memory(r):
    model, twin = r.pair(mlp())
    weight, addresses, copies = model.module[0].weight, [], []
    for step in range(5):
        r.step(model, twin, step)
        addresses.append(weight.grad.data_ptr())
        copies.append(weight.grad.untyped_storage().resizable())
        kept = weight.grad if step == 2 else None
    assert kept is None
    assert copies == [False, False, False, True, False]
    assert addresses[0] == addresses[1] == addresses[4]


@pytest.mark.any_device
@on_ranks(2)
def test_swapped_gradients_are_right(r):
    model, twin = r.pair(mlp())
    r.step(model, twin, 0)
    for seed in (1, 2, 3):
        for one, net in ((model, model.module), (twin, twin)):
            net[0].weight.grad, net[4].weight.grad = net[4].weight.grad, net[0].weight.grad
            net[0].bias.grad, net[2].bias.grad = net[2].bias.grad, None
            loss(one(r.batch(seed))).backward()
        r.assert_reduced(model, twin)


@on_ranks(2)
def test_the_mean_lands_in_a_flat_tensor_that_the_user_has_assigned(r):
    net = Net(lambda m, x, n: m.b(x) if n == 0 else reentrant(m.b, m.b(m.a(x))), a=linear())
    net.b = linear()
    model, twin = r.pair(net)
    flat = torch.zeros(sum(p.numel() for p in net.parameters()))
    parts = flat.split([p.numel() for p in net.parameters()])
    for p, part in zip(net.parameters(), parts, strict=True):
        p.grad = part.view_as(p)
    for step in range(4):
        flat.zero_()
        twin.zero_grad()
        for one in (model, twin):
            loss(one(r.batch(step), step // 2)).backward()
        for q in twin.parameters():
            q.grad = torch.zeros_like(q) if q.grad is None else q.grad
        r.assert_reduced(model, twin)
        assert_close(flat, torch.cat([q.grad.flatten() for q in twin.parameters()]), 1e-5)


@pytest.mark.any_device
@VIEWS
@on_ranks(2)
def test_after_create_graph_a_gradient_can_be_differentiated(r, views):
    model, twin = r.pair(mlp(), gradient_as_bucket_view=views)
    for step in range(3):
        model.zero_grad(set_to_none=step != 1)
        loss(model(r.batch(step))).backward(create_graph=True)
        penalty = sum(p.grad.square().sum() for p in model.parameters())
        model.zero_grad()
        penalty.backward()

        twin.zero_grad()
        whole = torch.cat(r.gather(r.batch(step))).to(penalty.device).view(-1, D)
        slopes = torch.autograd.grad(loss(twin(whole)), list(twin.parameters()), create_graph=True)
        sum(slope.square().sum() for slope in slopes).backward()
        for p, q in zip(model.parameters(), twin.parameters(), strict=True):
            assert_close(p.grad, q.grad, 1e-4)
        r.step(model, twin, 5)
