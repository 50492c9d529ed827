# Every .cu file of the project but the PyTorch wrapper's, for tests/gpu.sh.
cmake_minimum_required(VERSION 3.25)
project(gradsync_gpu LANGUAGES CXX CUDA)

set(root ${CMAKE_CURRENT_SOURCE_DIR}/../..)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_DISABLE_FIND_PACKAGE_MPI ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra;-Werror=all-warnings>")

add_subdirectory(${root} gradsync)
if(NOT TARGET gradsync::nccl)
  message(FATAL_ERROR "These programs need NCCL. Set NCCL_ROOT to its folder.")
endif()
add_subdirectory(${root}/bench/cuda bench)
add_subdirectory(${root}/examples/slurm slurm)
add_subdirectory(${root}/examples/train train EXCLUDE_FROM_ALL)

include(sources.cmake)
list(TRANSFORM gradsync_gpu_tests REPLACE ".+" "#include \"\\0\"\n")
list(JOIN gradsync_gpu_tests "" includes)
file(CONFIGURE OUTPUT gpu_tests.cu CONTENT "${includes}")
add_executable(gpu_tests ${PROJECT_BINARY_DIR}/gpu_tests.cu ../support/doctest.cpp ../support/main.cpp)
target_include_directories(gpu_tests PRIVATE ..)
target_include_directories(gpu_tests SYSTEM PRIVATE ${root}/.gpu-bundle/include)
target_compile_definitions(gpu_tests PRIVATE DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
target_link_libraries(gpu_tests PRIVATE gradsync::nccl)

# nvcc optimises device code whatever the build type. Only this needs fast host code as well.
target_compile_options(kernel_bench PRIVATE -O2)
