"""The useful step rate of four CPU ranks, of which one is killed every minute and then restarted.

The rates are relative to stretches with no fault, before and after, in the same job. The model, its
gradients and Adam are real, but most of a step is a fixed sleep, as if a GPU were computing.
Otherwise, on few cores, the survivors would speed up whenever a rank is away. What is left of that
effect shows in the two step times. The rate of samples also counts the absent rank's batches as
lost. It fails unless both of gradsync's rates are at least 90%.
"""

import argparse
import importlib
import importlib.util
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

RANKS, TARGET, WARM_UP_SECONDS, PATIENCE_SECONDS = 4, 0.9, 5, 180
Span = tuple[float, float]


class Step(NamedTuple):
    time: float
    rank: int
    pid: int
    number: int
    batches: int


class Job:
    """Both systems run under gradsync's launcher, so that their restarts are alike."""

    def __init__(self, system: str, options: argparse.Namespace, folder: Path) -> None:
        self._log, self._output = folder / "steps", folder / "output"
        self._log.touch()
        launch = ["gradsync.launch", f"--nproc-per-node={RANKS}", f"--max-restarts={options.kills}"]
        rank = [str(Path(__file__).with_name("fault_rate_rank.py")), system, str(self._log)]
        with self._output.open("w") as output:
            self._launcher = subprocess.Popen(
                [sys.executable, "-m", *launch, *rank, str(options.compute)],
                stdout=output,
                stderr=output,
            )

    def steps(self) -> list[Step]:
        rows = (line.split() for line in self._log.read_text().split("\n")[:-1])
        return sorted(Step(float(row[0]), *map(int, row[1:])) for row in rows)

    def await_all_ranks(self) -> dict[int, int]:
        """Waits for a step of all ranks, and returns their process ids."""
        since = time.monotonic()
        while time.monotonic() < since + PATIENCE_SECONDS and self._launcher.poll() is None:
            time.sleep(0.2)
            pids = {s.rank: s.pid for s in self.steps() if s.time > since and s.batches == RANKS}
            if len(pids) == RANKS:
                return pids
        raise RuntimeError(f"the ranks do not train together:\n{self._output.read_text()[-4000:]}")

    def close(self) -> None:
        self._launcher.terminate()
        self._launcher.wait()


def wait(seconds: float) -> Span:
    start = time.monotonic()
    time.sleep(seconds)
    return start, time.monotonic()


def run(job: Job, options: argparse.Namespace) -> tuple[list[Span], list[Span]]:
    """The spans with no fault, and those that each begin with a kill."""
    job.await_all_ranks()
    time.sleep(WARM_UP_SECONDS)
    calm = [wait(options.calm)]
    faulty: list[Span] = []
    job.await_all_ranks()
    for kill in range(options.kills):
        latest = {step.rank: step for step in job.steps()}[kill % RANKS]
        if faulty and latest.time < faulty[-1][0]:
            raise RuntimeError(f"rank {latest.rank} has taken no step for a whole --period")
        os.kill(latest.pid, signal.SIGKILL)
        faulty.append(wait(options.period))
    job.await_all_ranks()
    calm.append(wait(options.calm))
    job.await_all_ranks()
    return calm, faulty


def rates(steps: list[Step], spans: list[Span]) -> tuple[float, float]:
    """Steps and batches a second. A step at a span's edge counts by the part that lies within."""
    count = batches = 0.0
    for before, step in pairwise(steps):
        inside = sum(max(0, min(step.time, end) - max(before.time, start)) for start, end in spans)
        count += inside / (step.time - before.time)
        batches += inside / (step.time - before.time) * step.batches
    seconds = sum(end - start for start, end in spans)
    return count / seconds, batches / seconds


def report(logged: list[Step], calm: list[Span], faulty: list[Span]) -> float:
    """Returns the lower of the two relative rates."""
    if len({step.pid for step in logged}) != RANKS + len(faulty):
        raise RuntimeError("a rank that was not killed has failed, or a killed one never came back")
    steps = sorted({step.number: step for step in reversed(logged)}.values())  # each step once
    base, got = rates(steps, calm), rates(steps, faulty)
    before, after = (rates(steps, [span])[0] for span in calm)
    print(f"  no faults: {base[0]:.3f} steps/s ({before:.3f} before, {after:.3f} after)")
    print(f"  with faults: {got[0]:.3f} steps/s")
    print(f"  relative: {got[0] / base[0]:.1%} of the steps, {got[1] / base[1]:.1%} of the samples")
    for count in (RANKS, RANKS - 1):
        if times := [b.time - a.time for a, b in pairwise(steps) if b.batches == count]:
            print(f"  median step of {count} ranks: {1e3 * statistics.median(times):.0f} ms")
    for kill, (start, end) in enumerate(faulty):
        gap = max(b.time - a.time for a, b in pairwise(steps) if b.time > start and a.time < end)
        old = {step.pid for step in logged if step.time < start}
        back = next(s for s in logged if s.rank == kill % RANKS and s.pid not in old)
        print(
            f"  kill of rank {back.rank}: at most {gap:.2f} s between steps, "
            f"back after {back.time - start:.1f} s"
        )
    return min(got[0] / base[0], got[1] / base[1])


def measure(system: str, options: argparse.Namespace) -> float:
    print(f"{system}: {options.kills} kills, one every {options.period:g} s", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        job = Job(system, options, Path(folder))
        try:
            spans = run(job, options)
        finally:
            job.close()
        return report(job.steps(), *spans)


def measure_torchft(options: argparse.Namespace) -> None:
    """Its defaults would wait 5 s for a dead rank's heartbeat, and form a quorum every 100 ms."""
    os.environ.setdefault("RUST_LOG", "error")
    lighthouse = importlib.import_module("torchft.coordination").LighthouseServer(
        bind="127.0.0.1:0",
        min_replicas=2,
        join_timeout_ms=1000,
        quorum_tick_ms=10,
        heartbeat_timeout_ms=500,
    )
    os.environ["TORCHFT_LIGHTHOUSE"] = f"http://127.0.0.1:{lighthouse.address().split(':')[-1]}"
    os.environ["FAULT_RATE_TORCHFT_TIMEOUT"] = str(options.torchft_timeout)
    try:
        measure("torchft", options)
    finally:
        lighthouse.shutdown()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=RANKS, help="the ranks take turns")
    parser.add_argument("--period", type=float, default=60, help="seconds from kill to kill")
    parser.add_argument("--calm", type=float, default=20, help="seconds before, and again after")
    parser.add_argument("--compute", type=float, default=0.5, help="seconds of sleep in a step")
    parser.add_argument("--system", action="append", choices=["gradsync", "torchft"])
    parser.add_argument("--torchft-timeout", type=float, default=3, metavar="SECONDS")
    options = parser.parse_args()
    systems = options.system or ["gradsync"]
    if min(options.kills, options.period, options.calm) <= 0 or options.compute < 0:
        parser.error("--kills, --period and --calm must be positive, and --compute not negative")
    if "torchft" in systems and importlib.util.find_spec("torchft") is None:
        parser.error("torchft is not installed: pip install torchft 'opentelemetry-sdk==1.39.*'")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    held = "gradsync" not in systems or measure("gradsync", options) >= TARGET
    if "torchft" in systems:
        measure_torchft(options)
    return int(not held)


if __name__ == "__main__":
    sys.exit(main())
