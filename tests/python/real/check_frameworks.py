"""Unedited scripts and the strategies, under each framework, launcher and package name."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("with_frameworks.py")
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
GRADSYNC = ["-m", "gradsync"]
JOBS = {
    "torchrun": ("lightning", TORCHRUN + GRADSYNC, "trainer accelerate fit fit_by_hand fabric"),
    "own_launcher": ("pytorch_lightning", GRADSYNC, "fit fabric"),
    "spawn": ("lightning", GRADSYNC, "fit_spawned"),
    "patch_after_imports": ("lightning", TORCHRUN, "patch fit fabric accelerate"),
    "strategies": ("lightning", TORCHRUN, "fit_strategy fabric_strategy"),
    "sharded": ("lightning", TORCHRUN, "sharded_fabric_strategy sharded_accelerate_strategy"),
    "strategies_by_the_old_name": ("pytorch_lightning", TORCHRUN, "fit_strategy fabric_strategy"),
}


@pytest.mark.parametrize("job", JOBS)
def test_two_ranks_end_where_one_process_ends(job, monkeypatch, tmp_path):
    package, launcher, ways = JOBS[job]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("LIGHTNING_PACKAGE", package)
    command = [sys.executable, *launcher, SCRIPT, *ways.split()]
    done = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, timeout=600, check=False
    )
    assert done.returncode == 0, done.stderr[-6000:]
    checked = re.findall(r"checked (\w+): (\S+)", done.stdout)
    assert sorted(way for way, _ in checked) == sorted(2 * ways.removeprefix("patch").split())
    print(f"\n{job}: the weights differ from one process's by at most", dict(checked))
