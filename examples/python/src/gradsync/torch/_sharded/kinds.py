"""What is known of optimizer classes."""

import torch

from gradsync.errors import UsageError

ELEMENTWISE, PER_TENSOR = "elementwise", "per_tensor"

_OF_PYTORCH = {
    **dict.fromkeys(["SGD", "Adam", "AdamW", "SparseAdam", "Adamax", "NAdam"], ELEMENTWISE),
    **dict.fromkeys(["RAdam", "Adagrad", "Adadelta", "RMSprop", "Rprop", "ASGD"], ELEMENTWISE),
    **dict.fromkeys(["Muon", "Adafactor"], PER_TENSOR),
}
_OF_OTHERS = {"transformers.optimization.Adafactor": PER_TENSOR}
_COUPLED = ("LBFGS", "Prodigy", "DAdapt")


def is_pytorchs(optimizer_class: type) -> bool:
    """Such a one keeps nothing but `state`, so it can step a few parameters at a time."""
    name = optimizer_class.__name__
    return name in _OF_PYTORCH and getattr(torch.optim, name, None) is optimizer_class


def kind_of(optimizer_class: type, declared: str | None, argument: str = "sharding") -> str:
    if not (
        isinstance(optimizer_class, type) and issubclass(optimizer_class, torch.optim.Optimizer)
    ):
        raise UsageError(
            f"optimizer_class is {optimizer_class!r}, but it must be a subclass of "
            "torch.optim.Optimizer, such as torch.optim.AdamW."
        )
    if declared not in (None, ELEMENTWISE, PER_TENSOR):
        raise UsageError(f"sharding is {declared!r}, but it must be 'elementwise' or 'per_tensor'.")
    name = optimizer_class.__name__
    if any(base.__name__.startswith(_COUPLED) for base in optimizer_class.__mro__):
        raise UsageError(
            f"{name} cannot be sharded, since its update of one tensor depends on the others. "
            "Use it by itself on the wrapped module."
        )
    known = _OF_OTHERS.get(f"{optimizer_class.__module__}.{name}")
    known = _OF_PYTORCH[name] if is_pytorchs(optimizer_class) else known
    if known == PER_TENSOR and declared == ELEMENTWISE:
        raise UsageError(f"{name} needs whole tensors, so its sharding cannot be 'elementwise'.")
    if (kind := declared or known) is None:
        raise UsageError(
            f"gradsync does not know whether {name} can be sharded. Pass "
            f"{argument}='elementwise' if each element's update depends on that element alone, or "
            f"{argument}='per_tensor' if it depends on its tensor alone. One that uses a sum over "
            "all tensors, such as a global norm, cannot be sharded."
        )
    return kind
