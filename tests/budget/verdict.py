"""Judges counts: each is at most DDP's, or exceeds it by exactly what excess.txt says."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from budget import ddp
from budget.cases import Case, Counts, cases_of


class Excess(NamedTuple):
    reason: str
    amounts: tuple[int, ...]  # one for each of `cases_of`


@cache
def stated() -> dict[tuple[str, str, str], Excess]:
    """By API, form and count."""
    lines = Path(__file__).with_name("excess.txt").read_text().splitlines()
    rows = [re.split(r"  +", line) for line in lines if line and not line.startswith("#")]
    return {
        (api, form, count): Excess(reason, tuple(map(int, amounts.split())))
        for api, form, count, reason, amounts in rows
    }


def faults(api: str, form: str, ours: Mapping[Case, Counts]) -> list[str]:
    found = []
    cases = cases_of(api, form)
    for i, count in enumerate(Counts._fields):
        excess = tuple(max(ours[case][i] - ddp.counts(case)[i], 0) for case in cases)
        allowed = stated().get((api, form, count), Excess("", (0,) * len(cases))).amounts
        if excess != allowed:
            found.append(
                f"{api}, {form}: '{count}' exceeds DDP's by {' '.join(map(str, excess))}, "
                f"but excess.txt has {' '.join(map(str, allowed))}"
            )
    return found
