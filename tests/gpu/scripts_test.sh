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
