#!/usr/bin/env bash
# Trains a PaddlePaddle model on 2 ranks, and exits with 0 only if its gradients match those of one
# Paddle process. It installs Paddle from PyPI into its build folder, and missing Debian packages.
# GRADSYNC_BUILD_DIR names that folder (default: build-paddle in the checkout).
set -euo pipefail

if (($# > 0)); then
  echo "usage: $0 (it takes no arguments)" >&2
  exit 2
fi
examples=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." && pwd)
build=${GRADSYNC_BUILD_DIR:-$examples/../build-paddle}

missing=()
command -v cmake >/dev/null || missing+=(cmake make)
command -v "${CXX:-c++}" >/dev/null || missing+=(g++)
{ command -v mpirun && command -v mpicxx; } >/dev/null || missing+=(openmpi-bin libopenmpi-dev)
"${PYTHON:-python3}" - 2>/dev/null <<'END' || missing+=(python3-dev python3-venv)
import ensurepip, os, sysconfig
os.stat(sysconfig.get_path("include") + "/Python.h")
END
source "$examples/../tests/support/packages.sh"
if ((${#missing[@]} > 0)) && ! install_packages "${missing[@]}"; then
  echo "$0: install these Debian packages, or your system's equivalents: ${missing[*]}" >&2
  exit 1
fi

echo "Getting Paddle and building gradsync_dlpack. The first time takes a minute or two."
"$examples/dlpack/build.sh" "$build" paddlepaddle==3.3.1

results=$(mktemp -d)
trap 'rm -rf "$results"' EXIT
export OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE=1
source "$examples/mpi_on_one_host.sh"
mpirun --bind-to none -n 2 "$build/venv/bin/python" "$examples/paddle/train.py" "$results" </dev/null
"$build/venv/bin/python" "$examples/paddle/check.py" "$results"
