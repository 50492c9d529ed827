"""The wrapper under `torch.compile`."""

import copy

import gradsync
import pytest
import torch
from ranks import Net, loss, mlp, on_ranks
from torch import nn


@pytest.mark.parametrize("outside", [False, True])
@on_ranks(2)
def test_a_compiled_model_launches_a_bucket_before_its_backward_ends(r, outside):
    layers = nn.Sequential(*(nn.Linear(512, 512) for _ in range(6)))
    net = Net(lambda m, x: m.layers(x), layers=layers)
    twin, events = copy.deepcopy(net), []

    def compile_(module):
        return torch.compile(module, backend="aot_eager")

    wrapper = r.wrap(net if outside else compile_(net), bucket_cap_mb=2)
    model = compile_(wrapper) if outside else wrapper
    layers[5].weight.register_post_accumulate_grad_hook(lambda _: events.append("last layer"))
    for step in range(3):
        x = r.batch(step, 4, 512).requires_grad_()
        x.register_hook(lambda _: events.append("input"))
        net.zero_grad()
        twin.zero_grad()
        loss(twin(x.detach())).backward()
        value = loss(model(x))
        nodes, compiled = [value.grad_fn], set()
        while nodes:
            node = nodes.pop()
            compiled |= {node} if "CompiledFunction" in node.name() else set()
            nodes += [following for following, _ in node.next_functions if following]
        value.backward()
        r.assert_reduced(net, twin)
    # Unsplit, there would be one node, and all gradients would come at its end.
    assert len(compiled) > 1
    assert events[-2:] == ["last layer", "input"]
    assert wrapper.report().buckets[0].overlapped


@on_ranks(1)
def test_compiled_autograd_is_refused(r):
    model, twin = r.pair(mlp())
    for way_in in (model, model.module):
        value = loss(way_in(r.batch(0)))
        with (
            pytest.raises(gradsync.UsageError, match="Compiled autograd is not compatible with"),
            torch._dynamo.compiled_autograd._enable(lambda graph: graph),
        ):
            value.backward()
    assert all(p.grad is None for p in model.parameters())
    r.step(model, twin, 1)
