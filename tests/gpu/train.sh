#!/usr/bin/env bash
# train.sh RANKS STEPS TRAIN_NCCL TRAIN_THREADS
# The example trainer over NCCL, one process a rank, must end with identical replicas and within
# 0.2% of the loss that it reaches on threads.
set -euo pipefail
ranks=$1 steps=$2 nccl=$3 threads=$4

field() { grep '^{' <<<"$2" | sed -E "s/.*\"$1\": *([^,}]+).*/\\1/"; }

for flags in "--wire fp32" "--wire int8 --sharded --main-grad"; do
  read -ra words <<<"--ranks $ranks --steps $steps --json $flags"
  got=$("$(dirname "$0")/launch.sh" "$ranks" "$nccl" "${words[@]}")
  wanted=$("$threads" "${words[@]}")
  echo "$flags: the loss is $(field last_loss "$got"), and $(field last_loss "$wanted") on threads"
  [[ $(field replicas_identical "$got") == true ]]
  awk -v got="$(field last_loss "$got")" -v wanted="$(field last_loss "$wanted")" \
    'BEGIN { exit !(got > 0.998 * wanted && got < 1.002 * wanted) }'
done
