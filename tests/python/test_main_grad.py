"""fp32 sums for 16-bit modules."""

import contextlib
import copy

import gradsync
import pytest
import torch
from gradsync.torch import MasterWeights
from ranks import D, Net, assert_close, linear, loss, mlp, on_ranks, reentrant, wide
from torch import nn


def main_grad(parameter):
    return parameter.main_grad


@pytest.mark.any_device
@on_ranks(2)
def test_micro_batches_are_summed_in_fp32(r):
    net = Net(lambda m, x: m.a(x), a=linear(), dead=linear()).bfloat16()
    model, twin = r.pair(net, main_grad=True)
    total = 0
    for k in range(32):
        with model.no_sync() if k < 31 else contextlib.nullcontext():
            loss(model(r.batch(k).bfloat16())).backward()
        total += wide(torch.autograd.grad(loss(twin(r.batch(k).bfloat16())), twin.a.weight)[0])
    assert net.a.weight.grad is None
    assert net.a.weight.main_grad.dtype == torch.float32
    assert_close(net.a.weight.main_grad, r.means([total])[0], 1e-6)
    assert net.dead.weight.main_grad is None

    net.a.bias.main_grad = None
    assert (net.a.bias.main_grad, net.a.weight.main_grad is None) == (None, False)
    net.a.weight.main_grad *= 2
    with pytest.raises(gradsync.UsageError, match="cannot be replaced"):
        net.a.weight.main_grad = torch.zeros(D, D)
    model.zero_grad()
    assert net.a.weight.main_grad is None


@on_ranks(2)
def test_stock_clipping_is_refused_where_it_would_miss_a_main_grad(r):
    model = r.wrap(linear(), main_grad=True)
    loss(model(r.batch(0))).backward()
    with pytest.raises(gradsync.UsageError, match="would not clip the main grad of 'weight'"):
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    with pytest.raises(gradsync.UsageError, match="would not clip the main grad of 'weight'"):
        nn.utils.clip_grad_norm_(MasterWeights(model).parameters(), 1e-3)
    for parameters in (model.parameters(), model.module.weight):
        with pytest.raises(gradsync.UsageError, match="clip_grad_value_ reads .grad.*'weight'"):
            nn.utils.clip_grad_value_(parameters=parameters, clip_value=2**-10)
    for parameter in model.parameters():
        parameter.grad = parameter.main_grad.clone()
    assert nn.utils.clip_grad_norm_(model.parameters(), 1e-2) > 1e-2
    nn.utils.clip_grad_value_(model.parameters(), 2**-10)
    assert model.module.weight.grad.abs().max() == 2**-10


class Fused(torch.autograd.Function):
    """A linear layer that adds its weight's gradient to the main grad itself, like Megatron's."""

    @staticmethod
    def forward(ctx, x, weight, keeps, returns_dummy):
        ctx.save_for_backward(x, weight)
        ctx.weight, ctx.returns_dummy = weight, returns_dummy
        ctx.kept = weight.main_grad if keeps else None
        return x @ weight.t()

    @staticmethod
    def backward(ctx, g):
        x, weight = ctx.saved_tensors
        (ctx.weight.main_grad if ctx.kept is None else ctx.kept).addmm_(g.t(), x)
        assert ctx.weight.grad_added_to_main_grad in (False, True)
        ctx.weight.grad_added_to_main_grad = True
        dummy = torch.full_like(weight, torch.nan) if ctx.returns_dummy else None
        return g @ weight, dummy, None, None


