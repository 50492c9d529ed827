"""One rank: bf16 gradients go from Paddle's hooks into fp32 main grads that gradsync averages.

It saves each step's weights and gradients in the folder that it is given, for check.py.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import gradsync_dlpack
import numpy as np
import paddle
from model import MICRO_BATCHES, STEPS, Model


def attach(model: paddle.nn.Layer, backend: gradsync_dlpack.Backend) -> gradsync_dlpack.Reducer:
    """Copies rank 0's weights to every rank, and hands each gradient over as backward makes it."""
    arrays = {name: parameter.detach() for name, parameter in model.named_parameters()}
    reducer = gradsync_dlpack.Reducer(arrays, backend, main_grad=True, bucket_bytes=20_000)
    reducer.broadcast_parameters()

    def hook_for(name: str) -> Callable[[paddle.Tensor], None]:
        def hook(gradient: paddle.Tensor) -> None:
            reducer.add(name, gradient.detach())
            gradient._clear_data()  # as Paddle's own main_grad does, so that .grad stays empty

        return hook

    for name, parameter in model.named_parameters():
        parameter._register_grad_hook(hook_for(name))
    return reducer


def train(folder: Path) -> None:
    backend = gradsync_dlpack.mpi()
    model = Model(seed=backend.rank)
    reducer = attach(model, backend)
    parameters = dict(model.named_parameters())

    # The optimizer works on fp32 master weights, which keep updates too small for bf16.
    masters = {name: paddle.nn.Parameter(p.astype("float32")) for name, p in parameters.items()}
    optimizer = paddle.optimizer.AdamW(0.01, parameters=list(masters.values()))

    saved = {}
    for step in range(STEPS):
        loss = 0.0
        for micro_batch in range(MICRO_BATCHES):
            reducer.set_accumulating(micro_batch < MICRO_BATCHES - 1)
            part = model(backend.rank, step, micro_batch)
            part.backward()
            loss += float(part)
        report = reducer.finish()

        for name, parameter in parameters.items():
            mean = reducer.gradient(name)
            parameter.main_grad = None if mean is None else paddle.from_dlpack(mean)

        saved[f"{step}/loss"] = np.array(loss)
        saved[f"{step}/overlapped"] = np.array(report.overlapped)
        for name, parameter in parameters.items():
            saved[f"{step}/weight/{name}"] = parameter.astype("float32").numpy()
            if parameter.main_grad is not None:
                saved[f"{step}/main_grad/{name}"] = parameter.main_grad.numpy()

        optimizer._apply_optimize(
            loss=None,
            startup_program=None,
            params_grads=[
                (masters[name], p.main_grad)
                for name, p in parameters.items()
                if p.main_grad is not None
            ],
        )
        for name, parameter in parameters.items():
            parameter.set_value(masters[name].astype("bfloat16"))
        reducer.clear()
        if backend.rank == 0:
            early = f"{sum(report.overlapped)} of {len(report.overlapped)}"
            print(f"step {step:2}  loss {loss:.3f}  {early} buckets left in backward", flush=True)

    np.savez(folder / f"rank{backend.rank}.npz", allow_pickle=False, **saved)


if __name__ == "__main__":
    train(Path(sys.argv[1]))
