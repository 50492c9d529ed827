"""Makes sure that all ranks are about to make the same update.

Replicas that differ give an unsharded loop's mistakes away. Here the gather would hide them.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from gradsync.errors import MismatchError, UsageError
from gradsync.torch._engine import Engine
from gradsync.torch._sharded.gradient_check import Digests, GradientCheck
from gradsync.torch._sharded.inner import Group, settings_of
from gradsync.torch._sharded.partial import Part
from gradsync.torch._sharded.peers import Peers
from gradsync.torch._sharded.shard import Shard
from gradsync.torch._sharded.split import Split

Groups = Sequence[tuple[Group, Sequence[Shard]]]
Gradients = Mapping[Shard, torch.Tensor | Part]


def require_distinct(parameters: Sequence[torch.Tensor]) -> None:
    if len(set(parameters)) < len(parameters):
        raise UsageError("a parameter is listed twice. List a tied parameter once.")


def require_own_memory(gradients: Gradients) -> None:
    """The gather of one such parameter would overwrite the update of the other."""
    spans = sorted(
        (s.parameter.data_ptr(), s.parameter.nbytes, s.name) for s in gradients if s.split
    )
    for (begin, size, first), (later, _, second) in itertools.pairwise(s for s in spans if s[1]):
        if later < begin + size:
            raise UsageError(
                f"{first!r} and {second!r} are different parameters in the same memory, so they "
                "cannot be sharded. Tie them by giving both layers one Parameter.",
                parameters=[first, second],
            )


def require_reduced(
    engines: Sequence[Engine], gradients: Gradients, what: str, before_step_of: Any = None
) -> None:
    """An optimizer's step reduces what the loop has assigned, but nothing does so before it."""
    for engine in engines:
        device = torch.get_device_module(engine.device)
        if engine.device.type != "cpu" and device.is_current_stream_capturing():
            raise UsageError(f"a sharded optimizer's {what} cannot be captured in a CUDA graph.")
        if engine.sharded.splits and engine.handle.has_graph():
            raise UsageError("shard_gradients=True cannot be used with a CUDA graph of a step.")
        own = [shard for shard in gradients if shard.engine and shard.engine() is engine]
        if engine.options.size == 1 or not own:
            continue
        if before_step_of is None:
            is_assigned = engine.optimizers.left_local
        else:
            is_plain = not all(isinstance(gradients[shard], Part) for shard in own)
            is_assigned = is_plain and not engine.optimizers.has_step_for(before_step_of)
        if is_assigned or engine.handle.has_unreduced_pass():
            raise UsageError(
                f"a sharded optimizer's {what} found gradients that are not the ranks' mean, such "
                f"as that of {own[0].name!r}. It cannot make a local update, since other ranks "
                "hold parts of its state. Run the last backward pass outside no_sync(), or call "
                "take_part(weight=1) first.",
                parameters=[own[0].name],
            )


def require_same(
    engine: Engine,
    groups: Groups,
    gradients: Gradients,
    calls: Mapping[str, object],
    check: GradientCheck,
) -> None:
    """Collective. `calls` has the optimizer's methods that have run since its last update."""
    if engine.options.size == 1:
        return
    peers = Peers(engine)
    updated = [
        (shard.name, number, shard.split and shard.split.rows)
        for number, (_, shards) in enumerate(groups)
        for shard in shards
        if shard in gradients
    ]
    settings = [(n, k, _plain(v)) for n, (g, _) in enumerate(groups) for k, v in _sorted(g)]
    called = sorted(calls.items())
    digests, arrived = check.digests(engine, gradients), check.oldest()
    same_updates, same_settings, same_calls, same_digests, same_arrival, same_arrived = (
        peers.compare(updated, settings, called, digests, arrived is None, arrived)
    )
    if not same_updates:
        rank, (name, *_) = _first_difference(peers, updated)
        raise MismatchError(
            f"the sharded optimizers of ranks 0 and {rank} were about to update different "
            f"parameters, such as {name!r}. All ranks must list the same ones in the same order, "
            "and clear their gradients alike. Nothing was updated.",
            ranks=[rank],
            parameters=[name],
        )
    if not same_settings:
        rank, (number, key, _) = _first_difference(peers, settings)
        raise MismatchError(
            f"the sharded optimizers of ranks 0 and {rank} differ in {key!r} of group {number}. "
            "All ranks must step their schedulers alike. Nothing was updated.",
            ranks=[rank],
        )
    if not same_calls:
        rank, (method, _) = _first_difference(peers, called)
        raise MismatchError(
            f"ranks 0 and {rank} differ in their calls of the sharded optimizer's {method}. All "
            "ranks must call it, with the same arguments. Nothing was updated.",
            ranks=[rank],
        )
    if not same_digests:
        _refuse_gradients(peers, digests, "Nothing was updated.")
    if arrived is not None and same_arrival:
        if not same_arrived:
            count = check.drop_all()
            _refuse_gradients(
                peers,
                arrived,
                f"The GPU has shown this only now, so the last {count} of the optimizer's updates "
                "may be wrong. The replicas are equal, and this update was not made.",
            )
        check.drop_oldest()
    check.keep_newest()


