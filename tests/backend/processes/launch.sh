#!/bin/bash
# launch.sh RANKS SURVIVORS PROGRAM [ARGUMENT...]
# Runs a test program under Open MPI, and succeeds if SURVIVORS of its ranks say that they passed.
# With TWO_HOSTS set to a link rate, the ranks are spread over two network namespaces.
set -u
ranks=$1 survivors=$2
shift 2
support=$(dirname "$0")/../../support

# Open MPI keeps much of what it allocates, and without recovery it ends the job with the first rank.
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1
export OMPI_MCA_orte_enable_recovery=1 OMPI_MCA_orte_allowed_exit_without_sync=1
launcher=("$support/mpirun.sh")
[[ -n ${TWO_HOSTS:-} ]] && launcher=("$support/two_hosts.sh" "$TWO_HOSTS")

output=$(timeout -k 5 "${TIME_LIMIT:-300}" "${launcher[@]}" "$ranks" "$@" 2>&1)
status=$?
printf '%s\n' "$output"
((status == 77)) && exit 77
((status != 124)) && [[ $(grep -o 'this rank passed' <<<"$output" | wc -l) == "$survivors" ]]
