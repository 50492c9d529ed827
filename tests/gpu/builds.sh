# Part of tests/gpu.sh: builds the probe, the other programs and the PyTorch wrapper. The last two
# take minutes, so they run in the background, and a stage waits only for the one that it needs.

declare -A wanted=() running=() built=()

choose_builds() {
  local stage
  for stage in "$@"; do wanted[${stage_build[$stage]}]=1; done
  if $rehearsal; then
    local folder=$build/tests
    probe=$folder/simulated_probe tests=$folder/simulated_tests companions=$tests
    slurm=$folder/simulated_slurm train=$folder/simulated_train bench=$folder/simulated_bench
    threads=$build/examples/train/train_threads
  else
    local folder=$build/bin
    probe=$folder/probe tests=$folder/gpu_tests companions=$folder/companion_tests
    slurm=$folder/gradsync_slurm train=$folder/train_nccl bench=$folder/kernel_bench
    threads=$folder/train_threads
  fi
}

version_of() {
  "$python" -c 'import importlib.metadata as m, sys; print(m.version(sys.argv[1]))' "$1" 2>/dev/null
}

# unless_built NAME 'FOLDER...' COMMAND...: skips the command if it has succeeded on the same
# sources with the same tools. It goes by contents, since copying a tree changes its times.
unless_built() {
  local stamp=$build/$1.sum folders sum
  read -ra folders <<<"$2"
  shift 2
  sum=$({
    echo "$root $* $python ${CUDAARCHS-} ${NCCL_ROOT-} ${CXXFLAGS-} $mode"
    nvcc --version
    version_of torch
    cd "$root" && find "${folders[@]}" \( -name build -o -name '*.egg-info' -o -name __pycache__ \) \
      -prune -o -type f -print0 | sort -z | xargs -0 sha256sum
  } 2>/dev/null | sha256sum)
  [[ $(cat "$stamp" 2>/dev/null) == "$sum" ]] && return
  rm -f "$stamp"
  "$@" && echo "$sum" >"$stamp"
}

configure() {
  local flags pip_nccl
  if $rehearsal; then
    flags=(-S "$root" -DGRADSYNC_BUILD_TESTS=ON "-DGRADSYNC_TEST_AREAS=cuda;cuda_programs"
      -DCMAKE_CXX_FLAGS=-Og "-DDOCTEST_INCLUDE_DIR=$bundle/include")
  else
    # A warning that only the GPU host's compiler gives is not worth the whole run.
    local architectures=native strict=OFF
    [[ $mode == build_only ]] && architectures=90-real strict=ON
    flags=(-S "$root/tests/gpu" "-DCMAKE_CUDA_ARCHITECTURES=${CUDAARCHS:-$architectures}"
      "-DGRADSYNC_WARNINGS_AS_ERRORS=$strict")
  fi
  command -v ninja >/dev/null && [[ ! -f $build/CMakeCache.txt ]] && flags+=(-G Ninja)
  # Failing all else, the NCCL of PyTorch's pip package.
  pip_nccl=$("$python" -c 'import nvidia.nccl as n; print(list(n.__path__)[0])' 2>/dev/null) &&
    flags+=("-DCMAKE_SYSTEM_PREFIX_PATH=$pip_nccl")
  check build configure cmake "${flags[@]}" -B "$build" -DCMAKE_BUILD_TYPE=None
}

# compile TITLE PROGRAM...: one program that does not build leaves the others to run.
compile() {
  local title=$1 keep_going=(-k)
  shift
  configure || return
  [[ -f $build/build.ninja ]] && keep_going=(-k 0)
  check build "$title" cmake --build "$build" -j "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" \
    --target "${@##*/}" -- "${keep_going[@]}"
}

build_probe() {
  await_build programs
  unless_built probe "include tests/gpu tests/sim" compile "build the probe" "$probe"
}

build_programs() {
  local programs=("$tests" "$slurm" "$train" "$bench")
  # Two programs have no kernels of their own, so they are built only where they can run.
  if [[ $mode == build_only ]]; then programs+=("$probe"); else programs+=("$threads" "$companions"); fi
  unless_built programs "CMakeLists.txt include tests bench/cuda examples" \
    compile "build the programs" "${programs[@]}"
}

install_wrapper() {
  local choices=(GRADSYNC_CUDA=1)
  $rehearsal && choices=(GRADSYNC_CUDA=0 CXXFLAGS=-O0)
  printf '[build]\nbuild_base=%s\n[egg_info]\negg_base=%s\n' "$build/torch" "$build" >"$build/torch.cfg"
  check build "build the PyTorch wrapper" env "${choices[@]}" "DIST_EXTRA_CONFIG=$build/torch.cfg" \
    "$python" -m pip install --no-build-isolation --no-deps --no-index --upgrade \
    --target "$build/site" "$root/examples/python"
}

build_wrapper() {
  unless_built wrapper "include examples/python" install_wrapper || return
  $rehearsal || return 0
  check build "build the simulated PyTorch device" \
    env "PYTHON=$python" "$root/tests/python/accelerator/build.sh"
}

start_build() {
  [[ ${wanted[$1]-} ]] || return 0
  unset "wanted[$1]"
  (pass_signals_on && "build_$1") &
  running[$1]=$!
}

start_programs_build() { start_build programs; }

start_wrapper_build() {
  if $rehearsal && [[ ${wanted[wrapper]-} && ! -v PYTHON && ! $(version_of torch) ]]; then
    source "$root/tests/python/environment.sh"
    need torch numpy ninja setuptools wheel pytest transformers
  fi
  [[ $(version_of torch) ]] && start_build wrapper
}

# Succeeds if the build did.
await_build() {
  if [[ ${running[$1]-} ]]; then
    wait "${running[$1]}" && built[$1]=1
    unset "running[$1]"
  fi
  [[ ${built[$1]-} ]]
}

await_builds() {
  await_build programs
  await_build wrapper
  return 0
}
