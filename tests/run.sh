#!/usr/bin/env bash
# Builds and runs the C++ tests, and says which suites it skipped and why.
#
#   tests/run.sh [tests|asan|tsan|libcxx|aarch64] [ctest options, such as -L faults]
#
# It installs the Debian packages that it lacks. With CI set, warnings are errors, and so is a skip
# of the MPI or simulated suites.
set -euo pipefail
cd "$(dirname "$0")/.."
source tests/support/packages.sh

preset=tests
case ${1:-} in
  tests | asan | tsan | libcxx | aarch64) preset=$1 && shift ;;
  -h | --help) sed -n '2,7s/^# \?//p' "$0" && exit ;;
  -* | '') ;;
  *) echo "tests/run.sh: there is no preset '$1'. See --help." >&2 && exit 2 ;;
esac

packages=(g++ make cmake git python3 doctest-dev libbenchmark-dev libopenmpi-dev openmpi-bin iproute2 libeigen3-dev
          libdlpack-dev pkgconf python3-numpy)
[[ $preset != libcxx ]] || packages+=(clang-19 libc++-19-dev libc++abi-19-dev)
[[ $preset != aarch64 ]] || packages+=(g++-aarch64-linux-gnu qemu-user)
install_packages "${packages[@]}" ||
  echo "Could not install ${packages[*]}. Going on with what is here." >&2

jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
build=build/$preset
cmake --preset "$preset" --log-level=WARNING -DGRADSYNC_WARNINGS_AS_ERRORS="${CI:+ON}" >/dev/null
cmake --build "$build" --parallel "$jobs"
status=0
ctest --preset "$preset" --parallel "$jobs" "$@" || status=$?

if [[ $preset == tests ]]; then
  echo "Not run here: PyTorch (tests/python/run.sh, tests/python/accelerator/run.sh) and a real GPU (tests/gpu.sh)."
fi
if [[ -s $build/skipped-suites.txt ]]; then
  echo "Skipped suites:"
  sed 's/^/  /' "$build/skipped-suites.txt"
  if [[ -n ${CI:-} ]] && grep -qE '^(mpi|simulated):' "$build/skipped-suites.txt"; then
    echo "Under CI the MPI and simulated suites must run." >&2
    status=1
  fi
fi
# A test that skips itself gives its reason on a line that begins with "skipped".
grep -hi '^skipped' "$build/Testing/Temporary/LastTest.log" 2>/dev/null | sort -u || true
exit "$status"
