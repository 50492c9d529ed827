#!/usr/bin/env bash
# Builds the example trainer and runs it. --help lists its flags.
# GRADSYNC_BUILD_DIR names the build folder (default: build-example in the checkout).
set -euo pipefail

root=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." && pwd)
build=${GRADSYNC_BUILD_DIR:-$root/build-example}

fail() {
  printf 'examples/run.sh: %s\n' "$1" >&2
  exit 1
}

# Only what decides the program and its launcher is read here. The program checks every flag.
backend=threads
ranks=2
train=yes
previous=
for word in "$@"; do
  case $previous in
    --backend | --ranks | --text | --trace) setting=$previous=$word ;;
    *) setting=$word ;;
  esac
  case $setting in
    --backend=threads | --backend=processes | --backend=gloo | --backend=mpi | --backend=nccl)
      backend=${setting#*=}
      ;;
    --ranks=*) ranks=${setting#*=} ;;
    --help | -h | --check) train=no ;;
  esac
  previous=$word
done

configure=(cmake -S "$root" -B "$build" -DCMAKE_CXX_FLAGS_RELEASE=-O2)
case $backend in
  mpi)
    command -v mpirun >/dev/null ||
      fail "--backend mpi needs mpirun. On Debian: apt-get install openmpi-bin libopenmpi-dev"
    ;;
  nccl)
    command -v "${CUDACXX:-nvcc}" >/dev/null ||
      fail "--backend nccl needs the CUDA Toolkit and NCCL. Put nvcc on PATH, or set CUDACXX."
    if [[ $train == yes ]] && ! nvidia-smi -L >/dev/null 2>&1; then
      fail "--backend nccl needs a GPU, and nvidia-smi finds none. Use --backend threads or mpi."
    fi
    ;;
esac
command -v cmake >/dev/null || fail "CMake is missing. On Debian: apt-get install cmake g++ make"
configure+=("-DGRADSYNC_BUILD_CUDA_EXAMPLES=$([[ $backend == nccl ]] && echo ON || echo OFF)")

program=$build/examples/train/train_$backend
log=$build/run-sh.log

build_program() {
  # Runs that start together share one build.
  if command -v flock >/dev/null; then flock 9; fi
  [[ -x $program ]] || echo "Building the trainer, once. That takes about half a minute." >&2
  # A cache that another checkout or a failed attempt left behind is the usual cause.
  "${configure[@]}" >"$log" 2>&1 ||
    { rm -f "$build/CMakeCache.txt" && "${configure[@]}" >"$log" 2>&1; } || return 1
  if [[ $backend == mpi ]] && ! grep -q '/train_mpi.dir' "$build/CMakeFiles/TargetDirectories.txt"; then
    fail "--backend mpi needs MPI's headers. On Debian: apt-get install libopenmpi-dev"
  fi
  if [[ $backend == gloo ]] && ! grep -q '/train_gloo.dir' "$build/CMakeFiles/TargetDirectories.txt"; then
    fail "--backend gloo needs Gloo. On Debian: apt-get install libgloo-dev"
  fi
  cmake --build "$build" --target "train_$backend" --parallel 4 >"$log" 2>&1
}

if ! mkdir -p "$build" 2>/dev/null || [[ ! -w $build ]]; then
  fail "cannot write to $build. Set GRADSYNC_BUILD_DIR to another folder."
fi
if ! build_program 9>"$build/run-sh.lock" </dev/null; then
  tail -n 40 "$log" >&2
  fail "the build failed. It needs CMake 3.21 and a C++20 compiler. The whole log is $log"
fi

[[ $backend == mpi && $train == yes ]] || exec "$program" "$@"

# One process checks the input first, so that a mistake is reported once and not by every rank.
"$program" --check "$@"

# mpirun takes a lone colon for the start of another program, so each value is joined to its flag.
flags=()
for word in "$@"; do
  if [[ $word == --* ]]; then flags+=("$word"); else flags[-1]+="=$word"; fi
done
source "$root/examples/mpi_on_one_host.sh"
exec mpirun --bind-to none -n "$((10#$ranks))" "$program" "${flags[@]}" </dev/null
