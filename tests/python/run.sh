#!/usr/bin/env bash
# Installs the Python package and tests it on the CPU. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
need pytest
install_gradsync
cd "$root/tests/python"
exec python -m pytest -q -m "not cuda and not sim" "$@"
