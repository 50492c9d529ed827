# Every .cu file of the project but the PyTorch wrapper's and the one that needs MPI, for tests/gpu.sh.
cmake_minimum_required(VERSION 3.25)
project(gradsync_gpu LANGUAGES CXX CUDA)

set(root ${CMAKE_CURRENT_SOURCE_DIR}/../..)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_DISABLE_FIND_PACKAGE_MPI ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra>")
if(GRADSYNC_WARNINGS_AS_ERRORS)
  add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>)
endif()

add_subdirectory(${root} gradsync)
if(NOT TARGET gradsync::nccl)
  message(FATAL_ERROR "These programs need NCCL. Set NCCL_ROOT to its folder.")
endif()
add_subdirectory(${root}/bench/cuda bench)
add_subdirectory(${root}/examples/slurm slurm)
add_subdirectory(${root}/examples/train train EXCLUDE_FROM_ALL)

add_executable(probe probe.cu)
target_link_libraries(probe PRIVATE gradsync::nccl)

add_library(test_main STATIC ../support/doctest.cpp ../support/main.cpp ../support/numbers.cpp)
target_include_directories(test_main PUBLIC ..)
target_include_directories(test_main SYSTEM PUBLIC ${root}/.gpu-bundle/include)
target_compile_definitions(test_main PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
target_link_libraries(test_main PUBLIC gradsync::nccl)

function(gpu_test name)
  list(TRANSFORM ARGN REPLACE ".+" "#include \"\\0\"\n" OUTPUT_VARIABLE includes)
  list(JOIN includes "" includes)
  file(CONFIGURE OUTPUT ${name}.cu CONTENT "${includes}")
  add_executable(${name} ${PROJECT_BINARY_DIR}/${name}.cu)
  target_link_libraries(${name} PRIVATE test_main)
endfunction()

include(sources.cmake)
gpu_test(gpu_tests ${gradsync_gpu_tests})
# It has no kernels of its own, so it is built only where it can run.
gpu_test(companion_tests backend/nccl/companions_test.cpp)

# nvcc optimises device code whatever the build type. Only this needs fast host code as well.
target_compile_options(kernel_bench PRIVATE -O2)
