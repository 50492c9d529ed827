#!/usr/bin/env bash
# torchrun_host.sh HOSTS HOST_NUMBER RANKS_PER_HOST SCRIPT [ARGUMENT...]
# Run it on each host, with GRADSYNC_STORE set to the address of `python -m gradsync.store`.
#
# Each host's torchrun believes that it is alone, so a failure restarts the ranks of that host only.
# It therefore numbers them from 0, and the inner shell gives them their numbers in the job.
set -euo pipefail
: "${GRADSYNC_STORE:?set it to the HOST:PORT of python -m gradsync.store}"
: "${4:?usage: torchrun_host.sh HOSTS HOST_NUMBER RANKS_PER_HOST SCRIPT [ARGUMENT...]}"
hosts=$1 host_number=$2 ranks_per_host=$3
shift 3

export JOB_SIZE=$((hosts * ranks_per_host)) FIRST_RANK=$((host_number * ranks_per_host))
# shellcheck disable=SC2016  # the inner shell expands them
exec torchrun --nnodes=1 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 \
  --nproc-per-node="$ranks_per_host" --max-restarts=3 --no-python \
  sh -c 'RANK=$((FIRST_RANK + LOCAL_RANK)) WORLD_SIZE=$JOB_SIZE exec python -u "$@"' sh "$@"
