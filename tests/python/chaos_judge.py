"""Judges a chaos job by its log alone, against a replay in one process and in float64."""

import math
from collections import defaultdict
from itertools import pairwise

import torch
from chaos_training import Training, loss

LONGEST_STALL = 2.0
# A batch from a wrong rank moves a gradient's number by about 0.1, and one update a parameter's
# by about 0.001.
TOLERANCES = {"gradients": 2e-4, "parameters": 2e-5}


def judge(records):
    """The breaches of the rules, each led by the rule's name, and the stall after each kill."""
    steps = _select(records, "step")
    stalls = list(_stalls(records))
    breaches = [
        *_forks(steps),
        *_gaps(steps),
        *_wrong_steps(steps),
        *_wrong_sums(records),
        *_torn_states(records),
        *_lost_steps(records),
        *(f"stall: {s:.2f} s after {kind}" for kind, s in stalls if s > LONGEST_STALL),
    ]
    return breaches, [seconds for _, seconds in stalls]


def _select(records, *whats):
    return [record for record in records if record["what"] in whats]


def _group(records, key):
    groups = defaultdict(list)
    for record in records:
        groups[record[key]].append(record)
    return groups


def _forks(steps):
    """Every process counts, also one that was killed or voted out afterwards."""
    for step, (first, *others) in sorted(_group(steps, "step").items()):
        for other in others:
            for key in ("outcome", "ranks", "reported_step", "digest", "gradients"):
                if first[key] != other[key] and (key != "ranks" or first["outcome"] == "reduced"):
                    yield (
                        f"fork: in step {step}, process {first['process']} has {key} {first[key]} "
                        f"and process {other['process']} has {other[key]}"
                    )
                    return


def _gaps(steps):
    for process, own in _group(steps, "process").items():
        for before, after in pairwise(own):
            if any(after[key] != before[key] + 1 for key in ("step", "reported_step")):
                yield f"gap: process {process} went from step {before['step']} to {after['step']}"
        for step in own:
            if step["outcome"] == "reduced" and step["rank"] not in step["ranks"]:
                yield f"gap: process {process} took step {step['step']}, but is not in its ranks"


def _wrong_steps(steps):
    reference = Training(seed=0, dtype=torch.float64)
    for step, (logged, *_) in sorted(_group(steps, "step").items()):
        ranks = logged["ranks"] if logged["outcome"] == "reduced" else []
        reference.optimizer.zero_grad()
        for rank in ranks:
            (loss(reference.module, step, rank, torch.float64) / len(ranks)).backward()
        reference.update(len(ranks))
        for key, wanted in reference.numbers().items():
            if not _close(logged[key], wanted, TOLERANCES.get(key, 0)):
                yield f"wrong step: in step {step}, {key} are {logged[key]}, and not {wanted}"
                return


def _close(got, wanted, tolerance):
    if got is None or wanted is None:
        return got is wanted
    if isinstance(wanted, list):
        return all(_close(a, b, tolerance) for a, b in zip(got, wanted, strict=True))
    return math.isclose(got, wanted, rel_tol=0, abs_tol=tolerance)


def _wrong_sums(records):
    """All get one sum over `model.process_group`. It has their ranks, and none that never came.

    Between two deaths it may have ranks that take no step together.
    """
    steps = _group(_select(records, "step"), "step")
    for step, sums in _group(_select(records, "sum"), "step").items():
        least, most = ({record["rank"] for record in group} for group in (sums, steps[step]))
        for one in sums:
            if one["ranks"] != sums[0]["ranks"] or not least <= set(one["ranks"]) <= most:
                yield f"wrong sum: process {one['process']} got {one['ranks']} in step {step}"


def _torn_states(records):
    """A rank that stops has the state of its last step, or what it was sent, or claims none."""
    steps = _select(records, "step")
    last = {step["process"]: {step["digest"]} for step in steps}
    of_a_newcomer = {None, *(step["digest"] for step in steps)}
    for stop in _select(records, "stopped"):
        if stop["digest"] not in last.get(stop["process"], of_a_newcomer):
            yield f"torn state: process {stop['process']} stopped with a state of no step"


def _periods(records):
    """Each fault or return, with the records from there to the next."""
    cause, following = {"kind": "the start", "may_drop": 0}, []
    for record in records:
        if record["what"] in ("fault", "return"):
            yield cause, following
            cause, following = record, []
        else:
            following.append(record)
    yield cause, following


def _lost_steps(records):
    counted = set()
    for cause, period in _periods(records):
        dropped = {s["step"] for s in _select(period, "step") if s["outcome"] != "reduced"}
        allowed, newcomer = cause["may_drop"], cause.get("only_if_admitted")
        if newcomer is not None:
            allowed = int(any(newcomer in r["ranks"] for r in _select(period, "step", "change")))
        if len(dropped - counted) > allowed:
            yield f"lost steps: {cause['kind']} may drop {allowed}, but dropped {sorted(dropped)}"
        counted |= dropped


def _stalls(records):
    """The longest that a survivor went without a counted step, from the first kill on.

    A later pause in which the job gains a rank is the join's, and not the kill's.
    """
    for cause, period in _periods(records):
        kills = _select(period, "SIGKILL")
        if not cause.get("timed") or not kills:
            continue
        others = {record["process"] for record in _select(period, "SIGKILL", "start")}
        counted = [
            step
            for step in _select(period, "step")
            if step["outcome"] == "reduced" and step["time"] > kills[0]["time"]
            if step["process"] not in others
        ]
        gaps = [
            after["time"] - before["time"]
            for own in _group(counted, "process").values()
            for before, after in pairwise([kills[0], *own])
            if before is kills[0] or set(after["ranks"]) <= set(before["ranks"])
        ]
        yield cause["kind"], max(gaps, default=math.inf)
