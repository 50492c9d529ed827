"""What an optimizer's class does to the gradients that it is given.

SGD with `nesterov` and `foreach` adds the momentum to them, and other classes clip or clear them.
Each rank's class sees only a shard, so the ranks must pass that on to the whole gradient.
"""

from collections.abc import Mapping, Sequence

import torch

from gradsync import _C
from gradsync.torch._engine import Engine
from gradsync.torch._sharded.inner import Group, Inner
from gradsync.torch._sharded.partial import Part
from gradsync.torch._sharded.peers import Peers
from gradsync.torch._sharded.shard import Shard

_WRITTEN, _CLEARED = 1, 2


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
        self._before: dict[Shard, object] = {}

    def before_step(self) -> None:
        """Once the shards that are about to be stepped have their `.grad`."""
        given = [shard for shard in self._flags if shard.tensor.grad is not None]
        self._before = {shard: _state_of(shard) for shard in given}

    def after_step(self) -> None:
        for shard, before in self._before.items():
            if shard.tensor.grad is None:
                self._flags[shard] = _CLEARED
            elif shard.gradient_is_written or _state_of(shard) != before:
                self._flags[shard] = _WRITTEN
                shard.gradient_is_written = shard.tensor.device.type != "cpu"
                _store(shard, self._gradients[shard], shard.tensor.grad)

    def share(self, engine: Engine) -> None:
        """Collective, after the whole update."""
        if not self._flags:
            return
        written = {}
        combined = engine.handle.combine_bits(list(self._flags.values()))
        for shard, flags in zip(self._flags, combined, strict=True):
            gradient = self._gradients[shard]
            if flags & _CLEARED:
                shard.clear_gradient()
            elif flags and isinstance(gradient, Part):
                gradient.keep_shard(shard.rank)
            elif flags and isinstance(gradient, torch.Tensor) and shard.split is not None:
                written[gradient] = _laid_out_like(shard.parameter, gradient), shard.split
        if written and engine.options.size > 1:
            Peers(engine).gather(list(written.values()))
            for gradient, (gathered, _) in written.items():
                if gathered is not gradient:
                    gradient.copy_(gathered)


def _state_of(shard: Shard) -> object:
    """A write through `.data` or by a kernel leaves the version alone, so it takes a hash to see
    it. That makes a GPU's host wait, so there only a parameter's first update has one."""
    gradient = shard.tensor.grad
    assert gradient is not None
    if gradient.layout != torch.strided:
        return id(gradient), gradient._version
    if gradient.device.type == "cpu" or not shard.was_stepped:
        return _C.hash_of(gradient)
    return gradient.data_ptr(), gradient._version


def _store(shard: Shard, gradient: torch.Tensor | Part, values: torch.Tensor) -> None:
    """The class may have got a copy, or have put a tensor of its own there."""
    if isinstance(gradient, Part):
        gradient.keep_shard(shard.rank)
        gradient.stored = shard.own_gradient(gradient).copy_(values)
    else:
        shard.of(gradient).copy_(values)


def _laid_out_like(parameter: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    if gradient.stride() == parameter.stride():
        return gradient
    return torch.empty_like(parameter.detach(), dtype=gradient.dtype).copy_(gradient)
