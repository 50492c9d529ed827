"""Which process group a wrapper uses, and what is known of it."""

import itertools
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from gradsync.errors import UsageError

_wrappers_made = weakref.WeakKeyDictionary[Any, Iterator[int]]()


def choose_group(process_group: Any, device_mesh: Any, optional: bool = False) -> Any:
    """None stands for a job of one process, or if a group is `optional`, for the lack of one."""
    if device_mesh is not None:
        if process_group is not None:
            raise UsageError("Cannot specify both process_group and device_mesh arguments.")
        if device_mesh.ndim != 1:
            raise UsageError(f"Only 1D device mesh is supported, but got {device_mesh}.")
        return device_mesh.get_group(mesh_dim=0)
    if process_group is None:
        return None if optional and not dist.is_initialized() else _default_group()
    if isinstance(process_group, dist.ProcessGroup | dist.ProcessGroupGloo):
        return process_group
    raise UsageError(f"this rank is not a member of process_group, which is {process_group!r}.")


def _default_group() -> Any:
    if dist.is_initialized():
        return dist.group.WORLD
    size = os.environ.get("WORLD_SIZE", "").strip()
    if size.isdecimal() and int(size) > 1:
        raise UsageError(
            f"Default process group has not been initialized, but WORLD_SIZE is {size}, so each "
            "rank would train alone. Call init_process_group first."
        )
    return None


def is_registered(group: Any) -> bool:
    """Not so for a group that was split off or built by hand, or has been destroyed."""
    return group in dist.distributed_c10d._world.pg_map


def store_of(group: Any) -> Any:
    if is_registered(group):
        return dist.distributed_c10d._get_process_group_store(group)
    store = group.get_group_store() if hasattr(group, "get_group_store") else None
    if store is None:
        raise UsageError(
            "process_group has no store that gradsync can reach. Build it as "
            "ProcessGroup(store, rank, size), or with new_group."
        )
    return store


def private_store(group: Any) -> Any:
    """Keys that only this wrapper's peers share. Each rank must ask once for each wrapper."""
    number = next(_wrappers_made.setdefault(group, itertools.count()))
    return PrefixStore(f"gradsync/wrapper/{number}", store_of(group))


def global_ranks(group: Any) -> list[int]:
    """By the group's own numbers. Empty if PyTorch has no record of them."""
    return list(dist.get_process_group_ranks(group)) if is_registered(group) else []
