#!/bin/bash
# mpirun.sh RANKS PROGRAM [ARGUMENT...]
# Open MPI on this host alone, with more ranks than cores if need be.
ranks=$1
shift
exec mpirun --allow-run-as-root --oversubscribe --bind-to "${BIND_TO:-none}" -n "$ranks" \
  --mca mpi_yield_when_idle "${YIELD_WHEN_IDLE:-1}" --mca pml ob1 \
  --mca btl "self,${TRANSPORT:-vader}" --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo "$@"
