#!/bin/bash
# contained.sh shm|pids|names RANKS PROGRAM [ARGUMENT...]
# Runs launch.sh as containers would: with a 64 MB /dev/shm, or with each rank in a namespace of
# process ids or host names of its own. Exits with 77 if namespaces cannot be made.
set -eu
what=$1 ranks=$2
shift 2
launch=("$(dirname "$0")/launch.sh" "$ranks" "$ranks")

if ! unshare --mount --uts --pid --fork --mount-proc mount -t tmpfs tmpfs /dev/shm 2>/dev/null; then
  echo "skipped: containers need root and namespaces"
  exit 77
fi
case $what in
  shm) exec unshare --mount sh -c 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"' - \
    "${launch[@]}" "$@" ;;
  # Open MPI's own shared memory needs the process ids too.
  pids) OMPI_MCA_btl=self,tcp exec "${launch[@]}" unshare --pid --fork --mount-proc "$@" ;;
  names) exec "${launch[@]}" unshare --uts sh -c 'hostname "container-$$" && exec "$@"' - "$@" ;;
esac
exit 2
