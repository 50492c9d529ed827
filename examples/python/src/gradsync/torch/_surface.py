"""The fields and methods that other code expects of a DDP."""

from collections.abc import Callable
from typing import Any

from torch.nn.parallel.distributed import DistributedDataParallel as TorchDDP

from gradsync.errors import UsageError
from gradsync.torch import _compat
from gradsync.torch._engine import Engine
from gradsync.torch._setup import MIB
from gradsync.torch._structure import ignored_names


class DdpSurface(TorchDDP):
    """The base of the wrapper. It takes the place of what DDP's methods do with DDP's reducer."""

    _engine: Engine | None

    @property
    def _live(self) -> Engine:
        """The engine. It raises for a wrapper that has none."""
        raise NotImplementedError

    def _set_ddp_fields(self, dim: int, find_unused_parameters: bool, static_graph: bool) -> None:
        engine = self._live
        self.process_group = engine.options.process_group
        # `torch.compile` splits graphs at this size, and refuses less than a MiB.
        self.bucket_bytes_cap = max(*engine.options.caps, MIB)
        self.dim = dim
        self.find_unused_parameters = find_unused_parameters
        self.static_graph = static_graph
        self.gradient_as_bucket_view = engine.options.bucket_views
        self.parameters_to_ignore = ignored_names(self.module)
        self.require_forward_param_sync = True
        self.use_side_stream_for_tensor_copies = True
        self.broadcast_bucket_size = 250 << 20
        self.reducer: Any = _compat.ReducerStandIn(engine)
        self.logger = None

    def will_sync_module_buffers(self) -> bool:
        return False  # not in forward, which is what DDP's callers ask about

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        """Collective. The hook runs again on a bucket whose parameters had late parts."""
        if not callable(hook):
            raise UsageError(f"a communication hook must be callable, and {hook!r} is not.")
        self._live.install_hook(hook, state)
        self.require_backward_grad_sync = self.require_backward_grad_sync  # for the new reducer

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        return {"module_name": type(self.module).__name__, "backend_name": "gradsync"}

    def _set_static_graph(self) -> None:
        self.static_graph = True

    # PyTorch's methods read these on their way to `self.reducer`, which refuses them.
    _use_python_reducer = False
    _delay_all_reduce_all_params = False
    _require_manual_backward_finalization = False
    _register_builtin_comm_hook = _compat.refusal("built-in hooks", "Use wire_dtype.")
    _register_buffer_comm_hook = _compat.refusal("buffer hooks", "Use buffer_rules.")
    _register_fused_optim = _compat.refusal("an optimizer in backward", "Step it afterwards.")
