"""One wrapper's reducer, and the Python that it calls once a step."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from gradsync import _C
from gradsync.errors import UsageError
from gradsync.torch import _groups, _main_grad, _process, _rivals
from gradsync.torch._bare_module import BarePasses
from gradsync.torch._buffers import BROADCAST, DEFAULT, Buffers, Named
from gradsync.torch._elastic import refusals
from gradsync.torch._elastic.member import Member
from gradsync.torch._gpu import Gpu
from gradsync.torch._hook import HookRunner
from gradsync.torch._optimizers import Optimizers, parameters_in
from gradsync.torch._report import StepReport, report_from
from gradsync.torch._setup import Group, Options, Setup
from gradsync.torch._sharded.gradients import ShardedGradients
from gradsync.torch._sharded.joined import JoinedRanks
from gradsync.torch._sharded.partial import PartialGradient
from gradsync.torch._structure import Structure, parameters_of, sparse_tables
from gradsync.torch._subclasses import plain_parts
from gradsync.torch._waiting import Requests

_BEFORE_FORWARD, _AFTER_STEP, _AFTER_STEP_IN_GRAPH = range(3)  # Listing
_HOOK_OR_SHARDS = "a communication hook needs whole gradients, so shard_gradients must be False."
_HOOK_MAY_DIVERGE = (
    "this communication hook may leave the ranks with different gradients, which a "
    "ShardedOptimizer would mix. Use one of PyTorch's averaging hooks, or wire_dtype."
)


def _weakly(method: Callable[..., Any], otherwise: Any) -> Callable[..., Any]:
    """The garbage collector cannot see a cycle that runs through the extension."""
    ref = weakref.WeakMethod(method)
    return lambda *args: otherwise if (alive := ref()) is None else alive(*args)


def _rebase_after_loading(module: nn.Module, _keys: Any) -> None:
    for engine in _process.engines():
        if engine.module is module:
            engine.rebase_buffers()


def _require_parameters(named: dict[str, nn.Parameter]) -> None:
    if not named:
        raise UsageError(
            "the module has no parameters to synchronise. DistributedDataParallel is not needed "
            "when a module doesn't have any parameter that requires a gradient."
        )
    for name, parameter in named.items():
        if isinstance(parameter, nn.UninitializedParameter):
            raise UsageError(
                f"{name!r} is not initialised. Modules with uninitialized parameters can't be used "
                "with DistributedDataParallel. Run a dummy forward pass before wrapping."
            )


class Engine:
    def __init__(self, module: nn.Module, options: Options) -> None:
        """Collective, except with `min_ranks`, where `member.start` must follow."""
        refusals.require_only_wrapper(is_elastic=options.min_ranks is not None)
        self.member = None if options.min_ranks is None else Member(options)
        self.module = module
        self.options = options
        self.closed = False
        self.in_forward = False
        self.steps = 0
        self.on_step: Callable[[], None] | None = None
        self.after_step: list[Callable[[bool], None]] = []
        self.masters: dict[int, torch.Tensor] = {}  # by the index of their parameter
        self.requests = Requests()
        self.sharded = ShardedGradients(self)
        self.joined = JoinedRanks(self)
        self._hook: HookRunner | None = None
        self._announced = False
        self._trains_in_eval = False
        self._reducing = True
        self._weight = 1.0

        group = options.process_group
        self.ranks = _groups.global_ranks(group)
        self._group_was_registered = _groups.is_registered(group)
        self._bare = BarePasses(module, options)
        has_store = options.size > 1 and self.member is None
        self.store: Any = _groups.private_store(group) if has_store else None
        self.optimizers = Optimizers(self)

        named = parameters_of(module)
        _require_parameters(named)
        self._structure = Structure(module, named.values())
        self._buffers = Buffers(module, self._structure, options)
        try:
            self.claims = _rivals.Claims(self, named)
            self.names = list(self.claims.own)
            self.parameters = list(self.claims.own.values())
            self.ids: frozenset[int] = frozenset(map(id, self.parameters))
            self._structure.know(self.ids.union(*(other.ids for other in self.claims.lenders)))
            trained = (p for p in self.parameters if p.requires_grad)
            self.device = next(trained, self.parameters[0]).device
            self._connect()
        except BaseException:
            self.closed = True
            _rivals.fill_vacancies()
            raise
        _process.register(self)
        weakref.finalize(self, _rivals.fill_vacancies).atexit = False
        if options.main_grad:
            _main_grad.provide(self)
        if "sum_of_changes" in options.buffer_rules.values():
            module.register_load_state_dict_post_hook(_rebase_after_loading)

    def _connect(self, membership: _C.Membership | None = None) -> None:
        options, tables, splits = self.options, sparse_tables(self.module), self.sharded.splits
        members = zip(self.names, self.parameters, strict=True)
        self.handle = _C.Handle(
            Setup(
                members=[(name, p, id(p) in tables) for name, p in members],
                device=self.device,
                gpu=Gpu.of(
                    self.device, self.member.origin if self.member else options.process_group
                ),
                group=None if self.member else Group.of(options),
                membership=membership,
                caps=options.caps,
                caps_are_listed=bool(options.bucket_cap_mb_list),
                wire=options.wire,
                # Nobody sees the tensor of a sharded gradient, so a copy would be wasted.
                mode="view" if splits and options.mode == "copy" else options.mode,
                shard_bounds=[split.bounds for split in splits],
                weighted=options.weighted,
                deadline=options.seconds,
                hook=self._hook,
                overlap=options.overlap is None or bool(options.overlap),
                is_local_pass=_weakly(self._is_local_pass, True),
                begin_step=_weakly(self._begin_step, None),
                before_pass=_weakly(self.sharded.before_pass, None),
                after_local_pass=_weakly(self.sharded.after_local_pass, None),
                check_pass=_weakly(self._structure.check, None),
                list_buffers=_weakly(self._list_buffers, []),
                count_step=_weakly(self._count_step, False),
                after_step=_weakly(self._after_step, None),
                take_added_mark=_weakly(self._take_added_mark, False),
                while_waiting=_weakly(self._while_waiting, None),
            )
        )
        self._positions = self.handle.positions()
        self.handle.set_reducing(self._reducing)
        self.handle.track(self._buffers.everything(options.broadcasts_buffers))
        if options.check_replicas and not (self._hook is not None and self._hook.may_diverge):
            self.handle.check_replicas(options.init_sync)

    def close(self, reason: str = "its wrapper was closed", has_finished: bool = True) -> None:
        """Ranks may close at different times. A peer that waits for this rank hears the reason."""
        if not self.closed:
            self.closed = True
            self._buffers.spared.catch_up()
            if self.member is not None:
                self.member.close(has_finished)
            self.handle.close(reason)
            _rivals.fill_vacancies()

    def is_open(self) -> bool:
        """It closes once its process group has been destroyed."""
        if self._group_is_gone() and not _C.in_backward():
            self.close("its process group was destroyed")
        return not self.closed

    def _group_is_gone(self) -> bool:
        return self._group_was_registered and not _groups.is_registered(self.options.process_group)

    def install_hook(self, hook: Callable[..., Any], state: object) -> None:
        """Collective. A hook needs buckets of another kind, so the reducer is made anew."""
        self.refuse_with_min_ranks(
            "a communication hook", "its collectives would wait for a lost rank. Use wire_dtype"
        )
        if self._hook is not None:
            raise UsageError(
                "register_comm_hook or register_builtin_comm_hook can only be called once."
            )
        if self.options.wire_dtype is not None:
            raise UsageError("a communication hook and wire_dtype do the same job. Choose one.")
        if self.sharded.splits:
            raise UsageError(_HOOK_OR_SHARDS)
        self._require_no_main_grads("register_comm_hook")
        self.claims.activate()
        runner = HookRunner(hook, state, self.options)
        if runner.may_diverge and self.joined.followers:
            raise UsageError(_HOOK_MAY_DIVERGE)
        self._hook = runner
        self._hook.parameters = [self.parameters[i] for i in self._positions]
        self._reconnect()

    def refuse_with_min_ranks(self, feature: str, reason: str) -> None:
        if self.member is not None:
            refusals.refuse(feature, reason)

    def require_shardable(self, shards_gradients: bool) -> None:
        self.refuse_with_min_ranks("a ShardedOptimizer", "a shard would be lost with its rank")
        if self.options.size > 1 and (shards_gradients or self.sharded.splits):
            if self._hook is not None:
                raise UsageError(_HOOK_OR_SHARDS)
            self._require_no_main_grads("sharding the gradients")
            for index, name in enumerate(self.names):
                if index not in self.sharded.owned and self.sharded.part_of(index) is not None:
                    raise UsageError(
                        f"{name!r} has a sharded gradient, which may be about to change its "
                        "owners. Call the wrapper's zero_grad first.",
                        parameters=[name],
                    )
        if self._hook is not None and self._hook.may_diverge:
            raise UsageError(_HOOK_MAY_DIVERGE)

    def shard_gradients(self) -> None:
        """Collective. Ownership is fixed when a reducer is made, so a change makes a new one."""
        if (splits := self.sharded.plan()) != self.sharded.splits:
            self.sharded.splits = splits
            self._reconnect()

    def _require_no_main_grads(self, what: str) -> None:
        self.handle.prepare()
        if self.options.main_grad and any(
            self.handle.main_grad(i, False) is not None for i in self._positions
        ):
            raise UsageError(f"{what} would drop the main grads. Call zero_grad first.")

    def _reconnect(self) -> None:
        self.closed = True  # for as long as it has no reducer
        self.handle.close("")
        self._connect()
        self.closed = False

    def replace_reducer(self, membership: _C.Membership | None) -> None:
        """Collective: for the current members, or for this rank alone. It may be in backward."""
        self.handle.retire()
        self._connect(membership)

    def take_over(self, saved: bytes) -> None:
        """Collective: a new reducer goes on from the last one's state."""
        self.handle.take_over(saved)
        self.handle.set_weight(self._weight)

    def set_reducing(self, on: bool) -> None:
        self._reducing = on
        self.handle.set_reducing(on)

    def set_weight(self, weight: float) -> None:
        self.handle.set_weight(weight)
        self._weight = weight

    def broadcast_buffers(self, root: int) -> None:
        """Collective: those that the ranks have in common between two steps."""
        self.handle.broadcast(self._buffers.everything(self.options.broadcasts_buffers), root)

    def settle_buffers(self) -> None:
        """Writes the values that were kept from them for a graph's sake."""
        self._buffers.spared.catch_up()

    def broadcast_state(self, root: int, with_buffers: bool) -> None:
        """Collective."""
        named: Named = [(n, p, BROADCAST) for n, p in zip(self.names, self.parameters, strict=True)]
        named += [
            (f"{self.names[i]}'s master", master, BROADCAST)
            for i, master in self.masters.items()
            if master.dtype != self.parameters[i].dtype  # or the two share their memory
        ]
        if self.handle.checks_replicas():  # or a rank that has joined would drift from here on
            named += [(name, state, DEFAULT) for name, state in self.optimizers.states()]
        self.handle.broadcast(plain_parts(named) + self._buffers.everything(with_buffers), root)

    def rebase_buffers(self) -> None:
        self._buffers.spared.clear()
        self.handle.rebase(self._buffers.everything(False))

    def report(self) -> StepReport | None:
        return self.member.report(self._own_report) if self.member else self._own_report()

    def _own_report(self) -> StepReport | None:
        fields = self.handle.report()
        if fields is None:
            return None
        return report_from(fields, [self.names[i] for i in self._positions], self.options.size)

    def main_grad(self, index: int) -> torch.Tensor | None:
        partial = self.sharded.main_grad(index)
        return self.handle.main_grad(index, self.in_forward) if partial is None else partial

    def assign_main_grad(self, index: int, value: torch.Tensor | None) -> None:
        if value is None:
            # Megatron's backward puts back whatever its forward found.
            if not _C.in_backward():
                self.handle.clear_main_grad(index)
                self.sharded.drop(index)
        elif isinstance(value, PartialGradient) and value.part is self.sharded.part_of(index):
            return  # after `main_grad *= factor`
        elif not _C.in_backward() and value is not self.handle.main_grad(index, self.in_forward):
            raise UsageError(
                f"the main grad of {self.names[index]!r} cannot be replaced. Change it in place, "
                "or set it to None.",
                parameters=[self.names[index]],
            )

    # Forward and the optimizer

    def before_forward(self, with_gradients: bool) -> None:
        """Outside backward. Evaluation takes no lock, and never communicates."""
        buffers = self._buffers
        trains = with_gradients and (self.module.training or self._trains_in_eval)
        if trains:
            self.before_training()
        broadcasts = trains and self.handle.forward_broadcast()[0] != 0
        if (buffers.spared or buffers.postponed) and not self.handle.has_live_forward():
            buffers.spared.catch_up()
            if not broadcasts:
                buffers.postponed.catch_up()
        if not with_gradients:
            return
        self.claims.activate()
        if self.claims.has_rival_on_other_ranks():
            self.handle.stop_checking_replicas()
        self._structure.refresh()
        self._bare.last_forward_trained = self.module.training
        if trains and self.options.size > 1:
            buffers.note_forward()
            self.optimizers.note_forward()
        if broadcasts:
            self._begin_step()  # ranks that have joined come to the broadcast only after that
        self.handle.before_forward(trains)
        self.requests.withdraw(self)
        self.in_forward = True

    def before_training(self) -> None:
        """Where an iteration may begin. The reducer may be another one afterwards."""
        if self.member is not None and not _C.in_backward():
            self.member.before_training()

    def after_forward(self, reduces: bool, outputs: list[torch.Tensor]) -> None:
        """It is also a forward of each wrapper that trains a layer of this one's module."""
        self.handle.note_forward(reduces, outputs)
        for lender in self.claims.lenders_to_tell():
            lender._bare.last_forward_trained = self.module.training
            lender.handle.note_forward(reduces, outputs)

    def is_trained_by(self, optimizer: torch.optim.Optimizer) -> bool:
        if self._hook is not None and self._hook.runs_optimizer_step():
            return False  # the hook runs it, perhaps on a thread that must not take our lock
        strangers = self._structure.stranger_ids
        return (
            self.claims.active
            and any(id(p) in self.ids or id(p) in strangers for p in parameters_in(optimizer))
            and self.is_open()
        )

    def before_optimizer_step(self, optimizer: torch.optim.Optimizer, has_closure: bool) -> None:
        if self.member is not None:
            refusals.require_local_optimizer(optimizer)
        if has_closure:
            self.before_training()
        self._structure.check()
        self.optimizers.before_step(optimizer, has_closure)
        if not has_closure:
            self.before_update(optimizer)
        self._buffers.spared.catch_up()

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        """Once the optimizer's gradients exist, which with a closure is after each call of it."""
        if self.member is not None:
            self.member.state.incomplete.discard(self, optimizer)

    def after_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.handle.after_optimizer_step()
        if self.member is not None:
            self.member.after_update(optimizer)

    # What the extension calls

    def _is_local_pass(self, had_forward: bool) -> bool:
        if self._group_is_gone():
            return True
        if is_local := self._bare.is_local(had_forward):
            self.optimizers.note_local_pass()
        return is_local

    def _begin_step(self) -> None:
        if self.member is not None:
            self.member.require_joined("a step")
        self.joined.release()
        if not self._announced and self.on_step is not None:
            self.on_step()
        self._announced = True

    def _count_step(self) -> bool:
        """Returns whether `_after_step` has anything to do."""
        self.steps += 1
        self._announced = False
        self._weight = 1.0
        self._trains_in_eval = not self._bare.last_forward_trained and not self.module.training
        self.requests.withdraw(self)
        return bool(self.after_step or self.joined.followers or self.member)

    def _after_step(self, reduced: bool) -> None:
        if self.member is not None:
            self.member.after_step(reduced)
        self.joined.after_step()
        if self.sharded.splits:
            self.sharded.after_step(reduced)
        for callback in self.after_step:
            callback(reduced)

    def _list_buffers(self, listing: int, graph_lives: bool) -> Named:
        if not (self.options.broadcasts_buffers or self.options.buffer_rules):
            return []
        if listing == _BEFORE_FORWARD:
            return self._buffers.for_forward(graph_lives)
        return self._buffers.for_step(graph_lives, listing == _AFTER_STEP_IN_GRAPH)

    def _take_added_mark(self, index: int) -> bool:
        attributes = vars(self.parameters[index])
        marked = bool(attributes.get("grad_added_to_main_grad"))
        attributes["grad_added_to_main_grad"] = False
        return marked

    def _while_waiting(self) -> None:
        if self.closed or self.member is not None:  # min_ranks allows no other wrapper with peers
            return
        if self in (everyone := _process.engines()) and len(everyone) > 1:
            self.requests.while_waiting(self)
