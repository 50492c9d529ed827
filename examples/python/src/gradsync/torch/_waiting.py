"""Keeps two wrappers' waits from blocking each other.

A rank may wait in one wrapper's broadcast before forward, while a peer that has left that forward
out, or has another order, waits in a second wrapper. So a long wait in a broadcast leaves a request
in the store, and a rank that waits elsewhere takes its part in that broadcast from there.
"""

from typing import TYPE_CHECKING

from gradsync.torch import _process

if TYPE_CHECKING:
    from gradsync.torch._engine import Engine

_DONE, _DUE, _RUNNING = range(3)  # ForwardBroadcast::State


class Requests:
    """One wrapper's side of that."""

    def __init__(self) -> None:
        self._made: str | None = None
        self._seen: str | None = None

    def while_waiting(self, engine: "Engine") -> None:
        state, count = engine.handle.forward_broadcast()
        if state == _RUNNING and self._made != _key(count):
            self.withdraw(engine)
            self._made = _key(count)
            engine.store.set(self._made, "")
        for other in _process.engines():
            if other is not engine:
                other.requests._serve(other)
            elif state == _RUNNING:
                break  # of two broadcasts that wait for each other, the older goes first

    def withdraw(self, engine: "Engine") -> None:
        if self._made is not None:
            engine.store.delete_key(self._made)
            self._made = None

    def _serve(self, engine: "Engine") -> None:
        state, count = engine.handle.forward_broadcast()
        if state != _DUE or not engine.store.check([_key(count)]):
            return
        # At first sight this rank's own wait may be about to end, and its forward about to come.
        if self._seen == _key(count):
            engine.handle.serve_broadcast()
        self._seen = _key(count)


def _key(count: int) -> str:
    return f"waiting/{count}"
