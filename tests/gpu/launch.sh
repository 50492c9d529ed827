#!/usr/bin/env bash
# launch.sh RANKS PROGRAM [ARGUMENT...]
# Starts the ranks on this host with the variables that Slurm would set, and ends the others when
# one fails. GRADSYNC_ID_FILE, and an argument that is @id, name a new file for NCCL's id.
set -u
if [[ $# -lt 2 || ! $1 =~ ^[1-9][0-9]{0,2}$ ]]; then
  echo "usage: $0 RANKS PROGRAM [ARGUMENT...]" >&2
  exit 2
fi
ranks=$1
shift

folder=$(mktemp -d) || exit 1
running=()
trap '((${#running[@]})) && kill -KILL "${running[@]}" 2>/dev/null; wait; rm -rf "$folder"' EXIT
trap 'exit 143' INT TERM

export SLURM_NTASKS=$ranks GRADSYNC_ID_FILE=$folder/id GRADSYNC_SIM_FOLDER=$folder
export NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_RAS_ENABLE=0
command=()
for word in "$@"; do
  [[ $word == @id ]] && word=$GRADSYNC_ID_FILE
  command+=("$word")
done

# NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
gpus=$("$(dirname "$0")/count_gpus.sh")
for ((rank = 0; rank < ranks; ++rank)); do
  sharing=()
  if ((gpus < ranks)); then
    sharing=("NCCL_HOSTID=rank$rank" NCCL_NET=Socket NCCL_NVLS_ENABLE=0 NCCL_MAX_CTAS=2
      CUDA_MODULE_LOADING=EAGER)
  fi
  env "SLURM_PROCID=$rank" "SLURM_LOCALID=$rank" "${sharing[@]}" "${command[@]}" &
  running[rank]=$!
done

while ((${#running[@]})); do
  for rank in "${!running[@]}"; do
    kill -0 "${running[rank]}" 2>/dev/null && continue
    wait "${running[rank]}"
    status=$?
    unset 'running[rank]'
    if ((status != 0)); then
      echo "rank $rank ended with status $status" >&2
      exit "$status"
    fi
  done
  sleep 0.05
done
