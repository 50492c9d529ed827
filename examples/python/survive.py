"""Three ranks train. One is killed, the others go on, and it comes back with no checkpoint.

python survive.py

Under a launcher it is one rank of that launcher's job.
"""

import hashlib
import os
import signal
import sys
import time

if __name__ == "__main__" and "RANK" not in os.environ:
    launcher = [sys.executable, "-m", "gradsync.launch", "--nproc-per-node=3"]
    os.execv(sys.executable, [*launcher, __file__])

import torch
import torch.distributed as dist
from gradsync.torch import DistributedDataParallel
from torch import nn

VICTIM, KILLED_AT, FULL_STEPS, MOST_STEPS = 1, 20, 40, 3000


class Shard:
    """This rank's part of the data, which changes with the membership."""

    def __init__(self) -> None:
        self.everything = torch.randn(1200, 16, generator=torch.Generator().manual_seed(0))
        self.rows = self.everything

    def split(self, rank: int, ranks: list[int]) -> None:
        self.rows = self.everything[ranks.index(rank) :: len(ranks)]
        say(f"the members are {ranks}, and I have {len(self.rows)} rows")

    def batch(self) -> torch.Tensor:
        return self.rows[torch.randint(len(self.rows), (32,))]


def say(text: str) -> None:
    os.write(1, f"rank {os.environ['RANK']}: {text}\n".encode())  # one write keeps a line whole


def main() -> None:
    world = int(os.environ["WORLD_SIZE"])
    restarted = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")) > 0
    module = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))
    shard, progress = Shard(), {"full_steps": 0}

    # There is no init_process_group, in which a restarted process would wait for ever.
    model = DistributedDataParallel(module, min_ranks=max(1, world // 2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    membership = model.membership
    assert membership is not None
    membership.register(progress=progress)  # a newcomer gets this too
    shard.split(membership.rank, membership.ranks)
    membership.on_change(lambda change: shard.split(membership.rank, change.ranks))
    if restarted:
        say(f"back at step {membership.step}")

    for step in membership.range(MOST_STEPS):
        if (membership.rank, step, restarted) == (VICTIM, KILLED_AT, False):
            say(f"killed at step {step}")
            os.kill(os.getpid(), signal.SIGKILL)
        x = shard.batch()
        loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()  # does nothing after a dropped step, whose gradients are None

        report = model.report()
        assert report is not None
        if report.outcome == "dropped":
            say(f"step {step} was dropped")
        elif len(report.ranks) == world:
            progress["full_steps"] += 1
        if progress["full_steps"] == FULL_STEPS:  # so the run outlasts the restart, however slow
            break
        time.sleep(0.03)  # stands for a larger model

    values = nn.utils.parameters_to_vector(module.parameters()).tolist()
    digest = hashlib.sha256(repr(values).encode()).hexdigest()[:12]
    digests = [""] * len(membership.ranks)
    dist.all_gather_object(digests, digest, group=model.process_group)
    if digests != [digest] * world:
        sys.exit(f"expected {world} equal replicas, but their digests are {digests}")
    say(f"loss {loss.item():.3f}; all {world} replicas are equal ({digest})")


if __name__ == "__main__":
    main()
