#!/usr/bin/env bash
# Settles on a GPU what the simulated tests cannot, within 8 minutes and with no network.
set -uo pipefail

usage() {
  cat <<'END'
usage: tests/gpu.sh [--bundle | --rehearse]
  (no flag)   build with nvcc, run every stage, and print one table
  --bundle    put what an offline host lacks into .gpu-bundle/, and stop
  --rehearse  run the stages on the simulated runtime, to test this script
The build and the logs go to GRADSYNC_GPU_BUILD (default: build-gpu/).
The status is 0 if all is well, 1 if not, and 77 if it built but there is no GPU.
END
}

root=$(cd "$(dirname "$0")/.." && pwd)
bundle=$root/.gpu-bundle
python=${PYTHON:-python3}
rehearsal=false
case "$#:${1-}" in
  0:) ;;
  1:--rehearse) rehearsal=true ;;
  1:--bundle) ;;
  1:-h | 1:--help) usage && exit 0 ;;
  *) usage >&2 && exit 2 ;;
esac

make_bundle() {
  local folder
  for folder in "${DOCTEST_INCLUDE_DIR-}" /usr/local/include /usr/include; do
    [[ -f $folder/doctest/doctest.h ]] || continue
    mkdir -p "$bundle/include/doctest" && cp "$folder/doctest/doctest.h" "$bundle/include/doctest/"
    return
  done
  echo "doctest.h is missing. Install doctest-dev or set DOCTEST_INCLUDE_DIR, on any host, and run" \
    "tests/gpu.sh --bundle there." >&2
  return 1
}
if [[ ${1-} == --bundle ]]; then
  make_bundle || exit 1
  echo "Take $(du -sh "$bundle" | cut -f 1) in $bundle along with the source tree."
  exit 0
fi
[[ -f $bundle/include/doctest/doctest.h ]] || make_bundle || exit 1

build=${GRADSYNC_GPU_BUILD:-$root/build-gpu}
$rehearsal && build=$build/rehearsal
logs=$build/logs
mkdir -p "$logs" && rm -f "$logs"/*.log "$logs"/*.tsv || exit 1
gpus=$("$root/tests/gpu/count_gpus.sh")
# NCCL listens for its ranks even in one process, and all of them are on this host.
export NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_RAS_ENABLE=0 NCCL_DEBUG=${NCCL_DEBUG:-WARN}

row() { printf '%s\t%s\t%s\n' "$@" >>"$logs/table.tsv"; }

# stage TITLE LOG END COMMAND...: on a GPU it must be over END seconds after the start, so that one
# stage that hangs leaves the others their time. If the build ends late, all that follow shrink alike.
last_end=472 planned_build=140 build_end=140
stage() {
  local title=$1 log=$logs/$2.log began=$SECONDS status
  local limit=$((last_end - (last_end - $3) * (last_end - build_end) / (last_end - planned_build) - SECONDS))
  shift 3
  if $rehearsal || ((gpus == 0)); then limit=3600; fi
  echo "$title ..."
  timeout --kill-after=2 "$((limit > 1 ? limit : 1))" "$@" >"$log" 2>&1 </dev/null
  status=$?
  case $status in
    0) row "$title" "$((SECONDS - began)) s" ok ;;
    124) row "$title" "out of time; see $log" FAILED ;;
    *) row "$title" "status $status; see $log" FAILED && tail -n 15 "$log" ;;
  esac
  return $status
}

build_all() {
  local flags=() targets keep_going=(-k)
  if $rehearsal; then
    flags+=(-S "$root" -DGRADSYNC_BUILD_TESTS=ON "-DGRADSYNC_TEST_AREAS=cuda;cuda_programs"
      -DCMAKE_CXX_FLAGS=-O1 "-DDOCTEST_INCLUDE_DIR=$bundle/include")
    export GRADSYNC_SIM_DEVICES=1
    targets=(simulated_tests simulated_slurm simulated_train simulated_bench train_threads)
    tests=$build/tests/simulated_tests slurm=$build/tests/simulated_slurm
    train=$build/tests/simulated_train bench=$build/tests/simulated_bench
    threads=$build/examples/train/train_threads companions=$tests
  else
    # A warning that only the GPU host's compiler gives is not worth the whole run.
    local architectures=native strict=OFF
    ((gpus == 0)) && architectures=90-real strict=ON
    flags+=(-S "$root/tests/gpu" "-DCMAKE_CUDA_ARCHITECTURES=${CUDAARCHS:-$architectures}"
      "-DGRADSYNC_WARNINGS_AS_ERRORS=$strict")
    targets=(gpu_tests gradsync_slurm train_nccl kernel_bench)
    ((gpus > 0)) && targets+=(train_threads companion_tests)
    tests=$build/bin/gpu_tests companions=$build/bin/companion_tests slurm=$build/bin/gradsync_slurm
    train=$build/bin/train_nccl bench=$build/bin/kernel_bench threads=$build/bin/train_threads
  fi
  command -v ninja >/dev/null && flags+=(-G Ninja) keep_going=(-k 0)
  # Failing all else, the NCCL of PyTorch's pip package.
  local pip_nccl
  pip_nccl=$("$python" -c 'import nvidia.nccl as n; print(list(n.__path__)[0])' 2>/dev/null) &&
    flags+=("-DCMAKE_SYSTEM_PREFIX_PATH=$pip_nccl")
  stage "configure" configure 300 cmake "${flags[@]}" -B "$build" -DCMAKE_BUILD_TYPE=None || return
  # One program that does not build leaves the others to run.
  stage "build" build 360 cmake --build "$build" -j "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" \
    --target "${targets[@]}" -- "${keep_going[@]}"
  build_end=$((SECONDS > planned_build ? SECONDS : planned_build))
}

device_stage() {
  # The filter names the tests that only the simulated program has.
  stage "1 device tests" device 185 "$tests" --duration \
    '--source-file-exclude=*/faults_test.cpp,*/steady_test.cpp,*/sim_test.cpp'
  if $rehearsal || ! command -v compute-sanitizer >/dev/null; then
    row "1 compute-sanitizer" "it needs a GPU and the program" skipped
    return
  fi
  # Some tests provoke errors of the API on purpose.
  stage "1 compute-sanitizer" sanitizer 215 compute-sanitizer --error-exitcode 1 \
    --report-api-errors no "$tests" '--source-file=*/device/cuda/*'
}

