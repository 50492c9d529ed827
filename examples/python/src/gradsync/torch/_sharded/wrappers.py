"""Finds the wrappers of a sharded optimizer's parameters, and deals the parameters to the ranks."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradsync.errors import UsageError
from gradsync.torch import _norms, _process
from gradsync.torch._engine import Engine
from gradsync.torch._sharded.shard import Shard
from gradsync.torch._sharded.split import Dealer, is_dense
from gradsync.torch._structure import sparse_tables

_NOT_WRAPPED = (
    "is not synchronised by a gradsync wrapper, so it cannot be sharded. Wrap the module before "
    "making the optimizer, and give ignored parameters and experts an optimizer of their own"
)


class Wrappers:
    """They have the same ranks, and the oldest lends its channel."""

    def __init__(
        self, first: Sequence[torch.Tensor], elementwise: bool, follow: Callable[[Any], None]
    ) -> None:
        _process.connect_copies_with(first)
        places = _places()
        engine = next((places[id(p)][0] for p in first if id(p) in places), None)
        if engine is None:
            raise UsageError(f"the optimizer's first parameter {_NOT_WRAPPED}.")
        self.rank, self.size, self.device = engine.options.rank, engine.options.size, engine.device
        self._ranks = engine.ranks
        self._dealer = Dealer(self.size, elementwise)
        self._follow = weakref.WeakMethod(follow)
        self._engines: list[weakref.ref[Engine]] = []
        self.shards: dict[torch.Tensor, Shard] = {}

    def make_shards(
        self, parameters: Sequence[torch.Tensor], shards_gradients: bool
    ) -> list[Shard]:
        """It checks them, and `adopt` puts them to use."""
        places, spread = _places(), _norms.spread_parameters()
        engines = {places[id(p)][0] for p in parameters if id(p) in places}
        for engine in engines:
            engine.require_shardable(shards_gradients)
        tables = {
            key for e in engines if not e.options.main_grad for key in sparse_tables(e.module)
        }
        obstacles = {id(p): self._obstacle(p, places.get(id(p)), spread) for p in parameters}
        dealt = [p for p in parameters if id(p) not in tables and obstacles[id(p)] is None]
        splits = dict(zip(dealt, self._dealer.deal(dealt), strict=True))
        shards = []
        for number, parameter in enumerate(parameters, len(self.shards)):
            found, index = places.get(id(parameter), (None, 0))
            name = f"parameter {number}" if found is None else found.names[index]
            has_master = found is not None and found.options.main_grad and parameter.itemsize == 2
            shard = Shard(parameter, name, splits.get(parameter), self.rank, has_master)
            shard.obstacle = obstacles[id(parameter)]
            if parameter.requires_grad:
                shard.require_fit()
                shard.follow_parameter()
            shards.append(shard)
        return shards

    def adopt(self, shards: Sequence[Shard], shards_gradients: bool) -> None:
        """Collective if gradients are sharded."""
        self.shards |= {shard.parameter: shard for shard in shards}
        for engine in self._bind():
            for shard in self.shards.values():
                if (
                    shard.split is not None
                    and shard.engine is not None
                    and shard.engine() is engine
                ):
                    engine.sharded.owned[shard.index] = shard.split
            if self.size > 1 and (shards_gradients or engine.sharded.splits):
                engine.shard_gradients()

    def current(self) -> list[Engine]:
        """Oldest first. A module that was wrapped again is followed to its new wrapper."""
        engines = [e for ref in self._engines if (e := ref()) is not None and e.claims.active]
        if len(engines) == len(self._engines) and all(engine.is_open() for engine in engines):
            return engines
        return self._bind()

    def by_engine(self) -> dict[Engine, list[Shard]]:
        """Of the wrappers that are still open."""
        with contextlib.suppress(UsageError):
            self.current()
        found: dict[Engine, list[Shard]] = {}
        for shard in self.shards.values():
            engine = None if shard.engine is None else shard.engine()
            if engine is not None and not engine.closed:
                found.setdefault(engine, []).append(shard)
        return found

    def _bind(self) -> list[Engine]:
        places = _places()
        shards = [shard for shard in self.shards.values() if shard.obstacle is None]
        for shard in shards:
            engine, shard.index = places.get(id(shard.parameter), (None, 0))
            if engine is None or engine.ranks != self._ranks:
                raise UsageError(
                    f"the wrapper of {shard.name!r} is closed or gone, or has other ranks now, and "
                    "a sharded optimizer cannot work without the ranks that hold its state.",
                    parameters=[shard.name],
                )
            shard.engine = weakref.ref(engine)
        used = {places[id(shard.parameter)][0] for shard in shards}
        engines = [engine for engine in _process.engines() if engine in used]
        for engine in engines:
            if self.size > 1 and self._follow not in engine.joined.followers:
                engine.joined.followers.append(self._follow)
            engine.joined.is_shared |= len(engines) > 1
        self._engines = list(map(weakref.ref, engines))
        return engines

    def _obstacle(
        self, parameter: torch.Tensor, place: tuple[Engine, int] | None, spread: set[int]
    ) -> str | None:
        if id(parameter) in spread:
            return "is a tensor-parallel shard or an expert, which a sharded optimizer cannot take"
        if place is None:
            return _NOT_WRAPPED
        if place[0].ranks != self._ranks or parameter.device != self.device:
            return "has other ranks or another device than the optimizer's first parameter"
        is_plain = not torch._C._dispatch_keys(parameter).has(torch._C.DispatchKey.Python)
        if not (is_plain and parameter.layout == torch.strided and is_dense(parameter)):
            return "is not an ordinary dense tensor, so it cannot be sharded"
        return None


def _places() -> dict[int, tuple[Engine, int]]:
    return {
        id(parameter): (engine, index)
        for engine in _process.engines()
        if engine.claims.active and engine.is_open()
        for index, parameter in enumerate(engine.parameters)
    }
