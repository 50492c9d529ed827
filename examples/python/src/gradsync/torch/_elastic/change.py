"""A change of a job's members."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MembershipChange:
    """Ranks keep their original numbers, and ascend."""

    generation: int
    """It rises with each change."""
    step: int
    """The first step of these ranks."""
    ranks: list[int]
    lost: list[int]
    joined: list[int]
    """A rank that was replaced at once is also among the lost."""
