"""Ranks that have joined still own shards, so the others tell them when and how to update."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gradsync.errors import MismatchError, UsageError
from gradsync.torch._sharded.peers import Peers

if TYPE_CHECKING:
    from gradsync.torch._engine import Engine

_GO_ON, _UPDATE = 1, 2  # bits, so that ranks that say different things find out


class JoinedRanks:
    """After each step they listen, until a rank with data begins the next."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = weakref.ref(engine)
        self.followers: list[weakref.WeakMethod[Callable[[Any], None]]] = []
        """For each sharded optimizer of the wrapper, what makes an update as it is told."""
        self.ranks: list[int] = []
        """Those that had joined in the last step, if there is a sharded optimizer."""
        self.is_shared = False
        """One of those optimizers also has parameters of another wrapper."""
        self._listening = False

    @property
    def root(self) -> int:
        """The first rank with data."""
        return min(set(range(len(self.ranks) + 1)) - set(self.ranks))

    def after_step(self) -> None:
        engine = self._engine()
        ranks = engine.handle.joined() if engine is not None and self.followers else []
        self.ranks = ranks if engine is not None and len(ranks) < engine.options.size else []
        self._listening = bool(self.ranks)

    def order_update(self, follower: Callable[[Any], None], order: Any) -> Any:
        """On the ranks with data. Returns the root's order."""
        if not self._listening:
            raise UsageError(
                "under join(), a sharded optimizer must step before the next training forward, "
                "since the ranks that have joined then go on to the next step."
            )
        self._say(_UPDATE)
        number = [ref() for ref in self.followers].index(follower)
        return self._peers.broadcast((number, order), self.root)[1]

    def release(self) -> None:
        """On the ranks with data, before their next collective."""
        if self._listening:
            self._listening = False
            self._say(_GO_ON)

    def listen(self) -> None:
        """On the ranks that have joined, after a step."""
        while self._listening and self._say(0) == _UPDATE:
            number, order = self._peers.broadcast(None, self.root)
            if (follow := self.followers[number]()) is None:
                raise UsageError("a rank that has joined has dropped its sharded optimizer.")
            follow(order)
        self._listening = False

    def refuse(self, what: str) -> None:
        if self.ranks:
            raise UsageError(
                f"{what} needs every rank, but ranks {self.ranks} have joined. Call it after "
                "join() has ended.",
                ranks=self.ranks,
            )

    @property
    def _peers(self) -> Peers:
        engine = self._engine()
        assert engine is not None
        return Peers(engine)

    def _say(self, word: int) -> int:
        (heard,) = self._peers.handle.combine_bits([word])
        if heard == _GO_ON | _UPDATE:
            self._listening = False
            raise MismatchError(
                "some ranks stepped their sharded optimizer, while others went on to the next step."
            )
        return heard
