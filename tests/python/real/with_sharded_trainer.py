"""Trains the pretrained distilgpt2 under the Trainer with a sharded AdamW, and saves its losses.

Arguments: the folder, and a checkpoint to resume from. Each step has the same six texts at any
number of ranks.
"""

import json
import os
import sys
from pathlib import Path

from gradsync.huggingface import use_gradsync
from gradsync.torch import ShardedOptimizer
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

NAME = "distilbert/distilgpt2"
TEXT = (
    "A sum is linear, so a part that comes late can be added afterwards. Each rank updates only "
    "the weights that it owns, and then all ranks gather the rest. A parameter that nobody used "
    "keeps its values. A checkpoint names parameters and ranges, and never ranks or buckets. "
)
folder, checkpoint = Path(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else None
ranks = int(os.environ.get("WORLD_SIZE", "1"))

model = AutoModelForCausalLM.from_pretrained(NAME, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
ids = AutoTokenizer.from_pretrained(NAME)(TEXT * 8, return_tensors="pt").input_ids
data = [{"input_ids": row, "labels": row} for row in ids[0, : 36 * 10].view(36, 10)]
arguments = TrainingArguments(
    folder,
    use_cpu=True,
    per_device_train_batch_size=1,
    gradient_accumulation_steps=6 // ranks,
    train_sampling_strategy="sequential",
    learning_rate=1e-4,
    weight_decay=0.1,
    max_steps=6,
    save_steps=3,
    logging_steps=1,
    report_to=[],
)
trainer = use_gradsync(Trainer(model, arguments, train_dataset=data), shard_optimizer=True)
trainer.train(resume_from_checkpoint=checkpoint)
if ranks > 1:
    optimizer = trainer.optimizer.optimizer
    held = sum(state["exp_avg"].numel() for state in optimizer.state.values() if state)
    assert isinstance(optimizer, ShardedOptimizer) and held < 1.01 * model.num_parameters() / ranks
if trainer.is_world_process_zero():
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    (folder / "losses.json").write_text(json.dumps(losses))
trainer.accelerator.wait_for_everyone()
