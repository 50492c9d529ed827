"""Training on several streams has no race, and has one as soon as any wait of ours is dropped."""

import contextlib
import functools
import subprocess
from pathlib import Path

import pytest
import simulated as sim
import torch
from gradsync import _C
from ranks import D, Net, Rank, linear, loss, mlp, on_ranks, reentrant


@contextlib.contextmanager
def on(side):
    """Ordered as a careful user would, for tensors that both streams use."""
    side.wait_stream(sim.current_stream())
    with sim.stream(side):
        yield
    sim.current_stream().wait_stream(side)


def tower_on(side):
    """Half of the gradients come from another stream."""
    with on(side):
        tower = mlp()

    def forward(m, x):
        with on(side):
            y = m.tower(x)
        x.record_stream(side)
        y.record_stream(sim.current_stream())
        return m.stem(x) + y

    return Net(forward, stem=mlp(), tower=tower)


def late_net():
    def forward(m, x):
        m.steps += 1
        x = x.requires_grad_()
        for _ in range(1 + m.steps // 3):
            x = reentrant(m.cell, x)
        return x

    net = Net(forward, cell=linear())
    net.steps = 0
    return net


def net_with_buffer():
    net = Net(lambda m, x: m.a(x + m.mean.lerp_(x.mean(0), 0.1)), a=linear())
    net.register_buffer("mean", torch.zeros(D))
    return net


def train(r, model, steps=3, get=lambda p: p.grad):
    """It never waits for the device, which would hide races."""
    for step in range(steps):
        model.zero_grad()
        loss(model(r.batch(step))).backward()
        with torch.no_grad():
            for p in model.parameters():
                p.sub_(get(p))


def plain(r):
    train(r, r.wrap(mlp()))


def side_streams(r):
    train(r, r.wrap(tower_on(sim.Stream())))


def late_gradients(r):
    train(r, r.wrap(late_net()))


def main_grad(r):
    train(r, r.wrap(mlp(), main_grad=True), get=lambda p: p.main_grad)


def broadcast_buffers(r):
    train(r, r.wrap(net_with_buffer()))


def summed_buffers(r):
    train(r, r.wrap(net_with_buffer(), buffer_rules={"mean": "mean"}))


def read_on_a_stream_that_nothing_waits_for(r, model, get, clear):
    """The caller orders what the model needs, but knows nothing of the reducer's memory."""
    for step in range(3):
        side = sim.Stream()
        side.wait_stream(sim.current_stream())
        with sim.stream(side):
            clear()
            loss(model(r.batch(step))).backward()
            for p in model.parameters():
                get(p).sum()


def kept_gradients(r):
    read_on_a_stream_that_nothing_waits_for(r, r.wrap(mlp()), lambda p: p.grad, lambda: None)


def cleared_main_grads(r):
    model = r.wrap(mlp(), main_grad=True)
    read_on_a_stream_that_nothing_waits_for(r, model, lambda p: p.main_grad, model.zero_grad)


def kept_gradients_and_no_backward(r):
    model = r.wrap(mlp())
    train(r, model)
    with sim.stream(sim.Stream()):
        model.take_part()


def a_graph(r):
    with on(sim.Stream()):
        model, x, graph = r.wrap(mlp(), wire_dtype=torch.int8), r.batch(0), sim.Graph()
        train(r, model)
        model.zero_grad()
        with sim.graph(graph):
            loss(model(x)).backward()
        graph.replay()
        graph.replay()


SCENARIOS = (
    plain,
    side_streams,
    late_gradients,
    main_grad,
    broadcast_buffers,
    summed_buffers,
    kept_gradients,
    cleared_main_grads,
    kept_gradients_and_no_backward,
    a_graph,
)


def run(r, scenario, drop=""):
    """The sites of its waits, and its faults on any rank."""
    with sim.collecting_faults() as faults, sim.watching_waits(drop) as sites:
        try:
            scenario(r)
        except RuntimeError as error:
            faults.append(str(error))
    sim.synchronize()
    return sites, [fault for theirs in r.gather(faults) for fault in theirs]


@functools.cache
def functions_at(site):
    offsets = [hex(int(offset)) for offset in site.split()]
    printed = subprocess.check_output(["addr2line", "-Cf", "-e", _C.__file__, *offsets], text=True)
    return printed.splitlines()[::2]


def asker_of(site):
    """The site up to the line that has asked for the wait. `StreamOrder` only passes it on."""
    passing = sum("StreamOrder::" in name for name in functions_at(site))
    return " ".join(site.split()[: passing + 1])


class WithoutReplicaCheck(Rank):
    """Whether that check's waits are reached, or needed, depends on when its digest arrives."""

    def wrap(self, module, **options):
        return super().wrap(module, check_replicas=False, **options)


@on_ranks(2)
def check(r):
    for scenario in SCENARIOS:
        assert run(r, scenario)[1] == [], scenario.__name__
    r = WithoutReplicaCheck(r.rank, r.world, r.oracle)
    reached = {}
    for scenario in SCENARIOS:
        sites, faults = run(r, scenario)
        assert faults == [], scenario.__name__
        for site in r.gather(sites)[0]:
            reached.setdefault(asker_of(site), {})[scenario] = None
    assert len(reached) >= 8
    unnoticed = [
        site
        for site, scenarios in reached.items()
        if not any(run(r, scenario, site)[1] for scenario in scenarios)
    ]
    assert not unnoticed, [functions_at(site) for site in unnoticed]


def test_every_wait_is_needed_and_none_is_missing():
    if "-O0" not in Path(_C.__file__).with_name("built_against.txt").read_text():
        pytest.skip("waits are told apart by their callers, which needs a build with -O0")
    check()
