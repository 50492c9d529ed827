"""The constructor, and what may be done to a module once it is wrapped."""

import copy
import inspect
import os

import gradsync
import pytest
import torch
import torch.distributed as dist
from gradsync.torch import DistributedDataParallel
from gradsync.torch._version_check import require_same_torch
from ranks import D, Net, linear, loss, mlp, on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as TorchDDP


def test_it_takes_ddps_arguments_in_ddps_order():
    theirs = list(inspect.signature(TorchDDP).parameters)
    assert list(inspect.signature(DistributedDataParallel).parameters)[: len(theirs)] == theirs


def test_another_pytorch_is_refused_in_words():
    require_same_torch("2.11.0+cu130", "2.11.1+cu130")
    for running in ("2.12.0+cu130", "2.11.0+cpu"):
        with pytest.raises(
            ImportError, match=r"built against PyTorch 2\.11\.0\+cu130, but this is"
        ):
            require_same_torch("2.11.0+cu130", running)


@on_ranks(1, grouped=False)
def test_it_works_with_no_process_group(r):
    model, twin = r.pair(mlp(), find_unused_parameters=True, static_graph=True)
    assert isinstance(model, TorchDDP)
    assert not model.will_sync_module_buffers()
    assert list(model.state_dict()) == [f"module.{key}" for key in twin.state_dict()]
    with model.join():
        for one in (model, twin):
            loss(one(r.batch(0))).backward()
        assert torch.equal(model.module[0].weight.grad, twin[0].weight.grad)


@on_ranks(1)
def test_bad_and_unsupported_arguments_raise_and_say_so(r):
    for options, text in [
        ({"mixed_precision": object()}, "does not support mixed_precision"),
        ({"device_ids": [0]}, "the module is on cpu"),
        ({"wire_dtype": torch.int32}, "wire_dtype is torch.int32"),
        ({"deadline": 0}, "must be positive"),
        ({"bucket_cap_mb": -1}, "cap is -1"),
        ({"buffer_rules": {"x": "mean"}}, "matches no buffer"),
        ({"buffer_rules": {"x": "max"}}, "not one of"),
    ]:
        with pytest.raises(gradsync.UsageError, match=text):
            r.wrap(linear(), **options)
    for module, text in [
        (nn.Tanh(), "no parameters"),
        (nn.LazyLinear(3), "'weight' is not initialised"),
        (nn.Linear(2, 2, device="meta"), "'weight' needs a gradient"),
        (print, "only a torch.nn.Module"),
    ]:
        with pytest.raises(gradsync.UsageError, match=text):
            r.wrap(module)
    model = r.wrap(linear())
    for call, text in [
        (lambda: model.set_weight(2), "weighted=True"),
        (lambda: model._update_process_group(None), "does not support"),
    ]:
        with pytest.raises(gradsync.UsageError, match=text):
            call()


@pytest.mark.parametrize("difference", ["shape", "memory format", "option"])
@on_ranks(3)
def test_every_rank_learns_what_differs(r, difference):
    odd = r.rank == 2
    net = Net(None, body=linear(), head=nn.Conv2d(2, 3 + (odd and difference == "shape"), 2))
    if odd and difference == "memory format":
        net.to(memory_format=torch.channels_last)
    with pytest.raises(gradsync.MismatchError) as caught:
        r.wrap(net, weighted=odd and difference == "option")
    assert caught.value.ranks == [2]
    assert ("weighted" if difference == "option" else "head.weight") in str(caught.value)


@on_ranks(3)
def test_a_sub_group_reduces_among_its_own_ranks(r):
    group = dist.new_group([0, 2])
    net = linear()
    if r.rank == 1:
        with pytest.raises(gradsync.UsageError, match="not a member"):
            r.wrap(net, process_group=group)
    else:
        model = r.wrap(net, process_group=group)
        (model(torch.zeros(D)).sum() * r.rank).backward()
        assert net.bias.grad.tolist() == [1] * D
    r.step(*r.pair(mlp(), device_mesh=init_device_mesh("cpu", (3,))), 0)


@on_ranks(2)
def test_a_list_of_caps_gives_each_bucket_its_own(r):
    net = nn.Sequential(*(nn.Linear(D, D, bias=False) for _ in range(7)))
    one = 4 * D * D / 2**20
    model, twin = r.pair(net, bucket_cap_mb_list=[one, 3 * one, 2 * one])
    r.step(model, twin, 0)
    assert [b.bytes_sent // (4 * D * D) for b in model.report().buckets] == [1, 3, 2, 1]


@on_ranks(2)
def test_ignored_parameters_stay_local(r):
    torch.manual_seed(r.rank)
    net = mlp()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["2.weight"])
    model = r.wrap(net)
    loss(model(r.batch(0))).backward()
    assert not torch.equal(*r.gather(net[2].weight))
    assert not torch.equal(*r.gather(net[2].weight.grad))
    r.assert_same_bits([net[2].bias, net[2].bias.grad])


