# CUDA code, built by the host compiler against the simulated runtime. tests/gpu.sh builds it with nvcc.
if(NOT TARGET gradsync::nccl)
  gradsync_skip(simulated "needs the headers of ${gradsync_nccl_MISSING}")
  return()
endif()
include(${CMAKE_CURRENT_SOURCE_DIR}/sim/sim.cmake)
include(${CMAKE_CURRENT_SOURCE_DIR}/gpu/sources.cmake)

gradsync_test(simulated_tests LABELS simulated LIBRARIES gradsync_sim SOURCES ${gradsync_gpu_tests}
  backend/nccl/companions_test.cpp backend/nccl/faults_test.cpp backend/nccl/steady_test.cpp
  backend/nccl/communicator_test.cpp backend/nccl/conformance_test.cpp
  backend/nccl/wire_state_test.cpp sim/sim_test.cpp)
