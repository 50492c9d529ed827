# The CUDA examples, as processes on the simulated runtime, and the scripts of tests/gpu.sh.
if(NOT TARGET gradsync::nccl)
  gradsync_skip(simulated "its programs need the headers of ${gradsync_nccl_MISSING}")
  return()
elseif(NOT TARGET train_common)
  gradsync_skip(simulated "its programs need GRADSYNC_BUILD_EXAMPLES")
  return()
endif()
include(${CMAKE_CURRENT_SOURCE_DIR}/sim/sim.cmake)

function(gradsync_simulated_program name source)
  set_source_files_properties(${PROJECT_SOURCE_DIR}/${source} PROPERTIES LANGUAGE CXX)
  add_executable(simulated_${name} ${PROJECT_SOURCE_DIR}/${source})
  target_link_libraries(simulated_${name} PRIVATE gradsync::compiled gradsync_sim ${ARGN})
endfunction()

gradsync_simulated_program(slurm examples/slurm/main.cu)
gradsync_simulated_program(train examples/train/main_nccl.cu train_common)
gradsync_simulated_program(bench bench/cuda/kernels.cu)
gradsync_simulated_program(probe tests/gpu/probe.cu)
set_target_properties(simulated_bench simulated_probe PROPERTIES EXCLUDE_FROM_ALL ON)

set(gpu ${CMAKE_CURRENT_SOURCE_DIR}/gpu)
add_test(NAME simulated_slurm COMMAND ${gpu}/launch.sh 3 $<TARGET_FILE:simulated_slurm> @id)
add_test(NAME simulated_train
         COMMAND ${gpu}/train.sh 2 6 $<TARGET_FILE:simulated_train> $<TARGET_FILE:train_threads>)
add_test(NAME gpu_scripts COMMAND ${gpu}/scripts_test.sh)
set_tests_properties(simulated_slurm simulated_train gpu_scripts
                     PROPERTIES LABELS simulated TIMEOUT 300)
