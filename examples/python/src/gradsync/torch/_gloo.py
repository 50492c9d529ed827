"""Connects a private Gloo group, also on a cluster that was set up for NCCL alone."""

import ctypes
import errno
import ipaddress
import os
import socket
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from gradsync.errors import BackendError, ResourceError

_CANCELLED = "gradsync has stopped connecting"  # from backend/detail/c10d/connect_store.hpp
_SHORTAGES = [os.strerror(n) for n in (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM)]
_IFF_UP_AND_RUNNING = 0x1 | 0x40
# Where the address lies in a `sockaddr_in` and a `sockaddr_in6`.
_ADDRESS_BYTES: dict[int, slice] = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}


@dataclass(frozen=True)
class Interface:
    """One address of a network interface."""

    name: str
    address: ipaddress.IPv4Address | ipaddress.IPv6Address
    up: bool = True


def connect(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """Collective. Obeys GLOO_SOCKET_IFNAME, else NCCL_SOCKET_IFNAME, else Gloo's default.

    Returns None if the extension has cancelled it, since that has the better error.
    """
    gloo: Any = dist.ProcessGroupGloo
    tried = "its default interface"
    try:
        # Every rank leaves its host, since the environment may differ between them.
        store.set(f"host/{rank}", _host())
        name, tried = _choose(store, size, timeout)
        options = gloo._Options()
        options._timeout = timeout
        options._threads = 1  # a reducer runs one collective at a time
        options._devices = [_devices.get(one) for one in ([name] if name else _gloo_names())]
        return gloo(store, rank, size, options)
    except (RuntimeError, OSError, MemoryError) as error:
        if _CANCELLED in str(error):
            return None
        _devices.forget()  # a failed group leaves callbacks in its device
        if isinstance(error, MemoryError) or any(text in str(error) for text in _SHORTAGES):
            raise ResourceError(
                f"rank {rank} (of {size}) ran out of descriptors, threads or memory as it "
                "connected Gloo. See `ulimit -a`, or close the wrappers that are no longer used. "
                f"The cause: {error}",
                ranks=[rank],
            ) from error
        raise BackendError(
            f"rank {rank} (of {size}) could not connect Gloo over {tried}. gradsync needs Gloo for "
            "its step record, even beside NCCL. Set GLOO_SOCKET_IFNAME to an interface on which "
            f"all ranks reach each other. The cause: {error}"
        ) from error


def own_address() -> str:
    """Where other hosts reach this one, on the interface that `connect` takes among several."""
    known = interfaces()
    name = _gloo_names()[0]
    if name is None and (pattern := os.environ.get("NCCL_SOCKET_IFNAME")):
        name = first_match(pattern, known)
    if name is None:
        default = _default_address()
        if not default.is_loopback or (name := outward(known)) is None:
            return str(default)
    addresses = [one.address for one in known if one.name == name]
    if not addresses:
        raise BackendError(f"GLOO_SOCKET_IFNAME names {name!r}, which has no address on this host.")
    return str(min(addresses, key=lambda address: address.is_link_local))


def watchable(group: Any) -> Any:
    """A process group's own Gloo backend, whose connections show that a rank has died, or None."""
    if "TORCH_GLOO_LAZY_INIT" in os.environ:  # looking at a connection would wait for it
        return None
    try:
        backend = group._get_backend(torch.device("cpu"))
    except (AttributeError, RuntimeError):
        return None
    return backend if type(backend) is dist.ProcessGroupGloo else None


class _Devices:
    """One Gloo device for each interface, since each has a thread and several descriptors."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_name: dict[str | None, Any] = {}
        os.register_at_fork(after_in_child=self._disown)

    def get(self, interface: str | None) -> Any:
        """None stands for Gloo's default."""
        gloo: Any = dist.ProcessGroupGloo
        with self._lock:
            # With that variable, a device cannot tell the connections of two groups apart.
            if (
                interface not in self._by_name
                or "GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER" in os.environ
            ):
                # A device that connects lazily is shut down with its first group.
                self._by_name[interface] = (
                    gloo.create_default_device(lazy_init=False)
                    if interface is None
                    else gloo.create_device(interface=interface, lazy_init=False)
                )
            return self._by_name[interface]

    def forget(self) -> None:
        with self._lock:
            self._by_name.clear()

    def _disown(self) -> None:
        """A child that destroyed a device would take its socket out of the parent's poll set."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._by_name))
        self._lock = threading.Lock()
        self._by_name = {}


_devices = _Devices()


def _gloo_names() -> Sequence[str | None]:
    """The interfaces that PyTorch would give a Gloo group."""
    own = os.environ.get("GLOO_SOCKET_IFNAME", "")
    return [name for name in own.split(",") if name] if len(own) > 1 else [None]


def _choose(store: Any, size: int, timeout: timedelta) -> tuple[str | None, str]:
    """An interface, or None to leave the choice to Gloo, and what an error should call it."""
    own = os.environ.get("GLOO_SOCKET_IFNAME", "")
    if len(own) > 1:  # PyTorch ignores a shorter one
        return None, f"{own!r}, which GLOO_SOCKET_IFNAME names"
    pattern = os.environ.get("NCCL_SOCKET_IFNAME")
    # One that matches nothing is for NCCL to refuse: a job on CPUs may just have inherited it.
    if pattern and (name := first_match(pattern, interfaces())):
        return name, f"{name!r}, which matches NCCL_SOCKET_IFNAME={pattern}"
    address = _default_address()
    if not address.is_loopback or _on_one_host(store, size, timeout):
        names = [repr(one.name) for one in interfaces() if one.address == address]
        return None, f"{names[0] if names else 'the interface'} with its default address, {address}"
    name = outward(interfaces())
    if name is None:
        raise OSError("the ranks are on several hosts, and only loopback is up on this one.")
    return name, f"{name!r}, which was chosen because Gloo's default is loopback"


def first_match(pattern: str, candidates: Sequence[Interface]) -> str | None:
    """Reads `pattern` as NCCL does: prefixes, whole names after `=`, exclusions after `^`.

    Like NCCL it takes the system's order, and not the pattern's. But loopback and link-local
    addresses come last, since a pattern such as `^docker` is not meant to choose them.
    """
    excludes = pattern.startswith("^")
    exact = pattern.removeprefix("^").startswith("=")
    entries = pattern.removeprefix("^").removeprefix("=").split(",")
    names = tuple(name for entry in entries if (name := entry.partition(":")[0]))

    def listed(name: str) -> bool:
        return not names or (name in names if exact else name.startswith(names))

    matches = [one for one in candidates if one.up and listed(one.name) != excludes]
    matches.sort(key=lambda one: (one.address.is_link_local, one.address.is_loopback))
    return matches[0].name if matches else None


def outward(candidates: Sequence[Interface]) -> str | None:
    """NCCL's own preference: InfiniBand, then all but the bridges of containers, then those."""
    usable = [one for one in candidates if not one.address.is_loopback]
    usable = [one for one in usable if not one.address.is_link_local] or usable
    choices = (first_match(pattern, usable) for pattern in ("ib", "^docker,virbr", "docker,virbr"))
    return next(filter(None, choices), None)


class _IfAddrs(ctypes.Structure):
    """The first fields of `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def interfaces() -> list[Interface]:
    """This host's IP addresses, in the order of `getifaddrs`, which NCCL and Gloo follow too."""
    if sys.platform != "linux":  # the structures differ, and there is no NCCL
        return []
    libc = ctypes.CDLL(None, use_errno=True)
    head = ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(head)) != 0:
        raise OSError(ctypes.get_errno(), "could not list the network interfaces")
    found = []
    try:
        pointer = head.value
        while pointer:
            entry = _IfAddrs.from_address(pointer)
            family = ctypes.c_ushort.from_address(entry.address).value if entry.address else 0
            if part := _ADDRESS_BYTES.get(family):
                address = ipaddress.ip_address(ctypes.string_at(entry.address, part.stop)[part])
                up = entry.flags & _IFF_UP_AND_RUNNING == _IFF_UP_AND_RUNNING
                found.append(Interface(os.fsdecode(entry.name), address, up))
            pointer = entry.next
    finally:
        libc.freeifaddrs(head)
    return found


def _default_address() -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Gloo's default: the first address of the host's name that can be bound, or else loopback."""
    try:
        entries = socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        entries = []
    for family, kind, _, _, address in entries:
        try:
            with socket.socket(family, kind) as probe:
                probe.bind(address)
        except OSError:
            continue
        return ipaddress.ip_address(address[0])
    return ipaddress.ip_address("127.0.0.1")


def _host() -> str:
    """The same for processes that share a loopback interface."""
    try:
        kernel = Path("/proc/sys/kernel/random/boot_id").read_text()
        return kernel + os.readlink("/proc/self/ns/net")
    except OSError:
        return socket.gethostname()


def _on_one_host(store: Any, size: int, timeout: timedelta) -> bool:
    keys = [f"host/{rank}" for rank in range(size)]
    store.wait(keys, timeout)
    own = _host().encode()
    return all(store.get(key) == own for key in keys)
