# cmake -S examples/slurm -B build-slurm && cmake --build build-slurm
cmake_minimum_required(VERSION 3.25)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 80 90)
endif()
project(gradsync_slurm LANGUAGES CXX CUDA)

if(NOT TARGET gradsync::gradsync)
  add_subdirectory(../.. gradsync)  # or, once it is installed, find_package(gradsync COMPONENTS nccl)
endif()

add_executable(gradsync_slurm main.cu)
target_link_libraries(gradsync_slurm PRIVATE gradsync::nccl)
