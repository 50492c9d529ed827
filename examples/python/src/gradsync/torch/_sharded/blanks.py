"""The state of a parameter that has not been updated yet.

A distributed checkpoint loads only into tensors that exist, and needs the same keys in the file.
So a sharded state dict has an entry for each trained parameter, and loading drops the blank ones.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch

from gradsync.torch._sharded.inner import Group, Inner, settings_of
from gradsync.torch._sharded.shard import Shard

UPDATED = "updated"  # a key of our own, where neither a step count nor zeros can mark a blank


@dataclass(frozen=True)
class Form:
    """Of one tensor of state, for the whole parameter."""

    shape: torch.Size
    per_element: bool
    empty: torch.Tensor
    """For its dtype and device."""
    value: Any


class Blanks:
    """It learns the forms from a step of the user's class on a tensor of zeros."""

    def __init__(self, inner: Inner, elementwise: bool) -> None:
        self._inner = inner
        self._elementwise = elementwise
        self._probed: dict[Any, dict[str, Any]] = {}

    def forms(self, group: Group, shard: Shard) -> dict[str, Any]:
        """By key, a `Form`, or else the value itself."""
        whole = shard.parameter.shape
        shape = torch.Size([3]) if self._elementwise else whole
        switches = {k: bool(v) for k, v in settings_of(group).items() if not torch.is_tensor(v)}
        key = (shape, shard.tensor.dtype, repr(switches))
        if key not in self._probed:
            tensor = shard.tensor.new_zeros(shape).requires_grad_()
            state = self._inner.probe(group, tensor)
            self._probed[key] = {k: self._form(k, value, shape) for k, value in state.items()}
        return {
            key: Form(whole, True, form.empty, form.value)
            if isinstance(form, Form) and form.per_element
            else form
            for key, form in self._probed[key].items()
        }

    def _form(self, key: str, value: Any, shape: torch.Size) -> Any:
        if not torch.is_tensor(value):
            return 0 if key == "step" else value
        value = value.to_dense()
        first = value.flatten()[0].item() if value.numel() else 0
        first = {"step": 0, "mu_product": 1}.get(key, first if self._elementwise else 0)
        per_element = value.shape == shape and key != "step"
        return Form(value.shape, per_element, value.new_empty(0), first)

    def make(self, group: Group, shard: Shard) -> dict[str, Any]:
        """This rank's part of a blank state."""
        state = {}
        for key, form in self.forms(group, shard).items():
            if isinstance(form, Form):
                shape = shard.own.shape if form.per_element else form.shape
                state[key] = form.empty.new_full(shape, form.value)
            else:
                state[key] = copy.deepcopy(form)
        return state

    def needs_mark(self, group: Group, shard: Shard) -> bool:
        zeros_are_blank = self._inner.is_pytorchs and not group.get("dampening")
        return not zeros_are_blank and "step" not in self.forms(group, shard)


def is_blank(state: dict[str, Any]) -> bool:
    return bool(state.get(UPDATED, state.get("step", 1)) == 0)
