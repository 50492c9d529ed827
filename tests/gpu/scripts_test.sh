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

# A copy of the scripts on a pretended host, with two GPUs and a build that fails late.
host=$(mktemp -d) || exit 1
trap 'rm -rf "$host"' EXIT
mkdir -p "$host"/{bin,tests,build-gpu/bin,.gpu-bundle/include/doctest}
cp -r "$here" "$here/../gpu.sh" "$host/tests"
touch "$host/.gpu-bundle/include/doctest/doctest.h"
program() { printf '#!/usr/bin/env bash\n%s\n' "$2" >"$host/$1" && chmod +x "$host/$1"; }
program bin/nvidia-smi 'printf "GPU %s: pretended\n" 0 1'
program bin/cmake 'echo "$@"; [[ $1 != --build ]] || { sleep 1.5; exit 1; }'
program bin/compute-sanitizer :
program build-gpu/bin/gpu_tests :
pretend() { env -u CUDA_VISIBLE_DEVICES -u GRADSYNC_GPU_BUILD "PATH=$host/bin:$PATH" "$@"; }

shared() { pretend "$@" "$here/launch.sh" 2 bash -c 'echo "${NCCL_HOSTID-no}"' | sort | xargs; }
expect "ranks with a GPU each do not share" "$(shared)" "no no"
expect "hidden GPUs do not count" "$(shared CUDA_VISIBLE_DEVICES=1)" "rank0 rank1"

pretend PYTHON=false SECONDS=200 "$host/tests/gpu.sh" >/dev/null 2>&1
expect "a slow build gets its time, and what it has built is run" \
  "$(head -n 3 "$host/build-gpu/logs/table.tsv" | cut -f 1,2 | sed -E 's/\t[0-9]+ s//; s/;.*//' | xargs)" \
  "configure build status 1 1 device tests"
expect "a warning of the GPU host's compiler is no error" \
  "$(grep -o 'WARNINGS_AS_ERRORS=[A-Z]*' "$host/build-gpu/logs/configure.log")" WARNINGS_AS_ERRORS=OFF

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
