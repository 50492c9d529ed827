"""Gradient synchronisation for data-parallel training. PyTorch's part is `gradsync.torch`."""

from gradsync._patch import patch
from gradsync.errors import (
    AbortedError,
    BackendError,
    DeadlineError,
    Error,
    MismatchError,
    PeerError,
    ResourceError,
    UsageError,
)

__all__ = [
    "AbortedError",
    "BackendError",
    "DeadlineError",
    "Error",
    "MismatchError",
    "PeerError",
    "ResourceError",
    "UsageError",
    "patch",
]