nccl_stage() {
  local ranks end=215
  for ranks in 2 3; do
    stage "2 NCCL tests, $ranks ranks" "nccl-$ranks" $((end += 50)) \
      "$root/tests/gpu/launch.sh" "$ranks" "$tests" --test-suite=ranks --duration \
      '--source-file-exclude=*/companions_test.cpp'
    stage "2 Slurm example, $ranks ranks" "slurm-$ranks" $((end += 8)) \
      "$root/tests/gpu/launch.sh" "$ranks" "$slurm" @id
    stage "2 trainer, $ranks ranks" "train-$ranks" $((end += 15)) \
      "$root/tests/gpu/train.sh" "$ranks" 20 "$train" "$threads"
  done
  stage "2 sparse rows and buffers, 2 ranks" companions 375 \
    "$root/tests/gpu/launch.sh" 2 "$companions" --duration '--source-file=*/companions_test.cpp'
}

# The extension is the longest build, so it runs beside the others, into a folder of its own.
start_torch_build() {
  "$python" -c 'from importlib.metadata import version; version("torch")' 2>/dev/null || return
  printf '[build]\nbuild_base=%s\n[egg_info]\negg_base=%s\n' "$build/torch" "$build" >"$build/torch.cfg"
  stage "build the PyTorch wrapper" torch-build 375 env GRADSYNC_CUDA=1 "DIST_EXTRA_CONFIG=$build/torch.cfg" \
    "$python" -m pip install --no-build-isolation --no-deps --no-index --upgrade \
    --target "$build/site" "$root/examples/python" &
  torch_build=$!
}

torch_stage() {
  local title="3 PyTorch on CUDA tensors"
  if [[ -z $torch_build ]]; then
    row "$title" "$python has no PyTorch" skipped
  elif wait "$torch_build" && { $rehearsal || ((gpus > 0)); }; then
    stage "$title" torch 430 env "PYTHONPATH=$build/site" PYTHONDONTWRITEBYTECODE=1 \
      "$python" -m pytest -q -p no:cacheprovider -m cuda "$root/tests/python" || return
    grep -q '[0-9] passed' "$logs/torch.log" || row "$title" "every test skipped itself" skipped
  fi
}

bench_stage() {
  local sets=("$root"/bench/gradient_sets/*.txt) tensors=5000 device=cuda
  if $rehearsal; then
    printf '# Stands for a model.\nweight 30 70\nbias 70\n' >"$build/model.txt"
    sets=("$build/model.txt") tensors=10 device=cpu
  fi
  seq -f 'tensor%g 256' "$tensors" >"$build/tiny.txt"
  sets+=("$build/tiny.txt")
  stage "4 kernel benchmarks" bench 455 "$bench" "${sets[@]}"
  [[ -n $torch_build ]] && stage "4 PyTorch's foreach copy" foreach 472 \
    "$python" "$root/bench/cuda/foreach_copy.py" --device "$device" "${sets[@]}"
  grep -shE $'^[^\t]+\t[a-z0-9_]+\t[0-9.]+\t[0-9]+$' "$logs/bench.log" "$logs/foreach.log" |
    tee "$logs/times.tsv" | "$python" "$root/bench/cuda/ratios.py" | sed 's/^/4 /' >"$logs/ratios.tsv"
  if $rehearsal; then
    cut -f 1 "$logs/ratios.tsv" | while read -r title; do row "$title" "means nothing here" skipped; done
  else
    cat "$logs/ratios.tsv" >>"$logs/table.tsv"
  fi
}

torch_build=
start_torch_build
if $rehearsal || ((gpus > 0)); then
  if build_all; then
    device_stage
    nccl_stage
  fi
  torch_stage
  bench_stage
else
  build_all
  torch_stage
  stage "spills and 16-byte accesses" kernels 0 "$python" "$root/tests/gpu/check_kernels.py"
fi

echo
if $rehearsal; then echo "A rehearsal on the simulated runtime. Nothing ran on a GPU."; else
  nvidia-smi --query-gpu=name,driver_version --format=csv,noheader 2>/dev/null
fi
awk -F '\t' '{ printf "%-42s %-8s %s\n", $1, $3, $2 }' "$logs/table.tsv" | tee "$logs/table.log"
cut -f 3 "$logs/table.tsv" | grep -E 'FAILED|MISSED' >/dev/null && exit 1
if ! $rehearsal && ((gpus == 0)); then
  echo "There is no GPU here, so the stages were only built, and none was run."
  exit 77
fi
$rehearsal || ! cut -f 3 "$logs/table.tsv" | grep skipped >/dev/null
