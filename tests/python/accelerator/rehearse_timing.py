"""Runs bench/torch/gpu_step_time.py on the simulated device, with a few small tensors."""

import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[3] / "bench/torch"))

import gpu_step_time
import simulated
import torch
import torch.distributed as dist


def join_simulated(rank, ranks, store):
    os.environ["GRADSYNC_SIM_FOLDER"] = str(Path(store.removeprefix("file://")).parent)
    dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
    simulated.install()
    simulated.attach(dist.group.WORLD)
    return torch.device("sim", 0)


if __name__ == "__main__":
    sets = {name: [(3, 5), (7,)] for name in gpu_step_time.TARGETS}
    sys.exit(gpu_step_time.main(join_simulated, 1, sets, rounds=1))
