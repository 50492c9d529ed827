#!/bin/bash
# mpirun.sh RANKS PROGRAM [ARGUMENT...]
# Open MPI on this host alone, with more ranks than cores if need be.
ranks=$1
shift
source "$(dirname "$0")/../../examples/mpi_on_one_host.sh"
exec mpirun --bind-to "${BIND_TO:-none}" -n "$ranks" --mca btl_tcp_if_include lo "$@"
