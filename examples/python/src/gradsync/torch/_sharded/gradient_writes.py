"""What an optimizer's class does to the gradients that it is given.

SGD with `nesterov` and `foreach` adds the momentum to them, and other classes clip, replace or
clear them. Each rank's class sees only a shard, so the ranks pass that on to the whole gradient.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from gradsync import _C
from gradsync.torch._engine import Engine
from gradsync.torch._sharded.inner import Group, Inner
from gradsync.torch._sharded.partial import Part
from gradsync.torch._sharded.peers import Peers
from gradsync.torch._sharded.shard import Shard
from gradsync.torch._sharded.split import laid_out_like

_WRITTEN, _REPLACED, _CLEARED = 1, 2, 4


class _Seen(NamedTuple):
    """A shard's `.grad` at one moment. `contents` is a hash, or the version counter."""

    tensor: torch.Tensor
    address: int
    contents: int


class GradientWrites:
    """Watches one update."""

    def __init__(
        self,
        inner: Inner,
        groups: Sequence[tuple[Group, Sequence[Shard]]],
        gradients: Mapping[Shard, torch.Tensor | Part],
    ) -> None:
        self._gradients = gradients
        self._flags = {
            shard: 0
            for group, shards in groups
            if inner.may_write_gradients(group)
            for shard in shards
            if shard in gradients
        }
        self._before: dict[Shard, _Seen] = {}
        self._replacements: dict[Shard, torch.Tensor] = {}

    def before_step(self) -> None:
        """Once the shards that are about to be stepped have their `.grad`."""
        self._before = {s: seen for s in self._flags if (seen := _look_at(s)) is not None}

    def after_step(self) -> None:
        for shard, before in self._before.items():
            if (now := _look_at(shard)) is None:
                self._flags[shard] = _CLEARED
                continue
            is_new = now.tensor is not before.tensor or now.address != before.address
            if is_new and not shard.has_main_grad:  # a main grad is overwritten instead
                self._flags[shard], self._replacements[shard] = _REPLACED, now.tensor
            elif is_new or shard.gradient_is_written or now.contents != before.contents:
                self._flags[shard] = _WRITTEN
                shard.gradient_is_written = now.tensor.device.type != "cpu"
                _copy_back(shard, self._gradients[shard], now.tensor)

    def share(self, engine: Engine) -> None:
        """Collective, after the whole update."""
        if not self._flags:
            return
        wholes = {}
        combined = engine.handle.combine_bits(list(self._flags.values()))
        changed = {s: flags for s, flags in zip(self._flags, combined, strict=True) if flags}
        for shard, flags in changed.items():
            gradient, replacement = self._gradients[shard], self._replacements.get(shard)
            if flags & _CLEARED:
                shard.clear_gradient()
            elif isinstance(gradient, Part):
                _change_part(shard, gradient, replacement)
            elif shard.split is None:
                shard.parameter.grad = gradient if replacement is None else replacement
            elif flags & _REPLACED:  # the class's state may still hold the old memory
                whole = torch.empty_like(shard.parameter.detach(), dtype=gradient.dtype)
                shard.of(whole).copy_(
                    shard.of(gradient) if replacement is None else replacement.to_dense()
                )
                wholes[shard] = whole, shard.split
            else:
                wholes[shard] = laid_out_like(shard.parameter, gradient), shard.split
        if wholes and engine.options.size > 1:
            Peers(engine).gather(list(wholes.values()))
        for shard, (whole, _) in wholes.items():
            if changed[shard] & _REPLACED:
                _show(shard, whole)
            elif isinstance(old := self._gradients[shard], torch.Tensor) and old is not whole:
                old.copy_(whole)


def _look_at(shard: Shard) -> _Seen | None:
    """A write through `.data` or by a kernel leaves the version alone, so it takes a hash to see
    it. That makes a GPU's host wait, so there only a parameter's first update has one."""
    if (gradient := shard.tensor.grad) is None:
        return None
    if gradient.layout != torch.strided:  # the class has the loop's own tensor
        return _Seen(gradient, 0, 0)
    hashes = gradient.device.type == "cpu" or not shard.was_stepped
    contents = _C.hash_of(gradient) if hashes else gradient._version
    return _Seen(gradient, gradient.data_ptr(), contents)


def _copy_back(shard: Shard, gradient: torch.Tensor | Part, values: torch.Tensor) -> None:
    """The class may have got a copy in another dtype or layout."""
    if isinstance(gradient, Part):
        gradient.keep_shard(shard.rank)
        gradient.stored = shard.own_gradient(gradient).copy_(values)
    else:
        shard.of(gradient).copy_(values)


def _change_part(shard: Shard, part: Part, replacement: torch.Tensor | None) -> None:
    part.keep_shard(shard.rank)
    part.marker = 0.0  # the class may have zeroed it, and then any scaling is harmless
    if replacement is not None:
        part.stored = replacement.to_dense()


def _show(shard: Shard, whole: torch.Tensor) -> None:
    """Makes `whole` the parameter's gradient. Under `join` a rank may have a `Part`, or none."""
    shown = shard.gradient()
    if isinstance(shown, Part):
        shown.stored, shown.is_whole = whole, True
    elif shown is not None:
        shard.parameter.grad = whole
