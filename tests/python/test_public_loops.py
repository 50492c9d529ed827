"""Kinds of training loop from public repositories and reports. Each is right, or refused by name.

A loop is a function of `wrap`. It runs once on the wrapper and once on a `Twin`, which has no hooks
and communicates only where the loop calls `average`.
"""

import contextlib

import gradsync
import pytest
import torch
import torch.distributed as dist
from ranks import D, Net, assert_close, linear, loss, mlp, on_ranks
from torch import nn
from torch.nn import functional


class Twin(nn.Module):
    def __init__(self, r, module):
        super().__init__()
        self.r, self.module = r, module

    def forward(self, *args):
        return self.module(*args)

    def no_sync(self):
        return contextlib.nullcontext()


def average(model):
    """Gives a twin the mean gradients and rank 0's buffers. A wrapper has to see to that itself."""
    if isinstance(model, Twin):
        parameters = list(model.parameters())
        for p, mean in zip(parameters, model.r.means([p.grad for p in parameters]), strict=True):
            p.grad = None if mean is None else mean.to(p.dtype)
        for buffer in model.buffers():
            buffer.data.copy_(model.r.gather(buffer)[0])


def assert_as_twin(r, loop, *, same_bits=True, **options):
    """The loop returns tensors, which must be the twin's."""
    torch.manual_seed(0)
    wanted = list(loop(lambda module: Twin(r, module)))
    torch.manual_seed(0)
    results = list(loop(lambda module: r.wrap(module, **options)))
    for i, (got, want) in enumerate(zip(results, wanted, strict=True)):
        assert_close(got, want, 1e-5, f"result {i}")
    if same_bits:
        r.assert_same_bits(results)


def sgd(model, **how):
    return torch.optim.SGD(model.parameters(), **{"lr": 0.1, "momentum": 0.9, **how})


def flat_gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters()])


def sync_if(wanted, model):
    return contextlib.nullcontext() if wanted else model.no_sync()


# Loops that DDP gets right


@on_ranks(2)
def test_gan_phases_may_freeze_wrappers_in_turns_and_regularise_lazily(r):
    """Three wrappers, with only forwards under `no_sync()`, and penalties on input gradients.

    https://github.com/NVlabs/stylegan2-ada-pytorch, in training/loss.py
    """

    def loop(wrap):
        mapper, painter, critic = (wrap(mlp()) for _ in range(3))
        generator = nn.ModuleList([mapper, painter])
        optimizers = {generator: sgd(generator), critic: sgd(critic)}

        def call(model, x, sync):
            with sync_if(sync, model):
                return model(x)

        def paint(z, sync):
            style = call(mapper, z, sync) + call(mapper, z.flip(0), sync)
            return call(painter, style, sync), style

        def penalty(y, x):
            return loss(torch.autograd.grad(y.sum(), x, create_graph=True)[0]) + 0 * y.sum()

        def fool(z, last):
            loss(call(critic, paint(z, last)[0], False) - 1).backward()

        def smooth_generator(z, last):
            penalty(*paint(z, last)).backward()

        def judge(x, last):
            loss(call(critic, paint(x, False)[0], False)).backward()
            loss(call(critic, x, last) - 1).backward()

        def smooth_critic(x, last):
            penalty(call(critic, x.requires_grad_(), last), x).backward()

        plain = [(generator, fool), (critic, judge)]
        lazy = [(generator, smooth_generator), (critic, smooth_critic)]
        for step, (trained, phase) in enumerate(2 * (plain + lazy + plain)):
            for model in optimizers:
                model.requires_grad_(model is trained)
            optimizers[trained].zero_grad()
            for last in (False, True):
                phase(r.batch(2 * step + last), last)
            for model in generator if trained is generator else [critic]:
                average(model)
            optimizers[trained].step()
        return [*generator.parameters(), *critic.parameters()]

    assert_as_twin(r, loop)


@on_ranks(2)
def test_a_callback_that_a_callback_queues_sees_the_mean(r):
    """AdaScale compares local norms from hooks with the mean's norm, before backward returns.

    https://github.com/facebookresearch/fairscale, in fairscale/optim/adascale.py
    """
    model, twin = r.pair(mlp())
    queue = torch.autograd.Variable._execution_engine.queue_callback
    squares, seen = [], []

    def at_the_very_end():
        dist.all_reduce(total := sum(squares))
        seen.append((total, flat_gradient(model)))

    def note(gradient):
        if not squares:
            queue(lambda: queue(at_the_very_end))
        squares.append(gradient.square().sum())

    for p in model.parameters():
        p.register_hook(note)
    for step in range(4):
        squares.clear()
        for one in (model, twin):
            one.zero_grad()
            loss(one(r.batch(step))).backward()
        local = r.gather(flat_gradient(twin))
        assert_close(seen[step][0], torch.stack(local).square().sum(), 1e-5)
        assert_close(seen[step][1], torch.stack(local).mean(0), 1e-5)


