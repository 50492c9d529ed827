#!/bin/bash
# Builds and runs the host benchmarks, and ends with a table of ratios. See docs/benchmarks.md.
set -euo pipefail
export LC_ALL=C

usage() {
  cat <<'END'
usage: bench/run.sh [--json FILE] [--only GROUP]...
  --json FILE   also write the figures as one flat JSON object
  --only GROUP  run just step, main_grad, arrivals, policies or overlap
The build goes to $GRADSYNC_BUILD_DIR, or to build/bench.
END
}
refuse() {
  echo "bench/run.sh: $1" >&2
  exit 2
}

json= groups=()
while (($#)); do
  case $1 in
    --json | --only) [[ -n ${2:-} ]] || refuse "$1 needs a value" ;;&
    --json) json=$2 ;;
    --only)
      [[ $2 =~ ^(step|main_grad|arrivals|policies|overlap)$ ]] || refuse "there is no group '$2'"
      groups+=("$2")
      ;;
    -h | --help) usage && exit ;;
    *) usage >&2 && refuse "unknown argument '$1'" ;;
  esac
  shift 2
done
((${#groups[@]})) || groups=(step main_grad arrivals policies overlap)
if [[ -n $json ]]; then
  [[ ! -d $json && (-w $json || (! -e $json && -w $(dirname -- "$json"))) ]] ||
    refuse "cannot write '$json'"
fi

root=$(cd "$(dirname "$0")/.." && pwd)
build=${GRADSYNC_BUILD_DIR:-$root/build/bench}

source "$root/tests/support/packages.sh"
packages=(g++ make cmake libopenmpi-dev openmpi-bin libbenchmark-dev iproute2)
install_packages "${packages[@]}" ||
  echo "Could not install ${packages[*]}. Going on with what is here." >&2

cmake -S "$root" -B "$build" -DCMAKE_BUILD_TYPE=Release -DGRADSYNC_BUILD_BENCHMARKS=ON \
  -DGRADSYNC_BUILD_EXAMPLES=OFF >/dev/null
cmake --build "$build" --target host_bench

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
