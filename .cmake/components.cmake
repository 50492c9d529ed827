# The optional targets gradsync::compiled, gradsync::mpi, gradsync::cuda and gradsync::nccl. The
# source tree and the installed package both make them here, from the dependencies of the machine that uses them.

function(gradsync_component name)
  add_library(gradsync::${name} INTERFACE IMPORTED GLOBAL)
  target_link_libraries(gradsync::${name} INTERFACE gradsync::gradsync ${ARGN})
endfunction()

# CMake does not carry cxx_std_20 over to nvcc, and before 3.25.2 it has no cuda_std_20 for it.
function(gradsync_cuda_component name)
  gradsync_component(${name} CUDA::cudart ${CMAKE_DL_LIBS} ${ARGN})
  target_compile_options(gradsync::${name} INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
endfunction()

# The library's heavy bodies, built once with the user's compiler and flags, and only if it is used.
function(gradsync_compiled_component)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/gradsync_compiled.cpp)
  file(CONFIGURE OUTPUT ${source} CONTENT "#include <gradsync/compiled-inl.hpp>\n")
  add_library(gradsync_compiled STATIC EXCLUDE_FROM_ALL ${source})
  gradsync_component(compiled gradsync_compiled)  # not an alias, which users could not export
  set_target_properties(gradsync_compiled PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_definitions(gradsync_compiled PUBLIC GRADSYNC_COMPILED)
  target_link_libraries(gradsync_compiled PUBLIC gradsync::gradsync)
endfunction()

# Adds each named component whose dependency is found. For the others, gradsync_<name>_MISSING says
# what is missing.
macro(gradsync_add_components)
  foreach(gradsync_name ${ARGN})
    if(TARGET gradsync::${gradsync_name})
      continue()
    elseif(gradsync_name STREQUAL "compiled")
      if(CMAKE_CXX_COMPILER_LOADED)
        gradsync_compiled_component()
      else()
        set(gradsync_compiled_MISSING "the language CXX to be enabled")
      endif()
    elseif(gradsync_name STREQUAL "mpi")
      if(NOT DEFINED MPI_CXX_SKIP_MPICXX)
        set(MPI_CXX_SKIP_MPICXX ON)
      endif()
      find_package(MPI QUIET COMPONENTS CXX)
      if(MPI_CXX_FOUND)
        gradsync_component(mpi MPI::MPI_CXX)
      else()
        set(gradsync_mpi_MISSING "MPI (on Debian, libopenmpi-dev)")
      endif()
    elseif(gradsync_name MATCHES "^(cuda|nccl)$")
      find_package(CUDAToolkit 12.1 QUIET)
      if(NOT CUDAToolkit_FOUND)
        set(gradsync_${gradsync_name}_MISSING "the CUDA Toolkit, 12.1 or later")
      elseif(gradsync_name STREQUAL "cuda")
        gradsync_cuda_component(cuda)
      else()
        find_path(NCCL_INCLUDE_DIR nccl.h
                  HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES include)
        find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2
                     HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${CUDAToolkit_LIBRARY_DIR} PATH_SUFFIXES lib)
        if(NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
          gradsync_cuda_component(nccl ${NCCL_LIBRARY})
          target_include_directories(gradsync::nccl INTERFACE ${NCCL_INCLUDE_DIR})
        else()
          set(gradsync_nccl_MISSING "NCCL (set NCCL_ROOT to its folder)")
        endif()
      endif()
    else()
      set(gradsync_${gradsync_name}_MISSING
          "a component of that name; there are compiled, mpi, cuda and nccl")
    endif()
  endforeach()
endmacro()
