"""Passes that go around the wrapper, and optimizer steps on gradients that came from no step."""

import copy
import warnings

import gradsync
import pytest
import torch
import torch.distributed as dist
from ranks import D, assert_close, loss, mlp, on_ranks
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleInterleavedZeroBubble


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.1)


def assert_same_parameters(module, twin):
    for p, q in zip(module.parameters(), twin.parameters(), strict=True):
        assert_close(p, q, 1e-5)


@pytest.mark.any_device
@on_ranks(2)
def test_a_pass_through_the_bare_module_in_eval_mode_is_local(r):
    model, twin = r.pair(mlp(), deadline=20)
    optimizers = sgd(model), sgd(twin)
    for step in range(3):
        r.step(model, twin, step)
        for optimizer in optimizers:
            optimizer.step()
        if r.rank == 0:
            model(r.batch(8))  # a forward that gets no backward
            for net in (model.module, twin):
                net.zero_grad()
                loss(net.eval()(r.batch(9))).backward()
                net.train()
            assert_close(model.module[0].weight.grad, twin[0].weight.grad, 1e-6)
        r.barrier()
    assert model.report().step == 2


@on_ranks(2)
def test_a_training_pass_through_the_bare_module_warns_once(r):
    for choice, count in [(None, 1), (True, 0)]:
        model, twin = r.pair(mlp(), sync_bare_module=choice)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            value = loss(model(r.batch(0)))
            value.backward(retain_graph=True)
            value.backward()
            with model.no_sync():
                loss(model.module(r.batch(0))).backward()
            assert not caught
            for step in range(2):
                r.step(model.module, twin, step)
        assert len(caught) == count
        for warning in caught:
            assert "no_sync()" in str(warning.message)
            assert "sync_bare_module=False" in str(warning.message)


@pytest.mark.parametrize("remedy", ["argument", "no_sync"])
@on_ranks(2)
def test_an_inner_loop_is_local_and_may_differ_by_rank(r, remedy):
    model, twin = r.pair(mlp(), sync_bare_module=False if remedy == "argument" else None)
    for step in range(4):
        for one, net in ((model, model.module), (twin, twin)):
            saved = copy.deepcopy(net.state_dict())
            model.require_backward_grad_sync = remedy == "argument"
            for k in range(2 * ((step + r.rank) % 2)):
                net.zero_grad()
                loss(net(r.batch(10 + k))).backward()
                sgd(net).step()
            model.require_backward_grad_sync = True
            net.zero_grad()
            loss(one(r.batch(step))).backward()  # at the adapted weights
            net.load_state_dict(saved)
        r.assert_reduced(model, twin)
        sgd(model).step()
        sgd(twin).step()
    assert_same_parameters(model, twin)


@on_ranks(2)
def test_a_loop_that_only_bypasses_the_wrapper_is_caught_unless_it_averages(r):
    for averages in (True, False):
        net = nn.Linear(D, 2)
        model, optimizer, error = r.wrap(net, sync_bare_module=False), sgd(net), None
        for step in range(100):
            optimizer.zero_grad()
            loss(net(r.batch(step))).backward()
            try:
                optimizer.step()
            except gradsync.DriftError as caught:
                error = caught
            for p in net.parameters() if averages and step % 10 == 0 else ():
                dist.all_reduce(p.data.div_(2))
            r.barrier()
        assert model.report() is None
        assert error is None if averages else error.parameters == ["bias"]


def assign(net, value):
    for p, g in zip(net.parameters(), torch.autograd.grad(value, [*net.parameters()]), strict=True):
        p.grad = g


SOURCES = {
    "autograd.grad": lambda model, x: assign(model, loss(model(x))),
    "eval": lambda model, x: loss(model.module.eval()(x)).backward(),
}


@pytest.mark.any_device
@pytest.mark.parametrize("source", SOURCES)
@on_ranks(2)
def test_an_optimizer_step_on_unsynchronised_gradients_is_right_or_refused(r, source):
    model, twin = r.pair(mlp())
    optimizer = sgd(model)
    for step in range(4):
        for one in (model, twin):
            one.zero_grad()
        SOURCES[source](model, r.batch(step))
        loss(twin(r.batch(step))).backward()
        means = r.means([q.grad for q in twin.parameters()])
        for p, q, mean in zip(model.parameters(), twin.parameters(), means, strict=True):
            q.grad.copy_(mean)
            if step == 3:
                p.grad.copy_(mean)  # the user has synchronised them
        optimizer.step()
        sgd(twin).step()
    assert_same_parameters(model, twin)

    model.zero_grad()
    SOURCES[source](model, r.batch(9))
    nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=False)
    with pytest.raises(gradsync.UsageError, match=r"never synchronised.*take_part"):
        optimizer.step()
    assert_same_parameters(model, twin)


