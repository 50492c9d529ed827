"""Parameters that only some of the ranks hold, as the experts of a mixture do."""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn

from gradsync.errors import UsageError
from gradsync.torch import _norms

if TYPE_CHECKING:
    from gradsync.torch._engine import Engine
    from gradsync.torch._setup import Options

_of_module = weakref.WeakKeyDictionary[nn.Module, "weakref.ref[Experts]"]()


def expert_names(module: nn.Module) -> set[str]:
    """What the wrapper's own reducer must leave alone, in this module and those inside it."""
    names: set[str] = set()
    for prefix, layer in module.named_modules() if _of_module else ():
        if (experts := _experts_of(layer)) is not None:
            own = experts.groups | _match_buffers(layer, experts.patterns)
            names.update(f"{prefix}.{name}".removeprefix(".") for name in own)
    return names


def _experts_of(module: nn.Module) -> "Experts | None":
    return _of_module[module]() if module in _of_module else None


def _names_in(module: nn.Module, table: str) -> list[str]:
    return [
        f"{prefix}.{key}".removeprefix(".")
        for prefix, layer in module.named_modules(remove_duplicate=False)
        for key in getattr(layer, table).keys()
    ]


class Experts:
    """A wrapper's `expert_groups`: for each group an inner wrapper, which follows the outer one.

    Tokens come to an expert from many ranks, so the gradients on the ranks that hold it add up to
    that of the sum of all ranks' losses. The inner wrapper divides by the number of holders. Each
    contribution is therefore scaled by holders / ranks, which gives the gradient of the mean loss.
    """

    def __init__(self) -> None:
        self.groups: dict[str, Any] = {}
        """By a parameter's or buffer's name, the ranks that hold it, or None for only this one."""
        self.patterns: dict[str, Any] = {}
        """The same by pattern, for buffers that appear later."""
        self._wrappers: list[Any] = []
        self._parameters: list[nn.Parameter] = []
        self._hooks: list[Any] = []
        self._step_counted = True
        self._is_a_copy = False

    def claim(self, module: nn.Module, patterns: Mapping[str, Any], options: "Options") -> None:
        """Takes the experts away from the module's next reducer, and from its older wrapper."""
        if patterns:
            _require_support(options)
            self.patterns = {p: _group_of(p, g, options.process_group) for p, g in patterns.items()}
            self.groups = _match_parameters(module, self.patterns)
            self.groups |= _match_buffers(module, self.patterns)
        if (older := _experts_of(module)) is not None:
            older.close()
        if patterns:
            _of_module[module] = weakref.ref(self)

    def connect(self, outer: "Engine", wrap: Callable[..., Any], init_sync: bool) -> None:
        """Collective."""
        if not self.groups:
            return
        module, options, everyone = outer.module, outer.options, outer.options.process_group
        named = dict(module.named_parameters())
        holders = {name: _size(group) for name, group in self.groups.items() if name in named}
        self._parameters = [named[name] for name in holders]
        for group in dict.fromkeys(self.groups.values()):
            if _size(group) > 1:
                part = _PartOf(module, group, self.groups, self.patterns)
                settings = {**_settings(options), "process_group": group, "init_sync": init_sync}
                self._wrappers.append(wrap(part, **settings))

        weakref.finalize(self, _remove, self._hooks)
        for name, count in holders.items():
            if count < _size(everyone) and _can_train(named[name]):
                self._hooks.append(_scale_gradients(named[name], count / _size(everyone)))
        if everyone is not None:
            spreads = {name: _norms.Spread((everyone,), count) for name, count in holders.items()}
            self._hooks.append(_norms.note_spreads(module, spreads))

        outer.after_step.append(_weakly(self._after_outer_step))
        for wrapper in self._wrappers:
            wrapper._live.after_step.append(_weakly(self._after_inner_step))

    def before_forward(self) -> None:
        for wrapper in self._wrappers:
            wrapper._pre_forward()

    def after_forward(self, outputs: list[torch.Tensor]) -> None:
        for wrapper in self._wrappers:
            wrapper._post_forward(outputs)
        for output in outputs if self._is_a_copy else ():
            output.register_hook(_refuse_to_train_a_copy)

    def prepare_for_backward(self, outputs: list[torch.Tensor]) -> None:
        for wrapper in self._wrappers:
            wrapper.reducer.prepare_for_backward(outputs)

    def set_reducing(self, on: bool) -> None:
        for wrapper in self._wrappers:
            wrapper.require_backward_grad_sync = on

    def take_part(self) -> None:
        for wrapper in self._wrappers:
            wrapper.take_part(weight=1)

    def abandon(self) -> None:
        for wrapper in self._wrappers:
            wrapper.abandon()

    def require_equal_weight(self, weight: float) -> None:
        if self.groups and weight != 1:
            raise UsageError(
                f"a weight of {weight} cannot be used with expert_groups, since an expert's "
                "gradient mixes the tokens of several ranks. Scale this rank's loss instead, or "
                "call take_part(weight=1) to count as zeros."
            )

    def refuse_join(self) -> None:
        if self.groups:
            raise UsageError(
                "join cannot be used with expert_groups, since the other ranks still need this "
                "rank's experts. Let a rank without data run forward and backward on no tokens."
            )

    def close(self) -> None:
        _remove(self._hooks)
        for wrapper in self._wrappers:
            wrapper._live.close()
        self.groups, self.patterns, self._wrappers, self._parameters = {}, {}, [], []

    def __reduce__(self) -> tuple[Any, ...]:
        return Experts, (), {"_is_a_copy": self._is_a_copy or bool(self.groups)}

    # A rank that abandons a step tells only its own expert groups, but all hear of it in the outer
    # one, which ends its step first.

    def _after_outer_step(self, reduced: bool) -> None:
        self._step_counted = reduced
        self._after_inner_step(reduced)

    def _after_inner_step(self, _reduced: bool) -> None:
        for parameter in () if self._step_counted else self._parameters:
            parameter.grad = None


