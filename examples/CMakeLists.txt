option(GRADSYNC_BUILD_CUDA_EXAMPLES "Build the examples that need nvcc and NCCL" OFF)
if(GRADSYNC_BUILD_CUDA_EXAMPLES)
  if(NOT TARGET gradsync::nccl)
    message(FATAL_ERROR "The CUDA examples need ${gradsync_nccl_MISSING}.")
  endif()
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 80 90)
  endif()
  enable_language(CUDA)
  add_subdirectory(slurm)
endif()

add_executable(quickstart quickstart.cpp)
target_link_libraries(quickstart PRIVATE gradsync::gradsync)

add_subdirectory(train)

foreach(example flat_block flat_buffer processes replica_threads survive)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE gradsync::compiled)
endforeach()

find_package(Eigen3 3.4 QUIET NO_MODULE)
if(TARGET Eigen3::Eigen)
  add_executable(eigen_view eigen_view.cpp)
  target_link_libraries(eigen_view PRIVATE gradsync::compiled Eigen3::Eigen)
endif()

# dlpack, libtorch and python are projects of their own.
add_subdirectory(policies)
