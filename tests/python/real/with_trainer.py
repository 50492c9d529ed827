"""Trains a small GPT-2 with an unused layer under the Hugging Face Trainer, then resumes it."""

import os
import sys
from pathlib import Path

import torch
from gradsync.huggingface import use_gradsync
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

folder = Path(sys.argv[1])
ranks = int(os.environ.get("WORLD_SIZE", "1"))


def train(result, checkpoint=None):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0))
    model.unused = torch.nn.Linear(4, 4)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (48, 16))]
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=4 // ranks,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": True},
        optim="sgd",
        learning_rate=0.5,
        max_steps=6,
        save_steps=3,
        report_to=[],
    )
    trainer = use_gradsync(Trainer(model, arguments, train_dataset=data))
    trainer.train(resume_from_checkpoint=checkpoint)
    if ranks > 1:
        report = trainer.model_wrapped.report()
        assert report.step == (2 if checkpoint else 5)  # one for each optimizer step
        assert report.unused == ["unused.weight", "unused.bias"]
    if trainer.is_world_process_zero():
        torch.save(model.state_dict(), folder / result)
    trainer.accelerator.wait_for_everyone()


train("final.pt")
train("resumed.pt", str(folder / "checkpoint-3"))
