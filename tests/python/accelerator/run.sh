#!/usr/bin/env bash
# Tests the wrapper on tensors of a simulated GPU. It needs the headers of the CUDA Toolkit and of
# NCCL, and no GPU. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/../environment.sh"
need pytest transformers
CXXFLAGS=-O0 install_gradsync
GRADSYNC_SIM_LIBRARY=$("$root/tests/python/accelerator/build.sh")
export GRADSYNC_SIM_LIBRARY
cd "$root/tests/python"
exec python -m pytest -q -m sim "$@"
