"""Models of which each rank holds a part: tensor-parallel shards and experts.

The reference is one unsplit copy that sees all ranks' batches.
"""

import copy
import tempfile

import gradsync
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import BoomError, D, Net, assert_close, boom, linear, loss, mlp, on_ranks, reentrant
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.utils import clip_grad_norm_

EXPERTS = 4


def batch(replica, step):
    return torch.randn(EXPERTS, 2, D, generator=torch.Generator().manual_seed(9 * step + replica))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def train_step(model, optimizer, replicas, step, order=2):
    """Accumulates two batches, clips and updates. Returns the gradient's norm."""
    optimizer.zero_grad()
    model.require_backward_grad_sync = False
    for part in (2 * step, 2 * step + 1):
        (sum(loss(model(batch(k, part))) for k in replicas) / len(replicas)).backward()
        model.require_backward_grad_sync = True
    norm = clip_grad_norm_(model.parameters(), 0.05, order)
    optimizer.step()
    return norm


def momentum(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9, foreach=True)


# Tensor parallelism


def split_in_two(module, mesh):
    return parallelize_module(module, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})


def assert_same_state(model, twin):
    state = model.module.state_dict()
    assert list(state) == list(twin.state_dict())
    for name, want in twin.state_dict().items():
        assert_close(whole(state[name]), want, 1e-5, name)


def shards_train_clip_and_resume(r, mesh):
    replica, twin = mesh["dp"].get_local_rank(), mlp()
    twin[2].bias.requires_grad_(False)
    module = split_in_two(copy.deepcopy(twin), mesh)
    with torch.no_grad():
        module[0].weight.add_(replica)  # the first replica's values must win
    model = r.wrap(module, device_mesh=mesh["dp"])
    optimizer, reference = momentum(model), momentum(twin)
    for step, order in enumerate([2, 1, float("inf")]):
        got = train_step(model, optimizer, [replica], step, order)
        assert_close(got, train_step(twin, reference, [0, 1], step, order), 1e-5, "norm")
        assert_same_state(model, twin)
    r.assert_same_bits(list(module[4].parameters()))

    other = mlp()
    other[2].bias.requires_grad_(False)
    resumed = r.wrap(split_in_two(other, mesh), device_mesh=mesh["dp"])
    new_optimizer = momentum(resumed)
    with tempfile.TemporaryDirectory() as own:
        folder = r.gather(own)[0]
        dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=folder)
        state = dict(enumerate(get_state_dict(resumed, new_optimizer)))
        dcp.load(state, checkpoint_id=folder)
        r.barrier()
    set_state_dict(resumed, new_optimizer, model_state_dict=state[0], optim_state_dict=state[1])
    train_step(resumed, new_optimizer, [replica], 3)
    train_step(twin, reference, [0, 1], 3)
    assert_same_state(resumed, twin)


def shards_are_whole_in_a_checkpoint_and_outside_forward(r, mesh):
    def forward(m, x):
        return reentrant(m.layers, x.requires_grad_())

    replica, twin = mesh["dp"].get_local_rank(), Net(forward, layers=mlp())
    module = copy.deepcopy(twin)
    split_in_two(module.layers, mesh)
    model = r.wrap(module, process_group=mesh["dp"].get_group())
    for m, net, replicas in ((model, module, [replica]), (twin, twin, [0, 1])):
        penalty = whole(net.layers[0].weight).square().sum()
        (loss(m(torch.cat([batch(k, 0) for k in replicas]))) + 0.01 * penalty).backward()
        momentum(m).step()
    assert_same_state(model, twin)


def wrong_uses_of_shards_are_refused(r, mesh):
    module = split_in_two(mlp(), mesh)
    with pytest.raises(gradsync.UsageError, match=r"'0.weight' is a DTensor that is split over"):
        r.wrap(module)
    ignoring = split_in_two(mlp(), mesh)
    ignoring._ddp_params_and_buffers_to_ignore = ["0.weight", "0.bias", "2.weight", "2.bias"]
    loss(r.wrap(ignoring)(batch(0, 0))).backward()
    assert isinstance(ignoring[0].weight.grad, DTensor)
    too_early = momentum(module)
    loss(r.wrap(module, device_mesh=mesh["dp"])(batch(0, 0))).backward()
    with pytest.raises(gradsync.UsageError, match=r"'0.weight'.*optimizer after the wrapper"):
        too_early.step()


@on_ranks(4)
def test_tensor_parallelism_inside_data_parallelism(r):
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    shards_train_clip_and_resume(r, mesh)
    shards_are_whole_in_a_checkpoint_and_outside_forward(r, mesh)
    wrong_uses_of_shards_are_refused(r, mesh)


# Experts


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(context, x, group):
        context.group = group
        dist.all_to_all_single(received := torch.empty(x.shape), x.contiguous(), group=group)
        return received

    @staticmethod
    def backward(context, gradient):
        return AllToAll.apply(gradient, context.group), None


class Mixture(nn.Module):
    """Row e of a batch goes to expert e, on whichever rank of `peers` holds that."""

    def __init__(self):
        super().__init__()
        self.stem, self.head, self.peers = linear(), linear(), None
        self.experts = nn.ModuleDict({str(e): linear() for e in range(EXPERTS)})

    def share_among(self, peers):
        part = copy.deepcopy(self)
        part.peers = peers
        for e in range(EXPERTS):
            if e * peers.size() // EXPERTS != peers.rank():
                del part.experts[str(e)]
        return part

    def exchange(self, x):
        return x if self.peers is None else AllToAll.apply(x, self.peers)

    def forward(self, x):
        rows = self.exchange(self.stem(x)).view(-1, len(self.experts), 2, D).unbind(1)
        done = [expert(row).tanh() for expert, row in zip(self.experts.values(), rows, strict=True)]
        return self.head(self.exchange(torch.stack(done, 1).flatten(0, 1)))


