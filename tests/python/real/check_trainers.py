"""Two ranks that accumulate, save and resume must end where one process ends."""

import json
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


@pytest.mark.parametrize(
    ("script", "form"),
    [
        ("with_trainer.py", "whole"),
        ("with_lightning.py", "whole"),
        ("with_lightning.py", "sharded"),
    ],
)
def test_training_saving_and_resuming(script, form, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    run(script, 1, tmp_path / "alone", form)
    run(script, 2, tmp_path / "ranks", form)
    alone = torch.load(tmp_path / "alone" / "final.pt")
    for name in ("final.pt", "resumed.pt"):
        theirs = torch.load(tmp_path / "ranks" / name)
        gap = max((theirs[key] - alone[key]).abs().max().item() for key in alone)
        print(f"\n{script}, {name}: the weights differ from one process's by at most {gap:.1e}")
        assert gap < 1e-5


def test_distilgpt2_with_a_sharded_optimizer_resumes_from_two_ranks_on_three(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    losses = {}
    for ranks, resume in [(1, []), (2, []), (3, [tmp_path / "2" / "checkpoint-3"])]:
        run("with_sharded_trainer.py", ranks, tmp_path / str(ranks), *resume)
        losses[ranks] = json.loads((tmp_path / str(ranks) / "losses.json").read_text())
        gap = max(abs(a - b) for a, b in zip(losses[ranks], losses[1], strict=True))
        print(f"\n{ranks} ranks: losses {losses[ranks]}, at most {gap:.1e} from one process's")
        assert len(losses[ranks]) == 6 and gap < 1e-4
