"""`patch()`: when it takes effect, and how it reaches child processes. It does not import torch."""

import importlib.util
import multiprocessing
import os
import pickle
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

import gradsync

_STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_startup")
_VARIABLE = "GRADSYNC_PATCH"  # the options, pickled, in hexadecimal

_options: dict[str, Any] | None = None  # None in a child, which has its parent's
_inherited = ""


def patch(**options: Any) -> None:
    """Makes `torch.nn.parallel.DistributedDataParallel` gradsync's wrapper from now on.

    It reaches code that was imported earlier, subclasses, and the Python processes that this one
    starts. `options` go to each wrapper, and override the caller's arguments. A second call
    replaces them. `sync_bare_module` defaults to `False`, which is DDP's meaning of `.module`.
    """
    global _options
    if options.get("main_grad"):
        raise gradsync.UsageError(
            "main_grad=True leaves .grad empty, so code that was written for DDP would update "
            "nothing. Make gradsync's wrapper yourself."
        )
    _options = options
    os.environ[_VARIABLE] = _encode(options)
    others = os.environ.get("PYTHONPATH")
    paths = [p for p in others.split(os.pathsep) if p != _STARTUP_FOLDER] if others else []
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP_FOLDER, *paths])
    _take_effect()


def patch_like_parent(encoded: str | None = None) -> "_ForChildren":
    global _inherited
    _inherited = os.environ.get(_VARIABLE, "") if encoded is None else encoded
    _take_effect()
    return _ForChildren()


def patched_options() -> dict[str, Any]:
    if _options is not None:
        return _options
    options = pickle.loads(bytes.fromhex(_inherited)) if _inherited else {}
    if isinstance(options, str):
        raise gradsync.UsageError(
            f"the option {options!r} of gradsync.patch() cannot be passed to a child process. "
            "Call patch() in this process too."
        )
    return dict(options)


def _encode(options: dict[str, Any]) -> str:
    """The options, or else the name of one that cannot leave the process, such as a group."""
    for name, value in options.items():
        try:
            pickle.dumps(value)
        except (pickle.PicklingError, AttributeError, RuntimeError, TypeError):
            return pickle.dumps(name).hex()
    return pickle.dumps(options).hex()


class _ForChildren:
    """Patches the process that unpickles it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return patch_like_parent, (_inherited if _options is None else _encode(_options),)


def _take_effect() -> None:
    # multiprocessing sends this to its children, even if the script has overwritten PYTHONPATH.
    vars(multiprocessing.current_process())["_config"]["gradsync"] = _ForChildren()
    # Importing torch here would come before a script has set variables such as OMP_NUM_THREADS.
    if "torch" in sys.modules:
        _replace()
    elif not any(isinstance(finder, _TorchWatcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _TorchWatcher())


def _replace() -> None:
    try:
        from gradsync.torch._replacement import replace_ddp
    except ImportError as error:
        _refuse_ddp(error)
    else:
        replace_ddp()


def _refuse_ddp(cause: ImportError) -> None:
    """A child with another Python or PyTorch may do anything but fall back to PyTorch's DDP."""

    def refuse(*_args: Any, **_kwargs: Any) -> NoReturn:
        raise gradsync.UsageError(
            f"DDP is patched, but gradsync cannot be loaded: {cause}"
        ) from cause

    sys.modules["torch"].nn.parallel.DistributedDataParallel.__init__ = refuse


class _TorchWatcher:
    """A finder for `sys.meta_path` that calls `_replace` when `import torch` has succeeded.

    If a part of gradsync is what imports torch, it waits until that part is whole too.
    """

    def __init__(self) -> None:
        self._searching = False
        self._imports_running = 0
        self._done = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if self._done or self._searching or not (name == "torch" or name.startswith("gradsync.")):
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        run = loader.exec_module

        def run_and_replace(module: ModuleType) -> None:
            loader.exec_module = run
            self._imports_running += 1
            try:
                run(module)
            finally:
                self._imports_running -= 1
            if self._imports_running == 0 and "torch" in sys.modules and not self._done:
                self._done = True
                _replace()

        loader.exec_module = run_and_replace
        return spec