def assert_part_of(module, twin, get=lambda p: p):
    for name, p in module.named_parameters():
        assert_close(get(p), get(twin.get_parameter(name)), 1e-5, name)


def experts_train_as_in_one_process(r, peers, holders):
    twin = Mixture()
    module = twin.share_among(peers)
    with torch.no_grad():
        for p in module.experts.parameters():
            p.add_(r.rank // peers.size())  # the first holder's values must win
    options = {"expert_groups": {"*.experts.*": holders}}
    first = r.wrap(module, **options)
    model = r.wrap(module, **options)  # the first one must stop scaling
    optimizer, reference = momentum(model), momentum(twin)
    for step, order in enumerate([2, 1, float("inf"), 2]):
        got = train_step(model, optimizer, [r.rank], step, order)
        assert_close(got, train_step(twin, reference, range(4), step, order), 1e-5, "norm")
        assert_part_of(module, twin)
    assert first.module is module
    return model, twin


def a_step_counts_for_all_experts_or_none(r, model, twin):
    def one_step(on_second_replica, replicas, scale):
        model.zero_grad()
        twin.zero_grad()
        if r.rank < 2:
            loss(model(batch(r.rank, 0))).backward()
        else:
            on_second_replica()
        model.report()
        for k in replicas:
            (scale * loss(twin(batch(k, 0)))).backward()
        assert_part_of(model.module, twin, lambda p: p.grad)

    def one_rank_raises():
        x = batch(r.rank, 0).requires_grad_()
        if r.rank == 2:
            return loss(model(x)).backward()
        with pytest.raises(BoomError):
            loss(model(boom(x))).backward()

    def accumulate_and_take_part():
        with model.no_sync():
            loss(model(batch(r.rank, 0))).backward()
        model.take_part(weight=1)

    def announce_by_hand():  # as Lightning's manual optimization does
        with model.no_sync():
            value = loss(model(batch(r.rank, 0)))
        model.reducer.prepare_for_backward([])
        value.backward()

    one_step(announce_by_hand, range(4), 1 / 4)
    one_step(one_rank_raises, [], 0)
    one_step(lambda: model.take_part(weight=1), [0, 1], 1 / 4)
    one_step(model.abandon, [], 0)
    one_step(accumulate_and_take_part, range(4), 1 / 4)


def experts_may_be_one_dtensor(r, mesh):
    def forward(m, x):
        if not isinstance(m.bank.weight, DTensor):
            return m.stem(x) @ m.bank.weight
        rows = AllToAll.apply(m.stem(x), peers).view(2, 2, 2, D)
        return AllToAll.apply((rows @ m.bank.weight.to_local()).flatten(0, 1), peers)

    peers, bank = mesh["peers"].get_group(), nn.Module()
    bank.weight = nn.Parameter(torch.randn(EXPERTS, D, D))
    twin = Net(forward, stem=linear(), bank=bank)
    module = copy.deepcopy(twin)
    module.bank.weight = nn.Parameter(distribute_tensor(bank.weight, mesh["peers"], [Shard(0)]))
    model = r.wrap(module, expert_groups={"bank.*": mesh["holders"]})
    got = train_step(model, momentum(model), [r.rank], 0)
    assert_close(got, train_step(twin, momentum(twin), range(4), 0), 1e-5, "norm")
    assert_same_state(model, twin)


def wrong_uses_of_experts_are_refused(r, model, mesh):
    holders = mesh["holders"].get_group()
    for words, call in {
        "a weight of 0 cannot": model.take_part,
        "a weight of 2 cannot": lambda: model.set_weight(2),
        "join cannot": model.join,
        "join cannot be": model.join_hook,
        "weighted=True cannot": lambda: r.wrap(mlp(), expert_groups={"0.*": None}, weighted=True),
        "main_grad=True cannot": lambda: r.wrap(mlp(), expert_groups={"0.*": None}, main_grad=True),
        "matches no parameter": lambda: r.wrap(mlp(), expert_groups={"*.expert.*": holders}),
        "must be the process group": lambda: r.wrap(mlp(), expert_groups={"0.*": [0, 2]}),
        "the wrapper's group lacks": lambda: r.wrap(
            mlp(), device_mesh=mesh["peers"], expert_groups={"0.*": holders}
        ),
        "has lost its expert_groups": lambda: loss(
            copy.deepcopy(r.wrap(mlp(), expert_groups={"0.*": holders}))(batch(0, 0))
        ).backward(),
    }.items():
        with pytest.raises(gradsync.UsageError, match=words):
            call()


@on_ranks(4)
def test_experts_get_the_gradient_of_the_mean_loss(r):
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("holders", "peers"))
    experts_train_as_in_one_process(r, dist.group.WORLD, None)
    groups = mesh["peers"].get_group(), mesh["holders"].get_group()
    model, twin = experts_train_as_in_one_process(r, *groups)
    a_step_counts_for_all_experts_or_none(r, model, twin)
    experts_may_be_one_dtensor(r, mesh)
    wrong_uses_of_experts_are_refused(r, model, mesh)
