#!/usr/bin/env bash
# Prints how many GPUs a CUDA program would see. nvidia-smi alone ignores CUDA_VISIBLE_DEVICES.
gpus=$(nvidia-smi -L 2>/dev/null | grep -c '^GPU')
if [[ -v CUDA_VISIBLE_DEVICES ]]; then
  visible=$(tr , '\n' <<<"$CUDA_VISIBLE_DEVICES" | grep -cE '^([0-9]|GPU-|MIG-)')
  ((visible < gpus)) && gpus=$visible
fi
echo "$gpus"
