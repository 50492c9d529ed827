"""What `.grad` holds, and what the user's own code sees of it."""

import copy

import gradsync
import pytest
import torch
from ranks import VIEWS, D, Net, assert_close, linear, loss, mlp, on_ranks, reentrant
from torch import nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP


@pytest.mark.any_device
@on_ranks(2)
def test_wrapping_copies_rank_zeros_state_and_steps_overlap(r):
    torch.manual_seed(r.rank)
    net = nn.Sequential(mlp(), nn.Linear(D, 1 << 12))
    net.register_buffer("count", torch.tensor([r.rank + 5]))
    net.codes = nn.Parameter(torch.full((3,), r.rank + 2, dtype=torch.int8), requires_grad=False)
    first = r.gather(net[1].weight)[0]
    model, twin = r.pair(net)
    assert torch.equal(net[1].weight.cpu(), first)
    assert (net.count.item(), net.codes[0].item()) == (5, 2)
    assert model.report() is None
    for seed in range(3):
        r.step(model, twin, seed)
    report = model.report()
    assert (report.step, report.outcome, report.total_weight) == (2, "reduced", 2)
    assert report.buckets[0].overlapped
    assert report.bytes_sent >= 4 * sum(p.numel() for p in net.parameters() if p.requires_grad)
    assert "step 2: reduced" in str(report)


@VIEWS
@on_ranks(2)
def test_writing_to_a_gradient_that_may_have_left_raises(r, views):
    model, twin = r.pair(mlp(), gradient_as_bucket_view=views)
    other = model.module[4].weight
    for write in (
        lambda _: other.grad.zero_() is None or None,
        lambda _: setattr(other, "grad", other.grad / 2),
        lambda _: setattr(other, "grad", None),
    ):
        hook = model.module[0].bias.register_post_accumulate_grad_hook(write)
        with pytest.raises(gradsync.UsageError, match=r"'4\.weight' had its \.grad written to"):
            loss(model(r.batch(0))).backward()
        hook.remove()
        r.step(model, twin, 1)


@VIEWS
@on_ranks(2)
def test_gradients_that_the_user_assigns_or_edits_are_what_counts(r, views):
    model, twin = r.pair(mlp(), gradient_as_bucket_view=views)
    r.step(model, twin, 0)
    for net in (model.module, twin):
        net[0].weight.grad = r.batch(1, D, D)
        net[0].bias.grad.data = r.batch(2, D)
        net[2].weight.grad = net[2].weight.grad.t().detach().t() * 1
        net[2].bias.grad = net[2].bias.grad.detach()
        net[4].weight.grad.mul_(r.rank)
        net[4].bias.grad = None
    for one in (model, twin):
        loss(one(r.batch(3))).backward()
    r.assert_reduced(model, twin)


@on_ranks(2)
def test_gradients_keep_their_parameters_strides_and_sparsity(r):
    net = Net(
        lambda m, x: m.conv(x.view(1, 2, 4, 4)).sum() * m.table(torch.tensor([r.rank, 7, 7])),
        conv=nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last),
        table=nn.Embedding(50, D, sparse=True),
        idle=nn.Embedding(50, D, sparse=True),
    )
    r.step(*r.pair(net), 0)
    assert net.conv.weight.grad.stride() == net.conv.weight.stride()
    assert net.table.weight.grad.is_sparse
    assert net.table.weight.grad.indices().tolist() == [[0, 1, 7]]


@on_ranks(2)
def test_a_sparse_gradient_of_an_ordinary_parameter_becomes_dense(r):
    def forward(m, x):
        return x * nn.functional.embedding(torch.tensor([r.rank]), m.a.weight, sparse=True)

    model, twin = r.pair(Net(forward, a=linear()))
    r.step(model, twin, 0)
    assert not model.module.a.weight.grad.is_sparse


@on_ranks(2)
def test_no_sync_takes_effect_in_forward(r):
    model, twin = r.pair(mlp())
    with model.no_sync():
        quiet = loss(model(r.batch(0)))
    quiet.backward()
    loss(twin(r.batch(0))).backward()
    assert model.report() is None
    assert_close(model.module[0].weight.grad, twin[0].weight.grad, 1e-6)

    loud = loss(model(r.batch(1)))
    model.require_backward_grad_sync = False
    loud.backward()
    loss(twin(r.batch(1))).backward()
    r.assert_reduced(model, twin)


@on_ranks(2)
def test_forward_and_autograd_grad_on_one_rank_start_no_step(r):
    model, twin = r.pair(nn.Sequential(mlp(), nn.BatchNorm1d(D)))
    if r.rank == 1:
        x = r.batch(0).requires_grad_()
        torch.autograd.grad(loss(model(x)), [x, *model.parameters()])
        loss(model(x)).backward(inputs=[x])
        with torch.inference_mode():
            model(x)
    assert model.report() is None
    r.step(model, twin, 1, tol=1e-3)
    assert model.report().step == 0


