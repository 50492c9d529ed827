#!/bin/bash
# Builds and runs the project's benchmarks (docs/benchmarks.md), or times a model or sizes of the
# user's (docs/benchmarking.md).
set -euo pipefail
export LC_ALL=C

usage() {
  cat <<'END'
usage: bench/run.sh [--json FILE] [--only GROUP]...
Runs the project's own benchmarks, and ends with a table of ratios.
  --json FILE   also write the figures as one flat JSON object
  --only GROUP  run just step, main_grad, arrivals, policies, optimizer or overlap

usage: bench/run.sh (--model FILE | --sizes LIST | --sweep) [FLAG]...
Times a step beside a baseline. Each combination of the lists' values is a row.
  --model FILE      a name and a shape on each line; or resnet50, bert-base or gpt2
  --sizes LIST      one tensor of each size, such as 16K,1M,100M
  --sweep           sizes from 1K to 1G, or with --model, buckets from 256K to 256M
  --ranks N         how many ranks (default 2)
  --backend LIST    shm, mpi, gloo, shm-gloo, threads, processes, nccl
  --dtype LIST      fp32, bf16, fp16, fp64
  --bucketing LIST  by-size, by-arrival, sharded
  --bucket LIST     bucket sizes (default 25M)
  --precision LIST  native, main-grad
  --wire LIST       plain, bf16, fp16, int8
  --unused LIST     keep-absent, zero-fill, forbid
  --way LIST        add, slot, place, own
  --backward MS     play a backward pass of so many milliseconds, by sleeping
  --steps N         timed steps a row (default: 9 or more, and half a second)
  --json FILE       also write the table as JSON
  --plot FILE       also draw it, as .png, .svg or .pdf
  --program FILE    build this .cpp or .cu file, with policies of your own, and run it instead
  --benchmark_...   Google Benchmark's flags, such as --benchmark_filter=REGEX
A list has commas, or is 'all'. The first value is the default, but nccl is where each rank has a GPU.

The build goes to $GRADSYNC_BUILD_DIR, or to build/bench.
END
}
refuse() {
  echo "bench/run.sh: $1" >&2
  exit 2
}

root=$(cd "$(dirname "$0")/.." && pwd)
build=${GRADSYNC_BUILD_DIR:-$root/build/bench}
source "$root/tests/support/packages.sh"

need_writable() {
  [[ ! -d $1 && (-w $1 || (! -e $1 && -w $(dirname -- "$1"))) ]] || refuse "cannot write '$1'"
}
# build_target TARGET [CMAKE_FLAG]...
build_target() {
  local packages=(g++ make cmake libopenmpi-dev openmpi-bin libbenchmark-dev iproute2)
  install_packages "${packages[@]}" ||
    echo "Could not install ${packages[*]}. Going on with what is here." >&2
  cmake -S "$root" -B "$build" -DCMAKE_BUILD_TYPE=Release -DGRADSYNC_BUILD_BENCHMARKS=ON \
    -DGRADSYNC_BUILD_EXAMPLES=OFF "${@:2}" >/dev/null
  cmake --build "$build" --target "$1"
}

source "$root/bench/table/run.sh"
for word in "$@"; do
  if is_table_flag "${word%%=*}"; then
    run_table "$@"
    exit
  fi
done

json= groups=()
while (($#)); do
  case $1 in
    --json | --only) [[ -n ${2:-} ]] || refuse "$1 needs a value" ;;&
    --json) json=$2 ;;
    --only)
      [[ $2 =~ ^(step|main_grad|arrivals|policies|optimizer|overlap)$ ]] || refuse "there is no group '$2'"
      groups+=("$2")
      ;;
    -h | --help) usage && exit ;;
    *) usage >&2 && refuse "unknown argument '$1'" ;;
  esac
  shift 2
done
((${#groups[@]})) || groups=(step main_grad arrivals policies optimizer overlap)
[[ -z $json ]] || need_writable "$json"

build_target host_bench

GRADSYNC_BENCH_FIGURES=$(mktemp)
export GRADSYNC_BENCH_FIGURES
trap 'rm -f "$GRADSYNC_BENCH_FIGURES"' EXIT
for group in "${groups[@]}"; do
  program=("$build/bench/host_bench" "--benchmark_filter=^$group")
  if [[ $group == overlap ]]; then
    "$root/tests/support/two_hosts.sh" 1gbit 4 "${program[@]}" || (($? == 77))
  else
    # MPI's own collectives are fastest when each rank has a core and spins on it.
    BIND_TO=core:overload-allowed OMPI_MCA_mpi_yield_when_idle=0 \
      "$root/tests/support/mpirun.sh" 2 "${program[@]}"
  fi
done
JSON=$json awk -f "$root/bench/summary.awk" "$root/bench/targets.txt" "$GRADSYNC_BENCH_FIGURES"
