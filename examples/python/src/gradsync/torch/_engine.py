"""One wrapper's reducer, and the Python that it calls once a step."""

import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from gradsync import _C
from gradsync.errors import UsageError
from gradsync.torch import _main_grad, _process
from gradsync.torch._buffers import BROADCAST, MEAN, SUM_OF_CHANGES, Buffers, Named
from gradsync.torch._gpu import Gpu
from gradsync.torch._hook import HookRunner
from gradsync.torch._report import StepReport, report_from
from gradsync.torch._setup import Group, Options, Setup
from gradsync.torch._structure import Structure, parameters_of, sparse_tables
from gradsync.torch._subclasses import plain_parts


def _weakly(method: Callable[..., Any], otherwise: Any) -> Callable[..., Any]:
    """The garbage collector cannot see a cycle that runs through the extension."""
    ref = weakref.WeakMethod(method)
    return lambda *args: otherwise if (alive := ref()) is None else alive(*args)


def _rebase_after_loading(module: nn.Module, _keys: Any) -> None:
    for engine in _process.engines():
        if engine.module is module:
            engine.rebase_buffers()


class Engine:
    def __init__(self, module: nn.Module, options: Options) -> None:
        """Collective."""
        self.module = module
        self.options = options
        self.closed = False
        self.in_forward = False
        self.on_step: Callable[[], None] | None = None
        self.after_step: list[Callable[[bool], None]] = []
        self.masters: dict[int, torch.Tensor] = {}  # by the index of their parameter
        self._hook: HookRunner | None = None

        named = parameters_of(module)
        for name, parameter in named.items():
            if isinstance(parameter, nn.UninitializedParameter):
                raise UsageError(
                    f"{name!r} is not initialised. Run a forward pass before wrapping."
                )
        self._structure = Structure(module, named.values())
        self._buffers = Buffers(module, self._structure, options.buffer_rules)
        self._lenders = self._settle_claims(named)
        named = {n: p for n, p in named.items() if all(id(p) not in e.ids for e in self._lenders)}
        if not named:
            raise UsageError("the module has no parameters that are left to synchronise.")
        self._names = list(named)
        self.parameters = list(named.values())
        self.ids: frozenset[int] = frozenset(map(id, self.parameters))
        self.device = next(
            (p for p in self.parameters if p.requires_grad), self.parameters[0]
        ).device

        self._connect()
        _process.register(self)
        if options.main_grad:
            _main_grad.provide(self)
        if "sum_of_changes" in options.buffer_rules.values():
            module.register_load_state_dict_post_hook(_rebase_after_loading)

    def _settle_claims(self, named: dict[str, nn.Parameter]) -> list["Engine"]:
        """Closes the older wrappers that this one replaces. The others keep what they share."""
        ids = set(map(id, named.values()))
        if any(ids & other.ids for other in _process.engines()):
            gc.collect()  # so that ranks agree on which of them still exist
        layers = set(self.module.modules())
        nested = [vars(layer).get("_engine") for layer in layers]
        lenders = []
        for other in _process.engines():
            if (other.module in layers or other.ids <= ids) and other not in nested:
                other.close()
            elif shared := [name for name, p in named.items() if id(p) in other.ids]:
                if other.options.process_group is not self.options.process_group:
                    raise UsageError(
                        f"{shared[0]!r} is synchronised by another wrapper, over another process "
                        "group. Put it on the ignore list of one of them.",
                        parameters=shared,
                    )
                lenders.append(other)
        return lenders

    def _connect(self) -> None:
        options, tables = self.options, sparse_tables(self.module)
        members = zip(self._names, self.parameters, strict=True)
        self.handle = _C.Handle(
            Setup(
                members=[(name, p, id(p) in tables) for name, p in members],
                device=self.device,
                gpu=Gpu.of(self.device, options.process_group),
                group=Group.of(options),
                caps=options.caps,
                caps_are_listed=bool(options.bucket_cap_mb_list),
                wire=options.wire,
                mode=options.mode,
                weighted=options.weighted,
                deadline=options.seconds,
                hook=self._hook,
                overlap=options.overlap is None or bool(options.overlap),
                begin_step=_weakly(self._begin_step, None),
                list_buffers=_weakly(self._list_buffers, []),
                end_step=_weakly(self._end_step, []),
                after_step=_weakly(self._after_step, None),
                take_added_mark=_weakly(self._take_added_mark, False),
            )
        )
        self._positions = self.handle.positions()
        self.handle.track(self._buffers.collect(False))

    def close(self) -> None:
        self.closed = True
        self.handle.close()

    def install_hook(self, hook: Callable[..., Any], state: object) -> None:
        """Collective. A hook needs buckets of another kind, so the reducer is made anew."""
        if self._hook is not None:
            raise UsageError(
                "register_comm_hook or register_builtin_comm_hook can only be called once."
            )
        if self.options.wire_dtype is not None:
            raise UsageError("a communication hook and wire_dtype do the same job. Choose one.")
        self.handle.prepare()
        if self.options.main_grad and any(
            self.handle.main_grad(i, False) is not None for i in self._positions
        ):
            raise UsageError("register_comm_hook would drop the main grads. Call zero_grad first.")
        self._hook = HookRunner(hook, state, self.options)
        self._hook.parameters = [self.parameters[i] for i in self._positions]
        self.handle.close()
        self._connect()

    def broadcast_state(self, root: int, with_buffers: bool) -> None:
        """Collective."""
        named: Named = [
            (n, p, BROADCAST) for n, p in zip(self._names, self.parameters, strict=True)
        ]
        named += [(f"{self._names[i]}'s master", m, BROADCAST) for i, m in self.masters.items()]
        self.handle.broadcast(plain_parts(named) + self._buffers.collect(with_buffers), root)

    def rebase_buffers(self) -> None:
        self.handle.rebase(self._buffers.collect(False))

    def check(self) -> None:
        self.handle.prepare()
        self._structure.check()

    def before_optimizer_step(self, has_closure: bool) -> None:
        if self._hook is not None and self._hook.runs_optimizer_step():
            return  # perhaps on a thread that must not take the reducer's lock
        self.handle.note_optimizer_step(has_closure)
        self._structure.check()

    def report(self) -> StepReport | None:
        fields = self.handle.report()
        if fields is None:
            return None
        return report_from(fields, [self._names[i] for i in self._positions])

    def assign_main_grad(self, index: int, value: torch.Tensor | None) -> None:
        if value is None:
            # Megatron's backward puts back whatever its forward found.
            if not _C.in_backward():
                self.handle.clear_main_grad(index)
        elif not _C.in_backward() and value is not self.handle.main_grad(index, self.in_forward):
            raise UsageError(
                f"the main grad of {self._names[index]!r} cannot be replaced. Change it in place, "
                "or set it to None.",
                parameters=[self._names[index]],
            )

    def _begin_step(self) -> None:
        self._structure.check()
        if self.on_step is not None:
            self.on_step()

    def _after_step(self, reduced: bool) -> None:
        for callback in self.after_step:
            callback(reduced)

    def _list_buffers(self, about_to_write: tuple[int, ...] = ()) -> Named:
        options = self.options
        if not self._buffers.exist or not (options.broadcasts_buffers or options.buffer_rules):
            return []
        return self._buffers.collect(options.broadcasts_buffers, about_to_write)

    def _end_step(self, is_root: bool, in_place: bool) -> Named:
        written = (MEAN, SUM_OF_CHANGES) if is_root else (BROADCAST, MEAN, SUM_OF_CHANGES)
        return self._list_buffers(() if in_place else written)

    def _take_added_mark(self, index: int) -> bool:
        attributes = vars(self.parameters[index])
        marked = bool(attributes.get("grad_added_to_main_grad"))
        attributes["grad_added_to_main_grad"] = False
        return marked
