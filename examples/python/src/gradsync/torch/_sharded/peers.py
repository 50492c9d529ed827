"""The sharded optimizer's small collectives, on a wrapper's channel."""

import hashlib
import pickle
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from gradsync.torch._sharded.split import Split

if TYPE_CHECKING:
    from gradsync.torch._engine import Engine

_ONES = (1 << 64) - 1


class Peers:
    """Every method is collective. On a GPU, none makes the host wait for the device."""

    def __init__(self, engine: "Engine") -> None:
        self.handle = engine.handle
        self.rank = engine.options.rank
        self.size = engine.options.size
        self.device = engine.device

    def gather(self, tensors: Sequence[tuple[torch.Tensor, Split]]) -> None:
        """Copies each rank's shards to the others."""
        self.handle.start_gather([(tensor, split.bounds) for tensor, split in tensors])
        self.handle.finish_gather()

    def values_of(self, mine: torch.Tensor) -> torch.Tensor:
        """Each rank's number, in fp64 on the device."""
        everyone = mine.to(self.device, torch.float64).reshape(1).repeat(self.size)
        self.gather([(everyone, Split(0, tuple(range(self.size + 1)), self.size))])
        return everyone

    def compare(self, *facts: object) -> list[bool]:
        """Whether the `repr` of each is the same on all ranks."""
        digests = [hashlib.blake2b(ascii(fact).encode(), digest_size=8).digest() for fact in facts]
        words = [int.from_bytes(digest, "little") for digest in digests]
        either = self.handle.combine_bits(words + [word ^ _ONES for word in words])
        return [either[i] & either[i + len(words)] == 0 for i in range(len(words))]

    def broadcast(self, value: Any, root: int) -> Any:
        """The root's value, pickled."""
        data = pickle.dumps(value) if self.rank == root else b""
        (length,) = self.handle.combine_bits([len(data)])
        words = memoryview(data.ljust(-(-length // 8) * 8, b"\0")).cast("Q").tolist()
        data = b"".join(word.to_bytes(8, sys.byteorder) for word in self.handle.combine_bits(words))
        return value if self.rank == root else pickle.loads(data[:length])
