#!/usr/bin/env bash
# Checks what needs PyTorch to be checked: mypy on the Python package and its benchmarks, and
# clang-tidy on the C++ that includes PyTorch's headers.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
source "$root/tests/support/packages.sh"
install_packages clang-tidy-22 doctest-dev libgloo-dev zlib1g-dev
need torch mypy setuptools
python -m pip install --quiet types-setuptools
cd "$root"

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mypy --config-file examples/python/pyproject.toml --cache-dir "$venv/mypy-cache" \
  examples/python/{src/gradsync,setup.py,train.py,survive.py,model_file.py} bench/torch

# One translation unit, since nearly all of the time goes to PyTorch's headers.
{
  echo "#include \"$root/examples/python/csrc/module.cpp\""
  echo "#include \"$root/tests/libtorch/torch_test.cpp\""
  echo "#define main example_main"
  echo "#include \"$root/examples/libtorch/fashion_mnist.cpp\""
} >"$scratch/all.cpp"
# The simulated device is built against the simulator's headers, so it is a second one.
printf '#include "%s"\n' "$root"/tests/python/accelerator/csrc/*.cpp >"$scratch/device.cpp"
torch=$(torch_folder)
clang-tidy-22 --quiet --config-file=.clang-tidy "$scratch/all.cpp" -- -std=c++20 -Wall -Wextra \
  -DUSE_C10D_GLOO -DGRADSYNC_WITH_CUDA "-I$root/include" -isystem "$torch/include" \
  -isystem "$torch/include/torch/csrc/api/include" \
  -isystem "$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')"
cuda=${CUDA_HOME:-/usr/local/cuda}/include
clang-tidy-22 --quiet --config-file=.clang-tidy "$scratch/device.cpp" -- -std=c++20 -Wall -Wextra \
  "-I$root"{,/include,/tests,/tests/sim/include} -isystem "$torch/include" -isystem "$cuda" \
  -isystem "$cuda/cccl" ${NCCL_ROOT:+-isystem "$NCCL_ROOT/include"}
