"""Writes the model file that `bench/run.sh --model` reads."""

import os
import re
from pathlib import Path

import torch

from gradsync.errors import UsageError

__all__ = ["write_model"]


def write_model(module: torch.nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes the name and shape of each parameter that needs a gradient, a tied one once.

    It reads no values, so the module may be on the meta device. A complex parameter gets a last
    extent of 2, and a DTensor the shape of this rank's part. If it raises `UsageError`, the file is
    untouched.
    """
    if not isinstance(module, torch.nn.Module):
        raise UsageError(f"write_model needs a torch.nn.Module, not {type(module).__name__}.")
    lines = []
    for name, parameter in module.named_parameters():
        if not parameter.requires_grad:
            continue
        if isinstance(parameter, torch.nn.UninitializedParameter):
            raise UsageError(f"{name!r} is lazy and has no shape yet. Run a forward pass first.")
        local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
        shape = [*local.shape, *([2] if parameter.is_complex() else [])]
        lines.append(f"{_word(name)} {' '.join(map(str, shape)) or '[]'}\n")
    if not lines:
        raise UsageError("the module has no parameter that needs a gradient.")
    Path(path).write_text("".join(["# gradsync-model 1\n", *lines]), encoding="utf-8")


def _word(name: str) -> str:
    """A name as one word of the file: in quotes unless it is plain, and always on one line."""
    if re.fullmatch(r"[\w.\-]+", name) and not name.isdigit():
        return name
    shown = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in name)
    return '"' + shown.replace("\\", "\\\\").replace('"', '\\"') + '"'
