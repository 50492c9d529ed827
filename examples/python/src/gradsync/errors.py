"""The errors that gradsync raises. Like DDP's, they are all `RuntimeError`s."""

from collections.abc import Sequence


class Error(RuntimeError):
    """Says in `step`, `ranks` and `parameters` what its message says in words."""

    def __init__(
        self,
        message: str,
        step: int | None = None,
        ranks: Sequence[int] = (),
        parameters: Sequence[str] = (),
    ) -> None:
        super().__init__(message)
        self.step = step
        self.ranks = list(ranks)
        self.parameters = list(parameters)


class UsageError(Error, ValueError):
    """A bad or unsupported argument, or a call out of order."""


class MismatchError(Error):
    """The ranks differ in their models, options or numbers of passes. Every rank gets it."""


class ResourceError(Error):
    """A limit was passed, or memory could not be had."""


class DeadlineError(Error):
    """A wait passed its deadline. `ranks` are those that did not come."""


class PeerError(Error):
    """Another rank failed or left. `ranks` names it."""


class BackendError(Error):
    """Gloo, NCCL, CUDA or the operating system reported a failure."""


class AbortedError(Error):
    """This rank gave up earlier: it was interrupted, or a communication hook raised."""
