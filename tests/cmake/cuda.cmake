# CUDA code, built by the host compiler against the simulated runtime. tests/gpu.sh builds it with nvcc.
if(NOT TARGET gradsync::nccl)
  gradsync_skip(simulated "needs the headers of ${gradsync_nccl_MISSING}")
  return()
endif()
include(${CMAKE_CURRENT_SOURCE_DIR}/sim/sim.cmake)
include(${CMAKE_CURRENT_SOURCE_DIR}/gpu/sources.cmake)

gradsync_test(simulated_tests LABELS simulated LIBRARIES gradsync_sim SOURCES ${gradsync_gpu_tests}
  backend/nccl/companions_test.cpp backend/nccl/faults_test.cpp backend/nccl/steady_test.cpp
  sim/sim_test.cpp)

function(gradsync_simulated_program name source)
  set_source_files_properties(${PROJECT_SOURCE_DIR}/${source} PROPERTIES LANGUAGE CXX)
  add_executable(simulated_${name} ${PROJECT_SOURCE_DIR}/${source})
  target_link_libraries(simulated_${name} PRIVATE gradsync_sim ${ARGN})
endfunction()

function(gradsync_simulated_test name)
  add_test(NAME simulated_${name} COMMAND ${ARGN})
  set_tests_properties(simulated_${name} PROPERTIES LABELS simulated TIMEOUT 300)
endfunction()

set(launch ${CMAKE_CURRENT_SOURCE_DIR}/gpu/launch.sh)
gradsync_simulated_program(slurm examples/slurm/main.cu)
gradsync_simulated_test(slurm ${launch} 3 $<TARGET_FILE:simulated_slurm> @id)

if(TARGET train_common)
  gradsync_simulated_program(train examples/train/main_nccl.cu train_common)
  gradsync_simulated_test(train ${CMAKE_CURRENT_SOURCE_DIR}/gpu/train.sh 2 4
    $<TARGET_FILE:simulated_train> $<TARGET_FILE:train_threads>)
endif()

gradsync_simulated_program(bench bench/cuda/kernels.cu)
set_target_properties(simulated_bench PROPERTIES EXCLUDE_FROM_ALL ON)

gradsync_simulated_test(scripts ${CMAKE_CURRENT_SOURCE_DIR}/gpu/scripts_test.sh)
