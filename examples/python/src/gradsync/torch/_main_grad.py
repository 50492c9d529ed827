"""`param.main_grad`, and a way to step a stock optimizer with it."""

import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.utils import clip_grad
from torch.utils.weak import WeakIdKeyDictionary

from gradsync.errors import UsageError

if TYPE_CHECKING:
    from gradsync.torch._engine import Engine

_owners: dict[int, tuple["weakref.ref[Engine]", int]] = {}
_originals = WeakIdKeyDictionary()  # of the master weights


def _owner_of(parameter: nn.Parameter) -> "tuple[Engine, int] | None":
    ref, index = _owners.get(id(parameter), (None, 0))
    engine = ref() if ref is not None else None
    if engine is None or engine.closed or engine.parameters[index] is not parameter:
        return None
    return engine, index


class _Attribute:
    """Looks a main grad up when it is asked for, so that no step spends time on setting them.

    It also lets a fused kernel find zeroed memory in backward, while an unused parameter shows
    `None`. For a parameter that is not ours it behaves like an ordinary attribute.
    """

    def __get__(self, parameter: nn.Parameter | None, _type: type | None = None) -> Any:
        if parameter is None:
            return self
        if owner := _owner_of(parameter):
            engine, index = owner
            return engine.main_grad(index)
        try:
            return vars(parameter)["main_grad"]
        except KeyError:
            raise AttributeError("'Parameter' object has no attribute 'main_grad'") from None

    def __set__(self, parameter: nn.Parameter, value: Any) -> None:
        if owner := _owner_of(parameter):
            owner[0].assign_main_grad(owner[1], value)
        else:
            vars(parameter)["main_grad"] = value

    def __delete__(self, parameter: nn.Parameter) -> None:
        if _owner_of(parameter):
            self.__set__(parameter, None)
        elif vars(parameter).pop("main_grad", self) is self:
            raise AttributeError("main_grad")


def _refusing_main_grads(clip: Callable[..., None], what: str, remedy: str) -> Callable[..., None]:
    def checked(parameters: Any, *args: Any, **kwargs: Any) -> None:
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        for parameter in parameters:
            if parameter.grad is not None:
                continue
            owner = _owner_of(_originals.get(parameter, parameter))
            if owner is not None and owner[0].main_grad(owner[1]) is not None:
                name = owner[0].names[owner[1]]
                raise UsageError(
                    f"{what} reads .grad, so it would not clip the main grad of {name!r}. {remedy}",
                    parameters=[name],
                )
        clip(parameters, *args, **kwargs)

    return checked


def _guard_stock_clipping() -> None:
    """It replaces what PyTorch's functions call, so it does not matter how they were imported."""
    names, name = vars(clip_grad), "_clip_grads_with_norm_"
    remedy = "Use MasterWeights.step(optimizer, max_norm) or ShardedOptimizer.clip_grad_norm_."
    names[name] = _refusing_main_grads(names[name], "clip_grad_norm_", remedy)
    # This one passes its parameters to no other function, but a decorator holds its body.
    body = inspect.unwrap(decorated := clip_grad.clip_grad_value_)
    for cell in decorated.__closure__ or ():
        if cell.cell_contents is body:
            remedy = "Call clamp_ on each parameter's main_grad, with whole gradients."
            cell.cell_contents = _refusing_main_grads(body, "clip_grad_value_", remedy)


def provide(engine: "Engine") -> None:
    """Gives the engine's parameters their main grads."""
    if not isinstance(vars(nn.Parameter).get("main_grad"), _Attribute):
        nn.Parameter.main_grad = _Attribute()  # type: ignore[attr-defined]
        _guard_stock_clipping()
    for key in [key for key, (ref, _) in _owners.items() if ref() is None]:
        del _owners[key]
    for index, parameter in enumerate(engine.parameters):
        _owners[id(parameter)] = weakref.ref(engine), index
        # Megatron's layers look for this attribute before they set it.
        vars(parameter)["grad_added_to_main_grad"] = False


def _gradient_of(parameter: nn.Parameter) -> torch.Tensor | None:
    return getattr(parameter, "main_grad", parameter.grad)  # it may be on the ignore list


def follow_values(master: torch.Tensor, values: torch.Tensor) -> None:
    """Takes over what the loop has written to a 16-bit parameter since its master was rounded.

    It compares the values, since a write through `.data` leaves the version counter alone. A
    master that still rounds to its value stays: it may have been restored with it.
    """
    rounded = master.to(values.dtype)
    if values.device.type == "cpu" and values.itemsize == 2 and values.numel() > 0:
        # Several times as fast as `torch.where` or `torch.equal`, but a GPU's host would wait.
        if not any((rounded.view(torch.int16) ^ values.view(torch.int16)).aminmax()):
            return
    torch.where(rounded == values, master, values, out=master)


class MasterWeights:
    """fp32 copies of a module's parameters, for an optimizer that reads `.grad`.

    Make it on every rank, after wrapping the module with `main_grad=True`. It follows
    `load_state_dict` and `join()`, but has no copies of the parameters that were frozen.
    """

    def __init__(self, model: nn.Module) -> None:
        self._pairs: dict[str, tuple[nn.Parameter, nn.Parameter]] = {}
        self._frozen: dict[str, nn.Parameter] = {}
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:
                self._frozen[name] = parameter
            else:
                wide = parameter.detach().to(torch.promote_types(parameter.dtype, torch.float32))
                self._pairs[name] = parameter, nn.Parameter(wide)
        if not any(_owner_of(parameter) for parameter, _ in self._pairs.values()):
            raise UsageError("MasterWeights needs a module that is wrapped with main_grad=True.")
        for parameter, master in self._pairs.values():
            if owner := _owner_of(parameter):
                owner[0].masters[owner[1]] = master
                _originals[master] = parameter

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """The copies. That of an fp32 parameter shares its memory."""
        return ((name, master) for name, (_, master) in self._pairs.items())

    def parameters(self) -> Iterator[nn.Parameter]:
        return (master for _, master in self._pairs.values())

    @torch.no_grad()
    def step(self, optimizer: torch.optim.Optimizer, max_norm: float | None = None) -> None:
        """Steps `optimizer` with the main grads, clipped if asked, and updates the module."""
        engines = self._check()
        for engine in engines:
            engine.before_optimizer_step(optimizer, has_closure=False)
        for parameter, master in self._pairs.values():
            if master.dtype != parameter.dtype:
                follow_values(master, parameter)
            own = _gradient_of(parameter)
            master.grad = None if own is None else own.to(master.dtype)
        if max_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters(), max_norm)
        optimizer.step()
        for parameter, master in self._pairs.values():
            if master.grad is not None:
                parameter.copy_(master)
            master.grad = None
        for engine in engines:
            engine.after_optimizer_step(optimizer)

    def _check(self) -> "set[Engine]":
        """Returns the engines of the parameters."""
        thawed = [
            n for n, p in self._frozen.items() if p.requires_grad and _gradient_of(p) is not None
        ]
        if thawed:
            raise UsageError(
                f"{thawed[0]!r} was frozen when MasterWeights was made, so it would not be "
                "updated. Make MasterWeights before freezing it, or again now.",
                parameters=thawed,
            )
        return {owner[0] for p, _ in self._pairs.values() if (owner := _owner_of(p))}
