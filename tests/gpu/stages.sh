# Part of tests/gpu.sh: the stages, with those first that tell most in the least time.

stages=()
declare -A stage_build stage_purpose
declare_stage() { stages+=("$1") stage_build[$1]=$2 stage_purpose[$1]=$3; }
declare_stage probe probe "versions, one kernel, and an NCCL sum over 2 ranks"
declare_stage pytorch wrapper "GPT-2, CUDA graphs and the launch order through the wrapper"
declare_stage timing wrapper "the time that the wrapper and DDP add to backward"
declare_stage device programs "the C++ tests of the kernels, the device and the backend"
declare_stage nccl programs "the reducer's and optimizer's property tests, and the examples, on 2 and 3 processes"
declare_stage kernels programs "the kernels' bandwidth against a device copy"
declare_stage sanitizer programs "the kernels' tests under compute-sanitizer"
declare_stage wrapper wrapper "the wrapper's other tests on device tensors"

list_stages() {
  local stage
  for stage in "${stages[@]}"; do printf '%-10s %s\n' "$stage" "${stage_purpose[$stage]}"; done
}

launch=$root/tests/gpu/launch.sh

stage_probe() {
  {
    $rehearsal || nvidia-smi --query-gpu=name,driver_version,memory.total --format=csv,noheader
    nvcc --version | grep release
    echo "$("$python" --version), PyTorch $(version_of torch), $(nproc) cores"
  } 2>&1 | tee -a "$logs/probe.log" "$logs/table.log"
  build_probe || return
  check probe "probe: a kernel and a sum over 2 ranks" "$launch" 2 "$probe"
  grep -m 1 ', NCCL ' "$logs/probe.log" | tee -a "$logs/table.log"
}

# with_wrapper TITLE: waits for the wrapper, and sets `in_python` to the command that can import it.
with_wrapper() {
  if ! await_build wrapper; then
    row "$1" "it needs PyTorch in $python, and the wrapper" skipped
    return 1
  fi
  in_python=(env "PYTHONPATH=$build/site" PYTHONDONTWRITEBYTECODE=1)
  # The tests fork their ranks, so no import may start CUDA.
  in_python+=(PYTORCH_NVML_BASED_CUDA_CHECK=1)
  $rehearsal && in_python+=("GRADSYNC_SIM_LIBRARY=$(PYTHON=$python "$root/tests/python/accelerator/build.sh")")
  in_python+=("$python")
}

# pytest_on_device TITLE SHARDS ARGUMENT...: each test starts its own ranks, which is slow on a GPU.
pytest_on_device() {
  local title=$1 shards=$2 marker=cuda
  shift 2
  with_wrapper "$title" || return
  $rehearsal && marker=sim
  seq 0 $((shards - 1)) >"$build/shards"
  check pytorch "$title" xargs -a "$build/shards" -P "$shards" -I '{shard}' \
    env "GRADSYNC_TEST_SHARD={shard}/$shards" "${in_python[@]}" -m pytest -q -rs -m $marker "$@" ||
    return
  [[ $(tac "$logs/pytorch.log" | sed '/^==== /q') =~ [0-9]\ passed ]] ||
    row "$title" "every test skipped itself; see $logs/pytorch.log" skipped
}

first_tests=("$root"/tests/python/test_{gpt2,graph_capture,launch_order}.py)

stage_pytorch() {
  pytest_on_device "PyTorch: GPT-2 on 2 ranks" 1 "${first_tests[0]}"
  pytest_on_device "PyTorch: graphs and the launch order" 2 "${first_tests[@]:1}"
}

stage_wrapper() {
  pytest_on_device "PyTorch: the other tests" $(($(nproc) < 8 ? 2 : 4)) "$root/tests/python" \
    "${first_tests[@]/#/--ignore=}" "--ignore=$root/tests/python/accelerator"
}

stage_timing() {
  local title="timing: the wrapper beside DDP" script=$root/bench/torch/gpu_step_time.py
  await_builds # a compiler would disturb the times
  with_wrapper "$title" || return
  $rehearsal && script=$root/tests/python/accelerator/rehearse_timing.py
  : >"$build/timing.tsv"
  check timing "$title" "${in_python[@]}" "$script" --table "$build/timing.tsv"
  figures <"$build/timing.tsv"
}

stage_device() {
  await_build programs
  # A rehearsal's program has more tests than a GPU's, so the filter names the latter's.
  check native "device: tests" "$tests" --duration \
    "--source-file=$(grep -o '[a-z_/]*_test.cpp' "$root/tests/gpu/sources.cmake" | sed 's/^/*/' | paste -sd ,)"
}

stage_nccl() {
  local ranks
  await_build programs
  for ranks in 2 3; do
    check native "nccl: tests, $ranks ranks" "$launch" $ranks "$tests" --test-suite=ranks --duration \
      '--source-file-exclude=*/companions_test.cpp'
    check native "nccl: Slurm example, $ranks ranks" "$launch" $ranks "$slurm" @id
    check native "nccl: trainer, $ranks ranks" "$root/tests/gpu/train.sh" $ranks 20 "$train" "$threads"
  done
  check native "nccl: sparse rows and buffers, 2 ranks" \
    "$launch" 2 "$companions" --duration '--source-file=*/companions_test.cpp'
}

stage_kernels() {
  local sets=("$root"/bench/gradient_sets/*.txt) tensors=5000 device=cuda
  await_builds
  if $rehearsal; then
    printf '# Stands for a model.\nweight 30 70\nbias 70\n' >"$build/model.txt"
    sets=("$build/model.txt") tensors=10 device=cpu
  fi
  seq -f 'tensor%g 256' "$tensors" >"$build/tiny.txt"
  sets+=("$build/tiny.txt")
  check timing "kernels: benchmarks" "$bench" "${sets[@]}"
  [[ $(version_of torch) ]] && check timing "kernels: PyTorch's foreach copy" \
    "$python" "$root/bench/cuda/foreach_copy.py" --device "$device" "${sets[@]}"
  grep -E $'^[^\t]+\t[a-z0-9_]+\t[0-9.]+\t[0-9]+$' "$logs/timing.log" |
    "$python" "$root/bench/cuda/ratios.py" | figures
}

stage_sanitizer() {
  local kernel_tests=("$tests" '--source-file=*/device/cuda/*')
  await_build programs
  if $rehearsal; then
    check native "sanitizer: its tests, with no sanitizer" "${kernel_tests[@]}"
  elif command -v compute-sanitizer >/dev/null; then
    # Some tests provoke errors of the API on purpose.
    check native sanitizer compute-sanitizer --error-exitcode 1 --report-api-errors no "${kernel_tests[@]}"
  else
    row sanitizer "compute-sanitizer is not on the PATH" skipped
  fi
}
