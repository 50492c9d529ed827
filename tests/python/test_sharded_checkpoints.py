"""A sharded optimizer's state in PyTorch's formats. test_sharded_programs.py changes the ranks."""

import copy
import io

import gradsync
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gradsync.torch import DistributedDataParallel, ShardedOptimizer
from ranks import D, Net, linear, loss, mlp, on_ranks
from sharding import (
    Pair,
    assert_same_state,
    consolidated,
    load_shards,
    save_shards,
    small_shards,  # noqa: F401
)
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)


def with_rare_layer():
    def forward(m, x, uses_rare=False):
        return m.body(m.rare(x) if uses_rare else x)

    return Net(forward, body=mlp(), rare=linear())


def renew(pair, kind, **settings):
    pair.model.zero_grad()
    pair.optimizer = ShardedOptimizer(pair.model.parameters(), kind, **settings)
    pair.stock = kind(pair.twin.parameters(), **settings)


@pytest.mark.any_device
@on_ranks(2)
def test_a_consolidated_state_loads_into_the_stock_optimizer_and_the_reverse(r):
    pair = Pair(r, with_rare_layer(), optim.AdamW, lr=0.01)
    pair.train(0, 1)
    pair.optimizer.consolidate_state_dict(to=1)
    if r.rank == 1:
        assert_same_state(pair.optimizer.state_dict(), pair.stock.state_dict())
    with pytest.raises(gradsync.UsageError, match="consolidate_state_dict"):
        torch.save(pair.optimizer.state_dict(), io.BytesIO())
    ours, theirs = consolidated(pair.optimizer), pair.stock.state_dict()
    unbroken = copy.deepcopy(theirs)
    renew(pair, optim.AdamW, lr=5)
    pair.optimizer.load_state_dict(theirs)
    pair.stock.load_state_dict(ours)
    pair.backward(2, True)
    pair.step()
    assert_same_state(theirs, unbroken, 0)  # loading has copied it
    steps = [int(state["step"]) for state in consolidated(pair.optimizer)["state"].values()]
    assert steps == [3] * 6 + [1] * 2


@on_ranks(2)
def test_a_distributed_checkpoint_resumes_exactly_and_suits_the_stock_optimizer(r, tmp_path):
    for kind in (optim.NAdam, optim.Adagrad, optim.Adafactor):
        pair, folder = Pair(r, with_rare_layer(), kind), tmp_path / kind.__name__
        pair.train(0, 1)
        before, stock = consolidated(pair.optimizer), pair.stock
        state = get_optimizer_state_dict(pair.model, pair.optimizer)
        if kind is optim.NAdam:
            dcp.async_save(state, checkpoint_id=folder, process_group=r.oracle).result()
        else:
            options = StateDictOptions(cpu_offload=True)
            state = get_optimizer_state_dict(pair.model, pair.optimizer, options=options)
            save_shards(state, folder, r.oracle)
        renew(pair, kind)
        sides = [(pair.model, pair.optimizer), (copy.deepcopy(pair.twin), None)]
        sides[1] = sides[1][0], kind(sides[1][0].parameters())
        for model, optimizer in sides:
            state = load_shards(get_optimizer_state_dict(model, optimizer), folder, r.oracle)
            set_optimizer_state_dict(model, optimizer, state)
        loaded = sides[1][1].state_dict()
        assert [int(loaded["state"].pop(index)["step"]) for index in (6, 7)] == [0, 0]
        before["state"] = {index: before["state"][index] for index in range(6)}
        assert_same_state(loaded, before, 0)
        assert_same_state(consolidated(pair.optimizer), before, 0)
        pair.stock = stock
        pair.backward(2, True)
        pair.step()


@on_ranks(2)
def test_the_manuals_loop_saves_in_both_forms(r, tmp_path):
    module, batches, folder = mlp(), [r.batch(0), r.batch(1)], tmp_path
    model = DistributedDataParallel(module)
    optimizer = ShardedOptimizer(model.parameters(), optim.AdamW, shard_gradients=True, lr=1e-3)
    for x in batches:
        optimizer.zero_grad()
        loss(model(x)).backward()
        optimizer.clip_grad_norm_(1.0)
        optimizer.step()

    optimizer.consolidate_state_dict(to=0)
    if dist.get_rank() == 0:
        torch.save(optimizer.state_dict(), folder / "optimizer.pt")

    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder / "shards")

    state = get_optimizer_state_dict(model, optimizer)
    dcp.load(state, checkpoint_id=folder / "shards")
    set_optimizer_state_dict(model, optimizer, state)
    assert_same_state(consolidated(optimizer), torch.load(folder / "optimizer.pt"), 0)


@on_ranks(2)
def test_a_flattened_state_loads_into_a_new_optimizer(r):
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    pair = Pair(r, mlp(), optim.Adam)
    pair.train(0)
    state = get_optimizer_state_dict(pair.model, pair.optimizer, options=options)
    pair.optimizer = ShardedOptimizer(pair.model.parameters(), optim.Adam)
    set_optimizer_state_dict(pair.model, pair.optimizer, state, options=options)
    pair.train(1)


@on_ranks(2)
def test_a_checkpoint_of_another_model_names_the_parameter_and_changes_nothing(r):
    def state_of(module, kind=optim.Adam):
        optimizer = kind(module.named_parameters(), lr=9)
        module(r.batch(0)).sum().backward()
        optimizer.step()
        return optimizer.state_dict()

    pair = Pair(r, mlp(), optim.Adam, groups=nn.Module.named_parameters)
    pair.train(0)
    wider, renamed = mlp(), nn.Sequential(linear(), linear(), linear())
    wider[4] = nn.Linear(D, D + 1)
    others = {
        r"'4.weight'.*\[9, 8\], not \[8, 8\]": state_of(wider),
        "'2.weight'.*it has '1.weight'": state_of(renamed),
        "'4.weight'.*has 4 parameters": state_of(mlp()[:3]),
        "'0.weight'.*another optimizer": state_of(mlp(), optim.RMSprop),
        "'state' and 'param_groups'": mlp().state_dict(),
    }
    for words, state in others.items():
        with pytest.raises(gradsync.UsageError, match=words):
            pair.optimizer.load_state_dict(state)
    pair.train(1)
    state = pair.optimizer.state_dict()
    state["param_groups"][0]["param_names"] = ["other"] * 6
    with pytest.raises(gradsync.UsageError, match="may have overwritten"):
        pair.optimizer.load_state_dict(state)
    with pytest.raises(gradsync.UsageError, match="Nothing was loaded"):
        pair.optimizer.load_state_dict(copy.deepcopy(state))
    state = pair.stock.state_dict()
    (group,) = state["param_groups"]
    group["param_names"] = [f"_orig_mod.module.{name}" for name in group["param_names"]]
    pair.optimizer.load_state_dict(state)
    pair.train(2)
