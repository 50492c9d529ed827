"""Weights and buffers of tensor subclasses, such as the frozen ones of QLoRA."""

import copy

import torch
from ranks import D, Net, linear, loss, on_ranks
from torch import nn
from torch.utils._pytree import tree_map_only


class Scaled(torch.Tensor):
    """Integer codes and a scale. It does not tell PyTorch which tensors it wraps."""

    def __new__(cls, codes, _scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    @classmethod
    def __torch_dispatch__(cls, operation, _types, args=(), kwargs=None):
        if operation is torch.ops.aten.detach.default:
            return cls(args[0].codes, args[0].scale)
        return operation(*tree_map_only(Scaled, lambda t: t.codes * t.scale, args), **kwargs or {})


class Traceable(Scaled):
    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Traceable(**inner)


class Observed(torch.Tensor):
    """It has memory of its own."""

    @classmethod
    def __torch_dispatch__(cls, operation, _types, args=(), kwargs=None):
        with torch._C._DisableTorchDispatch():
            return operation(*args, **kwargs or {})


class Packed(nn.Parameter):
    """Codes with their scales in an attribute, as bitsandbytes has them."""


class SubclassGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, weight):
        context.wraps = isinstance(weight, Scaled)
        return weight + 0

    @staticmethod
    def backward(context, gradient):
        return Traceable(gradient / 2, torch.tensor(2.0)) if context.wraps else gradient


def quantised_model(seed):
    def forward(m, x):
        frozen = x @ m.opaque + x @ m.nested + x @ m.table + x @ m.observed
        return frozen + x @ (m.packed * m.packed.SCB) + m.adapter(x)

    def codes():
        return torch.randint(-8, 8, (D, D), dtype=torch.int8)

    torch.manual_seed(seed)
    module = Net(forward, adapter=linear(), packed=Packed(codes(), requires_grad=False))
    module.packed.SCB = torch.rand(D)
    module.opaque = nn.Parameter(Scaled(codes(), torch.rand(D)), requires_grad=False)
    nested = Traceable(codes(), Traceable(codes(), torch.rand(())))
    module.nested = nn.Parameter(nested, requires_grad=False)
    module.register_buffer("table", Traceable(codes(), torch.rand(D)))
    module.register_buffer("observed", torch.Tensor._make_subclass(Observed, torch.rand(D, D)))
    return module


@on_ranks(2)
def test_frozen_subclasses_take_the_values_of_rank_zero(r):
    module, twin = quantised_model(r.rank), quantised_model(0)
    model = r.wrap(module)
    for step in range(3):
        for m in (model, twin):
            m.zero_grad()
            loss(m(r.batch(step))).backward()
        r.assert_reduced(module.adapter, twin.adapter)
        torch.optim.SGD(module.parameters(), lr=1e-3).step()
        twin.adapter = copy.deepcopy(module.adapter)
    module.table.scale += r.rank
    loss(model(r.batch(0))).backward()
    assert torch.equal(module.table.scale, twin.table.scale)


@on_ranks(2)
def test_a_subclass_can_be_trained(r):
    def forward(m, x):
        return SubclassGradient.apply(m.second).mul(x @ m.first @ m.first).tanh()

    def make(seed, kind):
        torch.manual_seed(seed)
        first, second = (nn.Parameter(kind(torch.randn(n, D), torch.rand(D))) for n in (D, 4))
        return Net(forward, first=first, second=second)

    module, twin = make(r.rank, Traceable), make(0, torch.mul)
    model = r.wrap(module)
    for step in range(3):
        r.step(model, twin, step)
