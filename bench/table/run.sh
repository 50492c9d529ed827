# shellcheck shell=bash
# Part of bench/run.sh: builds the program that prints the table, and starts its ranks. The program
# checks the flags that only it needs.

is_table_flag() {
  [[ $1 =~ ^--(model|sizes|sweep|ranks|backend|dtype|bucketing|bucket|precision|wire|unused|way)$ ||
    $1 =~ ^--(backward|steps|plot|program|benchmark_.*)$ ]]
}

# Sets flags, ranks, backends, json, plot and program.
read_table_flags() {
  local flag value
  while (($#)); do
    flag=${1%%=*}
    case $flag in
      -h | --help) usage && exit ;;
      --only) refuse "--only chooses among the project's benchmarks, so it goes with --json alone" ;;
      --sweep | --benchmark_*) flags+=("$1") && shift && continue ;;
    esac
    [[ $flag == --json ]] || is_table_flag "$flag" || { usage >&2 && refuse "unknown argument '$1'"; }
    if [[ $1 == *=* ]]; then value=${1#*=}; else value=${2:-} && shift; fi
    [[ -n $value && $value != --* ]] || refuse "$flag needs a value"
    shift
    case $flag in
      --ranks) ranks=$value && continue ;;
      --json) json=$value && continue ;;
      --plot) plot=$value && continue ;;
      --program) program=$value && continue ;;
      --backend) backends+=,$value ;;
      --model)
        [[ (-e $value && ! -d $value) || ! -f $root/bench/gradient_sets/$value.txt ]] ||
          value=$root/bench/gradient_sets/$value.txt
        [[ -r $value ]] || refuse "cannot read the model file '$value'"
        [[ ! $value =~ ^/dev/fd/ ]] || refuse "mpirun cannot pass on '$value'. Write it to a file"
        ;;
    esac
    flags+=("$flag" "$value")
  done
}

# Prints a Python that has matplotlib.
plotting_python() {
  local python
  for python in python3 /usr/bin/python3; do
    [[ $python == python3 ]] || install_packages python3-matplotlib >&2 || true
    "$python" -c 'import matplotlib' 2>/dev/null && echo "$python" && return
  done
  refuse "--plot needs Python 3 with matplotlib"
}

# Open MPI is fastest when each rank spins on a core. With two cores a rank, the reducer's thread
# gets one too. Gloo's thread stalls for whole time slices on a core that it must share.
launch_table() {
  if [[ $backends =~ ,(threads|processes)(,|$) ]]; then
    "$@"
    return
  fi
  local cores binding=none
  cores=$(env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc)  # it would print those
  ((ranks > cores || 2 * ranks <= cores)) || binding=core:overload-allowed
  [[ $backends != *gloo* && $backends != ,all ]] || binding=none
  BIND_TO=${BIND_TO:-$binding} OMPI_MCA_orte_execute_quiet=1 \
    OMPI_MCA_mpi_yield_when_idle=${OMPI_MCA_mpi_yield_when_idle:-$((ranks > cores))} \
    "$root/tests/support/mpirun.sh" "$ranks" "$@"
}

run_table() {
  local flags=() ranks=2 backends= json= plot= program= python gpus target=table
  read_table_flags "$@"
  [[ $ranks =~ ^[1-9][0-9]{0,3}$ ]] && ((ranks <= 1024)) ||
    refuse "--ranks needs a whole number from 1 to 1024, not '$ranks'"
  [[ -z $json ]] || need_writable "$json"
  if [[ -n $plot ]]; then
    [[ ${plot,,} =~ \.(png|svg|pdf)$ ]] || refuse "--plot needs a file that ends in .png, .svg or .pdf"
    [[ -f $json || ! -e $json ]] || refuse "--plot is drawn from the JSON, so --json needs a plain file"
    [[ ${flags[*]} != *--benchmark_list_tests* ]] || refuse "--benchmark_list_tests times nothing to --plot"
    need_writable "$plot"
    python=$(plotting_python)
    if [[ -z $json ]]; then
      scratch_json=$(mktemp) && json=$scratch_json
      trap 'rm -f "$scratch_json"' EXIT
    fi
  fi

  if [[ -n $program ]]; then
    [[ -f $program && $program =~ \.(cpp|cc|cxx|cu)$ ]] || refuse "'$program' is no .cpp or .cu file"
  elif [[ $backends =~ ,nccl(,|$) ]]; then
    gpus=$("$root/tests/gpu/count_gpus.sh")
    ((gpus >= ranks)) || refuse "--backend nccl needs a GPU for each of $ranks ranks, and this host has $gpus"
    command -v nvcc >/dev/null || refuse "--backend nccl needs the CUDA Toolkit's nvcc on the PATH"
    program=$root/bench/table/main_nccl.cu
  elif [[ -z $backends || $backends == ,all ]] && command -v nvcc >/dev/null &&
    (($("$root/tests/gpu/count_gpus.sh") >= ranks)); then
    program=$root/bench/table/main_nccl.cu
  fi
  [[ $backends != *gloo* ]] || install_packages libgloo-dev >&2 || true
  [[ -z $program ]] || target=own_table program=$(realpath -- "$program")
  build_target "$target" "-DGRADSYNC_BENCH_PROGRAM=$program" >&2

  launch_table "$build/bench/table/$target" --ranks "$ranks" "${flags[@]}" ${json:+--json "$json"}
  [[ -z $plot ]] || "$python" "$root/bench/plot_table.py" -- "$json" "$plot"
}