@on_ranks(2)
def test_a_gradient_penalty_and_create_graph_work(r):
    model, twin = r.pair(mlp())
    for step in range(3):
        for one in (model, twin):
            x = r.batch(step).requires_grad_()
            (slope,) = torch.autograd.grad(loss(one(x)), x, create_graph=True)
            (loss(slope) + loss(one(x))).backward(create_graph=step > 0)
        r.assert_reduced(model, twin)


@pytest.mark.any_device
@on_ranks(2)
def test_a_pass_that_begins_and_ends_in_checkpoints_is_one_step(r):
    model, twin = r.pair(mlp())
    for step in range(3):
        for net in (model.module, twin):
            net.zero_grad()
            x = r.batch(step).requires_grad_()
            loss(
                reentrant(net[4], reentrant(lambda y, net=net: reentrant(net[0], y), x))
            ).backward()
        r.assert_reduced(model, twin)
        assert model.report().step == step


@pytest.mark.parametrize("use_reentrant", [True, False])
@on_ranks(2)
def test_the_wrapper_itself_can_be_checkpointed(r, use_reentrant):
    model, twin = r.pair(mlp())
    for one in (model, twin):
        x = r.batch(0).requires_grad_()
        loss(torch.utils.checkpoint.checkpoint(one, x, use_reentrant=use_reentrant)).backward()
    r.assert_reduced(model, twin)


@on_ranks(2)
def test_a_rank_whose_forward_uses_no_parameter_still_takes_part(r):
    model, twin = r.pair(Net(lambda m, x: m.a(x) if r.rank else 2 * x, a=linear()))
    for one in (model, twin):
        loss(one(r.batch(0).requires_grad_())).backward()
    r.assert_reduced(model, twin)


@pytest.mark.any_device
@on_ranks(2)
def test_autocast_a_scaler_and_clipping_follow_ddp(r):
    def run(wrap):
        net = copy.deepcopy(original)
        model, optimizer = wrap(net), torch.optim.AdamW(net.parameters(), lr=0.01)
        kind = torch.get_default_device().type
        scaler = torch.amp.GradScaler(kind, init_scale=1024)
        for step in range(5):
            optimizer.zero_grad()
            with torch.autocast(kind, torch.bfloat16):
                value = loss(model(r.batch(step)).float())
            scaler.scale(value * (torch.inf if (step, r.rank) == (2, 1) else 1)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(net.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512
        return list(net.parameters())

    original = mlp()
    for got, want in zip(run(r.wrap), run(TorchDDP), strict=True):
        assert_close(got, want, 1e-5)


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("dtype", "tol", "ratio"),
    [(torch.bfloat16, 1e-2, 0.51), (torch.float16, 2e-3, 0.52), (torch.int8, 3e-2, 0.29)],
)
@on_ranks(2)
def test_a_narrow_wire_sends_less(r, dtype, tol, ratio):
    net = nn.Linear(D, 1 << 11)
    model, twin = r.pair(net, wire_dtype=dtype, bucket_cap_mb=1)
    r.step(model, twin, 0, tol=tol)
    assert 0 < model.report().bytes_sent < ratio * 4 * sum(p.numel() for p in net.parameters())


class FromWorkspace(torch.autograd.Function):
    """`x @ weight`, whose weight gradient is a view of memory that the next call reuses."""

    @staticmethod
    def forward(ctx, x, weight, workspace):
        ctx.inputs = x, weight, workspace
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight, workspace = ctx.inputs
        return gradient @ weight.t(), workspace.view_as(weight).copy_(x.t() @ gradient), None


@pytest.mark.any_device
@pytest.mark.parametrize("main_grad", [False, True])
@on_ranks(2)
def test_a_gradient_whose_memory_backward_goes_on_to_reuse_is_right(r, main_grad):
    def forward(m, x, workspace):
        if workspace is None:
            x = x @ m.a @ m.b
            x.register_hook(lambda gradient: gradient * 0.5)
        else:
            x = FromWorkspace.apply(FromWorkspace.apply(x, m.a, workspace), m.b, workspace)
            x.register_hook(lambda gradient: gradient.mul_(0.5))
        return m.head(x + m.position.view(4, D))  # its gradient is a view of that of x

    weights = {name: nn.Parameter(torch.randn(D, D)) for name in "ab"}
    net = Net(forward, **weights, position=nn.Parameter(torch.randn(4 * D)), head=linear())
    model, twin = r.pair(net, bucket_cap_mb=25, main_grad=main_grad)
    for step in range(3):
        for one, workspace in ((model, torch.zeros(D * D)), (twin, None)):
            one.zero_grad()
            loss(one(r.batch(step), workspace)).backward()
        r.assert_reduced(model, twin, get=lambda p: p.main_grad if main_grad else p.grad)
