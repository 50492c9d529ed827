# Tests whose ranks are processes. They are one program, which Open MPI starts once for each job.

if(NOT TARGET gradsync::mpi)
  gradsync_skip(mpi "needs ${gradsync_mpi_MISSING}")
  return()
endif()
execute_process(COMMAND mpirun --version OUTPUT_VARIABLE mpirun_version ERROR_QUIET)
if(NOT mpirun_version MATCHES "Open MPI|OpenRTE")
  gradsync_skip(mpi "needs Open MPI's mpirun (on Debian, openmpi-bin)")
  return()
endif()
if(GRADSYNC_SANITIZE MATCHES thread)
  return()  # it cannot see between processes, or into Open MPI's own synchronisation
endif()

set(processes ${CMAKE_CURRENT_SOURCE_DIR}/backend/processes)
set(sources main collectives_test cost_test faults_test hosts_test host_stage_test mpi_test
            reducer_test shared_memory_test fork_test peer_processes_test count_sends
            conformance_test)
list(TRANSFORM sources REPLACE ".+" "backend/processes/\\0.cpp")
gradsync_test(process_tests OWN_MAIN NO_REGISTER LIBRARIES gradsync::mpi gradsync::compiled
              SOURCES ${sources} support/heap.cpp)
set_source_files_properties(support/heap.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# process_job(name LAUNCH ... FILTER doctest-option [LABELS ...] [ENVIRONMENT ...])
function(process_job name)
  cmake_parse_arguments(ARG "" "FILTER" "LAUNCH;LABELS;ENVIRONMENT" ${ARGN})
  add_test(NAME ${name} COMMAND ${processes}/${ARG_LAUNCH} $<TARGET_FILE:process_tests> ${ARG_FILTER})
  set_tests_properties(${name} PROPERTIES LABELS "mpi;${ARG_LABELS}"
                       ENVIRONMENT "${ARG_ENVIRONMENT}" SKIP_RETURN_CODE 77 TIMEOUT 400)
endfunction()

process_job(mpi_collectives LAUNCH launch.sh 8 8 FILTER "-ts=eight ranks")
process_job(mpi_property LAUNCH launch.sh 8 8 FILTER -ts=property)
process_job(mpi_host_stage LAUNCH launch.sh 5 5 FILTER "-ts=host stage")
process_job(mpi_memory LAUNCH launch.sh 3 3 FILTER -ts=memory)
process_job(mpi_conformance LAUNCH launch.sh 3 3 FILTER -ts=conformance)
process_job(mpi_not_started LAUNCH launch.sh 1 1 FILTER "-ts=before MPI"
            ENVIRONMENT GRADSYNC_TEST_STARTS_MPI=1)
process_job(shared_memory_over_threads LAUNCH launch.sh 1 1 FILTER "-ts=over threads")

# The address sanitizer's own library would have to be preloaded before the shim.
if(TARGET train_mpi AND NOT GRADSYNC_SANITIZE)
  add_library(count_sends MODULE backend/processes/count_sends.cpp)
  target_link_libraries(count_sends PRIVATE gradsync_test_headers gradsync::mpi)
  add_test(NAME mpi_wire_bytes
           COMMAND ${processes}/wire_bytes.sh $<TARGET_FILE:count_sends> $<TARGET_FILE:train_mpi>)
  set_tests_properties(mpi_wire_bytes PROPERTIES LABELS mpi TIMEOUT 400)
endif()

process_job(rank_killed LAUNCH launch.sh 4 3 FILTER -tc=killed:* LABELS faults)
# It looks for leaks in /dev/shm, where Open MPI names files after the hosts of two_hosts.sh.
set_tests_properties(rank_killed PROPERTIES RUN_SERIAL TRUE)
process_job(rank_finished LAUNCH launch.sh 4 3 FILTER -tc=finished:* LABELS faults)
foreach(fault stopped absent destroyed disagreeing late unbuilt)
  process_job(rank_${fault} LAUNCH launch.sh 4 4 FILTER -tc=${fault}:* LABELS faults)
endforeach()

process_job(forked_children LAUNCH launch.sh 2 2 FILTER -ts=fork LABELS faults)
process_job(shared_memory_refused LAUNCH launch.sh 3 3 FILTER -ts=fallback LABELS faults)
process_job(shared_memory_small_shm LAUNCH contained.sh shm 2 FILTER "-ts=small /dev/shm"
            LABELS faults)
process_job(shared_memory_own_pids LAUNCH contained.sh pids 3 FILTER "-ts=own process ids"
            LABELS faults)
process_job(shared_memory_own_names LAUNCH contained.sh names 3 FILTER "-ts=own host names"
            LABELS faults)

process_job(two_hosts_bytes LAUNCH launch.sh 4 4 FILTER -tc=whole:* ENVIRONMENT TWO_HOSTS=500mbit)
process_job(two_hosts_link_cut LAUNCH launch.sh 4 4 FILTER -tc=cut:* ENVIRONMENT TWO_HOSTS=100mbit
            LABELS faults)
