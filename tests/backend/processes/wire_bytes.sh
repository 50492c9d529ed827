#!/bin/bash
# wire_bytes.sh SHIM TRAINER
# Counts what the example trainer gives MPI to send under each wire, with the PMPI shim preloaded.
set -euo pipefail
shim=$1 trainer=$2
counts=$(mktemp)
trap 'rm -f "$counts"' EXIT

bytes_with() {
  : >"$counts"
  "$(dirname "$0")/../../support/mpirun.sh" 2 -x "LD_PRELOAD=$shim" -x "BYTES_SENT_FILE=$counts" \
    "$trainer" --backend mpi --no-shared-memory --wire "$1" --steps "$2" >/dev/null
  awk '{ sum += $1 } END { if (NR != 2) exit 1; print sum }' "$counts"
}

# The difference between two runs leaves out the set-up, which no wire changes.
bytes_in_steps() {
  local long short
  long=$(bytes_with "$1" 4) && short=$(bytes_with "$1" 1) && echo $((long - short))
}

fp32=$(bytes_in_steps fp32)
bf16=$(bytes_in_steps bf16)
int8=$(bytes_in_steps int8)
awk -v fp32="$fp32" -v bf16="$bf16" -v int8="$int8" 'BEGIN {
  printf "fp32 %d bytes, bf16 %.4f of that, int8 %.4f\n", fp32, bf16 / fp32, int8 / fp32
  exit !(bf16 > 0.49 * fp32 && bf16 <= 0.51 * fp32 && int8 > 0.24 * fp32 && int8 <= 0.28 * fp32)
}'
