"""Kills, stops and partitions the ranks of many small jobs, lets them return, and judges the logs.

    python chaos.py --faults 1000 --seed 1 --jobs 6

It fails on a hang, a fork, a wrong step, too many dropped steps, a long stall after a kill, or a
side that stops or goes on against the rules. The seed fixes each job's layout and its random
choices, but not the timing. A double fault counts as one, and returns are counted apart.
"""

import argparse
import gc
import json
import os
import random
import shutil
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import torch._dynamo  # every optimizer imports it, so do it once, before the forks
from chaos_faults import Faults
from chaos_job import BrokenRuleError, Job, Settings
from chaos_judge import judge
from chaos_log import Log
from chaos_network import fork, why_not_permitted

FAULTS_A_JOB = 12
LAYOUTS = ("namespaces", "shm", "namespaces", "mixed", "namespaces", "gloo")
KILLS = {
    "kill": 6,
    "kill_two": 1,
    "kill_during_recovery": 4,
    "kill_newcomer": 6,
    "kill_during_join": 5,
    "kill_and_restart_at_once": 2,
}
STOPS = {
    "short_stop": 1,
    "stop_until_the_vote": 2,
    "long_stop": 1,
    "stop_until_replaced": 1,
    "stop_then_kill": 1,
    "stop_one_kill_another": 2,
    "stop_newcomer": 2,
}
PARTITIONS = {
    "partition": 4,
    "partition_from_the_store_too": 4,
    "partition_that_heals": 4,
    "partition_and_kill": 3,
    "broken_link": 4,
}
ENDINGS = {
    "kill_below_min_ranks": 1,
    "stop_half": 2,
    "even_split": 6,
    "majority_loses_the_store": 2,
}


def run_job(settings, plan, generator, folder):
    """Runs in a process of its own. `plan` has the weights by which each fault is chosen."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # On few cores, Gloo's thread would preempt the very thread that it then spins for.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    gc.freeze()  # otherwise each rank's first collection copies the whole heap
    job, breaches = Job(settings, folder), []
    faults = Faults(job, generator)
    try:
        job.settle()
        for weights in plan:
            while not faults.strike(weights):
                if len(job.members) > settings.world:
                    raise BrokenRuleError(f"no fault of {list(weights)} fits {settings}")
                faults.bring_back()
        job.finish()
    except BrokenRuleError as error:
        breaches.append(str(error))
    finally:
        job.close()
    found, stalls = judge(job.log.records)
    (folder / "verdict").write_text(json.dumps([breaches + found, stalls]))


def start_job(settings, plan, generator, folder):
    folder.mkdir()
    return fork(lambda: run_job(settings, plan, generator, folder))


def read_job(folder):
    """The breaches, the stalls and the log of a job that has ended."""
    verdict = folder / "verdict"
    failed = [["the job's own process failed"], []]
    breaches, stalls = json.loads(verdict.read_text()) if verdict.exists() else failed
    return breaches, stalls, Log(folder / "log").read()


def draw_job(seed, number, faults, namespaces):
    generator = random.Random(f"{seed}/{number}")
    layout = LAYOUTS[number % len(LAYOUTS)]
    settings = Settings(
        layout="mixed" if layout == "namespaces" and not namespaces else layout,
        world=generator.choice([3, 4, 4, 5]),
        ranks_per_host=generator.choice([1, 1, 2] if layout == "namespaces" else [2]),
        min_ranks=generator.choice([1, 2]),
        deadline=3.0,
        uses_range=generator.random() < 0.5,
        uses_group=generator.random() < 0.3,
    )
    plan = []
    for _ in range(faults):
        plan += [{"bring_back": 1}] * (generator.random() < 0.7) + [KILLS | STOPS | PARTITIONS]
    if generator.random() < 0.6:
        plan[-1] = ENDINGS
    return settings, plan, generator


class Tally:
    def __init__(self):
        self.faults, self.layouts, self.outcomes = Counter(), Counter(), Counter()
        self.breaches = Counter()
        self.returns, self.failed_jobs, self.stalls = 0, 0, []

    def add(self, breaches, stalls, records):
        self.failed_jobs += bool(breaches)
        self.breaches.update(breach.partition(":")[0] for breach in breaches)
        self.stalls += stalls
        self.layouts.update(r["layout"] for r in records if r["what"] == "settings")
        self.faults.update(r["kind"] for r in records if r["what"] == "fault")
        self.returns += sum(r["count"] for r in records if r["what"] == "return")
        steps = {r["step"]: r["outcome"] for r in records if r["what"] == "step"}
        self.outcomes.update(steps.values())

    def print(self):
        for kind, count in sorted(self.faults.items()):
            print(f"  {kind:32} {count:5}")
        print(f"{self.faults.total()} faults and {self.returns} returns")
        print(f"jobs: {dict(self.layouts)}; steps: {dict(self.outcomes)}")
        if stalls := sorted(self.stalls):
            middle = stalls[len(stalls) // 2]
            print(f"stall after a kill: median {middle:.2f} s, longest {stalls[-1]:.2f} s")
        print(f"{self.failed_jobs} jobs broke a rule; breaches: {dict(self.breaches)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=4, help="how many run side by side")
    parser.add_argument("--only", type=int, metavar="JOB", help="repeat the job of this number")
    options = parser.parse_args()
    if options.faults < 1 or options.jobs < 1:
        parser.error("--faults and --jobs must be positive")
    if refusal := why_not_permitted():
        print(f"There will be no partitions: {refusal}.", flush=True)

    root, tally, running = Path(tempfile.mkdtemp(prefix="gradsync-chaos-")), Tally(), {}
    starts = range(0, options.faults, FAULTS_A_JOB)
    waiting = [(i, min(FAULTS_A_JOB, options.faults - first)) for i, first in enumerate(starts)]
    while waiting or running:
        if waiting and len(running) < options.jobs:
            index, faults = waiting.pop(0)
            number = index if options.only is None else options.only
            job = draw_job(options.seed, number, faults, namespaces=refusal is None)
            running[start_job(*job, root / str(index))] = number, root / str(index)
            continue
        number, folder = running.pop(os.wait()[0])
        breaches, stalls, records = read_job(folder)
        tally.add(breaches, stalls, records)
        if breaches:
            print(f"job {number} FAILED; see {folder}", *breaches[:5], sep="\n  ", flush=True)
        else:
            print(f"job {number} passed; {tally.faults.total()} faults so far", flush=True)
            shutil.rmtree(folder)
    tally.print()
    if not tally.failed_jobs:
        root.rmdir()
    return int(tally.failed_jobs > 0)


if __name__ == "__main__":
    sys.exit(main())
