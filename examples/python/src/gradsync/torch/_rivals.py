"""Wrappers that have parameters in common."""

import gc
import weakref
from typing import TYPE_CHECKING

from torch import nn

from gradsync.errors import UsageError
from gradsync.torch import _process

if TYPE_CHECKING:
    from gradsync.torch._engine import Engine


class Claims:
    """Which parameters a new wrapper synchronises, and which wrappers it takes turns with.

    A layer that it shares with an older wrapper stays with that one. But if it covers all of an
    older wrapper, or would be left with nothing, the two are rivals: the one whose forward ran last
    is active, and the other ignores backward passes.
    """

    def __init__(self, engine: "Engine", named: dict[str, nn.Parameter]) -> None:
        self._engine = weakref.ref(engine)
        self._rivals = weakref.WeakSet["Engine"]()
        self.active = True
        self.lenders: list[Engine] = []
        """Kept alive, since they synchronise some of this module's parameters."""
        self._borrowed: list[tuple[Engine, list[nn.Parameter]]] = []

        ids = set(map(id, named.values()))
        if any(ids & other.ids for other in _process.engines()):
            gc.collect()  # so that ranks agree on which of them still exist
        layers = set(engine.module.modules())
        nested = [vars(layer).get("_engine") for layer in layers]
        sharing = [other for other in _process.engines() if ids & other.ids]
        rivals = [e for e in sharing if (e.module in layers or e.ids <= ids) and e not in nested]
        others = [other for other in sharing if other not in rivals]
        if ids <= {key for other in others for key in other.ids}:
            rivals, others = sharing, []

        for other in others:
            trained = [name for name, p in named.items() if id(p) in other.ids and p.requires_grad]
            if other.options.process_group is engine.options.process_group:
                self.lenders.append(other)
                if other not in nested:
                    self._borrowed.append(
                        (other, [p for p in named.values() if id(p) in other.ids])
                    )
            elif trained:
                raise UsageError(
                    f"{trained[0]!r} is synchronised by another wrapper, over another process "
                    "group. Put it on the ignore list of one of them.",
                    parameters=trained,
                )
        self.own = {n: p for n, p in named.items() if all(id(p) not in e.ids for e in others)}
        for other in rivals:
            if other.options.main_grad or engine.options.main_grad:
                other.close("its module was wrapped again")  # main grads live in one reducer
            else:
                self._rivals.add(other)
                other.claims._rivals.add(engine)
        self._silence_rivals()

    def lenders_to_tell(self) -> list["Engine"]:
        """Those whose parameters a forward trains without passing through their wrappers."""
        return [
            lender
            for lender, parameters in self._borrowed
            if lender.claims.active
            and not lender.closed
            and any(p.requires_grad for p in parameters)
        ]

    def has_rival_on_other_ranks(self) -> bool:
        return any(not other.closed and self._differs(other) for other in self._rivals)

    def is_inside_rival(self) -> bool:
        """Whether this forward is a part of a forward of a wrapper around this one."""
        return any(other.in_forward and other.claims.active for other in self._rivals)

    def activate(self) -> None:
        if not self.active and (engine := self._engine()) is not None:
            self._silence_rivals()
            self.active = True
            engine.handle.set_active(True, False)

    def _silence_rivals(self) -> None:
        for other in self._rivals:
            if not other.closed:
                other.claims.active = False
                other.handle.set_active(False, self._differs(other))

    def _differs(self, other: "Engine") -> bool:
        engine = self._engine()
        return engine is not None and engine.ranks != other.ranks


def fill_vacancies() -> None:
    """After a wrapper has gone: the newest of those that it had silenced takes over."""
    for engine in reversed(_process.engines()):
        claims = engine.claims
        if not any(other.claims.active and not other.closed for other in claims._rivals):
            claims.activate()