@on_ranks(2)
def test_one_rank_may_make_its_optimizer_allocate_state_but_not_update_alone(r):
    model, twin = r.pair(mlp(), deadline=20)
    optimizer = sgd(model)
    if r.rank == 0:
        for p in model.parameters():
            p.grad = torch.zeros_like(p)
        optimizer.step()
    r.barrier()
    r.step(model, twin, 0)
    optimizer.step()
    with pytest.raises(gradsync.MismatchError, match="never synchronised"):
        SOURCES["eval"](model, r.batch(1)) if r.rank == 0 else loss(model(r.batch(1))).backward()
        optimizer.step()


@on_ranks(4)
def test_a_zero_bubble_schedule_has_the_mean_before_clipping(r):
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "pp"))
    position, replica = mesh["pp"].get_local_rank(), mesh["dp"].get_local_rank()
    twin = nn.Sequential(*(mlp() for _ in range(4)))
    parts = {
        k: r.wrap(copy.deepcopy(twin[k]), process_group=mesh["dp"].get_group())
        for k in (position, position + 2)
    }
    stages = [
        PipelineStage(
            part,
            k,
            4,
            torch.device("cpu"),
            group=mesh["pp"].get_group(),
            input_args=torch.zeros(2, D, requires_grad=k > 0),
            output_args=torch.zeros(2, D, requires_grad=True),
        )
        for k, part in parts.items()
    ]
    schedule = ScheduleInterleavedZeroBubble(stages, 4, loss_fn=nn.functional.mse_loss)
    for _ in range(2):
        x, y = torch.randn(2, 2, 8, D)
        for one in (twin, *parts.values()):
            one.zero_grad()
        schedule.step(x[replica]) if position == 0 else schedule.step(target=y[replica])
        nn.functional.mse_loss(twin(x), y).backward()
        for k, part in parts.items():
            for p, q in zip(part.parameters(), twin[k].parameters(), strict=True):
                assert_close(p.grad, q.grad, 1e-4)


@pytest.mark.parametrize("source", ["autograd.grad", "bare module"])
@on_ranks(2)
def test_local_gradients_that_a_closure_computes_are_synchronised(r, source):
    model, twin = r.pair(mlp().eval())
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    def closure():
        optimizer.zero_grad()
        if source == "bare module":
            loss(model.module(r.batch(step))).backward()
            return
        gradients = torch.autograd.grad(loss(model(r.batch(step))), list(model.parameters()))
        for p, gradient in zip(model.parameters(), gradients, strict=True):
            p.grad = gradient

    for step in range(3):
        optimizer.step(closure) if step else optimizer.step(closure=closure)
        twin.zero_grad()
        loss(twin(r.batch(step))).backward()
        r.assert_reduced(model, twin)


@on_ranks(2)
def test_one_ranks_evaluation_never_leaves_it_waiting_in_an_optimizer(r):
    class Nested(torch.optim.SGD):
        def step(self):
            return super().step()

    model, twin = r.pair(mlp(), deadline=20)
    net, optimizer = model.module, Nested(model.parameters(), lr=0.1)
    r.step(model, twin, 0)
    if r.rank == 0:
        sgd(net)  # now the parent's step has hooks too
        means = [p.grad for p in net.parameters()]
        net.zero_grad()
        loss(net.eval()(r.batch(1))).backward()
        for p, mean in zip(net.parameters(), means, strict=True):
            p.grad = mean
    optimizer.step()
    r.assert_same_bits(list(net.parameters()))
    if r.rank == 0:
        net.zero_grad()
        loss(net(r.batch(2))).backward()
        with pytest.raises(gradsync.UsageError, match="test-time adaptation"):
            sgd(net).step()
    r.barrier()


@on_ranks(2)
def test_gradients_that_the_loop_has_reduced_to_their_owners_are_not_divided_again(r):
    model = r.wrap(mlp())
    own = list(model.parameters())[r.rank :: 2]
    for p in own:
        p.grad = torch.ones_like(p)
    with pytest.raises(gradsync.UsageError, match="different parameters on each rank"):
        torch.optim.SGD(own, lr=0.1).step()


@pytest.mark.parametrize("source", SOURCES)
@on_ranks(2)
def test_updates_by_hand_from_local_gradients_are_caught(r, source):
    model, caught = r.wrap(nn.Linear(D, 2)), False
    for step in range(100):
        try:
            model.zero_grad()
            SOURCES[source](model, r.batch(step))
        except gradsync.DriftError:
            caught = True
        for p in () if caught else model.parameters():
            p.data -= 0.1 * p.grad
        r.barrier()
    assert caught
