"""Two ranks that accumulate, save and resume must end where one process ends."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent


def run(script, ranks, *arguments):
    launcher = []
    if ranks > 1:
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, *launcher, HERE / script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr[-4000:]


@pytest.mark.parametrize("script", ["with_trainer.py", "with_lightning.py"])
def test_training_saving_and_resuming(script, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    run(script, 1, tmp_path / "alone")
    run(script, 2, tmp_path / "ranks")
    alone = torch.load(tmp_path / "alone" / "final.pt")
    for name in ("final.pt", "resumed.pt"):
        theirs = torch.load(tmp_path / "ranks" / name)
        gap = max((theirs[key] - alone[key]).abs().max().item() for key in alone)
        print(f"\n{script}, {name}: the weights differ from one process's by at most {gap:.1e}")
        assert gap < 1e-5
