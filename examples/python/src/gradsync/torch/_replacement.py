"""Puts gradsync's wrapper in the place of PyTorch's class, for `gradsync.patch()`."""

import abc
import functools
import gc
import inspect
import sys
from types import ModuleType
from typing import Any

import torch
from torch.nn.parallel.distributed import DistributedDataParallel as TorchDDP

from gradsync._patch import patched_options
from gradsync.errors import UsageError
from gradsync.torch._parallel import DistributedDataParallel as Wrapper

_SIGNATURE = inspect.signature(Wrapper.__init__)


class _KnowsEveryWrapper(abc.ABCMeta):
    """`isinstance` with PyTorch's name still accepts wrappers that were not made by that name."""

    def __instancecheck__(cls, instance: Any) -> bool:
        if cls is DistributedDataParallel:
            return TorchDDP in instance.__class__.__mro__
        return super().__instancecheck__(instance)


class DistributedDataParallel(Wrapper, metaclass=_KnowsEveryWrapper):
    """What PyTorch's name means after `patch()`: the wrapper with that call's options."""

    _postpones_buffers = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        positional = _SIGNATURE.bind_partial(self, *args).arguments
        del positional["self"]
        options = dict(patched_options())
        if unknown := [name for name in options if name not in _SIGNATURE.parameters]:
            raise UsageError(f"patch() was given {unknown[0]!r}, which the wrapper does not take.")
        if isinstance(name := options.get("wire_dtype"), str):  # from the command line
            options["wire_dtype"] = getattr(torch, name.removeprefix("torch."), name)
        super().__init__(**{"sync_bare_module": False, **dict(**positional, **kwargs), **options})

    __init__.__signature__ = _SIGNATURE  # type: ignore[attr-defined]

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_engine" in state:
            return super().__setstate__(state)
        # PyTorch's class saved it, and would connect to the default group here.
        names = ("device_ids", "output_device", "dim", "broadcast_buffers")
        settings = {name: state[name] for name in names if name in state}
        module = state["_modules"]["module"]
        DistributedDataParallel.__init__(self, module, init_sync=False, **settings)
        self.training = state["training"]


@functools.cache
def replace_ddp() -> None:
    _rebind_globals()
    stock: Any = TorchDDP
    stock.__init__ = _init_through_old_reference
    stock._get_active_ddp_module = staticmethod(_active_wrapper)


def _rebind_globals() -> None:
    """Even earlier imports get the new class, since scripts test `type(model) is DDP`."""
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and name.partition(".")[0] != "gradsync":
            names = object.__getattribute__(module, "__dict__")  # does not wake a lazy module
            for key in [key for key, value in list(names.items()) if value is TorchDDP]:
                names[key] = DistributedDataParallel


def _init_through_old_reference(self: Any, *args: Any, **kwargs: Any) -> None:
    """Runs for an earlier subclass, and where the old class was kept in a table or a closure."""
    if type(self) is TorchDDP:
        self.__class__ = DistributedDataParallel
    elif Wrapper not in type(self).__mro__:
        for subclass in reversed([c for c in type(self).__mro__ if TorchDDP in c.__bases__]):
            _change_base(subclass, self)
    DistributedDataParallel.__init__(self, *args, **kwargs)


def _change_base(subclass: type, new_instance: object) -> None:
    gc.collect()
    if any(subclass in type(o).__mro__ and o is not new_instance for o in gc.get_objects()):
        raise UsageError(
            f"a {subclass.__name__} that was made before gradsync.patch() still runs on PyTorch's "
            "DDP, so its class cannot be moved to gradsync. Call patch() before wrapping anything."
        )
    subclass.__bases__ = tuple(
        DistributedDataParallel if base is TorchDDP else base for base in subclass.__bases__
    )


def _active_wrapper() -> Any:
    """`torch.compile` asks for it. PyTorch stores it on the class that has DDP's name."""
    active = DistributedDataParallel._active_ddp_module
    return TorchDDP._active_ddp_module if active is None else active
