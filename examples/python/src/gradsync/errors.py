"""The errors that gradsync raises. Like DDP's, they are all `RuntimeError`s.

Scripts catch DDP's errors by type and match on their words. So where DDP raises too, the error
has that type as a base, and ends with the words of DDP or Gloo.
"""

import re
from collections.abc import Sequence

from torch.distributed import DistBackendError


class Error(RuntimeError):
    """Says in `step`, `ranks` and `parameters` what its message says in words."""

    def __init__(
        self,
        message: str,
        step: int | None = None,
        ranks: Sequence[int] = (),
        parameters: Sequence[str] = (),
    ) -> None:
        words = self._words_of_ddp(message, parameters)
        if words is not None and words not in message:
            message = f"{message} (In PyTorch's words: {words}.)"
        super().__init__(message)
        self.step = step
        self.ranks = list(ranks)
        self.parameters = list(parameters)

    @staticmethod
    def _words_of_ddp(_message: str, _parameters: Sequence[str], /) -> str | None:
        return None


class UsageError(Error, ValueError):
    """A bad or unsupported argument, or a call out of order."""


class MismatchError(Error):
    """The ranks differ in their models, options or numbers of passes. Every rank gets it."""

    @staticmethod
    def _words_of_ddp(message: str, parameters: Sequence[str], /) -> str | None:
        sides = re.search(r"Rank 0 has (.*), but rank \d+ has (.*)\. Build the same", message)
        if sides is None or not parameters:
            return None
        words = "DDP expects same model across all ranks"
        for part, name in [(r"\[[^]]*\]", "sizes"), (r"dimensions stored as [^)]*", "strides")]:
            first, second = (re.findall(part, side) for side in sides.groups())
            if first != second and "nothing more" not in sides.groups():
                return (
                    f"{words}, but one appears not to match {name} of the same param in process 0"
                )
        return words


class DriftError(MismatchError):
    """The ranks' parameters have come to differ. The step is complete, and the next can run."""


class ResourceError(Error):
    """A limit was passed, or memory could not be had."""


class DeadlineError(Error, DistBackendError):
    """A wait passed its deadline. `ranks` are those that did not come."""

    @staticmethod
    def _words_of_ddp(_message: str, _parameters: Sequence[str], /) -> str | None:
        return "Timed out waiting for a collective operation"


class PeerError(Error, DistBackendError):
    """Another rank failed or left. `ranks` names it."""

    @staticmethod
    def _words_of_ddp(_message: str, _parameters: Sequence[str], /) -> str | None:
        return "Connection closed by peer"


class BackendError(Error, DistBackendError):
    """Gloo, NCCL, CUDA or the operating system reported a failure."""


class MembershipError(Error):
    """With `min_ranks`: this member cannot go on. Its parameters can be saved."""


class JoinError(Error):
    """With `min_ranks`: this rank could not start or join a job, and has none of its state."""


class AbortedError(Error):
    """This rank gave up earlier: it was interrupted, or a communication hook raised."""