def _refuse_gradients(peers: Peers, digests: Digests, outcome: str) -> NoReturn:
    rank, (name, _) = _first_difference(peers, digests)
    which = "" if name is None else f" of {name!r}"
    raise MismatchError(
        f"ranks 0 and {rank} have different gradients{which}, which a sharded optimizer mixes. "
        f"All ranks must clip, scale, clear and change them alike. {outcome}",
        ranks=[rank],
        parameters=[] if name is None else [name],
    )


def _sorted(group: Group) -> list[tuple[str, Any]]:
    return sorted(settings_of(group).items(), key=lambda item: str(item[0]))


def _plain(value: Any) -> Any:
    """What of a setting can be compared, with no wait for a GPU."""
    if isinstance(value, list | tuple):
        return [_plain(one) for one in value]
    if torch.is_tensor(value):
        return value.tolist() if value.device.type == "cpu" else None
    if isinstance(value, int | float):
        return repr(float(value))
    return value if isinstance(value, str) else None


def _first_difference(peers: Peers, mine: list[Any]) -> tuple[int, Any]:
    first, *others = (peers.broadcast(mine, root) for root in range(peers.size))
    rank, theirs = next((r, items) for r, items in enumerate(others, 1) if items != first)
    odd = [item for item in first + theirs if item not in first or item not in theirs]
    return rank, odd[0] if odd else next(a for a, b in zip(first, theirs, strict=True) if a != b)


@dataclass
class Order:
    """An update as the first rank with data is about to make it, for the ranks that have joined."""

    settings: list[Group]
    gradients: dict[int, Any]
    """By a parameter's position: its gradient's dtype, or a sparse gradient itself."""
    found_inf: float | None

    @staticmethod
    def of(groups: Groups, gradients: Gradients, found_inf: torch.Tensor | None) -> "Order":
        described = {}
        for position, shard in enumerate(shard for _, shards in groups for shard in shards):
            if shard in gradients:
                whole = _whole(shard, gradients[shard])
                described[position] = whole.cpu() if whole.is_sparse else whole.dtype
        settings = [
            {
                k: v.cpu() if torch.is_tensor(v) else v
                for k, v in settings_of(g).items()
                if _is_data(v)
            }
            for g, _ in groups
        ]
        return Order(settings, described, None if found_inf is None else found_inf.item())

    def carry_out(self, engine: Engine, groups: Groups) -> tuple[Gradients, torch.Tensor | None]:
        """Collective. The root's gradients travel, since its loop may have clipped or unscaled."""
        for (group, _), settings in zip(groups, self.settings, strict=True):
            for key, value in settings.items():
                is_tensor = torch.is_tensor(group.get(key)) and torch.is_tensor(value)
                group[key] = group[key].copy_(value) if is_tensor else value
        peers, root = Peers(engine), engine.joined.root
        shards = [shard for _, shards in groups for shard in shards]
        gradients = {}
        for position, described in self.gradients.items():
            shard = shards[position]
            if torch.is_tensor(described):
                gradients[shard] = described.to(peers.device)
                continue
            mine = shard.gradient()
            whole = torch.empty_like(shard.parameter.detach(), dtype=described)
            if peers.rank == root and mine is not None:
                whole.copy_(_whole(shard, mine))
            peers.gather([(whole, Split.whole(whole, root, peers.size))])
            if mine is not None and (own := _whole(shard, mine)).layout == torch.strided:
                whole = own.copy_(whole)  # so that only one copy is alive at a time
            if isinstance(mine, Part):
                mine.marker = 1.0  # the ranks are equal again
            gradients[shard] = whole
        if self.found_inf is None:
            return gradients, None
        return gradients, torch.full((), self.found_inf, device=peers.device)


def _is_data(value: Any) -> bool:
    return torch.is_tensor(value) or _plain(value) is not None


def _whole(shard: Shard, gradient: torch.Tensor | Part) -> torch.Tensor:
    values = gradient.values() if isinstance(gradient, Part) else gradient
    return torch.zeros_like(shard.parameter.detach()) if values is None else values.detach()
