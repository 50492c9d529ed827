"""A Hugging Face GPT-2 trains on two ranks as it does in one process."""

import contextlib
import copy

import pytest
import torch
from ranks import on_ranks, to_device

transformers = pytest.importorskip("transformers")
GPT2 = transformers.GPT2LMHeadModel  # slow to import, so do it once, before the forks

STEPS, MICRO_BATCHES, WORDS = 6, 2, 50


def tokens(step, micro, rank):
    """Each sequence counts up from its first word, which a model can learn."""
    generator = torch.Generator("cpu").manual_seed(100 * step + 10 * micro + rank)
    starts = torch.randint(4, (2, 1), generator=generator, device="cpu")
    return starts + torch.arange(8, device="cpu")


def train(model, batch_of, no_sync):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)
    losses = []
    for step in range(STEPS):
        optimizer.zero_grad()
        for micro in range(MICRO_BATCHES):
            with no_sync() if micro + 1 < MICRO_BATCHES else contextlib.nullcontext():
                batch = batch_of(step, micro)
                loss = model(batch, labels=batch, use_cache=False).loss
                (loss / MICRO_BATCHES).backward()
            losses.append(loss.detach())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return torch.stack(losses).cpu()


@pytest.mark.any_accelerator
@pytest.mark.parametrize("reentrant", [True, False])
@on_ranks(2)
def test_two_ranks_reach_the_losses_of_one_process_on_the_cpu(r, reentrant):
    no_dropout = {f"{part}_pdrop": 0.0 for part in ("resid", "embd", "attn")}
    no_ids = {"bos_token_id": None, "eos_token_id": None}
    sizes = {"vocab_size": WORDS, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    with torch.device("cpu"):
        alone = GPT2(
            transformers.GPT2Config(**sizes, **no_dropout, **no_ids, attn_implementation="eager")
        )
        net = copy.deepcopy(alone)
        wanted = train(
            alone,
            lambda *where: torch.cat([tokens(*where, rank) for rank in range(r.world)]),
            contextlib.nullcontext,
        )
    net.to(torch.get_default_device())
    net.tie_weights()  # moving to a device outside PyTorch's tree makes new parameters
    net.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert net.lm_head.weight is net.transformer.wte.weight
    model = r.wrap(net, bucket_cap_mb=0.004)
    losses = train(model, lambda *where: to_device(tokens(*where, r.rank)), model.no_sync)

    torch.testing.assert_close(sum(r.gather(losses)) / r.world, wanted, rtol=1e-4, atol=0)
    assert wanted[-1] < 0.8 * wanted[0]
    r.assert_same_bits(list(net.parameters()))
    assert sum(bucket.overlapped for bucket in model.report().buckets) > 1
