"""The user's optimizer, on this rank's shards."""

import copy
import enum
import types
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gradsync.errors import UsageError
from gradsync.torch._sharded import kinds
from gradsync.torch._sharded.shard import Shard

Group = dict[str, Any]
States = defaultdict[torch.Tensor, Any]


def settings_of(group: Mapping[str, Any]) -> Group:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


class Inner:
    """The sharded optimizer keeps the groups and the state, and lends them for each call."""

    def __init__(self, optimizer_class: Any, arguments: dict[str, Any]) -> None:
        self.optimizer_class = optimizer_class
        self.is_pytorchs = kinds.is_pytorchs(optimizer_class)
        self._arguments = arguments
        self._attributes: dict[str, Any] = {}
        self._optimizer: Any = None
        self._has_first_state = False

    @property
    def defaults(self) -> Group:
        return dict(self._optimizer.defaults)

    @property
    def takes_loss_scale(self) -> bool:
        return bool(getattr(self._optimizer, "_step_supports_amp_scaling", False))

    def may_write_gradients(self, group: Group) -> bool:
        """Of PyTorch's classes only SGD does, and not if it first makes a copy to add the decay."""
        if self.optimizer_class is torch.optim.SGD:
            return bool(group["nesterov"]) and not group["weight_decay"]
        return not self.is_pytorchs

    def take_attributes(self, original: Mapping[str, Any]) -> None:
        """From the instance that this one replaces, for arguments that its groups do not show."""
        if self.is_pytorchs:
            return
        common = {*vars(torch.optim.Optimizer([{"params": []}], {})), "step"}  # a scheduler's
        for key in sorted(original.keys() - common):
            value = original[key]
            if all(map(_is_setting, torch.utils._pytree.tree_leaves(value))):
                self._attributes[key] = value
            elif key in vars(self._optimizer):
                name = self.optimizer_class.__name__
                raise UsageError(
                    f"{name} cannot be sharded by shard_optimizer, since it keeps {key!r} outside "
                    "its groups and state. Make the ShardedOptimizer yourself, after wrapping."
                )
        vars(self._optimizer).update(self._attributes)

    def drop_hooks(self) -> None:
        """The sharded optimizer has those of the instance that it replaces."""
        self._optimizer._optimizer_step_pre_hooks.clear()
        self._optimizer._optimizer_step_post_hooks.clear()

    def add(self, groups: Sequence[Group], shards: Mapping[torch.Tensor, Shard]) -> States:
        """Fills in the groups' defaults, and returns the state that the class starts with."""
        made = self._make([self._lend(g, [shards[p] for p in g["params"]]) for g in groups])
        if self._optimizer is None:
            self._optimizer = made
        for group, filled in zip(groups, made.param_groups, strict=True):
            group.update(settings_of(filled))
        states = {p: made.state.get(s.tensor, {}) for p, s in shards.items() if s.tensor.numel()}
        self._has_first_state |= any(made.state.values())
        return defaultdict(dict, {p: states.get(p, {}) for p in shards})

    def first_state(self, group: Group, tensor: torch.Tensor) -> dict[str, Any]:
        """Most classes make it in their first step, but Adagrad does in its constructor."""
        if not self._has_first_state:
            return {}
        return dict(self._alone_with(group, tensor).state[tensor])

    def probe(self, group: Group, tensor: torch.Tensor) -> dict[str, Any]:
        """The state of a tensor of zeros after a step with a gradient of zeros."""
        zeros = torch.zeros_like(tensor.detach())
        tensor.grad = zeros.to_sparse() if self.optimizer_class is torch.optim.SparseAdam else zeros
        optimizer = self._alone_with(copy.deepcopy({**group, "params": []}), tensor)
        _step_without_global_hooks(optimizer)
        return dict(optimizer.state[tensor])

    def step(
        self,
        groups: Sequence[tuple[Group, Sequence[Shard]]],
        states: States,
        scaling: dict[str, torch.Tensor],
    ) -> None:
        """Updates the shards that have a `.grad`. `scaling` is as a `GradScaler` sets it."""
        optimizer = self._optimizer
        optimizer.param_groups = [self._lend(group, shards) for group, shards in groups]
        stepped = [(g, s) for g, shards in groups for s in shards if s.tensor.grad is not None]
        optimizer.state = defaultdict(dict)
        for group, shard in stepped:
            state = states[shard.parameter] or self.first_state(group, shard.tensor)
            optimizer.state[shard.tensor] = state
        vars(optimizer).update(scaling)
        try:
            _step_without_global_hooks(optimizer)
        finally:
            for key in scaling:
                delattr(optimizer, key)
        for _, shard in stepped:
            states[shard.parameter] = optimizer.state[shard.tensor]
        if not self.is_pytorchs:  # some count their steps there
            for (group, _), after in zip(groups, optimizer.param_groups, strict=True):
                group.update(settings_of(after))

    def load(
        self, groups: Sequence[tuple[Group, Sequence[Shard]]], states: Mapping[Shard, Any]
    ) -> tuple[list[Group], dict[Shard, Any]]:
        """Returns saved groups and states as the class's `load_state_dict` leaves them."""
        optimizer, numbers = self._optimizer, {}
        optimizer.param_groups = [{"params": [s.tensor for s in shards]} for _, shards in groups]
        for number, shard in enumerate(shard for _, shards in groups for shard in shards):
            numbers[shard] = number
        saved = [{**settings_of(g), "params": [numbers[s] for s in shards]} for g, shards in groups]
        state = {numbers[shard]: state for shard, state in states.items()}
        optimizer.load_state_dict({"param_groups": saved, "state": state})
        loaded = {shard: optimizer.state[shard.tensor] for shard in states}
        return list(map(settings_of, optimizer.param_groups)), loaded

    def _alone_with(self, group: Group, tensor: torch.Tensor) -> Any:
        names = {"param_names": group["param_names"][:1]} if "param_names" in group else {}
        return self._make([{**settings_of(group), **names, "params": [tensor]}])

    def _make(self, groups: list[Group]) -> Any:
        made = self.optimizer_class(groups, **self._arguments)
        vars(made).update(copy.deepcopy(self._attributes))
        return made

    def _lend(self, group: Group, shards: Sequence[Shard]) -> Group:
        """A class of the user's may also read the parameters' names and attributes."""
        lent = {**settings_of(group), "params": [shard.tensor for shard in shards]}
        if self.is_pytorchs:
            return lent
        for shard in shards:
            vars(shard.tensor).update(vars(shard.parameter))
        return lent | {key: group[key] for key in group.keys() & {"param_names"}}


def _is_setting(value: object) -> bool:
    plain = int | float | str | enum.Enum | torch.dtype | torch.device | type | types.FunctionType
    return value is None or isinstance(value, plain)


_RUNS_HOOKS = torch.optim.Optimizer.profile_hook_step(print).__code__


def _step_without_global_hooks(optimizer: Any) -> None:
    """One of those, such as an EMA's, would see parameters that are only partly updated."""
    step = type(optimizer).step
    if getattr(step, "__code__", None) is not _RUNS_HOOKS:  # it only has its parent's attributes
        step(optimizer)
        return
    args: tuple[Any, ...] = (optimizer,)
    kwargs: dict[str, Any] = {}
    for before in optimizer._optimizer_step_pre_hooks.values():
        args, kwargs = before(optimizer, args, kwargs) or (args, kwargs)
    step.__wrapped__(*args, **kwargs)
    for after in optimizer._optimizer_step_post_hooks.values():
        after(optimizer, args, kwargs)
