"""The public class."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch.distributed.algorithms.join import Joinable, JoinHook

from gradsync.errors import UsageError
from gradsync.torch import _process
from gradsync.torch._join import is_under_join, prepare_join_for_shards
from gradsync.torch._sharded import agreement, kinds, loading, norm, saving
from gradsync.torch._sharded.blanks import Blanks
from gradsync.torch._sharded.gradient_check import GradientCheck
from gradsync.torch._sharded.inner import Group, Inner
from gradsync.torch._sharded.partial import Part
from gradsync.torch._sharded.peers import Peers
from gradsync.torch._sharded.shard import Shard
from gradsync.torch._sharded.update import update
from gradsync.torch._sharded.wrappers import Wrappers


class ShardedOptimizer(torch.optim.Optimizer, Joinable):
    """Runs `optimizer_class` on one shard of the parameters on each rank, and gathers the results.

    The parameters end as under the unsharded optimizer, and each rank holds its part of the state.
    Construction, `add_param_group`, `step`, `clip_grad_norm_` and `consolidate_state_dict` are
    collective.

    Args:
        params: Parameters or groups of a module that gradsync's wrapper has wrapped.
        optimizer_class: Such as `torch.optim.AdamW`.
        shard_gradients: Give each rank only its part of the wrapper's gradients. `.grad` can then
            be cleared and scaled, and any other use raises a `UsageError`.
        sharding: "elementwise" or "per_tensor", for a class that gradsync does not know.
        defaults: The arguments of `optimizer_class`.
    """

    _is_sharded = True  # for the wrapper, which cannot import this class

    def __init__(
        self,
        params: Iterable[Any],
        optimizer_class: type[torch.optim.Optimizer],
        shard_gradients: bool = False,
        *,
        sharding: str | None = None,
        **defaults: Any,
    ) -> None:
        elementwise = kinds.kind_of(optimizer_class, sharding) == kinds.ELEMENTWISE
        self._is_built = False
        torch.optim.Optimizer.__init__(self, params, {})
        Joinable.__init__(self)
        self._shards_gradients = bool(shard_gradients)
        self._inner = Inner(optimizer_class, defaults)
        self._blanks = Blanks(self._inner, elementwise)
        # Changed only in place, since Lightning's proxy calls these methods with itself as `self`.
        self._consolidated: list[dict[torch.Tensor, Any]] = []  # at most one
        self._calls: dict[str, object] = {}  # since the last update, for the ranks to compare
        self._gradient_check = GradientCheck()
        parameters = [p for group in self.param_groups for p in group["params"]]
        self._wrappers = Wrappers(parameters, elementwise, self._follow)
        self._add(self.param_groups)
        self.defaults = self._inner.defaults
        self._is_built = True
        prepare_join_for_shards()
        saving.prepare_flattened_loads()
        if not self._gradients():
            for engine in self._wrappers.current():
                engine.optimizers.note_no_gradients(self)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """A `GradScaler` asks this before each step."""
        if shard := next((s for s in self._wrappers.shards.values() if s.has_main_grad), None):
            raise UsageError(
                f"a GradScaler cannot check the gradient of {shard.name!r}, since main_grad=True "
                "leaves .grad empty. Train in bf16 with no scaler, or in fp32 under autocast.",
                parameters=[shard.name],
            )
        return self._inner.takes_loss_scale

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self._is_built:
            try:
                self._wrappers.current()[0].joined.refuse("add_param_group")
                self._add([param_group])
            except BaseException:
                self.param_groups.pop()
                raise

    def _add(self, groups: list[Group]) -> None:
        parameters = [p for group in groups for p in group["params"]]
        agreement.require_distinct(parameters)
        with torch.no_grad():
            shards = self._wrappers.make_shards(parameters, self._shards_gradients)
        states = self._inner.add(groups, {shard.parameter: shard for shard in shards})
        if any(group.get("differentiable") for group in groups):
            raise UsageError("a sharded optimizer cannot be differentiable.")
        self._wrappers.adopt(shards, self._shards_gradients)
        self.state.update(states)

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters that have a gradient. When it returns, all of each is new."""
        try:
            with torch.enable_grad():
                loss = None if closure is None else closure()
            with torch.no_grad():
                self._step()
        except BaseException:
            _process.forget_step_of(self)
            raise
        return loss

    def _step(self) -> None:
        engines = self._wrappers.current()
        engine, gradients = engines[0], self._gradients()
        agreement.require_reduced(engines, gradients, "step")
        agreement.require_own_memory(gradients)
        self._consolidated.clear()
        if (loss_scale := getattr(self, "grad_scale", None)) is not None:
            norm.scale(gradients, loss_scale.to(engine.device).double().reciprocal().float())
        found_inf = getattr(self, "found_inf", None)
        found_inf = found_inf.to(engine.device) if torch.is_tensor(found_inf) else None
        if engine.joined.ranks:
            order = agreement.Order.of(self._groups(), gradients, found_inf)
            self._follow(engine.joined.order_update(self._follow, order))
        else:
            agreement.require_same(
                engine, self._groups(), gradients, self._calls, self._gradient_check
            )
            self._calls.clear()
            update(engine, self._inner, self._groups(), self.state, gradients, found_inf)

    @torch.no_grad()
    def _follow(self, order: agreement.Order) -> None:
        """On every rank, while some have joined."""
        engine, groups = self._wrappers.current()[0], self._groups()
        gradients, found_inf = order.carry_out(engine, groups)
        self._calls.clear()
        update(engine, self._inner, groups, self.state, gradients, found_inf)

    @torch.compiler.disable
    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Clips as `torch.nn.utils.clip_grad_norm_` does, and returns the norm before that.

        The norm is of all of this optimizer's gradients, and each rank reads only its part.
        """
        if not (float(max_norm) >= 0 and float(norm_type) > 0):
            raise UsageError(
                f"max_norm is {max_norm!r} and norm_type {norm_type!r}, but max_norm must not be "
                "negative, and norm_type must be positive."
            )
        engines = self._wrappers.current()
        for engine in engines:
            engine.handle.prepare()
        gradients = self._gradients()
        agreement.require_reduced(engines, gradients, "clip_grad_norm_", self)
        if not engines[0].joined.ranks:
            self._calls["clip_grad_norm_"] = float(max_norm), float(norm_type)
        total = norm.global_norm(engines[0], gradients, float(norm_type))
        norm.scale(gradients, (float(max_norm) / (total + 1e-6)).clamp(max=1.0))
        return total

    @torch.compiler.disable
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Also drops the main grads."""
        for engine, shards in self._wrappers.by_engine().items():
            engine.sharded.settle()
            for shard in shards if engine.options.main_grad else ():
                if set_to_none:
                    engine.assign_main_grad(shard.index, None)
                elif (main_grad := engine.main_grad(shard.index)) is not None:
                    main_grad.zero_()
        super().zero_grad(set_to_none)

    # Checkpoints

    @torch.no_grad()
    def consolidate_state_dict(self, to: int | None = 0) -> None:
        """Makes the next `state_dict()` on the group's rank `to` that of the unsharded optimizer,
        on the CPU. With `None` it does so on every rank."""
        engine = self._wrappers.current()[0]
        peers = Peers(engine)
        if to is not None and to not in range(peers.size):
            raise UsageError(f"to is {to!r}, but the ranks are 0 to {peers.size - 1}.")
        engine.joined.refuse("consolidate_state_dict")
        engine.handle.prepare()
        keeps = to in (None, peers.rank)
        entries = {}
        for group, shards in self._groups():
            for shard in shards:
                state = self.state[shard.parameter]
                is_stateless = shard.has_master and not (state or self._blanks.forms(group, shard))
                entries[shard.parameter] = saving.whole_entry(
                    peers, shard, state, is_stateless, keeps
                )
        self._consolidated[:] = [{p: one for p, one in entries.items() if one}] if keeps else []

    @torch.compiler.disable
    @torch.no_grad()
    def state_dict(self) -> dict[str, Any]:
        """The whole state after `consolidate_state_dict`. Otherwise this rank's shards, which
        `torch.distributed.checkpoint` can save and load into, and `torch.save` refuses."""
        with self._showing_saved_state(self._consolidated.pop() if self._consolidated else None):
            return super().state_dict()

    @contextlib.contextmanager
    def _showing_saved_state(self, shown: dict[torch.Tensor, Any] | None = None) -> Iterator[None]:
        """For PyTorch's code that reads `state`. By default it shows this rank's shards."""
        if shown is None:
            shown = {
                s.parameter: saving.sharded_entry(group, s, self.state[s.parameter], self._blanks)
                for group, shards in self._groups()
                for s in shards
                if s.parameter.requires_grad or s.was_updated
            }
        live = dict(self.state)
        try:
            self.state.clear()
            self.state.update(shown)
            yield
        finally:
            self.state.clear()
            self.state.update(live)

    @torch.compiler.disable
    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes either form, or an unsharded optimizer's. Every rank must load it."""
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = before(self, dict(state_dict)) or state_dict
        loading.load(state_dict, self._groups(), self.state, self._inner, self._blanks)
        self._consolidated.clear()
        self._calls["load_state_dict"] = True
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def __getstate__(self) -> NoReturn:
        raise UsageError(
            "a ShardedOptimizer cannot be pickled or copied, since other ranks hold parts of it. "
            "Save its state_dict() after consolidate_state_dict()."
        )

    # So that it can be listed in PyTorch's `Join`. The wrapper's hook does the work.

    def join_hook(self, **_kwargs: Any) -> JoinHook:
        if not is_under_join.get(self._wrappers.current()[0]):
            raise UsageError("list the wrapper before its sharded optimizer in Join.")
        return JoinHook()

    @property
    def join_device(self) -> torch.device:
        return self._wrappers.device

    @property
    def join_process_group(self) -> Any:
        return self._wrappers.current()[0].options.process_group

    def _groups(self) -> list[tuple[Group, list[Shard]]]:
        shards = self._wrappers.shards
        try:
            return [(group, [shards[p] for p in group["params"]]) for group in self.param_groups]
        except KeyError:
            raise UsageError(
                "a sharded optimizer's parameters were changed by hand. Use add_param_group."
            ) from None

    def _gradients(self) -> dict[Shard, torch.Tensor | Part]:
        found = ((shard, shard.gradient()) for _, shards in self._groups() for shard in shards)
        gradients = {shard: gradient for shard, gradient in found if gradient is not None}
        for shard in gradients:
            shard.require_fit()
        return gradients
