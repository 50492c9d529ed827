"""Backward passes that go around the wrapper."""

import warnings

from torch import nn

from gradsync.torch._setup import Options


class BarePasses:
    """Decides whether a pass stays local if none of the wrapper's outputs is in its graph."""

    def __init__(self, module: nn.Module, options: Options) -> None:
        self._module = module
        self._choice = options.sync_bare_module
        self._warns = self._choice is None and options.size > 1
        self.last_forward_trained = module.training
        """Whether the wrapper's last forward with gradients was in training mode."""

    def is_local(self, had_forward: bool) -> bool:
        training = self._module.training
        # The loss may come from a forward of the wrapper without passing through its outputs.
        if self._choice or (had_forward and (training or not self.last_forward_trained)):
            return False
        if self._choice is False or not training:
            return True
        if self._warns:
            self._warns = False
            warnings.warn(
                "gradsync: a backward pass went through the bare module and not its wrapper, and "
                "its gradients are averaged over the ranks. DDP would leave them local, as an "
                "inner loop needs. For that, run it under no_sync() or pass "
                "sync_bare_module=False. Pass sync_bare_module=True if the average is meant.",
                stacklevel=1,
            )
        return False
