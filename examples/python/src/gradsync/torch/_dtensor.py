"""Tensor parallelism inside data parallelism.

As under DDP, each `DTensor` parameter is replaced by an ordinary one that is this rank's shard, so
the reducer and the optimizer see plain tensors. The layer's attribute and both kinds of state
dict show the shard as a `DTensor`, so forward and checkpoints see the whole.
"""

import functools
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from gradsync.errors import UsageError
from gradsync.torch import _norms
from gradsync.torch._structure import ignored_names

_shardings = WeakIdKeyDictionary()  # a shard's parameter: its Sharding
_replaced = WeakIdKeyDictionary()  # a DTensor parameter that has left its module: its name
_prepared = WeakIdKeyDictionary()  # an optimizer: its number of parameters when it was checked


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import
    return module is not None and isinstance(value, module.DTensor)


@dataclass(frozen=True)
class Sharding:
    mesh: Any
    placements: tuple[Any, ...]
    shape: torch.Size
    stride: tuple[int, ...]

    @staticmethod
    def of(tensor: Any) -> "Sharding":
        return Sharding(tensor.device_mesh, tensor.placements, tensor.shape, tensor.stride())

    def groups(self) -> tuple[Any, ...]:
        """Of the mesh's dimensions along which ranks hold different values."""
        split = [d for d, placement in enumerate(self.placements) if not placement.is_replicate()]
        return tuple(self.mesh.get_group(d) for d in split)

    def whole(self, shard: torch.Tensor) -> torch.Tensor:
        """A `DTensor` that shares the shard's memory, and passes its gradient on to it."""
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(
            shard, self.mesh, self.placements, run_check=False, shape=self.shape, stride=self.stride
        )

    def shard(self, value: Any) -> Any:
        if not is_dtensor(value):
            return value
        return value.redistribute(self.mesh, self.placements).to_local()


def localize(module: nn.Module, group: Any, expert_groups: Mapping[str, Any]) -> None:
    """Replaces the module's `DTensor` parameters, except ignored ones, by their local shards."""
    ignored = ignored_names(module) - expert_groups.keys()
    everything = [*module.named_parameters(remove_duplicate=False), *module.named_buffers()]
    left_alone = {id(t) for name, t in everything if name in ignored}
    found = {name: t for name, t in everything if is_dtensor(t) and id(t) not in left_alone}
    for name, tensor in found.items():
        _require_replicas(name, Sharding.of(tensor), expert_groups.get(name, group))
    found = {name: t for name, t in found.items() if isinstance(t, nn.Parameter)}
    if not found:
        return

    shards = {id(old): _make_shard(name, old) for name, old in reversed(found.items())}
    for layer in module.modules():
        own = {key: shards[id(p)] for key, p in layer._parameters.items() if id(p) in shards}
        if own:
            layer._parameters.update(own)
            _show_as_dtensors(layer, {key: _shardings[shard] for key, shard in own.items()})
    spreads = {}
    for name, old in found.items():
        # Shards within the wrapper's group are experts, which have a note of their own.
        if beside := [g for g in Sharding.of(old).groups() if len(_common_ranks(g, group)) < 2]:
            spreads[name] = _norms.Spread(tuple(beside))
    _norms.note_spreads(module, spreads)
    _watch_optimizers()


def _common_ranks(split: Any, group: Any) -> list[int]:
    if group is None:
        return []
    return sorted({*dist.get_process_group_ranks(split)} & {*dist.get_process_group_ranks(group)})


def _require_replicas(name: str, sharding: Sharding, group: Any) -> None:
    for split in sharding.groups():
        if len(shared := _common_ranks(split, group)) > 1:
            raise UsageError(
                f"{name!r} is a DTensor that is split over ranks {shared}, which the "
                "wrapper would treat as replicas. Pass the mesh's data-parallel dimension as "
                "device_mesh, or name it in expert_groups or on the ignore list.",
                parameters=[name],
            )


def _make_shard(name: str, old: Any) -> nn.Parameter:
    shard = nn.Parameter(old._local_tensor.detach(), old.requires_grad)
    sharding = _shardings[shard] = Sharding.of(old)
    shard.grad = sharding.shard(old.grad)
    _replaced[old] = name
    if old.requires_grad:
        # A row-parallel layer's gradient may still be on its way through a collective.
        shard.register_hook(_wait_for)
    return shard


def _wait_for(gradient: Any) -> torch.Tensor:
    waited: torch.Tensor = gradient.wait() if hasattr(gradient, "wait") else gradient
    return waited


def _show_as_dtensors(layer: nn.Module, shardings: dict[str, Sharding]) -> None:
    def attribute(key: str, sharding: Sharding) -> property:
        def get(self: nn.Module) -> Any:
            value: Any = nn.Module.__getattr__(self, key)
            return value if value is None or is_dtensor(value) else sharding.whole(value)

        return property(get)

    base = type(layer)
    members: dict[str, Any] = {key: attribute(key, sharding) for key, sharding in shardings.items()}
    layer.__class__ = type(base.__name__, (base,), {"__module__": base.__module__, **members})

    def after_saving(_layer: nn.Module, state: dict[str, Any], prefix: str, _info: Any) -> None:
        for key, sharding in shardings.items():
            if prefix + key in state:
                state[prefix + key] = sharding.whole(state[prefix + key])

    def before_loading(_layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for key, sharding in shardings.items():
            if prefix + key in state:
                state[prefix + key] = sharding.shard(state[prefix + key])

    layer.register_state_dict_post_hook(after_saving)
    layer.register_load_state_dict_pre_hook(before_loading)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_prepare_optimizer))


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def _prepare_optimizer(optimizer: torch.optim.Optimizer, _args: Any, _kwargs: Any) -> None:
    parameters = _parameters_of(optimizer)
    if _prepared.get(optimizer) == len(parameters):
        return
    if names := [_replaced[p] for p in parameters if p in _replaced]:
        raise UsageError(
            f"the optimizer holds the DTensor {names[0]!r}, which wrapping replaced by its local "
            "shard, so it would never be updated. Make the optimizer after the wrapper.",
            parameters=names,
        )
    if optimizer not in _prepared and any(p in _shardings for p in parameters):
        _keep_local_state(optimizer)  # it may have been loaded before its first step
        optimizer.register_state_dict_post_hook(_show_whole_state)
        optimizer.register_load_state_dict_post_hook(_keep_local_state)
    _prepared[optimizer] = len(parameters)


def _keep_local_state(optimizer: torch.optim.Optimizer) -> None:
    for parameter, state in optimizer.state.items():
        if parameter in _shardings:
            state.update({key: _shardings[parameter].shard(v) for key, v in state.items()})


def _show_whole_state(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """A distributed checkpoint takes a plain tensor for a replica, and keeps only one shard."""
    indices = [index for group in saved["param_groups"] for index in group["params"]]
    for index, parameter in zip(indices, _parameters_of(optimizer), strict=True):
        if parameter in _shardings and index in saved["state"]:
            saved["state"][index] = {
                key: _shardings[parameter].whole(value)
                if torch.is_tensor(value) and value.shape == parameter.shape and value.dim() > 0
                else value
                for key, value in saved["state"][index].items()
            }
