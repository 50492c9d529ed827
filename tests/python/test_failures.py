"""Passes that throw, ranks that slip apart, and ranks that are lost."""

import contextlib
import os
import signal
import threading
import time

import gradsync
import pytest
import torch
from ranks import BoomError, Net, assert_close, boom, linear, loss, mlp, on_ranks, reentrant

BOTH_BACKENDS = pytest.mark.parametrize("shared_memory", [True, False])


def throwing_net():
    def forward(m, x, where=None):
        x = m.a(x)
        x = reentrant(lambda y: m.c(boom(m.b(y)) if where == "inner" else m.b(y)), x)
        x = m.d(boom(x) if where == "middle" else x)
        return boom(x) if where == "first" else x

    return Net(forward, a=linear(), b=linear(), c=linear(), d=linear())


@pytest.mark.any_device
@pytest.mark.parametrize("where", ["first", "middle", "inner"])
@on_ranks(2)
def test_a_backward_that_throws_abandons_its_step_on_every_rank(r, where):
    model, twin = r.pair(throwing_net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(6):
        if step in (0, 3):
            optimizer.zero_grad()
            if r.rank == 1:
                with pytest.raises(BoomError):
                    loss(model(r.batch(step), where)).backward()
            else:
                loss(model(r.batch(step))).backward()
                optimizer.step()  # which the other rank skips
            assert all(p.grad is None for p in model.parameters())
            assert (model.report().outcome, model.report().abandoned_by) == ("abandoned", [1])
        else:
            r.step(model, twin, step)
            optimizer.step()
            twin.load_state_dict(model.module.state_dict())


@on_ranks(2)
def test_peers_do_not_wait_for_the_next_call_of_a_rank_that_threw(r):
    model, twin = r.pair(throwing_net())
    with contextlib.suppress(BoomError):
        loss(model.module(r.batch(0), "middle" if r.rank else None)).backward()
    r.barrier()
    loss(model.module(r.batch(1))).backward()
    loss(twin(r.batch(1))).backward()
    r.assert_reduced(model, twin)


@pytest.mark.any_device
@on_ranks(2)
def test_a_backward_that_throws_between_two_wrappers_abandons_the_step_of_both(r):
    pairs = [r.pair(mlp(), deadline=20) for _ in "ab"]
    (second, _), (first, _) = pairs
    with pytest.raises(BoomError) if r.rank else contextlib.nullcontext():
        between = first(r.batch(0))
        loss(second(boom(between) if r.rank else between)).backward()
    for model, _ in pairs:
        assert (model.report().step, model.report().abandoned_by) == (0, [1])
    for model, twin in pairs:
        r.step(model, twin, 1)


@on_ranks(2)
def test_a_backward_that_throws_before_it_reaches_a_wrapper_is_no_step(r):
    model, twin = r.pair(mlp())
    r.step(model, twin, 0)
    with contextlib.suppress(BoomError):
        output = model(r.batch(0))
        loss(boom(output) if r.rank else output).backward()
    if r.rank:
        assert model.report().step == 0
        model.abandon()
    assert model.report().abandoned_by == [1]
    r.step(model, twin, 1)


@pytest.mark.parametrize("clearing", ["not", "to none", "to zero"])
@on_ranks(2)
def test_a_micro_batch_that_throws_spoils_its_step_unless_gradients_are_cleared(r, clearing):
    model, twin = r.pair(throwing_net())
    if r.rank == 1:
        with pytest.raises(BoomError), model.no_sync():
            loss(model(r.batch(0), "middle")).backward()
        if clearing != "not":
            model.zero_grad(set_to_none=clearing == "to none")
    for one in (model, twin):
        with model.no_sync():
            loss(one(r.batch(1))).backward()
        loss(one(r.batch(2))).backward()
    if clearing == "not":
        assert model.report().abandoned_by == [1]
        twin.zero_grad()
    r.assert_reduced(model, twin)
    r.step(model, twin, 3)


@on_ranks(2)
def test_abandon_stands_in_for_backward(r):
    model, twin = r.pair(mlp())
    value = loss(model(r.batch(0)))
    model.abandon() if r.rank == 0 else value.backward()
    assert model.report().abandoned_by == [0]
    assert all(p.grad is None for p in model.parameters())
    r.step(model, twin, 1)


@pytest.mark.parametrize("update", ["optimizer", "by hand", "through data"])
@on_ranks(2)
def test_an_extra_backward_on_one_rank_is_an_error_and_not_a_drift(r, update):
    net = mlp()
    model, optimizer = r.wrap(net), torch.optim.SGD(net.parameters(), lr=0.1)
    updates = 0
    with pytest.raises(gradsync.MismatchError, match="different numbers of backward passes"):
        for step in range(5):
            model.zero_grad()
            for _ in range(2 if (step, r.rank) == (2, 0) else 1):
                loss(model(r.batch(step))).backward()
            if update == "optimizer":
                optimizer.step()
            with torch.no_grad():
                for p in net.parameters() if update != "optimizer" else []:
                    (p.data if update == "through data" else p).sub_(0.1 * p.grad)
            updates += 1
    assert updates == 2 + r.rank


@on_ranks(2)
def test_a_missing_backward_on_one_rank_is_an_error_and_not_a_drift(r):
    for slip_at, accumulates in [(0, True), (2, True), (2, False)]:
        model = r.wrap(mlp())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        with pytest.raises(gradsync.MismatchError, match="different numbers of backward passes"):
            for step in range(5 + r.rank):
                slips = (step, r.rank) == (slip_at, 1)
                optimizer.zero_grad(set_to_none=False)
                with model.no_sync() if slips else contextlib.nullcontext():
                    value = loss(model(r.batch(step)))
                if accumulates or not slips:
                    value.backward()
                optimizer.step()
        assert step == slip_at + (r.rank + 1 if accumulates else 0)  # a local update may be undone


@on_ranks(2)
def test_ranks_may_differ_in_what_they_do_around_one_update(r):
    model, twin = r.pair(mlp())

    def update(one, step, no_sync, reduce):
        # Rank 1 has an optimizer for each parameter, and rank 0 one for all.
        groups = [[p] for p in one.parameters()] if r.rank else [one.parameters()]
        optimizers = [torch.optim.SGD(group, lr=0.1) for group in groups]
        one.zero_grad()
        if r.rank:
            one(r.batch(0))
            optimizers[0].step()  # with no gradients
            with no_sync():
                loss(one(r.batch(9))).backward()
        optimizers[0].step(lambda: (loss(one(r.batch(step))).backward(), reduce()))
        if r.rank:
            one(r.batch(0))
        for optimizer in optimizers[1:]:
            optimizer.step()

    for step in range(4):
        update(model, step, model.no_sync, lambda: None)
        update(twin, step, contextlib.nullcontext, lambda: r.assert_reduced(model, twin))
        for p, q in zip(model.parameters(), twin.parameters(), strict=True):
            assert_close(p, q, 1e-5)
    r.assert_same_bits(list(model.parameters()))


@on_ranks(2)
def test_an_optimizer_that_steps_inside_backward_is_refused(r):
    net = mlp()
    model, optimizer = r.wrap(net), torch.optim.SGD([net[2].bias], lr=0.1)
    net[2].bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    with pytest.raises(gradsync.UsageError, match="must wait until backward has returned"):
        loss(model(r.batch(0))).backward()


def two_steps(r, **options):
    model = r.wrap(mlp(), **options)
    for step in range(2):
        loss(model(r.batch(step))).backward()
    r.barrier()
    return model


@BOTH_BACKENDS
@on_ranks(3, lost=[1])
def test_a_stopped_rank_is_named_at_the_deadline(r, shared_memory):
    model = two_steps(r, deadline=4, shared_memory=shared_memory)
    if r.rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    with pytest.raises(gradsync.DeadlineError, match=r"step 2.*rank 1 \(of 3\)") as caught:
        loss(model(r.batch(0))).backward()
    assert (caught.value.step, caught.value.ranks) == (2, [1])
    assert all(p.grad is None for p in model.parameters())
    with pytest.raises(gradsync.DeadlineError):
        loss(model(r.batch(0))).backward()


@on_ranks(3, lost=[1])
def test_over_gloo_a_killed_rank_is_named_long_before_the_deadline(r):
    model = two_steps(r, deadline=3600, shared_memory=False)
    if r.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(gradsync.PeerError) as caught:
        loss(model(r.batch(0))).backward()
    assert 1 in caught.value.ranks


@on_ranks(2)
def test_a_rank_that_never_wraps_is_named_and_the_store_can_be_used_again(r):
    net = mlp()
    if r.rank == 0:
        with pytest.raises(gradsync.DeadlineError, match=r"rank 1 \(of 2\)"):
            r.wrap(net, deadline=0.3)
    r.barrier()
    r.step(*r.pair(net, deadline=10), 0)  # as after a restart under torchrun


def press_ctrl_c_when(ready):
    def press():
        ready.wait()
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press, daemon=True).start()


@BOTH_BACKENDS
@on_ranks(2)
def test_ctrl_c_interrupts_a_wait_and_peers_are_told(r, shared_memory):
    model = two_steps(r, shared_memory=shared_memory)
    value = loss(model(r.batch(0)))
    if r.rank == 0:
        waiting = threading.Event()
        model.module[0].weight.register_hook(lambda _: waiting.set())
        press_ctrl_c_when(waiting)
        with pytest.raises(KeyboardInterrupt):
            value.backward()
    r.barrier()
    if r.rank == 1:
        with pytest.raises(gradsync.PeerError, match="rank 0"):
            value.backward()


@on_ranks(2)
def test_ctrl_c_reaches_a_wait_on_another_thread(r):
    """With CUDA, backward ends on a thread of autograd's, where Python handles no signals."""
    model, ended = two_steps(r), []
    if r.rank == 0:

        def backward():
            with pytest.raises(gradsync.AbortedError, match="interrupted"):
                loss(model(r.batch(0))).backward()
            ended.append(True)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=backward, daemon=True).start()
        while not ended:
            with pytest.raises(KeyboardInterrupt):
                time.sleep(0.3)
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(60)
    r.barrier()
