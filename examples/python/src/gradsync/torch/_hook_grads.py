"""Shows a communication hook its bucket in the parameters' `.grad`, as DDP's bucket views do."""

import torch


class GradsInBuckets:
    """Only for after backward: until then autograd and the reducer are using `.grad`."""

    def __init__(self) -> None:
        self._shown: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self._versions: list[tuple[torch.Tensor, int]] = []

    def show(self, parameters: list[torch.Tensor], gradients: list[torch.Tensor]) -> None:
        """`gradients` are those of a bucket, which has each in its parameter's memory order."""
        for parameter, gradient in zip(parameters, gradients, strict=True):
            values = torch.view_as_complex(gradient) if parameter.is_complex() else gradient
            if torch.ops.aten.is_non_overlapping_and_dense(parameter):
                values = values.as_strided(parameter.shape, parameter.stride())
            view = values.data  # with a version of its own, which counts the writes through `.grad`
            self._shown.append((parameter, parameter.grad))
            self._versions.append((view, view._version))
            parameter.grad = view

    def take_back(self) -> bool:
        """Returns whether the hook has written through any `.grad`."""
        for parameter, own in self._shown:
            parameter.grad = own
        written = any(view._version != version for view, version in self._versions)
        self._shown, self._versions = [], []
        return written
