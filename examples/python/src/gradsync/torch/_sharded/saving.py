"""The two forms of a sharded optimizer's saved state: this rank's shards, and the whole."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from gradsync.errors import UsageError
from gradsync.torch._sharded.blanks import UPDATED, Blanks, Form
from gradsync.torch._sharded.inner import Group
from gradsync.torch._sharded.peers import Peers
from gradsync.torch._sharded.shard import Shard
from gradsync.torch._sharded.split import Split
from gradsync.torch._sharded.state_shard import StateShard

MASTER = "master"


def sharded_entry(
    group: Group, shard: Shard, state: dict[str, Any], blanks: Blanks
) -> dict[str, Any]:
    """It shares the live state's memory, as a stock optimizer's does."""
    whole, name = shard.parameter.shape, shard.name
    if not shard.is_held:
        forms = {k: f for k, f in blanks.forms(group, shard).items() if isinstance(f, Form)}
        entry = {key: StateShard.of(name, f.shape, f.empty, None) for key, f in forms.items()}
        if shard.has_master:
            entry[MASTER] = StateShard.of(name, whole, shard.tensor, None)
        return entry
    entry = _with_master(shard, state or blanks.make(group, shard))
    for key, value in entry.items():
        if shard.split is not None and _is_split(shard, key, value):
            offsets = shard.split.offsets(len(whole), shard.rank)
            entry[key] = StateShard.of(name, whole, value, value, offsets)
        elif torch.is_tensor(value) and value.is_sparse:
            entry[key] = value.to_dense()
    return entry | ({UPDATED: bool(state)} if blanks.needs_mark(group, shard) else {})


@functools.cache
def prepare_flattened_loads() -> None:
    """With `flatten_optimizer_state_dict`, PyTorch loads only the keys that `optimizer.state` has.
    That lacks the masters and all that has not been updated yet, and there is no hook for them."""
    from torch.distributed.checkpoint import state_dict

    unflatten = state_dict._unflatten_optim_state_dict

    @functools.wraps(unflatten)
    def with_saved_keys(optim: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(inner := getattr(optim, "optimizer", optim), "_showing_saved_state"):
            return unflatten(optim, *args, **kwargs)
        with inner._showing_saved_state():
            return unflatten(optim, *args, **kwargs)

    state_dict._unflatten_optim_state_dict = with_saved_keys


@dataclass
class _Coming:
    """Stands for a tensor in the description that its first holder sends."""

    shape: torch.Size
    dtype: torch.dtype
    is_split: bool


def whole_entry(
    peers: Peers, shard: Shard, state: dict[str, Any], is_stateless: bool, keeps: bool
) -> dict[str, Any]:
    """Collective. If this rank `keeps` it, a copy on the CPU. One tensor travels at a time."""
    split = shard.split
    if split is None:
        return {k: v.to("cpu", copy=True) if torch.is_tensor(v) else v for k, v in state.items()}
    root = next(rank for rank in range(peers.size) if split.is_held_by(rank))
    # A state of nothing but a master suits only a class that has no state, such as plain SGD.
    has_any = shard.is_held and (state or (shard.was_updated and is_stateless))
    mine = _with_master(shard, state) if has_any else {}
    entry = dict(peers.broadcast({k: _describe(shard, k, v) for k, v in mine.items()}, root))
    for key, coming in entry.items():
        if not isinstance(coming, _Coming):
            continue
        if coming.is_split:
            whole, how = torch.empty_like(shard.parameter.detach(), dtype=coming.dtype), split
        else:
            whole = torch.empty(coming.shape, dtype=coming.dtype, device=peers.device)
            how = Split.whole(whole, root, peers.size)
        if how.is_held_by(peers.rank):
            how.shard(whole, peers.rank).copy_(mine[key])
        peers.gather([(whole, how)])
        entry[key] = whole.cpu() if keeps else None
    return entry


def _describe(shard: Shard, key: str, value: Any) -> Any:
    is_split = _is_split(shard, key, value)
    if not torch.is_tensor(value):
        return value
    if value.dim() == 0:
        return value.to("cpu", copy=True)
    return _Coming(value.shape, value.dtype, is_split)


def _with_master(shard: Shard, state: dict[str, Any]) -> dict[str, Any]:
    if not shard.has_master:
        return dict(state)
    shard.follow_parameter()
    return {**state, MASTER: shard.tensor.detach()}


def _is_split(shard: Shard, key: str, value: Any) -> bool:
    """Whether other ranks have other parts of it. Otherwise each holder has all of it."""
    if shard.split is None or shard.split.dim is None:
        return False
    if torch.is_tensor(value) and value.shape == shard.own.shape:
        return True
    if any(torch.is_tensor(v) and v.numel() > 1 for v in torch.utils._pytree.tree_leaves(value)):
        raise UsageError(
            f"the state {key!r} of {shard.name!r} is neither one number nor one for each element, "
            "so its shards cannot be put together. Pass sharding='per_tensor'.",
            parameters=[shard.name],
        )
    return False