@pytest.mark.any_device
@on_ranks(2)
def test_freezing_stops_the_traffic_and_unfreezing_resumes_it(r):
    model, twin = r.pair(mlp())
    sent = []
    for step in range(9):
        for net in (model.module, twin):
            net[0].requires_grad_(step in (0, 7, 8))
        r.step(model, twin, step)
        sent.append(model.report().bytes_sent)
    assert sent[6] < sent[0] == sent[8]


CHANGES = {
    "dtype": lambda net: net.double(),
    "layer": lambda net: net.__setitem__(2, linear()),
    "parameter": lambda net: setattr(net[2], "weight", nn.Parameter(torch.ones(D, D))),
    "addition": lambda net: net.append(linear()),
}


@pytest.mark.parametrize("change", CHANGES)
@on_ranks(2)
def test_a_changed_parameter_is_refused_once_it_has_a_gradient(r, change):
    net = mlp()
    model = r.wrap(net)
    CHANGES[change](net)
    x, optimizer = r.batch(0).to(net[0].weight.dtype), torch.optim.SGD(net.parameters(), lr=0.1)
    assert torch.equal(model(x), net(x))
    with pytest.raises(gradsync.UsageError, match=r"'\d\.weight'.*again"):
        loss(model(x)).backward()
    with pytest.raises(gradsync.UsageError, match=r"'\d\.weight'.*again"):
        loss(net(x)).backward()  # around the wrapper, the optimizer may be the first to notice
        optimizer.step()
    r.step(*r.pair(net.float()), 0)


@on_ranks(2)
def test_parameters_that_never_get_a_gradient_may_come_and_change(r):
    model, twin = r.pair(Net(lambda m, x: m.a(x), a=mlp(), idle=linear()))
    teacher = copy.deepcopy(twin)
    loss(teacher(r.batch(9))).backward()
    weights = {f"module.{name}": p for name, p in teacher.named_parameters()}
    assert torch.equal(torch.func.functional_call(model, weights, r.batch(0)), twin(r.batch(0)))
    model.module.idle.double()
    model.module.teacher = teacher  # with the gradients that it has
    for one in (model, twin):
        loss(one(r.batch(1))).backward()
    r.assert_reduced(model.module.a, twin.a)


@on_ranks(2)
def test_changes_that_keep_the_parameters_work(r):
    model, twin = r.pair(mlp())
    for net in (model.module, twin):
        net[0].weight.data = torch.ones(D, D) / D
        net[2] = nn.Sequential(net[2], nn.Tanh())
    r.step(model, twin, 0)
    for net in (model.module, twin):
        net.double().float()
        net[4].weight.data = net[4].weight.data.t()
    for seed in (1, 2):
        r.step(model, twin, seed)
    assert model.module[4].weight.grad.stride() == (1, D)


@on_ranks(1, grouped=False)
def test_a_launched_job_with_no_process_group_is_refused(r):
    os.environ["WORLD_SIZE"] = "2"
    with pytest.raises(ValueError, match="Default process group has not been initialized"):
        r.wrap(linear())


@on_ranks(2)
def test_groups_that_pytorch_has_no_record_of_work(r):
    store = dist.PrefixStore("by hand", dist.group.WORLD.get_group_store())
    split = dist.group.WORLD.split_group([0, 1], group_name="split")
    r.step(*r.pair(mlp(), process_group=split), 0)
    net, by_hand = linear(), dist.ProcessGroup(store, r.rank, 2)
    r.barrier()
    dist.destroy_process_group()
    model = r.wrap(net, process_group=by_hand)
    (model(torch.zeros(D)).sum() * r.rank).backward()
    assert net.bias.grad.tolist() == [0.5] * D


@on_ranks(3)
def test_an_error_in_a_sub_group_gives_the_global_rank(r):
    group = dist.new_group([0, 2])
    if r.rank != 1:
        with pytest.raises(gradsync.MismatchError, match="its rank 1 is global rank 2"):
            r.wrap(nn.Linear(D, 2 + r.rank), process_group=group)


@on_ranks(1)
def test_any_string_is_a_name(r):
    model = r.wrap(Net(lambda m, x: m.a(x), a=linear(), **{"half \ud800": linear()}))
    loss(model(r.batch(0))).backward()
    assert model.report().unused[0] == "half \ud800.weight"
