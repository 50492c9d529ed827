"""What a newcomer gets from a live rank."""

import gc
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gradsync.errors import MismatchError, UsageError
from gradsync.torch._elastic.accumulation import IncompleteGradients
from gradsync.torch._elastic.main_grads import UnclearedMainGrads
from gradsync.torch._elastic.module_state import ModuleState
from gradsync.torch._elastic.transfer import Parcel
from gradsync.torch._optimizers import parameters_in

if TYPE_CHECKING:
    from gradsync.torch._engine import Engine


class JobState:
    """The module, what the user has registered, and the optimizers, schedulers and loss scalers."""

    def __init__(self) -> None:
        self._registered: dict[str, Any] = {}
        self._own: dict[str, Any] = {}
        self._stop: int | None = None
        self.loop = {"iteration": 0, "stop": 0}
        self.incomplete = IncompleteGradients()
        self.main_grads = UnclearedMainGrads()

    def register(self, name: str, holder: Any) -> None:
        if not (_has_state_dict(holder) or isinstance(holder, torch.Tensor | dict | list)):
            raise UsageError(
                f"{name!r} is of type {type(holder).__name__}, which cannot be changed in place. "
                "Register a tensor, a dict, a list, or an object with state_dict and "
                "load_state_dict."
            )
        Parcel().add(repr(name), _state_of(holder))
        self._registered[name] = holder

    def has_registered(self) -> bool:
        return bool(self._registered)

    def pack(self, engine: "Engine") -> Parcel:
        parcel = Parcel()
        try:
            for name, holder in self._holders(engine, _discover_live(engine)).items():
                parcel.add(name, _state_of(holder))
        except Exception as error:  # the user's own `state_dict` too, which must not end the job
            return Parcel.refusal(f"a live rank could not send its state: {error}")
        return parcel

    def prepare(self, engine: "Engine", stop: int | None) -> None:
        """On a newcomer, before it applies. Its loop may be about to count up to `stop`."""
        self._stop = stop
        gc.collect()
        self._own = self._holders(engine, _discover(engine))

    def load(self, states: dict[str, Any]) -> None:
        if odd := sorted(states.keys() ^ self._own.keys()):
            sides = ("the running job", "this rank")
            has, lacks = sides if odd[0] in states else reversed(sides)
            raise MismatchError(
                f"this rank cannot join: {has} has {odd[0]}, and {lacks} has not. Build the "
                "optimizer and the rest, and register all state, before the first step."
            )
        if self._stop is not None:
            require_jobs_range(self._stop, states["the loop"])
        for name, holder in self._own.items():
            try:
                with torch.no_grad():
                    _load_into(holder, states[name])
            except (ValueError, RuntimeError, KeyError) as error:
                raise MismatchError(
                    f"this rank cannot join: the job's state of {name} does not fit: {error}"
                ) from error

    def _holders(self, engine: "Engine", found: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        """By names that are alike on all ranks. An optimizer comes before its schedulers."""
        named = {f"the registered {name!r}": one for name, one in self._registered.items()}
        known = set(map(id, named.values()))
        for name, one in found:
            if id(one) not in known and named.setdefault(name, one) is not one:
                raise UsageError(
                    f"there are two of {name}, which a rank that joins could not tell apart. Name "
                    "them with membership.register."
                )
        ordered = sorted(named.items(), key=lambda item: not isinstance(item[1], Optimizer))
        return {
            "the module": ModuleState(engine),
            "the loop": self.loop,
            "the incomplete gradients": self.incomplete,
            "the main grads": self.main_grads,
            **dict(ordered),
        }


def require_jobs_range(stop: int, loop: dict[str, int]) -> None:
    """For a newcomer's first range. The job's `stop` is 0 if it has none."""
    if stop <= loop["iteration"]:
        raise UsageError(
            f"the job is at iteration {loop['iteration']}, so this rank would skip a range that "
            f"ends at {stop}, and repeat what follows it. Begin at the epoch of "
            "membership.iteration."
        )
    if loop["stop"] not in (0, stop):
        raise MismatchError(f"this rank's range ends at {stop}, and the job's at {loop['stop']}.")


def _discover_live(engine: "Engine") -> Iterable[tuple[str, Any]]:
    """All members would wait for a collection, so there is one only if garbage is likely."""
    found = {id(one): (name, one) for name, one in _discover(engine)}
    is_plain = len(dict(found.values())) == len(found)
    if is_plain and sum(isinstance(one, Optimizer) for _, one in found.values()) <= 1:
        return found.values()
    found.clear()
    gc.collect()
    return _discover(engine)


def _discover(engine: "Engine") -> Iterable[tuple[str, Any]]:
    """PyTorch keeps no list of these objects, and the wrapper may be younger than they are."""
    found = _scan()
    if gc.get_freeze_count() > 0 and not any(isinstance(one, Optimizer) for one in found):
        gc.unfreeze()  # the collector does not list what is frozen
        found = _scan()
        gc.freeze()

    names = {id(p): name for name, p in zip(engine.names, engine.parameters, strict=True)}
    names |= {id(master): engine.names[index] for index, master in engine.masters.items()}
    optimizers: dict[int, str] = {}
    for one in found:
        if isinstance(one, Optimizer):
            if first := next((names[id(p)] for p in parameters_in(one) if id(p) in names), None):
                optimizers[id(one)] = f"the {type(one).__name__} of {first!r}"
                yield optimizers[id(one)], one
    parts = {id(part) for one in found for part in getattr(one, "_schedulers", ())}
    for one in found:
        if isinstance(one, torch.amp.GradScaler) and one.is_enabled():
            yield f"the {type(one).__name__}", one
        elif isinstance(one, LRScheduler) and id(one) not in parts:
            if owner := optimizers.get(id(getattr(one, "optimizer", None))):
                yield f"the {type(one).__name__} of {owner}", one


def _scan() -> list[Any]:
    objects = gc.get_objects()
    wanted = (Optimizer, LRScheduler, torch.amp.GradScaler)
    types = {kind for kind in set(map(type, objects)) if issubclass(kind, wanted)}
    return [one for one in objects if type(one) in types]


def _has_state_dict(holder: Any) -> bool:
    return hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")


def _state_of(holder: Any) -> Any:
    return holder.state_dict() if _has_state_dict(holder) else holder


def _load_into(holder: Any, state: Any) -> None:
    if isinstance(holder, Optimizer):
        holder.load_state_dict(state)
        _undo_casts(holder, state)
    elif _has_state_dict(holder):
        holder.load_state_dict(state)
    elif _load_item(holder, state) is not holder:
        raise ValueError("it has another type or shape.")


def _load_item(own: Any, state: Any) -> Any:
    """Returns `own`, changed in place, if it can be. So it keeps its device and its holders."""
    if isinstance(own, torch.Tensor) and isinstance(state, torch.Tensor):
        fits = (own.shape, own.dtype) == (state.shape, state.dtype)
        return own.copy_(state) if fits else state.to(own.device)
    if isinstance(own, dict) and isinstance(state, dict):
        loaded = {key: _load_item(own.get(key), value) for key, value in state.items()}
        own.clear()
        for key, value in loaded.items():  # a `Counter` has an `update` of its own
            own[key] = value
        return own
    if isinstance(own, list) and isinstance(state, list):
        own[:] = map(_load_item, [*own, *[None] * len(state)], state)
        return own
    if type(own) is tuple and type(state) is tuple and len(own) == len(state):
        return tuple(map(_load_item, own, state))
    return state


def _undo_casts(optimizer: Optimizer, saved: Any) -> None:
    """`load_state_dict` rounds to each parameter's dtype, though the state may be wider."""
    numbers = (number for group in saved.get("param_groups", ()) for number in group["params"])
    for number, parameter in zip(numbers, parameters_in(optimizer), strict=False):
        own = optimizer.state.get(parameter, {})
        for key, value in saved.get("state", {}).get(number, {}).items():
            loaded = own.get(key)
            if torch.is_tensor(loaded) and torch.is_tensor(value) and loaded.dtype != value.dtype:
                own[key] = value.to(loaded.device)