@on_ranks(2)
def test_a_hook_may_assign_its_own_gradient_and_return_it(r):
    """Per-layer clipping for differential privacy, with noise from rank 0 alone.

    https://github.com/pytorch/opacus, in opacus/optimizers/ddp_perlayeroptimizer.py
    """

    def loop(wrap):
        model = wrap(mlp())
        optimizer = sgd(model)

        def privatise(p):
            def hook(gradient):
                p.grad = gradient / (10 * gradient.norm()).clamp(min=1)
                if r.rank == 0:
                    p.grad = p.grad + 0.01 * torch.randn_like(p)
                p.grad /= 2
                return p.grad

            p.register_hook(hook)

        for p in model.parameters():
            privatise(p)
        for step in range(4):
            optimizer.zero_grad()
            loss(model(r.batch(step))).backward()
            average(model)
            optimizer.step()
        return model.parameters()

    assert_as_twin(r, loop)


@on_ranks(2)
def test_forward_may_give_frozen_parameters_new_memory_and_fill_a_queue(r):
    """Momentum contrast: a key encoder follows through `.data =`, and buffers hold gathered keys.

    https://github.com/facebookresearch/moco, in moco/builder.py
    """

    def forward(m, x):
        with torch.no_grad():
            for slow, fast in zip(m.key.parameters(), m.query.parameters(), strict=True):
                slow.data = slow.data.lerp(fast.data, 0.3)
            keys = m.key(x.flip(1))
            dist.all_gather(gathered := [torch.empty_like(keys) for _ in range(r.world)], keys)
        scores = m.query(x) @ torch.cat([keys, m.queue]).T
        m.queue[int(m.head) : int(m.head) + 8] = torch.cat(gathered)
        m.head.add_(8).remainder_(len(m.queue))
        return scores

    def loop(wrap):
        query, key = (nn.Sequential(linear(), nn.BatchNorm1d(D), linear()) for _ in range(2))
        net = Net(forward, query=query, key=key.requires_grad_(False))
        net.register_buffer("queue", torch.randn(24, D))
        net.register_buffer("head", torch.tensor(0))
        model = wrap(net)
        optimizer = sgd(model, lr=0.02)
        for step in range(6):
            value = functional.cross_entropy(model(r.batch(step)), torch.arange(4))
            optimizer.zero_grad()
            value.backward()
            average(model)
            optimizer.step()
        return [*model.parameters(), net.queue]

    assert_as_twin(r, loop)


