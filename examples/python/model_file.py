"""Writes a model's shapes to model.txt, for `bench/run.sh --model model.txt`."""

import torch
from gradsync.benchmark import write_model

with torch.device("meta"):  # shapes, and no memory
    model = torch.nn.Transformer(batch_first=True)
write_model(model, "model.txt")
