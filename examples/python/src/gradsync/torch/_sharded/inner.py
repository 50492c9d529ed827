"""The user's optimizer, on this rank's shards."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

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
        self._optimizer: Any = None
        self._has_first_state = False

    @property
    def defaults(self) -> Group:
        return dict(self._optimizer.defaults)

    @property
    def takes_loss_scale(self) -> bool:
        return bool(getattr(self._optimizer, "_step_supports_amp_scaling", False))

    def add(self, groups: Sequence[Group], shards: Mapping[torch.Tensor, Shard]) -> States:
        """Fills in the groups' defaults, and returns the state that the class starts with."""
        own = [
            {**settings_of(g), "params": [shards[p].tensor for p in g["params"]]} for g in groups
        ]
        made = self.optimizer_class(own, **self._arguments)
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
        optimizer = self._alone_with(copy.deepcopy(settings_of(group)), tensor)
        _step_without_hooks(optimizer)
        return dict(optimizer.state[tensor])

    def step(
        self,
        groups: Sequence[tuple[Group, Sequence[Shard]]],
        states: States,
        scaling: dict[str, torch.Tensor],
    ) -> None:
        """Updates the shards that have a `.grad`. `scaling` is as a `GradScaler` sets it."""
        optimizer = self._optimizer
        optimizer.param_groups = [
            {**settings_of(group), "params": [shard.tensor for shard in shards]}
            for group, shards in groups
        ]
        stepped = [(g, s) for g, shards in groups for s in shards if s.tensor.grad is not None]
        optimizer.state = defaultdict(dict)
        for group, shard in stepped:
            state = states[shard.parameter] or self.first_state(group, shard.tensor)
            optimizer.state[shard.tensor] = state
        vars(optimizer).update(scaling)
        try:
            _step_without_hooks(optimizer)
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
        return self.optimizer_class([{**settings_of(group), "params": [tensor]}], **self._arguments)


def _step_without_hooks(optimizer: Any) -> None:
    """A global hook, such as an EMA's, would see parameters that are only partly updated."""
    type(optimizer).step.__wrapped__(optimizer)
