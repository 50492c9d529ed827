"""Computes each step's gradients again in one Paddle process, with no gradsync, and compares."""

import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import numpy.typing as npt
import paddle
from model import MICRO_BATCHES, RANKS, STEPS, Model

Saved = Mapping[str, npt.NDArray[np.float32]]

# A sum in bf16 would be off by about 3e-3.
TOLERANCE = 1e-6


def require(condition: object, complaint: str) -> None:
    if not condition:
        sys.exit(f"MISMATCH: {complaint}")


def reference(model: Model, step: int) -> dict[str, npt.NDArray[np.float64]]:
    """The mean over the ranks of Paddle's own bf16 gradients, summed in float64."""
    means: dict[str, npt.NDArray[np.float64]] = {}
    for rank in range(RANKS):
        for micro_batch in range(MICRO_BATCHES):
            model(rank, step, micro_batch).backward()
            for name, parameter in model.named_parameters():
                if parameter.grad is not None:
                    require(parameter.grad.dtype == paddle.bfloat16, f"{name} is not bf16")
                    part = parameter.grad.astype("float32").numpy().astype(np.float64)
                    means[name] = means.get(name, 0) + part / RANKS
                    parameter.clear_gradient(set_to_zero=False)
    return means


def worst_error(model: Model, step: int, ranks: list[Saved]) -> float:
    for name, parameter in model.named_parameters():
        weights = [saved[f"{step}/weight/{name}"] for saved in ranks]
        require(
            np.array_equal(weights[0], weights[1]), f"step {step}: the replicas of {name} differ"
        )
        parameter.set_value(paddle.to_tensor(weights[0]).astype("bfloat16"))

    expected = reference(model, step)
    worst = 0.0
    for name, _ in model.named_parameters():
        for rank, saved in enumerate(ranks):
            what = f"step {step}: the main_grad of {name} on rank {rank}"
            mean = saved.get(f"{step}/main_grad/{name}")
            require((mean is None) == (name not in expected), f"{what} is wrongly there or absent")
            if mean is not None:
                error = np.linalg.norm(mean - expected[name]) / np.linalg.norm(expected[name])
                require(mean.dtype == np.float32, f"{what} is {mean.dtype}")
                require(error <= TOLERANCE, f"{what} is off by {error:.1e}")
                worst = max(worst, float(error))
    return worst


def check(folder: Path) -> None:
    ranks: list[Saved] = [np.load(folder / f"rank{rank}.npz") for rank in range(RANKS)]
    model = Model(seed=0)
    worst = max(worst_error(model, step, ranks) for step in range(STEPS))
    for rank, saved in enumerate(ranks):
        require(saved[f"{STEPS - 1}/loss"] < 0.9 * saved["0/loss"], f"rank {rank} did not learn")
        require(saved[f"{STEPS - 1}/overlapped"].all(), f"rank {rank} did not overlap backward")
    print(f"The gradients of {STEPS} steps match one Paddle process to {worst:.1e} of their norm.")


if __name__ == "__main__":
    check(Path(sys.argv[1]))
