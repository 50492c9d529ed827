"""What happened in a step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Outcome = Literal["reduced", "no_weight", "abandoned", "all_joined", "rejected", "dropped"]
_OUTCOMES: tuple[Outcome, ...] = ("reduced", "no_weight", "abandoned", "all_joined", "rejected")


@dataclass(frozen=True)
class BucketReport:
    """One bucket in one step, on this rank."""

    bytes_sent: int
    overlapped: bool
    """It left while backward ran."""
    held_by: str | None
    """The parameter that it waited for last."""
    seconds: float


@dataclass(frozen=True)
class StepReport:
    """One step. `str(report)` has it in words. Sparse gradients are not counted."""

    step: int
    outcome: Outcome
    total_weight: float
    unused: list[str]
    """Trainable parameters that no rank used."""
    late: list[str]
    """Parameters that missed their bucket on some rank, and were repaired."""
    abandoned_by: list[int]
    joined: list[int]
    bytes_sent: int
    exposed: float
    """Seconds from the end of backward's own work until the gradients were ready."""
    hidden: float
    """Seconds of communication while backward ran."""
    waited: float
    """The part of `exposed` that went to a slower rank."""
    buckets: list[BucketReport]
    text: str = field(repr=False)
    overlap_off: str | None = None
    """Why the buckets waited for the end of backward, if they did."""
    ranks: list[int] = field(default_factory=list)
    """Those that took part. With `min_ranks` they keep their original numbers."""

    def __str__(self) -> str:
        return self.text


def dropped_report(step: int) -> StepReport:
    """Of a step that was lost with a rank."""
    text = f"Step {step} was dropped, because the job's members changed.\n"
    return StepReport(step, "dropped", 0, [], [], [], [], 0, 0, 0, 0, [], text)


def report_from(fields: dict[str, Any], names: Sequence[str], size: int) -> StepReport:
    """Turns the extension's numbers into names."""
    fields["outcome"] = _OUTCOMES[fields["outcome"]]
    for key in ("unused", "late"):
        fields[key] = [names[i] for i in fields[key]]
    fields["buckets"] = [
        BucketReport(sent, overlapped, None if held is None else names[held], seconds)
        for sent, overlapped, held, seconds in fields["buckets"]
    ]
    if fields["overlap_off"] is not None:
        fields["text"] += f"  Overlap is off, because {fields['overlap_off']}.\n"
    return StepReport(**fields, ranks=list(range(size)))
