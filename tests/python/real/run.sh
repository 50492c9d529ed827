#!/usr/bin/env bash
# Checks pretrained models, trainers of other projects and each way to install. It downloads
# about 1 GB and takes minutes, so it is no part of the test suite. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/../environment.sh"
need pytest build transformers accelerate lightning pytorch-lightning performer-pytorch torchao \
  bitsandbytes
install_gradsync
cd "$root/tests/python"
exec python -m pytest -q -s -o python_files='check_*.py' real "$@"
