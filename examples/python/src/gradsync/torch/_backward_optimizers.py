"""The optimizers that `_apply_optimizer_in_backward` has attached to parameters."""

import sys
from collections.abc import Iterable

import torch


class BackwardOptimizers:
    """Steps them once the gradients are reduced, and not on each local gradient as it arrives."""

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        self.parameters = [p for p in parameters if hasattr(p, "_in_backward_optimizers")]
        if not self.parameters:
            return
        origin = sys.modules["torch.distributed.optim.apply_optimizer_in_backward"]
        for parameter in self.parameters:
            for handle in origin.param_to_optim_hook_handle_map.get(parameter, []):
                handle.remove()

    def __call__(self, was_reduced: bool) -> None:
        if not was_reduced:
            return
        for parameter in self.parameters:
            for optimizer in vars(parameter)["_in_backward_optimizers"]:
                optimizer.step()
            parameter.grad = None
