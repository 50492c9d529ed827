"""Two ranks must follow one process that sees both ranks' batches."""

import contextlib
import copy

import pytest
import torch
import transformers
from gradsync.torch import DistributedDataParallel
from performer_pytorch import PerformerLM
from ranks import Net, on_ranks
from torch import nn

TEXT = (
    "A sum is linear, so a part that comes late can be added afterwards. The ranks agree on what "
    "they send and in which order, but not on when. A parameter that nobody used has no gradient. "
    "Every wait has a deadline, and every error says which rank and which parameter it is about. "
)


def token_batches(name, count):
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT * 4, return_tensors="pt").input_ids
    return ids[0, : count * 12].view(count, 1, 12)


def follow(r, net, loss_of, batches, micro_batches):
    """Returns the last report. Rank 0 also trains a copy alone."""
    alone = copy.deepcopy(net) if r.rank == 0 else None
    model = DistributedDataParallel(net)
    steps = batches.view(-1, r.world, micro_batches, *batches.shape[1:])
    losses = []
    optimizer = torch.optim.SGD(net.parameters(), lr=2e-3, momentum=0.9, weight_decay=0.01)
    for step in steps:
        optimizer.zero_grad()
        total = 0
        for k, batch in enumerate(step[r.rank]):
            with model.no_sync() if k + 1 < micro_batches else contextlib.nullcontext():
                value = loss_of(model, batch) / micro_batches
                value.backward()
            total += value.item()
        optimizer.step()
        losses.append(sum(r.gather(total)) / r.world)
    if alone is not None:
        wanted = []
        optimizer = torch.optim.SGD(alone.parameters(), lr=2e-3, momentum=0.9, weight_decay=0.01)
        for step in steps:
            optimizer.zero_grad()
            value = loss_of(alone, step.flatten(0, 2))
            value.backward()
            optimizer.step()
            wanted.append(value.item())
        gap = max(abs(a - b) for a, b in zip(losses, wanted, strict=True))
        print(f"\nlosses {losses}\nalone  {wanted}\nlargest difference {gap:.1e}")
        assert losses == pytest.approx(wanted, rel=1e-4)
        for p, q in zip(net.parameters(), alone.parameters(), strict=True):
            assert torch.allclose(p, q, atol=1e-5)
    return model.report()


@on_ranks(2)
def test_distilgpt2_with_reentrant_checkpoints_and_accumulation(r):
    name = "distilbert/distilgpt2"
    net = transformers.AutoModelForCausalLM.from_pretrained(
        name, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False
    ).train()
    net.gradient_checkpointing_enable({"use_reentrant": True})
    report = follow(r, net, lambda m, ids: m(ids, labels=ids).loss, token_batches(name, 16), 2)
    assert report.buckets[0].overlapped


@on_ranks(2)
def test_roberta_with_an_unused_pooler(r):
    name = "FacebookAI/roberta-base"
    body = transformers.AutoModel.from_pretrained(
        name, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    net = Net(
        lambda m, ids: m.head(m.body(ids).last_hidden_state), body=body, head=nn.Linear(768, 2)
    )

    def loss_of(model, ids):
        return nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten() % 2)

    report = follow(r, net.train(), loss_of, token_batches(name, 8), 1)
    assert report.unused == ["body.pooler.dense.weight", "body.pooler.dense.bias"]


@on_ranks(2)
def test_a_performer_that_redraws_its_features_keeps_its_replicas_equal(r):
    torch.manual_seed(r.rank)
    net = PerformerLM(
        num_tokens=64, max_seq_len=16, dim=32, depth=2, heads=2, feature_redraw_interval=2
    )
    model, optimizer = DistributedDataParallel(net), torch.optim.Adam(net.parameters(), lr=1e-2)
    drawn, losses = set(), []
    for _ in range(12):
        ids = torch.randint(64, (4, 16))
        optimizer.zero_grad()
        value = nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
        value.backward()
        optimizer.step()
        r.assert_same_bits(list(net.state_dict().values()))
        features = next(b for name, b in net.named_buffers() if "projection_matrix" in name)
        drawn.add(features.sum().item())
        losses.append(value.item())
    print(f"\n{len(drawn)} sets of features; loss {losses[0]:.2f} to {losses[-1]:.2f}")
    assert len(drawn) >= 4
    assert losses[-1] < losses[0]
