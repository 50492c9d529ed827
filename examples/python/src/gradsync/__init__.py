"""Gradient synchronisation for data-parallel training. PyTorch's part is `gradsync.torch`."""

import importlib
from typing import TYPE_CHECKING, Any

from gradsync._patch import patch

if TYPE_CHECKING:
    from gradsync.errors import (
        AbortedError,
        BackendError,
        DeadlineError,
        DriftError,
        Error,
        JoinError,
        MembershipError,
        MismatchError,
        PeerError,
        ResourceError,
        UsageError,
    )

__all__ = [
    "AbortedError",
    "BackendError",
    "DeadlineError",
    "DriftError",
    "Error",
    "JoinError",
    "MembershipError",
    "MismatchError",
    "PeerError",
    "ResourceError",
    "UsageError",
    "patch",
]


def __getattr__(name: str) -> Any:
    # The errors derive from PyTorch's, and importing this package must not import torch.
    if name not in [*__all__, "errors"]:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    errors = importlib.import_module("gradsync.errors")
    return errors if name == "errors" else getattr(errors, name)
