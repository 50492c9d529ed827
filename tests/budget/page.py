"""The budget's tables in the manual, each between a pair of comments on any page of docs/.

With GRADSYNC_WRITE_BUDGET=1 the tests write the tables that they would otherwise compare.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from budget import ddp
from budget.cases import FORMS, MODELS, NATIVE, ROOT, WRAPPER, Case, Counts, cases_of

HEADINGS = ("MB read", "MB written", "Launches", "NCCL calls", "MB sent", "Host waits", "Threads")
HEADER = ("Form", "Model", "Ranks", *HEADINGS, "Round trips")
IN_BYTES = ("read", "written", "sent")
SUMMARY = (
    *(Case(WRAPPER, "default", model, 8) for model in MODELS),
    *(Case(WRAPPER, form, "GPT-2", 8) for form in FORMS[WRAPPER][1:]),
    *(Case(NATIVE, form, "GPT-2", 8) for form in ("default", "sharded")),
)


def row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def table(header: Sequence[str], rows: Iterable[str]) -> str:
    return "\n".join([row(header), row(["---"] * len(header)), *rows]) + "\n"


def cell(count: str, ours: int, theirs: int) -> str:
    def text(value: int) -> str:
        return f"{value / 1e6:,.{int(theirs < 1e8)}f}" if count in IN_BYTES else f"{value:,}"

    if ours <= theirs:
        return f"{text(ours)} / {text(theirs)}"
    if text(ours) == text(theirs):
        return f"**+{ours - theirs:,} B** / {text(theirs)}"
    return f"**{text(ours)}** / {text(theirs)}"


def full_table(api: str, ours: Mapping[Case, Counts]) -> str:
    rows = []
    for form in FORMS[api]:
        for case in cases_of(api, form):
            cells = map(cell, Counts._fields, ours[case], ddp.counts(case))
            rows.append(row([form, case.model, case.ranks, *cells]))
    return table(HEADER, rows)


def summary() -> str:
    """Some rows of the full tables, which their own tests compare with the counts."""
    rows = []
    for case in SUMMARY:
        start = row([case.form, case.model, case.ranks])
        line = next(line for line in find(case.api)[1][1].splitlines() if line.startswith(start))
        rows.append(row([case.api, case.form, case.model]) + line.removeprefix(start))
    return table(("API", *HEADER[:2], *HEADER[3:]), rows)


def find(name: str) -> tuple[Path, re.Match[str]]:
    block = re.compile(rf"<!-- budget: {re.escape(name)} -->\n(.*?)\n<!-- end -->", re.S)
    pages = sorted(ROOT.glob("docs/*.md"))
    found = [(page, match) for page in pages for match in block.finditer(page.read_text())]
    if len(found) != 1:
        raise LookupError(f"docs/ has {len(found)} tables marked '{name}', and needs one")
    return found[0]


def faults(name: str, expected: str) -> list[str]:
    page, match = find(name)
    if os.environ.get("GRADSYNC_WRITE_BUDGET") == "1":
        page.write_text(match.string[: match.start(1)] + expected + match.string[match.end(1) :])
        return []
    if match[1] == expected:
        return []
    missing = [line for line in expected.splitlines() if line not in match[1]]
    return [f"{page.name}: the table '{name}' is stale. Set GRADSYNC_WRITE_BUDGET=1.", *missing]
