"""Which process group a wrapper uses, and what is known of it."""

from typing import Any

import torch.distributed as dist

from gradsync.errors import UsageError


def choose_group(process_group: Any, device_mesh: Any) -> Any:
    if device_mesh is not None:
        if process_group is not None:
            raise UsageError("pass process_group or device_mesh, not both.")
        if device_mesh.ndim != 1:
            raise UsageError(f"device_mesh must have one dimension, not {device_mesh.ndim}.")
        return device_mesh.get_group(mesh_dim=0)
    if not dist.is_initialized():
        return None
    if process_group is None:
        return dist.group.WORLD
    if not isinstance(process_group, dist.ProcessGroup):
        raise UsageError(f"this rank is not a member of process_group, which is {process_group!r}.")
    return process_group
