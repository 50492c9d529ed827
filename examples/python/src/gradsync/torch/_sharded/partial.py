"""What stands in `.grad` when this rank has only a part of the gradient."""

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from gradsync.errors import UsageError
from gradsync.torch._sharded.peers import Peers
from gradsync.torch._sharded.split import Split

if TYPE_CHECKING:
    from gradsync.torch._engine import Engine

aten = torch.ops.aten


class Part:
    """This rank's part of one parameter's gradient."""

    def __init__(self, engine: "Engine", name: str, split: Split) -> None:
        self.engine = weakref.ref(engine)
        self.name = name
        self.split = split
        self.is_current = True
        self.is_whole = False
        """`stored` has all of the gradient, as it does while a rank has joined."""
        self.stored: torch.Tensor | None = None
        """The shard of the mean over the ranks, before `factor`. `None` stands for zeros."""
        self.factor: torch.Tensor | None = None
        """A multiplication that is put off, since a fused update can do it for free."""
        self.unreduced: torch.Tensor | None = None
        """What passes under `no_sync()` have added since, for the whole parameter."""
        self.marker: float | torch.Tensor = 1.0
        """A stand-in element: each step adds 1 to it, and it is scaled and zeroed with the
        gradient. The ranks' shards have no element in common, so the ranks compare this."""

    def values(self) -> torch.Tensor | None:
        if self.stored is not None and self.factor is not None:
            self.stored.mul_(self.factor)
        self.factor = None
        return self.stored

    def tensors(self) -> list[torch.Tensor]:
        return [t for t in (self.values(), self.unreduced) if t is not None and t.numel() > 0]

    def scale_later(self, factor: torch.Tensor) -> None:
        """`factor` must not change any more."""
        self.values()
        self.factor = factor
        if self.unreduced is not None:
            self.unreduced.mul_(factor)

    def zero(self) -> None:
        self.stored = self.factor = None
        self.marker = 0.0
        if self.unreduced is not None:
            self.unreduced.zero_()

    def keep_shard(self, rank: int) -> None:
        """Drops what other ranks own of a whole gradient."""
        if self.is_whole and self.stored is not None:
            self.stored = self.split.shard(self.stored, rank)
        self.is_whole = False

    def expire(self) -> None:
        self.is_current = False
        self.stored = self.factor = self.unreduced = None

    def refuse(self, what: str) -> NoReturn:
        raise UsageError(
            f"{what} cannot use the gradient of {self.name!r}: under shard_gradients=True this "
            "rank has only a part of it, until the next backward pass. Clip with the sharded "
            "optimizer's clip_grad_norm_, which also returns the norm, or pass "
            "shard_gradients=False.",
            parameters=[self.name],
        )


class PartialGradient(torch.Tensor):
    """It has the parameter's shape. It can be cleared, scaled and checked by a `GradScaler`, and
    refuses everything else by name."""

    part: Part
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(part: Part, like: torch.Tensor, dtype: torch.dtype, device: Any = None) -> torch.Tensor:
        made = torch.Tensor._make_wrapper_subclass(
            PartialGradient, like.shape, like.stride(), dtype=dtype, device=device or like.device
        )
        made.part = part
        return made

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a part of the gradient of {self.part.name!r}>"

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """`module.to()` and `grad.data /= 2` assign it. Other values would be lost."""
        if not (isinstance(value, PartialGradient) and value.part.name == self.part.name):
            self.part.refuse("an assignment to .data")
        torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

    def __reduce_ex__(self, _protocol: Any) -> NoReturn:
        self.part.refuse("pickling")

    def numpy(self, *, force: bool = False) -> NoReturn:
        self.part.refuse("numpy()")

    def tolist(self) -> NoReturn:
        self.part.refuse("tolist()")

    def data_ptr(self) -> NoReturn:
        self.part.refuse("data_ptr()")

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, operator = kwargs or {}, func.overloadpacket
        first = args[0] if args and isinstance(args[0], list | tuple) else args[:1]
        others = _parts_in([args[1:], kwargs])
        if not others and operator in (aten.detach, aten.alias):
            return cls.of(args[0].part, args[0], args[0].dtype)
        if not others and operator is aten._to_copy:  # so that `module.to()` works
            copy = Part(args[0].part.engine(), args[0].part.name, args[0].part.split)
            copy.expire()
            return cls.of(copy, args[0], kwargs.get("dtype") or args[0].dtype, kwargs.get("device"))
        parts, plain = _parts_in(first), [t for t in first if not isinstance(t, cls)]
        if others or not all(part.is_current for part in parts):
            (others or [part for part in parts if not part.is_current])[0].refuse(str(operator))
        if operator in (aten.zero_, aten._foreach_zero_):
            for part in parts:
                part.zero()
            for tensor in plain:
                tensor.zero_()
        elif operator in _SCALINGS and _is_number(args[1]) and not kwargs:
            for tensor in plain + [t for part in parts for t in part.tensors()]:
                _SCALINGS[operator](tensor, args[1])
            scale_markers(parts, args[1], _SCALINGS[operator] is torch.Tensor.div_)
        elif operator is aten._amp_foreach_non_finite_check_and_unscale_:
            _unscale(parts, plain, *args[1:])
        else:
            parts[0].refuse(str(operator))
        return args[0] if isinstance(args[0], cls) else None


_SCALINGS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([aten.mul_, aten._foreach_mul_], torch.Tensor.mul_),
    **dict.fromkeys([aten.div_, aten._foreach_div_], torch.Tensor.div_),
}


def scale_markers(parts: Sequence[Part], number: Any, divides: bool = False) -> None:
    """A marker becomes a tensor only if a GPU has the number. Equal ones share the work."""
    scaled: dict[float | torch.Tensor, float | torch.Tensor] = {0.0: 0.0}
    for part in parts:
        if (old := part.marker) not in scaled:
            if not isinstance(old, torch.Tensor):
                old = torch.tensor(old, dtype=torch.float64, device="cpu")
            new = (old / number if divides else old * number).reshape(())
            scaled[part.marker] = new.item() if new.device.type == "cpu" else new
        part.marker = scaled[part.marker]


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.dim() == 0)


def _parts_in(tree: Any) -> list[Part]:
    leaves = torch.utils._pytree.tree_leaves(tree)
    return [leaf.part for leaf in leaves if isinstance(leaf, PartialGradient)]


def _unscale(
    parts: Sequence[Part], plain: list[torch.Tensor], found_inf: torch.Tensor, factor: torch.Tensor
) -> None:
    """Collective, since an overflow shows only on the rank that owns the element."""
    engine = parts[0].engine()
    if engine is None:
        parts[0].refuse("without its wrapper, a GradScaler")
    if tensors := plain + [tensor for part in parts for tensor in part.tensors()]:
        torch._amp_foreach_non_finite_check_and_unscale_(tensors, found_inf, factor)
    scale_markers(parts, factor)
    if not engine.joined.ranks:
        found_inf.copy_(Peers(engine).values_of(found_inf).max())
