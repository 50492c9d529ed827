"""The replica check."""

import contextlib

import gradsync
import pytest
import torch
import torch.distributed as dist
from ranks import D, Net, linear, loss, mlp, on_ranks
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode


def train(r, model, steps, between=lambda step: None, lr=0.1, **how):
    """Returns the `DriftError`, if there is one."""
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, **how)
    try:
        for step in range(steps):
            optimizer.zero_grad()
            loss(model(r.batch(step))).backward()
            with torch.no_grad():
                between(step)
            optimizer.step()
    except gradsync.DriftError as error:
        return error
    return None


@pytest.mark.any_device
@on_ranks(3)
def test_a_drift_is_named_in_the_next_step(r):
    net = mlp()
    model = r.wrap(net)

    def edit(step):
        if (step, r.rank) == (2, 0):
            net[2].bias.data[3] += 1e-4
        if not net[2].bias.is_cpu:
            r.gpu.synchronize()

    error = train(r, model, 9, edit)
    assert (error.parameters, error.ranks) == (["2.bias"], [0])
    assert error.step == 3 or (not net[2].bias.is_cpu and error.step == 4)
    assert "check_replicas=False" in str(error)
    net[2].bias.data.copy_(r.gather(net[2].bias)[1])
    assert train(r, model, 3) is None


@on_ranks(2)
def test_any_element_of_a_large_model_is_found_within_a_hundred_steps(r):
    net = Net(lambda m, x: m.a(x), a=linear(), table=nn.Embedding(1 << 19, D, sparse=True))
    model = r.wrap(net)
    net.table.weight.data[-1, -1] += r.rank * 1e-3
    error = train(r, model, 100)
    assert error.parameters == ["table.weight"]
    assert error.step > 90


@on_ranks(2)
def test_optimizers_that_differ_and_updates_by_hand_are_found(r):
    assert train(r, r.wrap(mlp()), 4, lr=0.1 + 0.01 * r.rank).step == 1
    assert train(r, r.wrap(mlp(), check_replicas=False), 4, lr=0.1 + 0.01 * r.rank) is None

    model = r.wrap(mlp())
    model.module[0].weight.register_post_accumulate_grad_hook(
        lambda p: p.data.sub_(p.grad) is None or None
    )
    with pytest.raises(gradsync.DriftError, match=r"'0\.weight'"):
        for step in range(3):
            model.zero_grad()
            loss(model(r.batch(step))).backward()


@contextlib.contextmanager
def perturbed(r, model):
    saved = [p.data.clone() for p in model.parameters()]
    for p in model.parameters():
        p.data.add_(0.01 * r.rank)
    yield
    for p, value in zip(model.parameters(), saved, strict=True):
        p.data.copy_(value)


@pytest.mark.any_device
@on_ranks(2)
def test_an_edit_that_is_undone_is_no_drift(r):
    for passes in ([True], [False, True], [True, True]):
        model = r.wrap(mlp())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(5):
            optimizer.zero_grad()
            for noisy in passes:
                with perturbed(r, model) if noisy else contextlib.nullcontext():
                    loss(model(r.batch(step))).backward()
            optimizer.step()
        r.assert_same_bits(list(model.parameters()))


@on_ranks(2)
def test_an_optimizer_that_is_sharded_by_hand_is_no_drift_but_is_still_checked(r):
    model = r.wrap(mlp())
    everything = list(model.parameters())
    optimizer = torch.optim.SGD(everything[r.rank :: 2], lr=0.1)
    with pytest.raises(gradsync.DriftError) as caught:
        for step in range(9):
            model.zero_grad()
            loss(model(r.batch(step))).backward()
            optimizer.step()
            for i, p in enumerate(everything if step < 5 else ()):
                dist.broadcast(p.data, i % 2)
    assert caught.value.step == 7


