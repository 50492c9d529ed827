"""What the extension is told, and how the wrapper's arguments become that."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gradsync.errors import UsageError
from gradsync.torch import _gloo, _groups
from gradsync.torch._gpu import Gpu

MIB = 1 << 20
_WIRES = {None: "plain", torch.bfloat16: "bf16", torch.float16: "fp16", torch.int8: "int8"}


@dataclass
class Options:
    """The wrapper's arguments, checked."""

    process_group: Any
    bucket_cap_mb: float | None
    bucket_cap_mb_list: Sequence[float] | None
    bucket_views: bool
    broadcasts_buffers: bool
    main_grad: bool
    wire_dtype: torch.dtype | None
    weighted: bool
    buffer_rules: Mapping[str, str]
    deadline: float | timedelta | None
    overlap: bool | None
    shared_memory: bool
    sync_bare_module: bool | None
    check_replicas: bool
    init_sync: bool
    postpones_buffers: bool
    """Buffers with no rule have "before_forward"."""
    min_ranks: int | None = None

    def __post_init__(self) -> None:
        if self.wire_dtype not in _WIRES:
            raise UsageError(
                f"wire_dtype is {self.wire_dtype!r}, but it must be torch.bfloat16, torch.float16, "
                "torch.int8, or None for the gradients' own."
            )
        if self.deadline is not None and not self.seconds > 0:
            raise UsageError(f"deadline is {self.deadline!r}, but it must be positive.")
        for size in [self.bucket_cap_mb or 0, *(self.bucket_cap_mb_list or [])]:
            if not 0 <= size < math.inf:
                raise UsageError(f"a bucket's cap is {size!r} MiB, but it must be finite and >= 0.")

    @property
    def size(self) -> int:
        return 1 if self.process_group is None else int(self.process_group.size())

    @property
    def rank(self) -> int:
        return 0 if self.process_group is None else int(self.process_group.rank())

    @property
    def caps(self) -> list[int]:
        """Bytes, from the first bucket's on."""
        if self.bucket_cap_mb_list:
            sizes = list(self.bucket_cap_mb_list)
        elif self.bucket_cap_mb is None:
            sizes = [1, 25]
        else:
            sizes = [min(1, self.bucket_cap_mb), self.bucket_cap_mb]
        return [min(max(int(size * MIB), 1), 1 << 60) for size in sizes]

    @property
    def wire(self) -> str:
        return _WIRES[self.wire_dtype]

    @property
    def mode(self) -> str:
        if self.main_grad:
            return "main_grad"
        return "view" if self.bucket_views else "copy"

    @property
    def seconds(self) -> float:
        """The deadline. A job that has raised its process group's timeout needs it here too."""
        deadline = self.deadline
        if deadline is None:
            deadline = _timeout_of(self.process_group)
        return deadline.total_seconds() if isinstance(deadline, timedelta) else float(deadline)


def _timeout_of(group: Any) -> timedelta:
    try:
        timeout: timedelta = group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):  # no group, or a backend without options
        return timedelta(minutes=10)
    return timeout


@dataclass
class Group:
    """The ranks of a process group, and how to make private Gloo groups of them."""

    store: Any
    rank: int
    size: int
    ranks: list[int]
    global_ranks: list[int]
    shared_memory: bool
    host: str = field(default_factory=lambda: os.environ.get("GRADSYNC_HOST", ""))

    @staticmethod
    def of(options: Options) -> "Group | None":
        group = options.process_group
        if group is None or group.size() == 1:
            return None
        if not dist.is_gloo_available():
            raise UsageError("gradsync needs a PyTorch that was built with Gloo.")
        store, ranks = _groups.store_of(group), _groups.global_ranks(group)
        return Group(store, group.rank(), group.size(), sorted(ranks), ranks, options.shared_memory)

    connect = staticmethod(_gloo.connect)


@dataclass
class Setup:
    """csrc/settings.hpp reads these. The callbacks must not keep their wrapper alive."""

    members: list[tuple[str, torch.Tensor, bool]]
    device: torch.device
    gpu: Gpu | None
    group: Group | None
    membership: Any  # a `_C.Membership` in place of the group, or None
    caps: list[int]
    caps_are_listed: bool
    wire: str
    mode: str
    shard_bounds: list[list[int]]
    weighted: bool
    deadline: float
    hook: Any  # a HookRunner, or None
    overlap: bool
    is_local_pass: Callable[[bool], bool]
    begin_step: Callable[[], None]
    before_pass: Callable[[], None]
    after_local_pass: Callable[[], None]
    check_pass: Callable[[], None]
    list_buffers: Callable[[int, bool], list[tuple[str, torch.Tensor, int]]]
    while_waiting: Callable[[], None]
    count_step: Callable[[], bool]
    after_step: Callable[[bool], None]
    take_added_mark: Callable[[int], bool]