@on_ranks(2)
def test_two_optimizers_may_share_a_step_when_one_shards_its_work_and_edits_gradients(r):
    """Muon for the matrices, each updated on one rank and gathered, and SGD for the biases.

    https://github.com/KellerJordan/Muon, in muon.py
    """

    class Sharded(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            matrices = self.param_groups[0]["params"]
            mine = matrices[r.rank]
            speed = self.state[mine].setdefault("speed", torch.zeros_like(mine))
            direction = mine.grad.lerp_(speed.lerp_(mine.grad, 0.1), 0.9)
            direction /= direction.norm()
            mine -= 0.1 * (1.5 * direction - 0.5 * direction @ direction.T @ direction)
            dist.all_gather(matrices, mine)

    def loop(wrap):
        net = nn.Sequential(linear(), nn.Tanh(), linear())
        model = wrap(net)
        optimizers = [
            Sharded([net[0].weight, net[2].weight], {}),
            torch.optim.SGD([net[0].bias, net[2].bias], lr=0.1),
        ]
        for step in range(5):
            for last in (False, True):
                with sync_if(last, model):
                    loss(model(r.batch(2 * step + last))).backward()
            average(model)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return model.parameters()

    assert_as_twin(r, loop)


@on_ranks(2)
def test_forward_may_renormalise_its_weights_in_each_micro_batch(r):
    """Forced weight normalisation writes to trained parameters in every training forward.

    https://github.com/NVlabs/edm2, in training/networks_edm2.py
    """

    def forward(m, x):
        for layer in (m.a, m.b):
            with torch.no_grad():
                layer.weight /= layer.weight.norm(dim=1, keepdim=True) + 1e-4
            x = functional.linear(x, functional.normalize(layer.weight), layer.bias).tanh()
        return x

    def loop(wrap):
        model = wrap(Net(forward, a=linear(), b=linear()))
        optimizer = sgd(model)
        for step in range(5):
            optimizer.zero_grad()
            for last in (False, True):
                with sync_if(last, model):
                    loss(model(r.batch(2 * step + last))).backward()
            average(model)
            for p in model.parameters():
                torch.nan_to_num(p.grad, out=p.grad)
            optimizer.step()
        return model.parameters()

    assert_as_twin(r, loop)


@on_ranks(2)
def test_one_rank_may_run_the_optimizer_while_the_other_only_serves_its_closure(r):
    """Full-batch L-BFGS on rank 0, which broadcasts each trial point, as MACE trains."""

    def loop(wrap):
        model = wrap(mlp().double())
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

        def announce(more):
            dist.broadcast(flag := torch.tensor(more), 0)
            for p in model.parameters():
                dist.broadcast(p.data, 0)
            return flag.item()

        def evaluate():
            optimizer.zero_grad()
            total = torch.zeros((), dtype=torch.float64)
            for batch in range(2):
                x = r.batch(batch).double()
                (value := loss(model(x) - x)).backward()
                total += value.detach() / r.world
            average(model)
            dist.all_reduce(total)
            return total

        for _ in range(3):
            if r.rank == 0:
                optimizer.step(lambda: announce(1) and evaluate())
                announce(0)
            while r.rank != 0 and announce(0):
                evaluate()
        return model.parameters()

    assert_as_twin(r, loop)


@on_ranks(2)
def test_a_schedule_free_optimizer_may_switch_to_its_average_on_one_rank(r):
    """Rank 0 alone interpolates to the averaged weights for a checkpoint, and back.

    https://github.com/facebookresearch/schedule_free, in schedulefree/sgd_schedulefree.py
    """

    def loop(wrap):
        model = wrap(mlp())
        optimizer = sgd(model)
        anchors = [p.detach().clone() for p in model.parameters()]
        for step in range(6):
            optimizer.zero_grad()
            loss(model(r.batch(step))).backward()
            average(model)
            optimizer.step()
            for weight in (1 - 1 / 0.9, 1 - 0.9) if (r.rank, step) == (0, 2) else ():
                for p, anchor in zip(model.parameters(), anchors, strict=True):
                    p.data.lerp_(anchor, weight)
        return model.parameters()

    assert_as_twin(r, loop, same_bits=False)


# Loops on which DDP raises, hangs or is silently wrong


@on_ranks(2)
def test_gradient_surgery_gets_the_mean_of_each_task_from_one_forward(r):
    """PCGrad runs one backward for each head on a retained graph, and assigns the projected sum.

    https://github.com/WeiChengTseng/Pytorch-PCGrad/issues/5
    """

    def forward(m, x):
        shared = m.trunk(x)
        return m.left(shared) - x, m.right(shared) + x

    def loop(wrap):
        model = wrap(Net(forward, trunk=mlp(), left=linear(), right=linear()))
        optimizer = sgd(model)
        parameters = list(model.parameters())
        for step in range(4):
            tasks = []
            for y in model(r.batch(step)):
                optimizer.zero_grad()
                loss(y).backward(retain_graph=True)
                average(model)
                parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
                tasks.append(nn.utils.parameters_to_vector(parts))
            a, b = tasks
            merged = a + b - (a @ b).clamp(max=0) * (a / (a @ a) + b / (b @ b))
            pieces = merged.split([p.numel() for p in parameters])
            for p, piece in zip(parameters, pieces, strict=True):
                p.grad = piece.view_as(p)
            optimizer.step()
        return parameters

    assert_as_twin(r, loop)


@on_ranks(2)
def test_an_attack_of_any_length_may_come_before_several_forwards_with_buffers(r):
    """TRADES takes input gradients through the wrapper, then joins three forwards in one loss.

    https://github.com/yaodongyu/TRADES, in trades.py
    """

    def loop(wrap):
        net = nn.Sequential(linear(), nn.BatchNorm1d(D), nn.Tanh(), linear())
        model = wrap(net)
        optimizer = sgd(model)
        for step in range(4):
            clean = r.batch(step)
            attack = clean + 0.01
            for _ in range(2 + r.rank):  # unlike in TRADES, as if it stopped on success
                distance = loss(model.eval()(attack.requires_grad_()) - model(clean))
                attack = attack.detach() + 0.05 * torch.autograd.grad(distance, attack)[0].tanh()
            optimizer.zero_grad()
            (loss(model.train()(clean)) + loss(model(attack) - model(clean))).backward()
            average(model)
            optimizer.step()
        return [*model.parameters(), net[1].running_var]

    assert_as_twin(r, loop)


@on_ranks(2)
def test_outputs_may_be_hidden_in_an_object_of_any_class(r):
    """A model returns its own result type, and each rank's loss reads another field of it.

    https://github.com/pytorch/pytorch/issues/124666
    """

    class Result:
        def __init__(self, m, x):
            self.fields = m.left(m.trunk(x)), m.right(m.trunk(x))

    def loop(wrap):
        model = wrap(Net(Result, trunk=mlp(), left=linear(), right=linear()))
        optimizer = sgd(model)
        for step in range(4):
            optimizer.zero_grad()
            loss(model(r.batch(step)).fields[(r.rank + step) % 2]).backward()
            average(model)
            optimizer.step()
        return model.parameters()

    assert_as_twin(r, loop, find_unused_parameters=True)


@on_ranks(2)
def test_a_line_search_on_each_ranks_own_loss_is_refused(r):
    """L-BFGS picks step sizes, and how often to call its closure, from a loss that is not reduced.

    https://github.com/pytorch/pytorch/issues/30439
    """
    model = r.wrap(mlp())
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (value := loss(model(r.batch(0)) - r.batch(1))).backward()
        return value.detach()

    with pytest.raises((gradsync.DriftError, gradsync.MismatchError)) as caught:
        for _ in range(8):
            optimizer.step(closure)
    assert len(set(r.gather(caught.value.step))) == 1


@on_ranks(2)
def test_an_initialisation_from_each_ranks_first_batch_is_named(r):
    """Glow's ActNorm sets its parameters in the first forward, under a flag that is a buffer.

    https://github.com/rosinality/glow-pytorch/issues/2
    """

    def forward(m, x):
        x = m.a(x)
        if not m.ready:
            m.shift.data.copy_(-x.mean(0))
            m.ready.fill_(True)
        return m.b(x + m.shift)

    net = Net(forward, a=linear(), b=linear(), shift=nn.Parameter(torch.zeros(D)))
    net.register_buffer("ready", torch.tensor(False))
    model = r.wrap(net)
    optimizer = sgd(model)
    with pytest.raises(gradsync.DriftError) as caught:
        for step in range(3):
            optimizer.zero_grad()
            loss(model(r.batch(step))).backward()
            optimizer.step()
    assert caught.value.parameters == ["shift"]
    assert not torch.equal(*r.gather(net.shift))


@pytest.mark.parametrize("shared_seed", [True, False])
@on_ranks(2)
def test_stochastic_rounding_is_refused_unless_the_ranks_share_its_seed(r, shared_seed):
    """An optimizer for bfloat16 weights rounds at random, so replicas part by single bits.

    https://github.com/Koratahiu/Advanced_Optimizers/issues/7
    """

    class Rounding(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                bits = (p.float() - 0.01 * p.grad.float()).view(torch.int32)
                bits += torch.randint_like(bits, 1 << 16)
                p.copy_((bits & -(1 << 16)).view(torch.float32))

    model = r.wrap(mlp().bfloat16())
    optimizer = Rounding(model.parameters(), {})
    torch.manual_seed(0 if shared_seed else r.rank)
    with contextlib.nullcontext() if shared_seed else pytest.raises(gradsync.DriftError):
        for step in range(3):
            optimizer.zero_grad()
            loss(model(r.batch(step).bfloat16())).backward()
            optimizer.step()
    weights = nn.utils.parameters_to_vector(model.parameters())
    assert torch.equal(*r.gather(weights.float())) == shared_seed


@on_ranks(2)
def test_an_embedding_that_renormalises_the_rows_it_reads_is_named(r):
    """With `max_norm`, forward shortens the rows of this rank's batch in place.

    https://github.com/pytorch/pytorch/issues/26596
    """
    model = r.wrap(nn.Sequential(nn.Embedding(16, D, max_norm=1.0), linear()))
    optimizer = sgd(model)
    with pytest.raises(gradsync.DriftError) as caught:
        for step in range(4):
            optimizer.zero_grad()
            loss(model(torch.tensor([2 * step + r.rank]))).backward()
            optimizer.step()
    assert caught.value.parameters == ["0.weight"]
