#!/usr/bin/env bash
# The parts of tests/gpu.sh whose failure paths a rehearsal does not reach.
# shellcheck disable=SC2016  # the ranks expand their own variables
set -u
here=$(cd "$(dirname "$0")" && pwd)
failures=0
expect() {
  [[ $2 == "$3" ]] && return
  printf '%s\n  got:    %s\n  wanted: %s\n' "$1" "$2" "$3"
  failures=1
}

expect "each rank gets its variables, and arguments stay whole" \
  "$("$here/launch.sh" 2 bash -c 'echo "$SLURM_PROCID/$SLURM_NTASKS $1 ${2##*/}"' - 'a  $b' @id | sort)" \
  $'0/2 a  $b id\n1/2 a  $b id'

# The sleep holds the pipe open, so this returns only if the launcher ends it.
status=$("$here/launch.sh" 2 bash -c '((SLURM_PROCID)) && exit 3; exec sleep 1000' 2>/dev/null; echo $?)
expect "a failed rank ends the others" "$status" 3
expect "a bad rank count is refused" "$("$here/launch.sh" 0 true 2>/dev/null; echo $?)" 2

# A copy of the scripts on a pretended host, with two GPUs.
host=$(mktemp -d) || exit 1
trap 'rm -rf "$host"' EXIT
mkdir -p "$host"/{bin,tests,build-gpu/bin,.gpu-bundle/include/doctest}
cp -r "$here" "$here/../gpu.sh" "$host/tests"
touch "$host/.gpu-bundle/include/doctest/doctest.h"
program() { printf '#!/usr/bin/env bash\n%s\n' "$2" >"$host/$1" && chmod +x "$host/$1"; }
program bin/nvidia-smi 'printf "GPU %s: pretended\n" 0 1'
program bin/cmake 'echo "$@"; [[ $1 != --build || ! -v BUILD_FAILS ]]'
program build-gpu/bin/probe 'echo "$$" >>"${0%/*}/probes"; exec sleep "${PROBE_TAKES-0}"'
program build-gpu/bin/gpu_tests :
unset CUDA_VISIBLE_DEVICES GRADSYNC_GPU_BUILD GRADSYNC_GPU_LOGS GRADSYNC_GPU_LIMIT
export PYTHON=false
pretend() { env "PATH=$host/bin:$PATH" "$@"; }

shared() { pretend "$@" "$here/launch.sh" 2 bash -c 'echo "${NCCL_HOSTID-no}"' | sort | xargs; }
expect "ranks with a GPU each do not share" "$(shared)" "no no"
expect "hidden GPUs do not count" "$(shared CUDA_VISIBLE_DEVICES=1)" "rank0 rank1"

script=$host/tests/gpu.sh logs=$host/build-gpu/logs
# The status, and each row's verdict and title.
outcome() {
  pretend "$@" >/dev/null 2>&1
  echo "$? $(grep -E '^(ok|FAILED|skipped) ' "$logs/table.log" | cut -c -55 | tr -s ' ' | tr -d '\n')"
}
expect "the probe is listed first, and PyTorch next" \
  "$("$script" --list | head -n 2 | cut -d ' ' -f 1 | xargs)" "probe pytorch"
expect "an unknown stage is refused" "$("$script" prob 2>/dev/null; echo $?)" 2
expect "what a failed build has built is run" "$(outcome BUILD_FAILS=1 "$script" device)" \
  "1 ok configure FAILED build the programs ok device: tests "
expect "a warning of the GPU host's compiler is no error" \
  "$(grep -o 'WARNINGS_AS_ERRORS=[A-Z]*' "$logs/build.log")" WARNINGS_AS_ERRORS=OFF
expect "a failed build is tried again" "$(outcome "$script" device)" \
  "0 ok configure ok build the programs ok device: tests "
touch "$host/tests/gpu/probe.cu"
expect "a build is kept" "$(outcome "$script" device)" "0 ok device: tests "
echo >>"$host/tests/gpu/probe.cu"
expect "a changed source is built" "$(outcome "$script" device)" \
  "0 ok configure ok build the programs ok device: tests "
expect "a stage that hangs leaves the next its time" \
  "$(outcome PROBE_TAKES=1000 GRADSYNC_GPU_LIMIT=2 "$script" probe device)" \
  "1 ok configure ok build the probe FAILED probe: a kernel and a sum over 2 ranks ok device: tests "
expect "a skipped stage is no success" "$(outcome "$script" timing)" \
  "1 skipped timing: the wrapper beside DDP "

probes=$host/build-gpu/bin/probes
: >"$probes"
PROBE_TAKES=1000 PATH=$host/bin:$PATH "$script" probe >/dev/null 2>&1 &
until (($(wc -l <"$probes") == 2)); do sleep 0.1; done
kill $! && wait $!
expect "ending the script ends its stage" "$(xargs -n 1 kill -0 <"$probes" 2>&1 | wc -l)" 2

verdicts() { tr ' ' '\t' | python3 "$here/../../bench/cuda/ratios.py" | cut -f 2,3 | tr '\t\n' ':|'; }
expect "ratios are judged by the worst set, and the tiny one has no bandwidth target" "$(verdicts <<END
big copy 1 80
big pack 1.05 80
big add 2 120
big memcpy_each 2.1 80
big torch_foreach 1.26 80
tiny copy 1 80
tiny pack 4 80
tiny memcpy_each 3 80
END
)" "big 0.95, tiny 0.25:ok|big 0.75:MISSED|not measured:skipped|big 2.00, tiny 0.75:MISSED|\
not measured:skipped|not measured:skipped|big 1.20:MISSED|"
exit $failures
