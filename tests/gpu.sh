#!/usr/bin/env bash
# Settles on a GPU what the simulated tests cannot, with no network. See docs/gpu-testing.md.
set -uo pipefail

usage() {
  cat <<'END'
usage: tests/gpu.sh [--rehearse] [STAGE...]
       tests/gpu.sh --list | --bundle
Builds what the stages need, runs them (by default all), and prints one table.
  --rehearse  run them on the simulated runtime, to test this script
  --list      name the stages
  --bundle    put what an offline host lacks into .gpu-bundle/, and stop
Builds are kept in GRADSYNC_GPU_BUILD (default: build-gpu/), and the logs of the last call in
GRADSYNC_GPU_LOGS (default: logs/ there). GRADSYNC_GPU_LIMIT replaces each command's time limit.
The status is 0 if all is well, 1 if not, and 77 if it built but there is no GPU.
END
}

root=$(cd "$(dirname "$0")/.." && pwd)
bundle=$root/.gpu-bundle
source "$root/tests/gpu/commands.sh"
source "$root/tests/gpu/builds.sh"
source "$root/tests/gpu/stages.sh"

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

refuse() { echo "tests/gpu.sh: $1" >&2 && exit 2; }

rehearsal=false chosen=()
for word in "$@"; do
  case $word in
    --rehearse) rehearsal=true ;;
    --list) list_stages && exit ;;
    --bundle)
      make_bundle || exit 1
      echo "Take $(du -sh "$bundle" | cut -f 1) in $bundle along with the source tree."
      exit
      ;;
    -h | --help) usage && exit ;;
    -* | '') usage >&2 && exit 2 ;;
    *)
      [[ ${stage_purpose[$word]-} ]] || refuse "there is no stage '$word'. Use: ${stages[*]}."
      chosen+=("$word")
      ;;
  esac
done
((${#chosen[@]})) || chosen=("${stages[@]}")
[[ ${GRADSYNC_GPU_LIMIT:-1} =~ ^[1-9][0-9]*$ ]] || refuse "GRADSYNC_GPU_LIMIT is not whole seconds."
# Only the C++ tests need it, and their build fails without it.
[[ -f $bundle/include/doctest/doctest.h ]] || make_bundle

python=${PYTHON:-python3}
build=$(realpath -m "${GRADSYNC_GPU_BUILD:-$root/build-gpu}")
gpus=$("$root/tests/gpu/count_gpus.sh")
if $rehearsal; then
  mode=rehearsal build=$build/rehearsal
  export GRADSYNC_SIM_DEVICES=1
elif ((gpus > 0)); then
  mode=gpu
else
  mode=build_only
fi
mkdir -p "$build" || exit 1
open_logs "$(realpath -m "${GRADSYNC_GPU_LOGS:-$build/logs}")" || exit 1
# NCCL listens for its ranks even in one process, and all of them are on this host.
export NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_RAS_ENABLE=0 NCCL_DEBUG=${NCCL_DEBUG:-WARN}
export PYTHONUNBUFFERED=1

choose_builds "${chosen[@]}"
start_wrapper_build
if [[ $mode == build_only ]]; then
  start_programs_build
  await_builds
  check build "spills and 16-byte accesses" "$python" "$root/tests/gpu/check_kernels.py"
else
  for stage in "${chosen[@]}"; do
    # The probe's small build comes first, in the same folder.
    [[ $stage == probe ]] || start_programs_build
    "stage_$stage"
  done
  await_builds
fi

echo
case $mode in
  rehearsal) echo "A rehearsal on the simulated runtime. Nothing ran on a GPU." ;;
  build_only) echo "There is no GPU here, so the stages were only built, and none was run." ;;
esac
cat "$logs/table.log"
has_verdict 'FAILED|MISSED' && exit 1
[[ $mode == build_only ]] && exit 77
$rehearsal || ! has_verdict skipped
