# Builds on its own: cmake -S examples/libtorch -B build-libtorch -DCMAKE_PREFIX_PATH=<libtorch>
cmake_minimum_required(VERSION 3.21)
project(gradsync_libtorch_example LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_subdirectory(../.. gradsync EXCLUDE_FROM_ALL)
find_package(ZLIB REQUIRED)

# Only the CPU libraries, since Torch's own package would need a CUDA toolkit that matches it.
find_path(TORCH_INCLUDE_DIR torch/csrc/api/include/torch/torch.h REQUIRED)
find_library(TORCH_CPU_LIBRARY torch_cpu REQUIRED)
find_library(C10_LIBRARY c10 REQUIRED)
# libtorch has Gloo inside, but not the headers that ProcessGroupGloo.hpp includes.
find_path(GLOO_INCLUDE_DIR gloo/algorithm.h)
if(NOT GLOO_INCLUDE_DIR)
  message(FATAL_ERROR "Gloo's headers are missing. On Debian, install libgloo-dev.")
endif()

add_library(torch_on_cpu INTERFACE)
target_include_directories(torch_on_cpu SYSTEM INTERFACE ${TORCH_INCLUDE_DIR}
                           ${TORCH_INCLUDE_DIR}/torch/csrc/api/include ${GLOO_INCLUDE_DIR})
target_compile_definitions(torch_on_cpu INTERFACE USE_C10D_GLOO)
target_link_libraries(torch_on_cpu INTERFACE ${TORCH_CPU_LIBRARY} ${C10_LIBRARY})

add_executable(fashion_mnist fashion_mnist.cpp)
target_link_libraries(fashion_mnist PRIVATE gradsync::gradsync torch_on_cpu ZLIB::ZLIB)
