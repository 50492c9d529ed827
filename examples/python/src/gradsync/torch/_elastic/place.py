"""Where a rank finds its job: its number, the job's size, and the store in which ranks agree."""

import contextlib
import itertools
import os
import socket
import warnings
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, TCPStore

from gradsync.errors import JoinError, UsageError
from gradsync.torch import _gloo, _groups

_STORE = "GRADSYNC_STORE"
_wrappers_made = itertools.count()


@dataclass
class Place:
    """csrc/membership.hpp reads these."""

    store: Any
    rank: int
    size: int
    restarted: bool
    shared_memory: bool
    address: str = field(default_factory=_gloo.own_address)
    host: str = field(default_factory=lambda: os.environ.get("GRADSYNC_HOST", ""))

    connect = staticmethod(_gloo.connect)

    @staticmethod
    def find(group: Any, seconds: float, shared_memory: bool) -> "Place":
        """From the process group if there is one, and otherwise from the environment."""
        named = os.environ.get(_STORE, "").strip()
        if group is not None:
            rank, size, restarted = group.rank(), group.size(), False
            store = _connect(named, seconds) if named else _store_of(group)
            is_part = dist.is_initialized() and group is not dist.group.WORLD
            part = _groups.global_ranks(group)[:1] if is_part else []
        elif named:
            rank, size, part = _number("RANK"), _number("WORLD_SIZE"), []
            restarted = _number("TORCHELASTIC_RESTART_COUNT", "0") > 0
            store = _connect(named, seconds)
        elif (size := _number("WORLD_SIZE", "1")) > 1:
            raise UsageError(
                f"WORLD_SIZE is {size}, but the ranks have no store to meet in. Set {_STORE} to "
                "its host:port, as `python -m gradsync.launch` does, or call init_process_group."
            )
        else:
            store, rank, restarted, part = HashStore(), 0, False, []
        prefix = "/".join(map(str, ["gradsync/job", *part, next(_wrappers_made)]))
        return Place(PrefixStore(prefix, store), rank, size, restarted, shared_memory)


def _number(variable: str, default: str = "") -> int:
    text = os.environ.get(variable, default).strip()
    if not text.isdecimal() or int(text) >= 1 << 31:
        raise UsageError(f"min_ranks needs a whole number in {variable}, which is {text!r}.")
    return int(text)


def _connect(named: str, seconds: float) -> Any:
    host, _, port = named.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 1 << 16:
        raise UsageError(f"{_STORE} is {named!r}, but it must be the host:port of a TCPStore.")
    timeout = timedelta(seconds=min(max(seconds, 5), 1e6))
    try:
        return TCPStore(host.strip("[]"), int(port), timeout=timeout)
    except RuntimeError as error:
        raise JoinError(
            f"no store answers at {_STORE}={named}. `python -m gradsync.store` runs one."
        ) from error


def _store_of(group: Any) -> Any:
    store = base = _groups.store_of(group)
    while isinstance(base, PrefixStore):
        base = base.underlying_store
    if isinstance(base, TCPStore) and _listens_on(base.port):
        warnings.warn(
            "this process hosts the process group's store, so with min_ranks the job outlives any "
            f"rank but this one. Set {_STORE} to a store that runs outside the ranks.",
            stacklevel=6,
        )
    return store


def _listens_on(port: int) -> bool:
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            one = socket.socket(fileno=int(name))
            try:
                if one.family in (socket.AF_INET, socket.AF_INET6) and one.getsockname()[1] == port:
                    return True
            finally:
                one.detach()
    return False
