"""The wrapper."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import nn
from torch._compile import _disable_dynamo
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.distributed.utils import _to_kwargs
from torch.nn.parallel.distributed import _find_tensors

from gradsync import _C
from gradsync.errors import UsageError
from gradsync.torch import _compat, _process
from gradsync.torch._blueprint import Blueprint
from gradsync.torch._dtensor import localize
from gradsync.torch._elastic.membership import Membership
from gradsync.torch._elastic.refusals import require_replicas
from gradsync.torch._engine import Engine
from gradsync.torch._experts import Experts
from gradsync.torch._groups import choose_group
from gradsync.torch._join import Joining
from gradsync.torch._pipelining import follow_weight_passes
from gradsync.torch._report import StepReport
from gradsync.torch._setup import Options
from gradsync.torch._surface import DdpSurface


class DistributedDataParallel(DdpSurface):
    """PyTorch's `DistributedDataParallel`, for any pattern of forward and backward passes.

    When `backward()` returns, each `.grad` is the mean over the ranks, or `None` if no rank used
    the parameter. Every rank must run the same number of backward passes outside `no_sync()`.
    Construction is collective. The positional arguments are DDP's, and the others are:

    Args:
        main_grad: Sum gradients in fp32, in `param.main_grad`. `.grad` stays `None`.
        wire_dtype: Send gradients as `torch.bfloat16`, `torch.float16` or `torch.int8`.
        weighted: Allow `set_weight` any weight, and not just 0 and 1.
        buffer_rules: "broadcast", "before_forward", "mean", "sum_of_changes" or "local", by a
            buffer's name or a pattern such as "*.running_mean". The first match counts.
        deadline: The longest wait for other ranks, in seconds. By default the group's timeout.
        overlap: `False` keeps every bucket until backward has ended.
        shared_memory: Whether ranks on one host sum from each other's memory.
        sync_bare_module: Whether a backward pass through `.module` is a step. `False` leaves it
            local, as DDP does. By default it is one in training mode, with a warning.
        check_replicas: Raise `DriftError` if the ranks' parameters come to differ.
        expert_groups: For parameters that only some ranks hold: by a name or a pattern such as
            "*.experts.*", the group of the ranks that hold the same ones, or `None` if none does.
        min_ranks: Go on when a rank is lost, for as long as this many are left, and let ranks
            join. See `membership`.
    """

    _membership: Membership | None = None
    _postpones_buffers = False

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[int | torch.device] | None = None,
        output_device: int | torch.device | None = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: Any = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = True,
        static_graph: bool = False,
        delay_all_reduce_named_params: Any = None,
        param_to_hook_all_reduce: Any = None,
        mixed_precision: Any = None,
        device_mesh: Any = None,
        skip_all_reduce_unused_params: bool = False,
        bucket_cap_mb_list: Sequence[float] | None = None,
        batched_grad_copy: bool = False,
        forward_sync_buffers: bool | None = None,
        lazy_bucket_allocation: bool = False,
        *,
        main_grad: bool = False,
        wire_dtype: torch.dtype | None = None,
        weighted: bool = False,
        buffer_rules: Mapping[str, str] | None = None,
        deadline: float | timedelta | None = None,
        overlap: bool | None = None,
        shared_memory: bool = True,
        sync_bare_module: bool | None = None,
        check_replicas: bool = True,
        expert_groups: Mapping[str, Any] | None = None,
        min_ranks: int | None = None,
    ) -> None:
        nn.Module.__init__(self)
        Joinable.__init__(self)
        if not isinstance(module, nn.Module):
            raise UsageError(f"only a torch.nn.Module can be wrapped, not {type(module)}.")
        _compat.refuse_arguments(
            delay_all_reduce_named_params=delay_all_reduce_named_params,
            param_to_hook_all_reduce=param_to_hook_all_reduce,
            mixed_precision=mixed_precision,
            lazy_bucket_allocation=lazy_bucket_allocation,
        )
        _compat.warn_of_deprecated(broadcast_buffers, check_reduction)
        if device_mesh is not None:
            self.device_mesh = device_mesh
        buffers_at_start = forward_sync_buffers is not None or broadcast_buffers is not False
        if forward_sync_buffers is None:
            forward_sync_buffers = buffers_at_start
        options = Options(
            process_group=choose_group(process_group, device_mesh, optional=min_ranks is not None),
            bucket_cap_mb=bucket_cap_mb,
            bucket_cap_mb_list=bucket_cap_mb_list,
            bucket_views=gradient_as_bucket_view,
            broadcasts_buffers=forward_sync_buffers,
            main_grad=main_grad,
            wire_dtype=wire_dtype,
            weighted=weighted,
            buffer_rules=dict(buffer_rules or {}),
            deadline=deadline,
            overlap=overlap,
            shared_memory=shared_memory,
            sync_bare_module=sync_bare_module,
            check_replicas=check_replicas,
            init_sync=init_sync,
            postpones_buffers=self._postpones_buffers,
            min_ranks=min_ranks,
        )
        if min_ranks is not None:
            require_replicas(module, min_ranks, expert_groups)
        self._experts = Experts()
        self._experts.claim(module, expert_groups or {}, options)
        localize(module, options.process_group, self._experts.groups)
        engine = Engine(module, options)
        self._engine = engine
        self._blueprint: Blueprint | None = None  # only a copy has one
        self.module = module
        self.device = engine.device
        self.device_type = engine.device.type
        self.device_ids, self.output_device = _compat.choose_devices(
            device_ids, output_device, engine.device
        )
        if engine.member is not None:
            engine.member.start(engine, buffers_at_start)
            self._membership = Membership(engine.member)
        elif init_sync:
            engine.broadcast_state(0, buffers_at_start)
        self._experts.connect(engine, DistributedDataParallel, init_sync)
        engine.on_step = _notifier_of(self)
        self.require_backward_grad_sync = True
        self._set_ddp_fields(dim, find_unused_parameters, static_graph)

    # What is new

    @property
    def membership(self) -> Membership | None:
        """The job's ranks, and what a rank that joins gets. `None` without `min_ranks`."""
        return self._membership

    def set_weight(self, weight: float) -> None:
        """Sets this rank's weight for the next step only, such as its number of tokens."""
        if weight != 1 and self._live.handle.has_graph():
            raise UsageError(
                "set_weight cannot be used while a CUDA graph of a step exists, since a replay "
                "keeps the weight that was captured. Scale the loss instead."
            )
        self._set_weight(weight)

    def _set_weight(self, weight: float) -> None:
        self._experts.require_equal_weight(weight)
        if weight not in (0, 1) and not self._live.options.weighted:
            raise UsageError(f"a weight of {weight} needs weighted=True in the constructor.")
        self._live.set_weight(float(weight))

    def take_part(self, weight: float = 0) -> None:
        """In place of `backward()`, for a rank with no batch: gets the other ranks' gradients.

        With a weight, what this rank has accumulated under `no_sync()` counts too.
        """
        self._live.before_training()
        self._set_weight(weight)
        self._live.claims.activate()
        self._live.handle.take_part()
        self._experts.take_part()

    def abandon(self) -> None:
        """In place of `backward()`: every rank drops this step, and has no gradients."""
        self._live.before_training()
        self._live.claims.activate()
        self._live.handle.abandon()
        self._experts.abandon()

    def report(self) -> StepReport | None:
        """What happened in the last step, or `None` before the first."""
        return None if self._engine is None else self._engine.report()

    def close(self) -> None:
        """Stops synchronising and frees the connections. The module goes on working, alone.

        Ranks may close at different times. One that waits for a closed rank gets a `PeerError`.
        """
        self._blueprint = None
        self._experts.close()
        if self._engine is not None:
            error = sys.exc_info()[1]  # as in a `finally`
            is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
            self._engine.close(has_finished=is_clean)

    # DDP's interface

    @_disable_dynamo(recursive=False)
    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        with torch.autograd.profiler.record_function("DistributedDataParallel.forward"):
            inputs, kwargs = self._pre_forward(*inputs, **kwargs)
            try:
                output = self._run_ddp_forward(*inputs, **kwargs)
            finally:
                if self._engine is not None:
                    self._engine.in_forward = False
            return self._post_forward(output)

    @_disable_dynamo(recursive=False)
    def _run_ddp_forward(self, /, *inputs: Any, **kwargs: Any) -> Any:
        with self._inside_ddp_forward():
            return self.module(*inputs, **kwargs)

    @_disable_dynamo
    def _pre_forward(self, /, *inputs: Any, **kwargs: Any) -> Any:
        if self.device_ids:
            device = torch.device(self.device_type, self.device_ids[0])
            moved = _to_kwargs(inputs, kwargs, device, self.use_side_stream_for_tensor_copies)
            inputs, kwargs = (moved[0][0], moved[1][0]) if moved[0] else ((), {})
        if not _C.in_backward():  # there it is a checkpoint's second run, or a hook's
            self._before_forward(torch.is_grad_enabled())
        return inputs, kwargs

    @_disable_dynamo
    def _post_forward(self, output: Any) -> Any:
        if self._engine is not None:
            self._engine.in_forward = False
        if torch.is_grad_enabled():
            self._after_forward([t for t in _find_tensors(output) if t.grad_fn is not None])
        return output

    def _follows_forward(self) -> "Engine | None":
        engine = self._engine
        follows = engine is not None and engine.is_open() and not engine.claims.is_inside_rival()
        return engine if follows else None

    def _before_forward(self, with_gradients: bool) -> None:
        if (engine := self._follows_forward()) is None:
            return
        if with_gradients:
            follow_weight_passes()
            if self._join_config.throw_on_early_termination:
                Join.notify_join_context(self)
        engine.before_forward(with_gradients)
        self._experts.before_forward()

    def _after_forward(self, outputs: list[torch.Tensor]) -> None:
        self._experts.after_forward(outputs)
        if (engine := self._follows_forward()) is not None:
            engine.after_forward(self._reducing, outputs)
        elif self._blueprint is not None and self._reducing:
            if not outputs and self.module.training:  # they are hidden in some object
                self._connect()
            if self._engine is not None and not self._engine.closed:
                self._engine.after_forward(True, [])
            for tensor in outputs:
                tensor.register_hook(functools.partial(_connect_in_pass, weakref.ref(self)))

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Also drops the main grads."""
        if (engine := self._engine) is not None and not engine.closed:
            engine.sharded.settle()
            if engine.options.main_grad:
                engine.handle.clear()
                engine.sharded.drop()
        super().zero_grad(set_to_none)

    @property
    def require_backward_grad_sync(self) -> bool:
        return self._reducing

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, on: bool) -> None:
        self._reducing = bool(on)
        self._experts.set_reducing(self._reducing)
        if self._engine is not None and not self._engine.closed:
            self._engine.set_reducing(self._reducing)

    @property
    def forward_sync_buffers(self) -> bool:
        return self._engine is not None and self._engine.options.broadcasts_buffers

    @forward_sync_buffers.setter
    def forward_sync_buffers(self, on: bool) -> None:
        self._live.options.broadcasts_buffers = on

    broadcast_buffers = forward_sync_buffers

    def join(
        self,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
    ) -> contextlib.AbstractContextManager[None]:
        if enable:
            self._experts.refuse_join()
        if throw_on_early_termination and self.process_group is not None:
            return Join([self], enable, throw_on_early_termination=True)
        return Joining(self._live, divide_by_initial_world_size, enable)

    def join_hook(self, **kwargs: Any) -> JoinHook:
        self._experts.refuse_join()
        return _LeavingJoin(self, kwargs.get("divide_by_initial_world_size", True))

    # A copy connects to its peers when it is first trained, so that one rank alone can make one.

    def __copy__(self) -> "DistributedDataParallel":
        """A second name for the same wrapper."""
        other = object.__new__(type(self))
        other.__dict__ = self.__dict__
        return other

    def __getstate__(self) -> dict[str, Any]:
        blueprint = self._blueprint if self._engine is None else Blueprint.of(self._engine)
        dropped = {"_engine": None, "process_group": None, "reducer": None, "_lazy_init_ran": False}
        return {**vars(self), **dropped, "_membership": None, "_blueprint": blueprint}

    def __setstate__(self, state: dict[str, Any]) -> None:
        added_since_first_release = {
            "_experts": Experts(),
            "_blueprint": Blueprint(),
            "_logged": {},
        }
        nn.Module.__setstate__(self, added_since_first_release | state)
        _process.register_copy(self)

    def _connect_if_trained_by(self, optimizer: torch.optim.Optimizer) -> None:
        trained = {id(p) for g in optimizer.param_groups for p in g["params"] if p.grad is not None}
        if self._reducing and any(id(p) in trained for p in self.module.parameters()):
            self._connect()

    def _connect(self) -> None:
        """Collective, unless the copy is closed or its module has another wrapper by now."""
        blueprint, ids = self._blueprint, set(map(id, self.module.parameters()))
        if blueprint is None or any(ids & other.ids for other in _process.engines()):
            return
        self._engine = Engine(self.module, blueprint.options())
        self._engine.on_step = _notifier_of(self)
        self._blueprint = None
        self.require_backward_grad_sync = self._reducing
        self._set_ddp_fields(self.dim, self.find_unused_parameters, self.static_graph)

    @property
    def _live(self) -> Engine:
        if self._engine is None:
            self._connect()
        if self._engine is None:
            raise UsageError("this wrapper is closed, or is a copy whose module has another one.")
        return self._engine


def _connect_in_pass(ref: "weakref.ref[DistributedDataParallel]", _gradient: torch.Tensor) -> None:
    wrapper = ref()
    if wrapper is not None and wrapper._engine is None and not _C.pass_is_partial():
        wrapper._connect()
        if wrapper._engine is not None:
            wrapper._engine.handle.join_pass()


def _notifier_of(wrapper: DistributedDataParallel) -> Callable[[], None]:
    """Under PyTorch's `Join`, a rank with data must announce each step."""
    ref = weakref.ref(wrapper)

    def notify() -> None:
        self = ref()
        if self is not None and not self._join_config.throw_on_early_termination:
            Join.notify_join_context(self)

    return notify


class _LeavingJoin(Joining):
    """`Join` never takes back its configuration, which would announce steps for ever."""

    def __init__(self, wrapper: DistributedDataParallel, as_zeros: bool) -> None:
        super().__init__(wrapper._live, as_zeros)
        self._wrapper = wrapper

    def post_hook(self, is_last_joiner: bool) -> None:
        super().post_hook(is_last_joiner)
        Joinable.__init__(self._wrapper)
