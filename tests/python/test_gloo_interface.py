"""Which interface the private Gloo groups use. Only loopback carries traffic here."""

import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from ipaddress import ip_address

import gradsync
import pytest
import torch
import torch.distributed as dist
from gradsync.torch import _gloo
from gradsync.torch._gloo import Interface

LOOPBACK = Interface("lo", ip_address("127.0.0.1"))
MADE_UP = [
    LOOPBACK,
    Interface("docker0", ip_address("192.0.2.1")),
    Interface("eth0", ip_address("192.0.2.2"), up=False),
    Interface("eth10", ip_address("192.0.2.3")),
    Interface("eth1", ip_address("192.0.2.4")),
    Interface("ib0", ip_address("192.0.2.5")),
    Interface("veth3", ip_address("fe80::1")),
    Interface("bond0", ip_address("2001:db8::1")),
]
BRIEFLY = timedelta(seconds=0.3)


@pytest.fixture(autouse=True)
def _plain_host(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    monkeypatch.setattr(_gloo.socket, "gethostname", lambda: "127.0.0.1")


@pytest.mark.parametrize(
    ("pattern", "wanted"),
    [
        ("eth", "eth10"),
        ("eth1", "eth10"),
        ("=eth1", "eth1"),
        ("=eth", None),
        ("eth0", None),
        ("ib,eth", "eth10"),
        ("=ib0,eth1", "eth1"),
        ("none,,ib0:1", "ib0"),
        ("^docker", "eth10"),
        ("^=docker0,eth10", "eth1"),
        ("^docker,eth,ib", "bond0"),
        ("^docker,eth,ib,bond", "lo"),
        ("lo", "lo"),
    ],
)
def test_patterns_are_read_as_nccl_reads_them(pattern, wanted):
    assert _gloo.first_match(pattern, MADE_UP) == wanted


def test_the_host_has_a_loopback_interface():
    assert LOOPBACK in _gloo.interfaces()


def test_infiniband_is_preferred_and_bridges_come_last():
    candidates, chosen = MADE_UP, []
    while name := _gloo.outward(candidates):
        chosen.append(name)
        candidates = [one for one in candidates if one.name not in (name, "eth0")]
    assert chosen == ["ib0", "eth10", "eth1", "bond0", "docker0", "veth3"]


@pytest.mark.parametrize(
    ("environment", "default", "peer_is_near", "wanted"),
    [
        ({"GLOO_SOCKET_IFNAME": "eth1", "NCCL_SOCKET_IFNAME": "ib"}, "127.0.1.1", False, None),
        ({"NCCL_SOCKET_IFNAME": "=eth1"}, "192.0.2.3", False, "eth1"),
        ({"NCCL_SOCKET_IFNAME": "none"}, "192.0.2.3", False, None),
        ({}, "192.0.2.3", False, None),
        ({}, "127.0.1.1", True, None),
        ({}, "127.0.1.1", False, "ib0"),
    ],
)
def test_who_chooses_the_interface(monkeypatch, environment, default, peer_is_near, wanted):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(_gloo, "interfaces", lambda: MADE_UP)
    monkeypatch.setattr(_gloo, "_default_address", lambda: ip_address(default))
    store = dist.HashStore()
    store.set("host/0", _gloo._host())
    store.set("host/1", _gloo._host() if peer_is_near else "another")
    assert _gloo._choose(store, 2, BRIEFLY)[0] == wanted


@pytest.mark.parametrize(("name", "value"), [("GLOO", "lo"), ("NCCL", "=none,lo")])
def test_ranks_connect_and_the_environment_stays(monkeypatch, name, value):
    monkeypatch.setenv(f"{name}_SOCKET_IFNAME", value)
    before, store = dict(os.environ), dist.HashStore()

    def sum_of_ranks(rank):
        group = _gloo.connect(store, rank, 2, timedelta(seconds=77))
        assert group.options._timeout == timedelta(seconds=77)
        total = torch.tensor([rank + 1.0])
        group.allreduce([total]).wait()
        return total.item(), group

    with ThreadPoolExecutor(2) as pool:
        assert [total for total, _ in pool.map(sum_of_ranks, range(2))] == [3, 3]
    assert dict(os.environ) == before


@pytest.mark.parametrize(
    ("name", "value", "tried"),
    [("GLOO", "missing0", "missing0"), ("NCCL", "missing", "missing1"), ("NCCL", "=lo", "lo")],
)
def test_a_failure_names_the_variable_and_the_interface(monkeypatch, name, value, tried):
    monkeypatch.setenv(f"{name}_SOCKET_IFNAME", value)
    listed = [LOOPBACK, Interface("missing1", ip_address("192.0.2.1"))]
    monkeypatch.setattr(_gloo, "interfaces", lambda: listed)
    with pytest.raises(gradsync.BackendError, match=f"over '{tried}'.*Set GLOO_SOCKET_IFNAME"):
        _gloo.connect(dist.HashStore(), 0, 2, BRIEFLY)


def test_loopback_is_refused_between_hosts(monkeypatch):
    monkeypatch.setattr(_gloo, "interfaces", lambda: [LOOPBACK])
    store = dist.HashStore()
    store.set("host/1", "another")
    with pytest.raises(gradsync.BackendError, match="GLOO_SOCKET_IFNAME.*only loopback is up"):
        _gloo.connect(store, 0, 2, BRIEFLY)
