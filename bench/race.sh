#!/bin/bash
# Races a step of gradsync against Open MPI, MPICH and Intel MPI. See docs/benchmarking.md.
set -euo pipefail
export LC_ALL=C

usage() {
  cat <<'END'
usage: bench/race.sh [--runs N] [--only MPI]...
  --runs N    race N times, and print the range (default 1)
  --only MPI  race just openmpi, mpich or intel
MPICH and Intel MPI are installed from PyPI into ~/.cache/gradsync-peers, or under $XDG_CACHE_HOME.
The build goes to $GRADSYNC_BUILD_DIR, or to build/bench.
END
}
refuse() {
  echo "bench/race.sh: $1" >&2
  exit 2
}

runs=1 rivals=()
while (($#)); do
  case $1 in
    --runs) [[ ${2:-} =~ ^[1-9][0-9]{0,3}$ ]] && runs=$2 || refuse "--runs needs a number from 1 to 9999" ;;
    --only)
      [[ ${2:-} =~ ^(openmpi|mpich|intel)$ ]] || refuse "--only needs openmpi, mpich or intel"
      rivals+=("$2")
      ;;
    -h | --help) usage && exit ;;
    *) usage >&2 && refuse "unknown argument '$1'" ;;
  esac
  shift 2
done
if ((${#rivals[@]} == 0)); then
  rivals=(openmpi mpich)
  [[ $(uname -m) != x86_64 ]] || rivals+=(intel)  # it exists for no other processor
fi

root=$(cd "$(dirname "$0")/.." && pwd)
build=${GRADSYNC_BUILD_DIR:-$root/build/bench}/race
peers=${XDG_CACHE_HOME:-$HOME/.cache}/gradsync-peers
source "$root/tests/support/packages.sh"
install_packages g++ libopenmpi-dev openmpi-bin || echo "Going on with the packages that are here." >&2
mkdir -p "$build"

# compile OUTPUT ARGUMENT...: unless it is newer than every source.
compile() {
  [[ -e $build/$1 && -z $(find "$root/include" "$root/bench/race" -newer "$build/$1") ]] && return
  echo "Building $1" >&2
  "${CXX:-g++}" -std=c++20 -O3 -DNDEBUG -pthread -DGRADSYNC_COMPILED -I "$root/include" \
    -o "$build/$1" "${@:2}"
}

compile library.o -c -include gradsync/compiled-inl.hpp -x c++ /dev/null
for mpi in "${rivals[@]}"; do
  if [[ $mpi == openmpi ]]; then
    read -ra flags <<<"-DOMPI_SKIP_MPICXX $(mpicc --showme:compile) $(mpicc --showme:link)"
  else
    [[ $mpi == mpich ]] && wheels=(mpich) || wheels=(impi-rt impi-devel)
    [[ -e $peers/$mpi/include/mpi.h ]] || python3 -m pip install -q --prefix "$peers/$mpi" "${wheels[@]}"
    flags=(-I "$peers/$mpi/include" "$peers/$mpi/lib/libmpi.so.12" "-Wl,-rpath,$peers/$mpi/lib")
  fi
  compile "$mpi" "$root/bench/race/race.cpp" "$build/library.o" "${flags[@]}"
done

# Each MPI uses its shared-memory transport, and each rank has a core and spins on it.
launch() {
  case $1 in
    openmpi) BIND_TO=core OMPI_MCA_mpi_yield_when_idle=0 "$root/tests/support/mpirun.sh" 2 "$build/$1" ;;
    mpich) UCX_TLS=self,sm FI_PROVIDER=shm "$peers/$1/bin/mpiexec" -hosts 127.0.0.1 -bind-to core -n 2 "$build/$1" ;;
    intel)
      I_MPI_ROOT=$peers/$1 I_MPI_FABRICS=shm PATH=$peers/$1/bin:$PATH \
        mpiexec -localhost 127.0.0.1 -n 2 "$build/$1"
      ;;
  esac </dev/null
}

: >"$build/times.txt"
for ((run = 1; run <= runs; ++run)); do
  for mpi in "${rivals[@]}"; do
    echo "Run $run of $runs: $mpi" >&2
    launch "$mpi" | sed "s/^/$run $mpi /" >>"$build/times.txt"
  done
done
awk -f "$root/bench/race/ranges.awk" "$build/times.txt"
