#!/usr/bin/env bash
# sbatch --nodes=N slurm_job.sh RANKS_PER_NODE SCRIPT [ARGUMENT...]
# Runs the store beside this script, and one launcher on each node. STORE_HOST is the address on
# which the other nodes reach this one, if its name does not lead there.
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --no-kill
set -euo pipefail
: "${2:?usage: sbatch --nodes=N slurm_job.sh RANKS_PER_NODE SCRIPT [ARGUMENT...]}"
ranks_per_node=$1
shift

exec 3< <(exec python -m gradsync.store "${STORE_HOST:-$(hostname)}:0")
store_process=$!
trap 'kill "$store_process"' EXIT
read -r store <&3

# The three options keep Slurm from ending the other nodes' tasks when one node or task ends.
# shellcheck disable=SC2016  # each node's shell expands it
srun --no-kill --kill-on-bad-exit=0 --wait=0 \
  sh -c 'exec python -m gradsync.launch --node-rank="$SLURM_NODEID" "$@"' sh \
  --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$ranks_per_node" --store="$store" "$@"
