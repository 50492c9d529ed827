"""How a wrapper sets NCCL up: as the user has set up the process group."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from gradsync import _C
from gradsync.errors import UsageError

# By device type: the address of a `gradsync_nccl_backend` (csrc/nccl.hpp) that serves it.
BACKENDS: dict[str, int] = {"cuda": _C.nccl_backend} if _C.with_cuda else {}

_CONFIG_FIELDS = (
    "cga_cluster_size",
    "min_ctas",
    "max_ctas",
    "traffic_class",
    "collnet_enable",
    "cta_policy",
    "nvls_ctas",
)


@dataclass
class Gpu:
    """csrc/gpu.hpp reads these."""

    backend: int
    high_priority: bool
    config: dict[str, int]
    network: str
    register_buffers: bool

    @staticmethod
    def of(device: torch.device, group: Any) -> "Gpu | None":
        if device.type not in BACKENDS:
            _refuse_if_accelerator(device)
            return None
        options = _options_of(group, device)
        config = getattr(options, "config", None)
        return Gpu(
            backend=BACKENDS[device.type],
            high_priority=getattr(options, "is_high_priority_stream", True)
            or _is_set("TORCH_NCCL_HIGH_PRIORITY"),
            config={key: getattr(config, key) for key in _CONFIG_FIELDS if hasattr(config, key)},
            network=getattr(config, "net_name", None) or "",
            register_buffers=_registers_buffers(),
        )


def _refuse_if_accelerator(device: torch.device) -> None:
    if device.type == "cuda":
        raise UsageError(
            "the parameters are on a GPU, but gradsync was built without CUDA. Install it again "
            "with nvcc on the PATH and GRADSYNC_CUDA=1."
        )
    if device.type not in ("cpu", "meta"):  # the extension names a parameter that has no values
        raise UsageError(f"the parameters are on {device}, but gradsync needs the CPU or CUDA.")


def _options_of(group: Any, device: torch.device) -> Any:
    try:
        return group._get_backend(device).options
    except (AttributeError, RuntimeError):  # no group, or none of its backends has such options
        return None


def _registers_buffers() -> bool:
    """Whether either of the variables is set with which DDP's buckets would be registered."""
    hook = _is_set("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK")
    return hook or os.environ.get("DDP_DISABLE_COMM_MEM") == "0"


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "y", "yes", "t", "true")
