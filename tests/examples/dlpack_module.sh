#!/usr/bin/env bash
# dlpack_module.sh FOLDER DOCTEST_INCLUDE_DIR DOCTEST_LIBRARY...
# Builds and tests the Python module. Its environment also has the versioned DLPack header, which
# Debian lacks, so the adapter's own tests are built here once more, against that one.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
folder=$1

CXXFLAGS=-O0 "$root/examples/dlpack/build.sh" "$folder"
"$folder/venv/bin/python" "$root/tests/examples/dlpack_module_test.py"

headers=("$folder"/venv/lib/python*/site-packages/tvm_ffi/include)
"${CXX:-c++}" -std=c++20 -Wall -Wextra -Werror -pthread -DEXPECT_VERSIONED_DLPACK \
  -I "$root/include" -I "$root/tests" -isystem "${headers[0]}" -idirafter "$2" \
  "$root/tests/adapters/dlpack_test.cpp" "${@:3}" -o "$folder/dlpack_tests"
"$folder/dlpack_tests"
