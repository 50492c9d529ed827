# Part of tests/gpu.sh: runs commands under a time limit, with a log and a row in the table.

open_logs() {
  logs=$1
  mkdir -p "$logs" && rm -f "$logs"/{build,probe,pytorch,native,timing}.log && : >"$logs/table.log"
}

# row TITLE RESULT VERDICT. It is printed at once too, in case the script is cut off.
row() { printf '%-8s %-46s %s\n' "$3" "$1" "$2" | tee -a "$logs/table.log"; }

has_verdict() { grep -qE "^($1) " "$logs/table.log"; }

# `timeout` has a process group of its own, which the terminal's signals do not reach.
pass_signals_on() { trap 'kill $(jobs -p) 2>/dev/null; wait; exit 143' INT TERM HUP; }
pass_signals_on

# check LOG TITLE COMMAND...: the command's output is appended to the log.
check() {
  local log=$logs/$1.log title=$2 began=$SECONDS limit=300 status
  [[ $1 == build ]] && limit=900
  [[ $mode == gpu ]] || limit=3600
  shift 2
  echo "==== $title" >>"$log"
  timeout --kill-after=5 "${GRADSYNC_GPU_LIMIT:-$limit}" "$@" >>"$log" 2>&1 </dev/null &
  wait $!
  status=$?
  case $status in
    0) row "$title" "$((SECONDS - began)) s" ok ;;
    124) row "$title" "out of time; see $log" FAILED ;;
    *) row "$title" "status $status; see $log" FAILED && tail -n 15 "$log" ;;
  esac
  return $status
}

# Turns lines of tab-separated title, result and verdict into rows.
figures() {
  local title result verdict
  while IFS=$'\t' read -r title result verdict; do
    if $rehearsal; then result="a time means nothing here" verdict=skipped; fi
    row "$title" "$result" "$verdict"
  done
}