@pytest.mark.any_device
@pytest.mark.parametrize(("keeps", "returns_dummy"), [(False, True), (False, False), (True, True)])
@on_ranks(2)
def test_a_kernel_can_add_to_the_main_grad_itself(r, keeps, returns_dummy):
    def forward(m, x, step):
        def layer(y):
            return (
                Fused.apply(y, m.a.weight, keeps, returns_dummy) if m.fused else y @ m.a.weight.t()
            )

        x = m.stem(x)
        # From step 4 on, rank 1 brings more parts than its forecast says.
        for _ in range(1 + r.rank * (step // 4)):
            x = layer(x) if keeps else reentrant(layer, x)
        return x

    model, twin = r.pair(
        Net(forward, a=linear(), stem=linear(), fused=True), main_grad=True, bucket_cap_mb=0
    )
    twin.fused = False
    late = []
    for step in range(6):
        for one in (model, twin):
            with model.no_sync():
                first = loss(one(r.batch(step + 50), 0))
                one.zero_grad()
                first.backward()
            loss(one(r.batch(step), step)).backward()
        r.assert_reduced(model, twin, get=main_grad)
        late += model.report().late
    assert ("a.weight" in late) != keeps


@on_ranks(2)
def test_master_weights_step_a_stock_optimizer(r):
    net = mlp().bfloat16()
    model = r.wrap(net, main_grad=True)
    twin, reference = copy.deepcopy(net), copy.deepcopy(net).float()
    masters = MasterWeights(model)
    optimizer = torch.optim.AdamW(masters.parameters(), lr=1e-3)
    wanted = torch.optim.AdamW(reference.parameters(), lr=1e-3)
    for step in range(4):
        x = r.batch(step).bfloat16()
        model.zero_grad()
        loss(model(x)).backward()
        masters.step(optimizer, max_norm=0.1)

        twin.load_state_dict(reference.state_dict())
        local = torch.autograd.grad(loss(twin(x)), list(twin.parameters()))
        for q, mean in zip(reference.parameters(), r.means(local), strict=True):
            q.grad = mean.float()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        wanted.step()
    for p, master, q in zip(
        net.parameters(), masters.parameters(), reference.parameters(), strict=True
    ):
        assert_close(master, q, 1e-6)
        assert torch.equal(p, master.bfloat16())
    with pytest.raises(gradsync.UsageError, match="main_grad=True"):
        MasterWeights(twin)


@on_ranks(2)
def test_master_weights_follow_a_checkpoint_and_a_join_and_refuse_what_they_lack(r):
    net, saved = mlp().bfloat16(), mlp().bfloat16().state_dict()
    net[0].bias.requires_grad_(False)
    model = r.wrap(net, main_grad=True)
    masters = MasterWeights(model)

    def train(steps, lr):
        for step in range(steps):
            model.zero_grad()
            loss(model(r.batch(step).bfloat16())).backward()
            masters.step(torch.optim.SGD(masters.parameters(), lr=lr))

    with model.join():
        train(1 + 2 * r.rank, 0.5)
    train(1, 0.5)
    r.assert_same_bits([*net.parameters(), *masters.parameters()])

    net.load_state_dict(saved)
    train(1, 0)
    assert all(torch.equal(p, saved[name]) for name, p in net.named_parameters())
    net[2].weight.data.fill_(0.5)  # which leaves the version counter alone
    train(1, 0)
    assert (net[2].weight == 0.5).all()

    net.requires_grad_(True)
    with pytest.raises(gradsync.UsageError, match=r"'module\.0\.bias' was frozen"):
        train(1, 0)


@on_ranks(2)
def test_a_grad_that_is_assigned_in_backward_goes_to_the_main_grad(r):
    model, twin = r.pair(Net(lambda m, x: m.a(x), a=linear(), b=linear()), main_grad=True)
    for net in (model.module, twin):
        net.a.bias.register_hook(lambda g, net=net: setattr(net.b.bias, "grad", 2 * g))
    r.step(model, twin, 0, get=main_grad)
    assert model.module.b.bias.grad is None


@on_ranks(2)
def test_a_grad_that_is_assigned_between_passes_counts_unless_it_copies_a_result(r):
    model, twin = r.pair(Net(lambda m, x: m.a(x), a=linear(), b=linear()), main_grad=True)
    for one, net in ((model, model.module), (twin, twin)):
        net.a.bias.grad, net.b.bias.grad = r.batch(1, D), r.batch(2, D)
        loss(one(r.batch(0))).backward()
    r.assert_reduced(model, twin, get=main_grad)
    model.module.a.bias.grad = model.module.a.bias.main_grad.clone()
    for one in (model, twin):
        loss(one(r.batch(3))).backward()
    r.assert_reduced(model, twin, get=main_grad)


@on_ranks(1)
def test_other_parameters_keep_main_grad_as_an_ordinary_attribute(r):
    model = r.wrap(linear(), main_grad=True)
    other = nn.Parameter(torch.zeros(1))
    assert not hasattr(other, "main_grad")
    other.main_grad = 5
    assert other.main_grad == 5
    del other.main_grad
    assert not hasattr(other, "main_grad")
    weight = model.module.weight
    assert weight.main_grad is None
    del model
    assert not hasattr(weight, "main_grad")