@on_ranks(2)
def test_deliberate_divergence_keeps_running(r):
    model = r.wrap(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(8):  # local SGD, with averaging
        optimizer.zero_grad()
        with model.no_sync() if step in (2, 3) else contextlib.nullcontext():
            loss(model(r.batch(step))).backward()
        optimizer.step()
        for p in model.parameters() if step == 3 else ():
            dist.all_reduce(p.data.div_(2))
    assert not torch.equal(*r.gather(model.module[0].weight))

    same, own = mlp(), mlp()
    own[0].weight.data += r.rank
    assert train(r, r.wrap(own, init_sync=False), 4) is None
    model = r.wrap(same, init_sync=False)
    assert train(r, model, 6, lambda step: same[0].bias.add_(r.rank * (step == 3))).step == 4
    own._ddp_params_and_buffers_to_ignore = ["0.weight"]
    assert train(r, r.wrap(own), 4) is None


@on_ranks(3)
def test_under_join_only_a_joined_rank_is_exempt(r):
    model = r.wrap(mlp())
    with model.join():
        assert train(r, model, [1, 4, 4][r.rank]) is None
    assert train(r, model, 2, lambda _: model.module[0].bias.add_(r.rank == 0)).ranks == [0]

    model = r.wrap(mlp())
    with pytest.raises(gradsync.DriftError) as caught, model.join():
        if error := train(r, model, [0, 4, 4][r.rank], lr=0.1 * r.rank):
            raise error
    assert caught.value.ranks == [2]


@pytest.mark.parametrize("on_copies", [False, True])
@on_ranks(2)
def test_a_drift_is_named_in_a_loop_that_accumulates(r, on_copies):
    """The optimizer may hold master weights, so that gradsync never sees it."""
    model = r.wrap(mlp())
    masters = [p.detach().clone() if on_copies else p for p in model.parameters()]
    optimizer = torch.optim.SGD(masters, lr=0.1 + 0.01 * r.rank)
    with pytest.raises(gradsync.DriftError):
        for step in range(3):
            model.zero_grad()
            with model.no_sync():
                loss(model(r.batch(2 * step))).backward()
            loss(model(r.batch(2 * step + 1))).backward()
            for master, p in zip(masters, model.parameters(), strict=True):
                master.grad = p.grad
            optimizer.step()
            for master, p in zip(masters, model.parameters(), strict=True):
                p.data.copy_(master)


@pytest.mark.parametrize("leaves_a_trace", [True, False])
@on_ranks(2)
def test_local_sgd_by_hand_keeps_running(r, leaves_a_trace):
    model = r.wrap(mlp())
    for step in range(160):
        with model.no_sync() if step % 2 else contextlib.nullcontext():
            loss(model(r.batch(step))).backward()
        for p in model.parameters():
            p.data -= 0.1 * p.grad
            p.grad.data.zero_()
        if leaves_a_trace:
            model.zero_grad()
    assert not torch.equal(*r.gather(model.module[0].weight))


@pytest.mark.any_device
@on_ranks(2)
def test_the_rounding_that_an_undone_edit_leaves_is_no_drift(r):
    """Sharpness-aware minimisation, with a perturbation for each rank. Then a real drift."""
    wide = nn.Parameter(torch.zeros(40_000))
    model = r.wrap(Net(lambda m, x: m.a(x) + m.wide[0], a=linear(), wide=wide))
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters, lr=0.01)

    def sharpness_aware_step(step):
        moves = [0.05 * r.batch(step, *p.shape) for p in parameters]
        for p, move in zip(parameters, moves, strict=True):
            p.data += move
        optimizer.zero_grad()
        loss(model(r.batch(step))).backward()
        for p, move in zip(parameters, moves, strict=True):
            p.data -= move
        optimizer.step()

    for step in range(30):
        sharpness_aware_step(step)
    assert not torch.equal(*r.gather(model.module.a.weight))
    wide.data[-1] += 1e-3 * r.rank
    with pytest.raises(gradsync.DriftError, match="'wide'"):
        for step in range(60):
            sharpness_aware_step(step)


@on_ranks(2)
def test_an_optimizer_goes_on_alike_after_uneven_epochs(r):
    model = r.wrap(mlp())
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        with model.join():
            for step in range(3 + r.rank):
                optimizer.zero_grad()
                loss(model(r.batch(step))).backward()
                optimizer.step()
        r.assert_same_bits([state["exp_avg"] for state in optimizer.state.values()])


@on_ranks(2)
def test_a_local_loss_beside_the_synchronised_one_is_found(r):
    model = r.wrap(mlp(), sync_bare_module=False)

    def add_local_loss(step):
        with torch.enable_grad():
            loss(model.module(r.batch(step))).backward()

    assert train(r, model, 3, add_local_loss).step == 1


@on_ranks(2)
def test_a_loop_that_goes_over_to_updates_by_hand_is_still_checked(r):
    model = r.wrap(mlp())
    assert train(r, model, 2) is None
    with pytest.raises(gradsync.DriftError):
        for step in range(40):
            model.zero_grad()
            loss(model(r.batch(step))).backward()
            model.module[0].bias.data += 0.01 * r.rank


@on_ranks(2)
def test_noise_that_is_gone_before_master_weights_step_is_no_drift(r):
    model = r.wrap(mlp())
    masters = [p.detach().clone() for p in model.parameters()]
    optimizer = torch.optim.SGD(masters, lr=0.1)
    for step in range(5):
        model.zero_grad()
        with perturbed(r, model):
            loss(model(r.batch(step))).backward()
        for master, p in zip(masters, model.parameters(), strict=True):
            master.grad = p.grad
        optimizer.step()
        for master, p in zip(masters, model.parameters(), strict=True):
            p.data.copy_(master)
    r.assert_same_bits(masters)


@on_ranks(2)
def test_a_dispatch_mode_does_not_see_the_check(r):
    seen = set()

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func)
            return func(*args, **(kwargs or {}))

    model, x = r.wrap(linear()), r.batch(0)
    with Noting():
        model(x).sum().backward()
    assert torch.ops.aten.addmm.default in seen
    assert torch.ops.aten.clone.default not in seen
