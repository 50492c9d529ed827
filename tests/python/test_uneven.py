"""Ranks with different amounts of data."""

import contextlib
import copy

import pytest
import torch
from ranks import D, assert_close, loss, mlp, on_ranks
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel as TorchDDP


@pytest.mark.any_device
@on_ranks(3)
def test_weights_give_the_gradient_of_the_whole_batch(r):
    model, twin = r.pair(mlp(), weighted=True)
    batches = [torch.randn(size, D) for size in (1, 0, 6)]
    if len(batches[r.rank]):
        model.set_weight(len(batches[r.rank]))
        loss(model(batches[r.rank])).backward()
    else:
        model.take_part()
    loss(twin(torch.cat(batches))).backward()
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        assert_close(p.grad, q.grad, 1e-5)
    assert model.report().total_weight == 7
    r.step(model, twin, 1)  # the weight is 1 again


@on_ranks(2)
def test_taking_part_can_bring_what_was_accumulated(r):
    model, twin = r.pair(mlp())
    with model.no_sync() if r.rank else contextlib.nullcontext():
        loss(model(r.batch(0))).backward()
    if r.rank:
        model.take_part(weight=1)
    loss(twin(r.batch(0))).backward()
    r.assert_reduced(model, twin)

    model.take_part()
    assert model.report().outcome == "no_weight"
    assert all(p.grad is None for p in model.parameters())


@on_ranks(2)
def test_a_rank_can_take_part_in_inference_mode_and_train_afterwards(r):
    model, twin = r.pair(mlp())
    if r.rank:
        with torch.inference_mode():
            model.take_part()
    else:
        loss(model(r.batch(0))).backward()
    model.zero_grad(set_to_none=False)
    r.step(model, twin, 1)


@pytest.mark.any_accelerator
@on_ranks(2)
def test_a_rank_that_has_joined_ends_with_the_state_of_one_with_data(r):
    net = mlp()
    net.register_buffer("steps", torch.zeros(1))
    model, twin = r.pair(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    with model.join(divide_by_initial_world_size=False):
        for step in range(1 + 2 * r.rank):
            twin.load_state_dict(net.state_dict())
            net.steps += 1
            for one in (model, twin):
                one.zero_grad()
                loss(one(r.batch(step))).backward()
            optimizer.step()
    r.assert_same_bits(list(net.state_dict().values()))
    assert net.steps.item() == 3
    for p, q in zip(net.parameters(), twin.parameters(), strict=True):
        assert r.rank == 0 or torch.allclose(p, q - 0.1 * q.grad, atol=1e-6)


@on_ranks(2)
def test_a_rank_that_joins_does_not_bring_the_gradients_that_it_has_left(r):
    net = nn.Sequential(nn.Embedding(4, D, sparse=True), mlp())
    model, twin = r.pair(net)
    rows = torch.tensor([r.rank])
    with model.join():
        with model.no_sync() if r.rank == 0 else contextlib.nullcontext():
            loss(model(rows)).backward()
        means = [p.grad.to_dense().clone() for p in net.parameters()]
    if r.rank == 1:
        loss(twin(rows)).backward()
        for mean, q in zip(means, twin.parameters(), strict=True):
            assert_close(mean, q.grad.to_dense() / 2, 1e-5)


@pytest.mark.parametrize("by_initial_size", [True, False])
@pytest.mark.parametrize("generic", [False, True])
@on_ranks(3)
def test_join_ends_with_the_model_that_ddp_ends_with(r, by_initial_size, generic):
    def run(wrap):
        net = copy.deepcopy(original)
        model, optimizer = wrap(net), torch.optim.SGD(net.parameters(), lr=0.1)
        how = {"divide_by_initial_world_size": by_initial_size}
        for epoch in range(2):
            with Join([model], **how) if generic else model.join(**how):
                for step in range([1, 4, 2][(r.rank + epoch) % 3]):
                    optimizer.zero_grad()
                    with model.no_sync():
                        loss(model(r.batch(step + 20))).backward()
                    loss(model(r.batch(step))).backward()
                    optimizer.step()
        return list(net.parameters())

    original = mlp()
    ours = run(r.wrap)
    r.assert_same_bits(ours)
    for got, want in zip(ours, run(TorchDDP), strict=True):
        assert_close(got, want, 1e-5)


@on_ranks(2)
def test_buffers_and_sparse_gradients_go_on_when_rank_zero_has_joined(r):
    net = nn.Sequential(nn.Embedding(9, D, sparse=True), nn.BatchNorm1d(D))
    model = r.wrap(net)
    with model.join():
        for _ in range(3 * r.rank):
            model.zero_grad()
            model(torch.tensor([1, 2, 3])).pow(3).sum().backward()
            assert model.report().joined == [0]
            assert net[0].weight.grad.indices().tolist() == [[1, 2, 3]]
    assert net[1].num_batches_tracked == 3
    r.assert_same_bits(list(net.buffers()))


@on_ranks(2)
def test_join_can_throw_on_every_rank_when_one_runs_out(r):
    model = r.wrap(mlp())
    with (
        pytest.raises(RuntimeError, match="exhausted"),
        model.join(throw_on_early_termination=True),
    ):
        for step in range(1 + 2 * r.rank):
            loss(model(r.batch(step))).backward()
    assert model.report().step == 0
