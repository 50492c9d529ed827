"""One parameter of a sharded optimizer, on this rank."""

import weakref
from typing import TYPE_CHECKING

import torch

from gradsync.errors import UsageError
from gradsync.torch._main_grad import follow_values
from gradsync.torch._sharded.partial import Part, PartialGradient
from gradsync.torch._sharded.split import Split, nothing_of

if TYPE_CHECKING:
    from gradsync.torch._engine import Engine


class Shard:
    """`tensor` is what the inner optimizer updates: a view of the parameter, or its fp32 master."""

    def __init__(
        self, parameter: torch.Tensor, name: str, split: Split | None, rank: int, has_master: bool
    ) -> None:
        self.parameter = parameter
        self.name = name
        self.split = split
        """`None` for a sparse table, of which every rank updates its own copy."""
        self.rank = rank
        self.has_master = has_master
        self.is_held = split is None or split.is_held_by(rank)
        self.obstacle: str | None = None
        """Why it must not get a gradient."""
        self.engine: weakref.ref[Engine] | None = None
        self.index = 0
        """Among the engine's parameters."""
        self._form = _form_of(parameter)
        self._master_is_set = False
        self.was_updated = False
        """On any rank, or else it was loaded."""
        self.was_stepped = False
        """Whether this optimizer has updated it. Loading a checkpoint does not set this."""
        self.gradient_is_written = False
        """On a GPU: the optimizer's class has been seen to write to it."""
        dtype = parameter.dtype if not has_master and _can_train(parameter) else torch.float32
        self.tensor = nothing_of(parameter, dtype).requires_grad_()

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole if self.split is None else self.split.shard(whole, self.rank)

    @property
    def own(self) -> torch.Tensor:
        """This rank's elements of the parameter."""
        return self.of(self.parameter.detach())

    def require_fit(self) -> None:
        if self.obstacle is None and _form_of(self.parameter) == self._form:
            return
        why = self.obstacle or (
            "has changed its device, dtype, shape or layout since the sharded optimizer got it. "
            "Convert the module first"
        )
        raise UsageError(f"{self.name!r} {why}.", parameters=[self.name])

    def follow_parameter(self) -> None:
        """Makes `tensor` show what the loop has loaded or assigned since the last update."""
        if not self.is_held:
            return
        own = self.own
        if not self.has_master:
            if self.tensor.data_ptr() != own.data_ptr() or self.tensor.shape != own.shape:
                self.tensor.data = own
        elif not self._master_is_set:
            self._set_master(own)
        else:
            follow_values(self.tensor.detach(), own)

    def restart(self, master: torch.Tensor | None, was_updated: bool) -> None:
        """From a checkpoint, whose parameters may be loaded before or after this."""
        self.was_updated, self._master_is_set = was_updated, False
        if self.has_master and master is not None:
            self._set_master(master)

    def _set_master(self, values: torch.Tensor) -> None:
        self.tensor.data = torch.empty_like(self.own, dtype=torch.float32).copy_(values)
        self._master_is_set = True

    def _live_engine(self) -> "Engine | None":
        return None if self.engine is None else self.engine()

    @property
    def has_main_grad(self) -> bool:
        engine = self._live_engine()
        return engine is not None and engine.options.main_grad

    @property
    def is_checked(self) -> bool:
        """Whether its wrapper wants the ranks to be compared."""
        engine = self._live_engine()
        return engine is not None and engine.options.check_replicas

    def gradient(self) -> "torch.Tensor | Part | None":
        engine = self._live_engine()
        shown: torch.Tensor | Part | None = self.parameter.grad
        if engine is not None and engine.options.main_grad:
            if shown is not None:
                raise UsageError(
                    f"{self.name!r} has a .grad, but under main_grad=True a sharded optimizer "
                    "reads the main grad. Leave .grad empty, and clip with the optimizer's "
                    "clip_grad_norm_.",
                    parameters=[self.name],
                )
            shown = engine.sharded.part_of(self.index) or engine.handle.main_grad(self.index, False)
        part = shown.part if isinstance(shown, PartialGradient) else shown
        if isinstance(part, Part) and not (part.is_current and part.split == self.split):
            part.refuse("the sharded optimizer")
        return part

    def clear_gradient(self) -> None:
        engine = self._live_engine()
        if engine is not None and engine.options.main_grad:
            engine.assign_main_grad(self.index, None)
        self.parameter.grad = None

    def own_gradient(self, gradient: torch.Tensor | Part) -> torch.Tensor:
        """Of `gradient()`, before a part's factor."""
        if not isinstance(gradient, Part):
            return gradient if self.split is None else self.of(gradient.detach())
        if gradient.stored is None:
            return torch.zeros_like(self.own)
        return self.of(gradient.stored) if gradient.is_whole else gradient.stored


def _form_of(tensor: torch.Tensor) -> tuple[object, ...]:
    strides = tensor.stride() if tensor.layout == torch.strided else None
    return tensor.device, tensor.dtype, tensor.shape, strides


def _can_train(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
