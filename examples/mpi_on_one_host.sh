# shellcheck shell=bash
# Sourced before mpirun: Open MPI's settings for one host, as any user, with more ranks than cores.
# Settings of the caller's are kept, and other MPIs ignore them all.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
: "${OMPI_MCA_rmaps_base_oversubscribe:=1}" "${PRTE_MCA_rmaps_default_mapping_policy:=:oversubscribe}"
: "${OMPI_MCA_mpi_yield_when_idle:=1}" "${OMPI_MCA_pml:=ob1}" "${OMPI_MCA_btl:=self,vader}"
: "${OMPI_MCA_oob_tcp_if_include:=lo}"
export "${!OMPI_MCA_@}" "${!PRTE_MCA_@}"