class _PartOf(nn.Module):
    """A second root for a module's layers, with only one group's experts. It is never called."""

    def __init__(
        self, module: nn.Module, group: Any, groups: dict[str, Any], patterns: dict[str, Any]
    ) -> None:
        super().__init__()
        self._group, self._groups, self._patterns = group, groups, patterns
        tables = {key: vars(module)[key] for key in ("_parameters", "_buffers", "_modules")}
        vars(self).update(tables, _whole=module)

    @property
    def _ddp_params_and_buffers_to_ignore(self) -> set[str]:
        groups = self._groups | _match_buffers(self, self._patterns)
        ours = {name for name, group in groups.items() if group is self._group}
        return {*_names_in(self, "_parameters"), *_names_in(self, "_buffers")} - ours

    @property
    def training(self) -> bool:
        return bool(vars(self)["_whole"].training)

    @training.setter
    def training(self, _on: bool) -> None:
        pass


def _require_support(options: "Options") -> None:
    if options.weighted:
        raise UsageError(
            "weighted=True cannot be used with expert_groups, since an expert's gradient mixes "
            "the tokens of several ranks. Scale each rank's loss instead."
        )
    if options.main_grad:
        raise UsageError(
            "main_grad=True cannot be used with expert_groups, since what a kernel adds to an "
            "expert's main grad would not be scaled."
        )


def _fits(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(f".{name}", pattern)  # "*.a" fits "a"


def _match(names: Iterable[str], patterns: dict[str, Any]) -> dict[str, Any]:
    """The first pattern that fits a name counts."""
    return {n: group for n in names for p, group in reversed(patterns.items()) if _fits(n, p)}


def _match_buffers(module: nn.Module, patterns: dict[str, Any]) -> dict[str, Any]:
    return _match(_names_in(module, "_buffers"), patterns)


def _match_parameters(module: nn.Module, patterns: dict[str, Any]) -> dict[str, Any]:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        if not any(_fits(name, pattern) for name in parameters):
            raise UsageError(f"{pattern!r} is in expert_groups, but matches no parameter's name.")
    groups = _match(parameters, patterns)
    first_names: dict[int, str] = {}
    for name, parameter in parameters.items():
        first = first_names.setdefault(id(parameter), name)
        if groups.get(name, "shared") is not groups.get(first, "shared"):
            raise UsageError(
                f"{first!r} and {name!r} are one parameter, but expert_groups gives them "
                "different groups.",
                parameters=[first, name],
            )
    return groups


def _group_of(pattern: str, holders: Any, everyone: Any) -> Any:
    if getattr(holders, "ndim", None) == 1:  # a DeviceMesh
        holders = holders.get_group(mesh_dim=0)
    if holders is None:
        return None
    if not isinstance(holders, dist.ProcessGroup):
        raise UsageError(
            f"expert_groups[{pattern!r}] is {holders!r}, but it must be the process group or 1-D "
            "mesh of the ranks that hold the same experts as this one, or None if no other does."
        )
    ours = dist.get_process_group_ranks(everyone) if everyone is not None else []
    if outside := sorted(set(dist.get_process_group_ranks(holders)) - set(ours)):
        raise UsageError(
            f"expert_groups[{pattern!r}] has ranks {outside}, which the wrapper's group lacks.",
            ranks=outside,
        )
    return holders


def _settings(options: "Options") -> dict[str, Any]:
    same = ("bucket_cap_mb", "bucket_cap_mb_list", "wire_dtype", "buffer_rules", "deadline")
    same_too = ("overlap", "shared_memory", "check_replicas")
    return {
        **{name: getattr(options, name) for name in same + same_too},
        "gradient_as_bucket_view": options.bucket_views,
        "forward_sync_buffers": options.broadcasts_buffers,
        "sync_bare_module": options.sync_bare_module is not False,  # one warning is enough
    }


def _size(group: Any) -> int:
    return 1 if group is None else int(group.size())


def _can_train(parameter: nn.Parameter) -> bool:
    return parameter.is_floating_point() or parameter.is_complex()


def _scale_gradients(parameter: nn.Parameter, factor: float) -> Any:
    """Also of a frozen parameter, which may be unfrozen later."""
    trained = parameter.requires_grad
    handle = parameter.requires_grad_().register_hook(functools.partial(_scaled, factor))
    parameter.requires_grad_(trained)
    return handle


def _scaled(factor: float, gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None else gradient * factor


def _remove(hooks: list[Any]) -> None:
    while hooks:
        hooks.pop().remove()


def _weakly(method: Callable[[bool], None]) -> Callable[[bool], None]:
    ref = weakref.WeakMethod(method)
    return lambda reduced: None if (alive := ref()) is None else alive(reduced)


def _refuse_to_train_a_copy(_gradient: torch.Tensor) -> NoReturn:
    raise UsageError(
        "this wrapper is a copy, so it has lost its expert_groups. Run it under no_grad(), or wrap "
        "its .module again."
    )
