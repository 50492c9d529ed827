"""Checks a state dict of either form, and cuts this rank's shards out of it."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch

from gradsync.errors import UsageError
from gradsync.torch._sharded.blanks import UPDATED, Blanks, Form, is_blank
from gradsync.torch._sharded.inner import Group, Inner, States, settings_of
from gradsync.torch._sharded.saving import MASTER
from gradsync.torch._sharded.shard import Shard
from gradsync.torch._sharded.state_shard import StateShard

Groups = Sequence[tuple[Group, Sequence[Shard]]]

_OVERWRITTEN = (
    "It shares this optimizer's memory, so torch.distributed.checkpoint may have overwritten the "
    "state already. Load into a copy.deepcopy of state_dict() to prevent that."
)


def load(saved: Any, groups: Groups, live: States, inner: Inner, blanks: Blanks) -> None:
    try:
        states = _own_states(saved, groups, blanks)
    except UsageError as error:
        outcome = _OVERWRITTEN if _shares_memory(saved, live) else "Nothing was loaded."
        raise UsageError(f"{error} {outcome}", parameters=error.parameters) from None
    masters = {shard: state.pop(MASTER, None) for shard, state in states.items()}
    pairs = zip(saved["param_groups"], groups, strict=True)
    theirs = [(group, shards) for group, (_, shards) in pairs]
    settings, states = inner.load(theirs, {shard: s for shard, s in states.items() if s})
    updated = {
        shard
        for group, shards in theirs
        for key, shard in zip(group["params"], shards, strict=True)
        if saved["state"].get(key)
    }
    for (group, shards), loaded in zip(groups, settings, strict=True):
        for key in settings_of(group).keys() - loaded.keys():
            del group[key]
        group.update(loaded)
        for shard in shards:
            live[shard.parameter] = states.get(shard, {})
            shard.restart(masters.get(shard), shard in updated)


def _shares_memory(saved: Any, live: States) -> bool:
    own = set(map(id, torch.utils._pytree.tree_leaves(list(live.values()))))
    leaves = torch.utils._pytree.tree_leaves(saved)
    tensors = (leaf.local if isinstance(leaf, StateShard) else leaf for leaf in leaves)
    return any(torch.is_tensor(tensor) and id(tensor) in own for tensor in tensors)


def _own_states(saved: Any, groups: Groups, blanks: Blanks) -> dict[Shard, dict[str, Any]]:
    """Copies, with `MASTER` if it was saved. It changes nothing, and does not communicate."""
    if not (isinstance(saved, Mapping) and {"state", "param_groups"} <= saved.keys()):
        raise UsageError("an optimizer's state dict must have 'state' and 'param_groups'.")
    _require_same_groups(saved["param_groups"], groups)
    states = {}
    for theirs, (ours, shards) in zip(saved["param_groups"], groups, strict=True):
        for key, shard in zip(theirs["params"], shards, strict=True):
            # torch.distributed.checkpoint loads what is no tensor under the number's text.
            entry = {**saved["state"].get(key, {}), **saved["state"].get(str(key), {})}
            if not entry or shard.obstacle is not None:
                continue
            forms = blanks.forms({**ours, **theirs}, shard)
            _require_forms(shard, entry, forms)
            if shard.is_held:
                own = {k: _own(shard, k, value, forms.get(k)) for k, value in entry.items()}
                if not is_blank(own):
                    states[shard] = {k: value for k, value in own.items() if k != UPDATED}
    return states


def _refuse(shard: Shard, what: str) -> NoReturn:
    raise UsageError(
        f"the checkpoint does not fit {shard.name!r}: {what}.", parameters=[shard.name]
    )


def _bare(name: str) -> list[str]:
    """Without what a wrapper or `torch.compile` adds."""
    return [word for word in name.split(".") if word not in ("module", "_orig_mod")]


def _require_same_groups(saved: Sequence[Mapping[str, Any]], groups: Groups) -> None:
    for number, (theirs, (ours, shards)) in enumerate(zip(saved, groups, strict=False)):
        names = zip(
            theirs.get("param_names", ()), ours.get("param_names", ()), shards, strict=False
        )
        for other, name, shard in names:
            if _bare(other) != _bare(name):
                _refuse(shard, f"it has {other!r} in that place")
        count = len(theirs["params"])
        if count != len(shards):
            what = f"its group {number} has {count} parameters, and the optimizer's {len(shards)}"
            if not shards:
                raise UsageError(f"the checkpoint does not fit: {what}.")
            _refuse(shards[min(count, len(shards) - 1)], what)
    if len(saved) != len(groups):
        what = f"it has {len(saved)} parameter groups, and the optimizer {len(groups)}"
        everyone = [shard for _, shards in groups for shard in shards]
        beyond = [shard for _, shards in groups[len(saved) :] for shard in shards]
        _refuse(beyond[0] if beyond else everyone[-1], what)


def _require_forms(shard: Shard, entry: Mapping[str, Any], forms: Mapping[str, Any]) -> None:
    shapes = {key: form.shape for key, form in forms.items() if isinstance(form, Form)}
    for key, shape in {**shapes, MASTER: shard.parameter.shape}.items():
        value = entry.get(key)
        if key != MASTER and key not in entry:
            _refuse(shard, f"it has no {key!r}, so it is of another optimizer")
        if torch.is_tensor(value) and value.shape != shape and key != "step":
            _refuse(shard, f"its {key!r} has the shape {list(value.shape)}, not {list(shape)}")


def _own(shard: Shard, key: str, value: Any, form: Any) -> Any:
    if not torch.is_tensor(value):
        return copy.deepcopy(value)
    whole, own = shard.parameter.shape, shard.own
    per_element = form.per_element if isinstance(form, Form) else value.shape == whole
    if isinstance(value, StateShard):
        offsets = None if shard.split is None else shard.split.offsets(len(whole), shard.rank)
        if value.local is None or (list(value.offsets), value.local.shape) != (offsets, own.shape):
            value.refuse("a rank that owns other parts")
        value = value.local
    elif torch._C._dispatch_keys(value).has(torch._C.DispatchKey.Python):
        _refuse(shard, f"its {key!r} is a {type(value).__name__}, and not a plain tensor")
    elif per_element:
        value = shard.of(value)
    if not per_element or value.is_sparse:
        return value.detach().clone()
    return torch.empty_like(own, dtype=value.dtype).copy_(value)
