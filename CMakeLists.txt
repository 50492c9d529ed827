cmake_minimum_required(VERSION 3.21)

file(STRINGS include/gradsync/version.hpp version_lines REGEX "VERSION_(MAJOR|MINOR|PATCH) [0-9]+$")
string(REGEX REPLACE "[^0-9;]" "" version_numbers "${version_lines}")
list(JOIN version_numbers "." version)
project(gradsync VERSION ${version} LANGUAGES CXX
        DESCRIPTION "Gradient synchronisation for data-parallel training")

option(GRADSYNC_BUILD_TESTS "Build the tests" OFF)
option(GRADSYNC_BUILD_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(GRADSYNC_BUILD_BENCHMARKS "Build the benchmarks" OFF)
option(GRADSYNC_BUILD_C "Build the C library, and install it with the headers" OFF)
option(GRADSYNC_INSTALL "Add install and packaging rules" ${PROJECT_IS_TOP_LEVEL})

find_package(Threads REQUIRED)
add_library(gradsync INTERFACE)
add_library(gradsync::gradsync ALIAS gradsync)
target_compile_features(gradsync INTERFACE cxx_std_20)
target_include_directories(gradsync INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(gradsync INTERFACE Threads::Threads)

include(.cmake/components.cmake)
gradsync_add_components(mpi gloo cuda nccl)

if(GRADSYNC_INSTALL)
  include(.cmake/install.cmake OPTIONAL)
endif()

if(GRADSYNC_BUILD_TESTS OR GRADSYNC_BUILD_EXAMPLES OR GRADSYNC_BUILD_BENCHMARKS
   OR (GRADSYNC_BUILD_C AND PROJECT_IS_TOP_LEVEL))
  include(.cmake/development.cmake)
endif()
gradsync_add_components(compiled)  # after the flags above, which it must share
include(.cmake/c_library.cmake)
if(GRADSYNC_BUILD_TESTS)
  enable_testing()
endif()
if(GRADSYNC_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(GRADSYNC_BUILD_TESTS)
  add_subdirectory(tests)
endif()
if(GRADSYNC_BUILD_BENCHMARKS)
  add_subdirectory(bench)
endif()
