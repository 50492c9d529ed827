"""Carries `gradsync.patch()` into a new Python process.

`patch()` puts this folder on PYTHONPATH, and Python imports this file as it starts.
"""

import importlib
import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


def _patch(folder: str) -> None:
    # The parent's gradsync, even if only the parent's `sys.path` leads to it.
    if "gradsync" not in sys.modules:
        spec = PathFinder.find_spec("gradsync", [os.path.dirname(os.path.dirname(folder))])
        assert spec is not None and spec.loader is not None
        sys.modules["gradsync"] = package = module_from_spec(spec)
        spec.loader.exec_module(package)
    importlib.import_module("gradsync._patch").patch_like_parent()


def _run_the_hidden_sitecustomize(folder: str) -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


_folder = os.path.dirname(os.path.abspath(__file__))
try:
    _patch(_folder)
finally:
    _run_the_hidden_sitecustomize(_folder)
