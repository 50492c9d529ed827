# The Python module gradsync_dlpack. build.sh gets its dependencies and runs this file.
cmake_minimum_required(VERSION 3.21)
project(gradsync_dlpack LANGUAGES CXX)

add_subdirectory(../.. gradsync)  # or, once it is installed, find_package(gradsync)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED HINTS ${Python_SITELIB}/nanobind/cmake)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h HINTS ${Python_SITEARCH}/tvm_ffi/include REQUIRED)

set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
nanobind_add_module(gradsync_dlpack NOMINSIZE NB_SUPPRESS_WARNINGS module.cpp)
target_compile_options(gradsync_dlpack PRIVATE -Wall -Wextra)
target_include_directories(gradsync_dlpack SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
target_link_libraries(gradsync_dlpack PRIVATE gradsync::gradsync)
if(TARGET gradsync::mpi)
  target_link_libraries(gradsync_dlpack PRIVATE gradsync::mpi)
  target_compile_definitions(gradsync_dlpack PRIVATE WITH_MPI)
endif()
