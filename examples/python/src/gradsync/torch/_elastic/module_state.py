"""A wrapped module's state for a newcomer, which is more than its `state_dict`."""

from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from gradsync.torch._subclasses import plain_parts

if TYPE_CHECKING:
    from gradsync.torch._engine import Engine


class ModuleState:
    """Parameters, their masters and uncleared gradients, all buffers, and extra state."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine

    def state_dict(self) -> dict[str, Any]:
        engine = self._engine
        engine.settle_buffers()
        return {
            "values": {name: tensor.as_subclass(torch.Tensor) for name, tensor in self._values()},
            "gradients": [p.grad for p in engine.parameters],
            "buffers": {name: layer._buffers[key] for name, layer, key in self._plain_buffers()},
            "extra": {name: layer.get_extra_state() for name, layer in self._with_extra_state()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        engine = self._engine
        values, buffers = dict(self._values()), list(self._plain_buffers())
        odd = values.keys() ^ state["values"].keys()
        if odd := odd | ({name for name, _, _ in buffers} ^ state["buffers"].keys()):
            raise ValueError(f"only one of the two has {min(odd)!r}.")
        for name, tensor in values.items():
            tensor.copy_(state["values"][name])
        for parameter, gradient in zip(engine.parameters, state["gradients"], strict=True):
            parameter.grad = None if gradient is None else gradient.to(parameter.device)
        for name, layer, key in buffers:
            own, theirs = layer._buffers[key], state["buffers"][name]
            if own is None or theirs is None:
                layer._buffers[key] = None if theirs is None else theirs.to(engine.device)
            elif _can_hold(own, theirs):
                own.copy_(theirs)
            else:
                own.data = theirs.to(own.device)
        for name, layer in self._with_extra_state():
            layer.set_extra_state(state["extra"][name])

    def _values(self) -> list[tuple[str, torch.Tensor]]:
        """Those whose shapes are fixed."""
        engine = self._engine
        named: list[tuple[str, torch.Tensor]] = [*zip(engine.names, engine.parameters, strict=True)]
        named += [
            (f"{engine.names[index]}'s master", master)
            for index, master in engine.masters.items()
            if master.dtype != engine.parameters[index].dtype  # or the two share their memory
        ]
        named += [(n, b) for n, b in engine.module.named_buffers() if type(b) is not torch.Tensor]
        return [(name, part) for name, part, _ in plain_parts((n, t, 0) for n, t in named)]

    def _plain_buffers(self) -> list[tuple[str, nn.Module, str]]:
        return [
            (f"{prefix}.{key}".removeprefix("."), layer, key)
            for prefix, layer in self._engine.module.named_modules()
            for key, buffer in layer._buffers.items()
            if buffer is None or type(buffer) is torch.Tensor
        ]

    def _with_extra_state(self) -> list[tuple[str, nn.Module]]:
        return [
            (name, layer)
            for name, layer in self._engine.module.named_modules()
            if type(layer).get_extra_state is not nn.Module.get_extra_state
        ]


def _can_hold(own: torch.Tensor, theirs: torch.Tensor) -> bool:
    """An expanded tensor cannot be written to."""
    alike = (own.shape, own.dtype, own.layout) == (theirs.shape, theirs.dtype, theirs.layout)
    return alike and (own.layout != torch.strided or 0 not in own.stride())
