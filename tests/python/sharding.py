"""What the tests of the sharded optimizer share."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from gradsync.torch import ShardedOptimizer
from gradsync.torch._sharded import split, update
from ranks import assert_close, loss


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    """So that small models have tensors that are split, and several stages. Rank 0 gathers on a
    thread, whatever the number of cores."""
    gains = update._thread_gains
    monkeypatch.setattr(update, "_thread_gains", lambda e: gains(e) or e.options.rank == 0)
    monkeypatch.setattr(split, "LEAST_SHARD", 4)
    monkeypatch.setattr(update, "STAGE", 50)


class Lamb(torch.optim.Optimizer):
    """It needs whole tensors, and counts its steps in Python."""

    def __init__(self, params, lr=0.02):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                state["step"] = state.get("step", 0) + 1
                momentum = state.setdefault("momentum", torch.zeros_like(p))
                momentum.mul_(0.9).add_(p.grad.to_dense(), alpha=0.1)
                change = momentum / (1 - 0.9 ** state["step"]) + 0.01 * p
                p -= group["lr"] * (p.norm() + 0.1) / (change.norm() + 0.1) * change


class Pair:
    """A wrapper with a sharded optimizer, and an unwrapped twin with the stock one."""

    def __init__(self, r, module, kind, sharded=False, *, groups=None, wrap=None, **settings):
        self.r = r
        self.model, self.twin = r.pair(module, **wrap or {})
        groups = groups or (lambda m: m.parameters())
        sharding = settings.pop("sharding", None)
        self.stock = kind(groups(self.twin), **copy.deepcopy(settings))
        self.optimizer = ShardedOptimizer(
            groups(module), kind, sharded, sharding=sharding, **settings
        )

    def backward(self, seed, *args, clear=True):
        for model, optimizer in ((self.model, self.optimizer), (self.twin, self.stock)):
            if clear:
                optimizer.zero_grad()
            loss(model(self.r.batch(seed), *args)).backward()
        average(self.r, self.twin)

    def step(self):
        self.optimizer.step()
        self.stock.step()
        self.check()

    def train(self, *seeds):
        for seed in seeds:
            self.backward(seed)
            self.step()

    def check(self, tol=1e-5):
        assert_same_parameters(self.r, self.model, self.twin, tol)


def average(r, twin, weight=1):
    parameters = list(twin.parameters())
    for q, mean in zip(parameters, r.means([q.grad for q in parameters], weight), strict=True):
        q.grad = None if mean is None else torch.empty_like(q).copy_(mean)


def assert_same_parameters(r, model, twin, tol):
    for (name, p), q in zip(model.named_parameters(), twin.parameters(), strict=True):
        assert_close(p, q, tol, name)
    r.assert_same_bits(list(model.parameters()))


def consolidated(optimizer):
    """Through `torch.save`, on every rank."""
    optimizer.consolidate_state_dict(to=None)
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_same_state(got, want, tol=1e-5):
    want = {index: state for index, state in want["state"].items() if state}
    assert got["state"].keys() == want.keys()
    for index, state in want.items():
        assert got["state"][index].keys() == state.keys()
        for key, value in state.items():
            theirs = torch.as_tensor(got["state"][index][key])
            assert theirs.shape == torch.as_tensor(value).shape
            assert_close(theirs, torch.as_tensor(value), tol, f"{key} of {index}")


def save_shards(state, folder, group):
    with torch.device("cpu"):
        dcp.save(state, checkpoint_id=folder, process_group=group)


def load_shards(state, folder, group):
    with torch.device("cpu"):
        dcp.load(state, checkpoint_id=folder, process_group=group)
    return state
