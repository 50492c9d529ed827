if(NOT TARGET gradsync::nccl)
  gradsync_skip(simulated "needs the headers of ${gradsync_nccl_MISSING}")
  return()
endif()
include(${CMAKE_CURRENT_SOURCE_DIR}/sim/sim.cmake)

gradsync_test(simulated_tests LABELS simulated LIBRARIES gradsync_sim SOURCES
  device/cuda/transfer_test.cpp device/cuda/device_test.cpp backend/nccl/collectives_test.cpp backend/nccl/bootstrap_test.cpp backend/nccl/reducer_test.cpp backend/nccl/steady_test.cpp backend/nccl/faults_test.cpp step_graph_test.cpp sim/sim_test.cpp)
