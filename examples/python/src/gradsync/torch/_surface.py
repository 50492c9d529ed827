"""The fields and methods that other code expects of a DDP."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch._C._distributed_c10d import BuiltinCommHookType
from torch._compile import _disable_dynamo
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel.distributed import DistributedDataParallel as TorchDDP
from torch.nn.parallel.distributed import _BufferCommHookLocation

from gradsync.errors import UsageError
from gradsync.torch import _compat
from gradsync.torch._backward_optimizers import BackwardOptimizers
from gradsync.torch._buffer_hook import BufferHook
from gradsync.torch._engine import Engine
from gradsync.torch._experts import Experts
from gradsync.torch._join import is_under_join
from gradsync.torch._setup import MIB
from gradsync.torch._structure import ignored_names


class _UsageTypeError(UsageError, TypeError):
    """Where DDP raises a `TypeError`."""


class DdpSurface(TorchDDP):
    """The base of the wrapper. It takes the place of what DDP's methods do with DDP's reducer."""

    _engine: Engine | None
    _experts: Experts
    _buffer_hook: BufferHook | None = None
    _lazy_init_ran = False

    # PyTorch's methods read these on their way to `self.reducer`.
    _use_python_reducer = False
    _delay_all_reduce_all_params = False
    _require_manual_backward_finalization = False
    is_multi_device_module = False
    mixed_precision = None
    _update_process_group = _compat.refusal("_update_process_group", "Wrap the module again.")

    @property
    def _live(self) -> Engine:
        """The engine. It raises for a wrapper that has none."""
        raise NotImplementedError

    def _set_ddp_fields(self, dim: int, find_unused_parameters: bool, static_graph: bool) -> None:
        engine = self._live
        options = engine.options
        self.process_group = options.process_group
        # `torch.compile` splits graphs at this size, and refuses less than a MiB.
        self.bucket_bytes_cap = max(*options.caps, MIB)
        self.bucket_bytes_cap_list = options.caps if options.bucket_cap_mb_list else []
        self.dim = dim
        self.find_unused_parameters = find_unused_parameters
        self.static_graph = static_graph
        self.gradient_as_bucket_view = options.bucket_views
        self.parameters_to_ignore = ignored_names(self.module)
        self.require_forward_param_sync = True
        self.use_side_stream_for_tensor_copies = True
        self.broadcast_bucket_size = 250 << 20
        self.reducer: Any = _compat.ReducerStandIn(engine, self._experts)
        self.logger = None
        self._logged: dict[str, Any] = {}

    def _set_static_graph(self) -> None:
        self.static_graph = True

    @property
    def _module_parameters(self) -> list[torch.nn.Parameter]:  # type: ignore[override]
        return list(self._live.parameters)

    @property
    def _authoritative_rank(self) -> int:
        """The rank whose model every rank has after a join."""
        return self._live.handle.last_rank_with_data()

    # Communication hooks

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """Collective. docs/pytorch-hooks.md says which buckets the hook gets, and when."""
        if not callable(hook):
            self._log_and_throw(
                _UsageTypeError, f"Communication hook must be callable, and {hook!r} is not."
            )
        self._live.install_hook(hook, state)
        self._logged["comm_hook"] = getattr(hook, "__qualname__", type(hook).__qualname__)

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        hooks = {
            BuiltinCommHookType.ALLREDUCE: default_hooks.allreduce_hook,
            BuiltinCommHookType.FP16_COMPRESS: default_hooks.fp16_compress_hook,
        }
        if comm_hook_type not in hooks:
            self._log_and_throw(_UsageTypeError, f"{comm_hook_type!r} is no BuiltinCommHookType.")
        self.register_comm_hook(self.process_group, hooks[comm_hook_type])
        self._logged["comm_hook"] = str(comm_hook_type)

    @property
    def _has_rebuilt_buckets(self) -> bool:  # type: ignore[override]
        """Tells ZeRO's hooks that the buckets will stay, after which they soon begin to update.

        A hook's buckets always stay. It turns true in the step in which DDP's does, so that a
        script loses the same first steps to ZeRO's warm-up, and ends with the same parameters.
        """
        hook = self._live._hook
        return hook is not None and hook.steps >= (2 if self.static_graph else 1)

    # Buffers

    def will_sync_module_buffers(self) -> bool:
        return False  # not in forward, which is what DDP's callers ask about

    @property
    def named_module_buffers(self) -> dict[str, torch.Tensor]:  # type: ignore[override]
        ignored = self.parameters_to_ignore
        return {name: b for name, b in self.module.named_buffers() if name not in ignored}

    @property
    def modules_buffers(self) -> list[torch.Tensor]:  # type: ignore[override]
        return list(self.named_module_buffers.values())

    def _assign_modules_buffers(self) -> None:
        pass  # the two lists above are always current

    def _register_buffer_comm_hook(
        self,
        state: object,
        hook: Callable[..., Any],
        comm_hook_location: Any = _BufferCommHookLocation.POST_FORWARD,
    ) -> None:
        if not callable(hook):
            self._log_and_throw(_UsageTypeError, f"hook must be callable, and {hook!r} is not.")
        options, earlier = self._live.options, self._buffer_hook
        enabled = options.broadcasts_buffers or (earlier is not None and earlier.enabled)
        before_forward = comm_hook_location == _BufferCommHookLocation.PRE_FORWARD
        self._buffer_hook = BufferHook(hook, state, before_forward, enabled)
        options.broadcasts_buffers = False

    # Forward

    @contextlib.contextmanager
    @_disable_dynamo(recursive=False)
    def _inside_ddp_forward(self) -> Iterator[None]:
        if not self._lazy_init_ran:
            self._lazy_init()
        hook = self._buffer_hook
        around = contextlib.nullcontext() if hook is None else hook.around_forward(self)
        with around, super()._inside_ddp_forward():
            yield

    @_disable_dynamo
    def _lazy_init(self) -> None:
        """At the first forward, as in DDP, since optimizers may be attached after wrapping."""
        if self._engine is None:
            return
        self._lazy_init_ran = True
        optimizers = BackwardOptimizers(self._engine.parameters)
        if optimizers.parameters:
            self._engine.after_step.append(optimizers)

    # Logging

    def _log_and_throw(self, err_type: type[Exception], err_msg: str) -> NoReturn:
        self._logged.update(has_error=1, error=f"{err_type}: {err_msg}")
        raise err_type(err_msg)

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        """Those of DDP's entries that mean the same here. `report()` has the times."""
        group, engine = self.process_group, self._engine
        report = None if engine is None or engine.closed else engine.report()
        data = {
            "module_name": type(self.module).__name__,
            "backend_name": "gradsync",
            "rank": 0 if group is None else group.rank(),
            "world_size": 1 if group is None else group.size(),
            "iteration": 0 if report is None else report.step + 1,
        }
        if engine is not None and engine in is_under_join:
            data["join_uneven_inputs"] = 1
        return data | self._logged
