"""A short, seeded form of chaos.py, and proof that its judge finds each kind of breach."""

import os
import random

import chaos
import pytest
import torch
from chaos_job import Settings
from chaos_judge import judge
from chaos_network import fork, why_not_permitted

# Two cores may be shared with a compiler here, so the time of a recovery is left to the full run.
UNTIMED = "stall:"
BACK = "bring_all_back"


def settings(layout, world, ranks_per_host, uses_range):
    return Settings(layout, world, ranks_per_host, 2, 3.0, uses_range, uses_group=uses_range)


JOBS = {
    "shm": (
        settings("shm", 4, 4, True),
        ["kill", BACK, "kill_during_recovery", BACK, "long_stop", "kill_below_min_ranks"],
    ),
    "gloo": (
        settings("gloo", 3, 3, False),
        ["kill", "kill_newcomer", BACK, "stop_until_the_vote", "kill_and_restart_at_once"],
    ),
    "namespaces": (
        settings("namespaces", 4, 1, False),
        ["partition_from_the_store_too", BACK, "kill_two", "even_split"],
    ),
    "grown": (
        Settings("namespaces", 1, 1, 1, 3.0, uses_range=True, uses_group=False, spare_ranks=2),
        ["restart_the_first_ranks_behind_a_partition", BACK, "broken_link"],
    ),
}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """What `chaos.read_job` gives for each job. They mostly wait, so they run side by side."""
    root, refusal = tmp_path_factory.mktemp("chaos"), why_not_permitted()
    names = [name for name in JOBS if JOBS[name][0].layout != "namespaces" or not refusal]
    processes = [
        chaos.start_job(JOBS[n][0], [{kind: 1} for kind in JOBS[n][1]], random.Random(1), root / n)
        for n in names
    ]
    for process in processes:
        os.waitpid(process, 0)
    return lambda name: chaos.read_job(root / name) if name in names else pytest.skip(refusal)


@pytest.mark.parametrize("name", JOBS)
def test_a_job_keeps_the_rules_through_its_faults(jobs, name):
    breaches, _, records = jobs(name)
    assert [breach for breach in breaches if not breach.startswith(UNTIMED)] == []
    faults = [record["kind"] for record in records if record["what"] == "fault"]
    assert faults == [kind for kind in JOBS[name][1] if kind != BACK]


def select(records, what, **fields):
    return [r for r in records if r["what"] == what and fields.items() <= r.items()]


def one_replica_differs(records):
    select(records, "step", step=1)[-1]["digest"] = "0"


def a_rank_is_missing_from_the_mean(records):
    for record in select(records, "step", step=1):
        record["ranks"].append(9)


def all_replicas_miss_an_update(records):
    for record in select(records, "step", step=1):
        record["parameters"] = select(records, "step", step=0)[0]["parameters"]


def a_dropped_step_leaves_a_gradient(records):
    step = select(records, "step", outcome="dropped")[0]["step"]
    for record in select(records, "step", step=step):
        record["gradients"][0] = [0.0, 0.0]


def a_replica_skips_a_step(records):
    process = select(records, "step", step=2)[0]["process"]  # one that outlived step 1
    records.remove(select(records, "step", step=1, process=process)[0])


def a_sum_lacks_the_own_rank(records):
    first = select(records, "sum")[0]
    first["ranks"].remove(first["rank"])


def a_stopped_rank_has_half_an_update(records):
    select(records, "stopped")[0]["digest"] = "0"


def a_kill_drops_two_steps(records):
    after = records[records.index(select(records, "SIGKILL")[0]) :]
    first = select(after, "step", outcome="dropped")[0]["step"]
    for record in select(records, "step", step=first + 1):
        record["outcome"] = "dropped"


def the_survivors_wait_after_a_kill(records):
    for record in records[records.index(select(records, "SIGKILL")[0]) + 1 :]:
        record["time"] += 100


@pytest.mark.parametrize(
    ("doctor", "words"),
    [
        (one_replica_differs, "fork: in step 1,"),
        (a_rank_is_missing_from_the_mean, "wrong step: in step 1, gradients"),
        (all_replicas_miss_an_update, "wrong step: in step 1, parameters"),
        (a_dropped_step_leaves_a_gradient, "wrong step:"),
        (a_replica_skips_a_step, "gap:"),
        (a_sum_lacks_the_own_rank, "wrong sum:"),
        (a_stopped_rank_has_half_an_update, "torn state:"),
        (a_kill_drops_two_steps, "lost steps: kill may drop 1"),
        (the_survivors_wait_after_a_kill, "stall: 10"),
    ],
)
def test_the_judge_finds_what_is_wrong_with_a_doctored_log(jobs, doctor, words):
    breaches, _, records = jobs("shm")
    assert not any(breach.startswith(words) for breach in breaches)
    doctor(records)

    def check():
        torch.set_num_threads(1)
        found = judge(records)[0]
        assert any(breach.startswith(words) for breach in found), found

    # The replay would start PyTorch's threads, which the forks of later tests could not use.
    assert os.waitpid(fork(check), 0)[1] == 0
