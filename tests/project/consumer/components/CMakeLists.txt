cmake_minimum_required(VERSION 3.21)
project(trainer LANGUAGES CXX)

find_package(gradsync REQUIRED COMPONENTS ${NEEDED} OPTIONAL_COMPONENTS ${WANTED})

# Each program calls into its component's library, so it links only if the target brings that.
set(mpi_program "#include <gradsync/backend/mpi.hpp>\nint main() { int is; return MPI_Initialized(&is); }")
set(gloo_program "#include <gradsync/backend/gloo.hpp>\nint main() { return gradsync::backend::Gloo(0, 1, \".\").rank(); }")
set(cuda_program "#include <cuda_runtime.h>\nint main() { return !cudaGetErrorName(cudaSuccess); }")
set(nccl_program "#include <nccl.h>\nint main() { int version; return ncclGetVersion(&version); }")
foreach(name IN LISTS NEEDED WANTED)
  message(STATUS "${name} found: ${gradsync_${name}_FOUND}")
  if(gradsync_${name}_FOUND)
    file(WRITE ${PROJECT_BINARY_DIR}/${name}.cpp "${${name}_program}")
    add_executable(uses_${name} ${PROJECT_BINARY_DIR}/${name}.cpp)
    target_link_libraries(uses_${name} PRIVATE gradsync::${name})
  endif()
endforeach()
