"""Refuses another PyTorch than the extension was built for, more clearly than the loader would."""

from importlib.util import find_spec
from pathlib import Path

import torch


def require_same_torch(built: str, running: str) -> None:
    # Patch releases keep the C++ interface. The part after "+" names the CUDA build.
    def interface(version: str) -> tuple[list[str], str]:
        release, _, flavour = version.partition("+")
        return release.split(".")[:2], flavour

    if interface(built) != interface(running):
        raise ImportError(
            f"gradsync was built against PyTorch {built}, but this is PyTorch {running}. Build it "
            "again: pip install --no-build-isolation --no-cache-dir --force-reinstall --no-deps "
            "<gradsync's source>"
        )


def _check() -> None:
    spec = find_spec("gradsync._C")
    if spec is None or spec.origin is None:
        raise ImportError(
            "gradsync's extension is not built. Install the package: "
            "pip install --no-build-isolation <gradsync's source>"
        )
    stamp = Path(spec.origin).with_name("built_against.txt")
    if stamp.exists():
        require_same_torch(stamp.read_text().split()[0], str(torch.__version__))


_check()
