"""The model and the data that the ranks and the single-process reference share."""

import numpy as np
import numpy.typing as npt
import paddle

RANKS = 2
STEPS = 12
MICRO_BATCHES = 3
WIDTH = 64


class Linear(paddle.nn.Layer):  # type: ignore[misc, unused-ignore]
    """bf16 weights, which get bf16 gradients.

    Paddle's CPU build has no bf16 matmul, add or tanh, so the arithmetic is cast to fp32.
    """

    def __init__(self, random: np.random.Generator) -> None:
        super().__init__()
        self.weight = self._bf16(random.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)))
        self.bias = self._bf16(random.normal(0, 0.1, WIDTH))

    @staticmethod
    def _bf16(values: npt.NDArray[np.float64]) -> paddle.Tensor:
        return paddle.nn.Parameter(paddle.to_tensor(values, "float32").astype("bfloat16"))

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return x @ self.weight.astype("float32") + self.bias.astype("float32")


class Model(paddle.nn.Layer):  # type: ignore[misc, unused-ignore]
    """Only rank 1 uses `side`, and no rank uses `spare`."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        random = np.random.default_rng(seed)
        self.first = Linear(random)
        self.side = Linear(random)
        self.middle = Linear(random)
        self.last = Linear(random)
        self.spare = Linear(random)

    def forward(self, rank: int, step: int, micro_batch: int) -> paddle.Tensor:
        """The loss on one micro-batch. The task is to reverse a vector."""
        data = np.random.default_rng([rank, step, micro_batch]).normal(size=(32, WIDTH))
        x = paddle.to_tensor(data, "float32")
        hidden = paddle.tanh(self.first(x))
        if rank == 1:
            hidden = hidden + 0.1 * paddle.tanh(self.side(hidden))
        output = self.last(paddle.tanh(self.middle(hidden)))
        return paddle.nn.functional.mse_loss(output, x.flip(1)) / MICRO_BATCHES
