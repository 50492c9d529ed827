#!/usr/bin/env bash
# build.sh FOLDER [REQUIREMENT...]
# Makes a Python environment in FOLDER/venv and builds gradsync_dlpack into it. Each REQUIREMENT is
# installed there too. PYTHON names the interpreter (default: python3), and CXXFLAGS follows -O2.
set -euo pipefail

if (($# == 0)) || [[ $1 == -* ]]; then
  echo "usage: $0 FOLDER [REQUIREMENT...]" >&2
  exit 2
fi
here=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")" && pwd)
mkdir -p "$1"
folder=$(cd "$1" && pwd)
shift
python=$folder/venv/bin/python
log=$folder/build.log

# quietly WHAT_TO_SAY_IF_IT_FAILS COMMAND...
quietly() {
  "${@:2}" >"$log" 2>&1 && return
  tail -n 40 "$log" >&2
  printf '%s: %s\n' "$0" "$1" >&2
  exit 1
}

[[ -x $folder/venv/bin/pip ]] ||
  quietly "this needs Python 3.10 or later, with venv (on Debian, python3-venv)." \
    "${PYTHON:-python3}" -m venv "$folder/venv"
quietly "pip could not install the requirements." \
  "$python" -m pip install --no-compile -r "$here/requirements.txt" "$@"
packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
quietly "this needs CMake, a C++20 compiler and Python's headers (on Debian, python3-dev)." \
  cmake -S "$here" -B "$folder/module" -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS= \
  "-DCMAKE_CXX_FLAGS_RELEASE=-O2 ${CXXFLAGS:-}" \
  "-DPython_EXECUTABLE=$python" "-DCMAKE_LIBRARY_OUTPUT_DIRECTORY=$packages"
quietly "the build failed." cmake --build "$folder/module" --parallel 2
