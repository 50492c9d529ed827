"""Hosts for a chaos job, each with its own namespaces for the network, process ids and host name.

The calling process becomes the switch, in a namespace with no way out. Each host has a link for
data and one to the store. A partition moves links to another bridge, so packets vanish in silence.
No namespace has a name, and all end with their processes.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import socket
import subprocess
import traceback

MOUNT, UTS, PID, NET = 0x20000, 0x4000000, 0x20000000, 0x40000000
STORE_ADDRESS = "198.51.100.254"
_libc = ctypes.CDLL(None, use_errno=True)


def _call(name, *arguments):
    if getattr(_libc, name)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def _join(pid, name):
    with open(f"/proc/{pid}/ns/{name}") as namespace:
        _call("setns", namespace.fileno(), 0)


@contextlib.contextmanager
def _restoring(name):
    with open(f"/proc/self/ns/{name}") as own:
        try:
            yield
        finally:
            _call("setns", own.fileno(), 0)


def fork(function):
    """Returns the id of a child that runs `function`, and dies with its parent at the latest."""
    pid = os.fork()
    if pid == 0:
        status = 1
        try:
            _call("prctl", 1, ctypes.c_ulong(signal.SIGKILL))  # PR_SET_PDEATHSIG
            function()
            status = 0
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(status)
    return pid


def why_not_permitted():
    """None if this process may make hosts."""
    if shutil.which("ip") is None:
        return "iproute2 is not installed"

    def attempt():
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        network = Network(1)
        assert os.waitpid(network.fork_on(0, lambda: None), 0)[1] == 0
        network.close()

    failed = os.waitpid(fork(attempt), 0)[1]
    return (
        "making network and pid namespaces, bridges and veths is not permitted" if failed else None
    )


class Network:
    def __init__(self, hosts):
        _call("unshare", NET)
        _ip(
            "link set lo up",
            *(f"link add {name} up type bridge" for name in ("near", "far", "stores")),
            # A bridge would take a port's address, and so cut all hosts off when that port leaves.
            "link set stores address 02:00:00:00:00:02",
            f"address add {STORE_ADDRESS}/24 dev stores",
        )
        self._inits = [self._make_host(host) for host in range(hosts)]
        self._cut_links = []
        self.heal()

    def fork_on(self, host, function):
        def enter():
            _join(self._inits[host], "net")
            _call("unshare", MOUNT | UTS)
            socket.sethostname(f"host{host}")
            _call("mount", None, b"/", None, ctypes.c_ulong(0x44000), None)  # MS_REC | MS_PRIVATE
            _call("mount", b"proc", b"/proc", b"proc", ctypes.c_ulong(0), None)
            function()

        with _restoring("pid"):
            _join(self._inits[host], "pid")
            return fork(enter)

    def cut(self, far_hosts, hosts_without_store):
        _ip(
            *(f"link set data{host} master far" for host in far_hosts),
            *(f"link set store{host} nomaster" for host in hosts_without_store),
        )

    def cut_link(self, *ends):
        """Two hosts send to a hardware address that nobody has, and still reach all others."""
        self._cut_links += [ends, ends[::-1]]
        for host, other in self._cut_links:
            self._set_neighbour(host, "replace", other, "lladdr 02:00:00:00:00:01 nud permanent")

    def heal(self):
        while self._cut_links:
            host, other = self._cut_links.pop()
            self._set_neighbour(host, "delete", other)
        hosts = range(len(self._inits))
        _ip(
            *(f"link set data{host} up master near" for host in hosts),
            *(f"link set store{host} up master stores" for host in hosts),
        )

    def close(self):
        """The processes of `fork_on` must have been reaped."""
        for pid in self._inits:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)

    def _set_neighbour(self, host, verb, other, details=""):
        with _restoring("net"):
            _join(self._inits[host], "net")
            _ip(f"neighbour {verb} 192.0.2.{other + 1} dev data {details}")

    def _make_host(self, host):
        """Returns the host's process 1, which keeps its namespaces alive."""
        with _restoring("net"):
            _call("unshare", NET)
            with _restoring("pid"):
                _call("unshare", PID)
                init = fork(signal.pause)
        _ip(
            f"link add data{host} type veth peer name data netns {init}",
            f"link add store{host} type veth peer name store netns {init}",
        )
        with _restoring("net"):
            _join(init, "net")
            _ip(
                f"address add 192.0.2.{host + 1}/24 dev data",
                f"address add 198.51.100.{host + 1}/24 dev store",
                *(f"link set {link} up" for link in ("lo", "data", "store")),
            )
        return init
