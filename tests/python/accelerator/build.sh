#!/usr/bin/env bash
# Brings the simulated device's library up to date for the PyTorch of `python` (or PYTHON), and
# prints its path. It installs nothing. Arguments go to make.
set -euo pipefail
cd "$(dirname "$0")/../../.."
{ read -r version && read -r torch; } < <("${PYTHON:-python}" - <<'PYTHON'
from importlib import metadata, util
print(metadata.version("torch"))
print(*util.find_spec("torch").submodule_search_locations)
PYTHON
)
build=build/accelerator/$version
mkdir -p "$build"
flock "$build" make -rs -f tests/python/accelerator/Makefile "BUILD=$build" "TORCH=$torch" "$@" >&2
echo "$PWD/$build/libsimulated.so"
