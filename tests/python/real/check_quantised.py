"""QLoRA: adapters train beside frozen quantised weights, which differ by rank until wrapping."""

import os

import pytest
import torch
from ranks import Net, loss, on_ranks
from torch import nn

os.environ["HF_HUB_OFFLINE"] = "1"  # or bitsandbytes looks for kernels to download

import bitsandbytes as bnb  # noqa: E402
from torchao.prototype.quantized_training import Int8MixedPrecisionTrainingConfig  # noqa: E402
from torchao.quantization import Int8WeightOnlyConfig, quantize_  # noqa: E402
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4, to_nf4  # noqa: E402

WIDTH = 128


class NF4Linear(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(to_nf4(torch.randn(WIDTH, WIDTH) / 10), requires_grad=False)

    def forward(self, x):
        return linear_nf4(x, self.weight)


def torchao_int8():
    layers = nn.Sequential(nn.Linear(WIDTH, WIDTH))
    quantize_(layers, Int8WeightOnlyConfig())
    return layers


FROZEN = {
    "torchao NF4": NF4Linear,
    "torchao int8": torchao_int8,
    "bitsandbytes NF4": lambda: bnb.nn.Linear4bit(WIDTH, WIDTH, quant_type="nf4").to("cpu"),
    "bitsandbytes int8": lambda: bnb.nn.Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False).to(
        "cpu"
    ),
}


def adapted(kind, seed):
    torch.manual_seed(seed)
    adapter = nn.Sequential(nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH))
    frozen = FROZEN[kind]().requires_grad_(False)
    return Net(lambda m, x: m.frozen(x) + m.adapter(x), frozen=frozen, adapter=adapter)


@pytest.mark.parametrize("kind", FROZEN)
@on_ranks(2)
def test_adapters_train_on_the_weights_of_rank_zero(r, kind):
    module, twin = adapted(kind, r.rank), adapted(kind, 0)
    model = r.wrap(module)
    for step in range(4):
        for m in (model, twin):
            m.zero_grad()
            loss(m(r.batch(step, 4, WIDTH))).backward()
        r.assert_reduced(module.adapter, twin.adapter)
        for m in (model, twin):
            torch.optim.SGD(m.parameters(), lr=0.5).step()
    x = r.batch(9, 4, WIDTH)
    assert torch.equal(module.frozen(x), twin.frozen(x))


@on_ranks(2)
def test_int8_mixed_precision_training(r):
    def make(seed):
        torch.manual_seed(seed)
        layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
        quantize_(layers, Int8MixedPrecisionTrainingConfig())
        return layers

    model, twin = r.wrap(make(r.rank)), make(0)
    for step in range(4):
        for m in (model, twin):
            m.zero_grad()
            loss(m(r.batch(step, 32, WIDTH))).backward()
        r.assert_reduced(model, twin)
        for m in (model, twin):
            torch.optim.SGD(m.parameters(), lr=0.5).step()
