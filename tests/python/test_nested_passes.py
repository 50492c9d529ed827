"""Backward passes inside, beside and out of step with one another."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from ranks import assert_close, loss, mlp, on_ranks


def no_sync(one, on=True):
    return one.no_sync() if on and hasattr(one, "no_sync") else contextlib.nullcontext()


@pytest.mark.any_device
@on_ranks(2)
def test_a_pass_is_a_step_if_any_pass_inside_it_synchronises(r):
    model, twin = r.pair(mlp())

    def replay(one, flags):
        batches = [r.batch(seed) for seed in range(len(flags))]

        def hook(_gradient):
            for x, quiet in zip(batches, flags, strict=True):
                with torch.enable_grad(), no_sync(one, quiet):
                    loss(one(x)).backward()

        stub = torch.zeros((), requires_grad=True)
        stub.register_hook(hook)
        stub.backward()

    for step, flags in enumerate([[True] * (1 + r.rank) + [False], [False, True], [False] * 2]):
        for one in (model, twin):
            one.zero_grad()
            replay(one, [True] * (1 + r.rank))
            replay(one, flags)
        r.assert_reduced(model, twin)
        assert model.report().step == step


@on_ranks(2)
def test_forwards_under_no_sync_may_all_come_before_their_backward_passes(r):
    model, twin = r.pair(mlp())
    for one in (model, twin):
        with no_sync(one):
            losses = [loss(one(r.batch(seed))) for seed in range(2 + r.rank)]
        for value in losses:
            value.backward()
    assert model.report() is None
    for one in (model, twin):
        loss(one(r.batch(9))).backward()
    r.assert_reduced(model, twin)


@pytest.mark.parametrize("quiet", [True, False])
@on_ranks(2)
def test_concurrent_passes_give_their_sum(r, quiet):
    model, twin = r.pair(mlp(), deadline=20)
    model.module[2].weight.register_post_accumulate_grad_hook(lambda _: time.sleep(0.002))
    with ThreadPoolExecutor(3) as pool:
        for step in range(10):
            for one in (model, twin):
                one.zero_grad()
                with no_sync(one, quiet):
                    losses = [loss(one(r.batch(step + k))) for k in range(3)]
                    list(pool.map(torch.Tensor.backward, losses))
                loss(one(r.batch(step))).backward()
            r.assert_reduced(model, twin)
    assert model.report().step + 1 == (10 if quiet else 40)


@on_ranks(2)
def test_two_training_threads_can_evaluate_each_others_wrapper(r):
    pairs = [r.pair(mlp(), deadline=20) for _ in "ab"]
    waiting = threading.Event()

    def train(which):
        model, (other, other_twin) = pairs[which][0], pairs[1 - which]
        if which == r.rank:  # its step waits for the peer's thread, which evaluates first
            model.module[0].weight.register_hook(lambda _: waiting.set())
        else:
            waiting.wait()
            time.sleep(0.2)
            assert_close(other(r.batch(1)), other_twin(r.batch(1)), 1e-6)
            with torch.no_grad():
                other(r.batch(1))
        loss(model(r.batch(0))).backward()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, (0, 1)))
    for model, twin in pairs:
        loss(twin(r.batch(0))).backward()
        r.assert_reduced(model, twin)
