# The tests that run both on the simulated runtime and on a GPU.
set(gradsync_gpu_tests
  adapters/thrust_test.cpp
  backend/nccl/bootstrap_test.cpp
  backend/nccl/collectives_test.cpp
  backend/nccl/optimizer_test.cpp
  backend/nccl/reducer_test.cpp
  device/cuda/device_test.cpp
  device/cuda/row_sums_test.cpp
  device/cuda/transfer_test.cpp
  device/cuda/wire_test.cpp
  examples/stochastic_bf16_test.cpp
  step_graph_test.cpp)
