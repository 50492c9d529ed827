# The project as a whole: its package, headers, layers and manual. These tests build on their own,
# so one run of them serves every configuration.

find_package(Python3 3.10 QUIET COMPONENTS Interpreter)
if(NOT Python3_FOUND)
  gradsync_skip(project "needs Python 3.10")
  return()
endif()

# project_test(name SCRIPT stem [CASE class] [LABELS ...] [ENVIRONMENT ...])
function(project_test name)
  cmake_parse_arguments(ARG "" "SCRIPT;CASE" "LABELS;ENVIRONMENT" ${ARGN})
  add_test(NAME ${name} COMMAND ${Python3_EXECUTABLE} -B
           ${CMAKE_CURRENT_SOURCE_DIR}/project/${ARG_SCRIPT}_test.py ${ARG_CASE})
  list(PREPEND ARG_LABELS project)
  set_tests_properties(${name} PROPERTIES LABELS "${ARG_LABELS}" ENVIRONMENT "${ARG_ENVIRONMENT}"
                       TIMEOUT 1200)
endfunction()

project_test(layers SCRIPT layers)
project_test(docs SCRIPT docs)

set(components "")
foreach(name mpi gloo cuda nccl)
  if(TARGET gradsync::${name})
    list(APPEND components ${name})
  else()
    gradsync_skip(${name}_headers "needs ${gradsync_${name}_MISSING}")
  endif()
endforeach()
set(libraries ${components})
set(paths ${MPI_CXX_INCLUDE_DIRS} ${GLOO_INCLUDE_DIR} ${NCCL_INCLUDE_DIR})
set(hints "")
if(TARGET gradsync::cuda)
  list(TRANSFORM CUDAToolkit_INCLUDE_DIRS APPEND /cccl OUTPUT_VARIABLE cccl)
  list(APPEND paths ${CUDAToolkit_INCLUDE_DIRS} ${cccl})
  set(hints "-DCUDAToolkit_ROOT=${CUDAToolkit_BIN_DIR}/..\n-DNCCL_INCLUDE_DIR=${NCCL_INCLUDE_DIR}")
  string(APPEND hints "\n-DNCCL_LIBRARY=${NCCL_LIBRARY}")
endif()
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h)
if(DLPACK_INCLUDE_DIR)
  list(APPEND libraries dlpack)
  list(APPEND paths ${DLPACK_INCLUDE_DIR})
endif()
list(FILTER paths EXCLUDE REGEX "NOTFOUND$")
list(REMOVE_DUPLICATES paths)
list(REMOVE_ITEM paths ${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES})  # their order must not change
foreach(list components libraries paths)
  list(JOIN ${list} ":" ${list})
endforeach()

project_test(packaging SCRIPT packaging ENVIRONMENT CMAKE=${CMAKE_COMMAND} CXX=${CMAKE_CXX_COMPILER}
             GRADSYNC_COMPONENTS=${components} "GRADSYNC_HINTS=${hints}")

set(GRADSYNC_TEST_HEADERS_ALONE "" CACHE STRING
    "Compile each header alone, which takes minutes, with these of gcc, clang and nvcc")
find_program(GRADSYNC_gcc NAMES g++-12 g++)
find_program(GRADSYNC_clang NAMES clang++-19 clang++)
if(TARGET gradsync::cuda)
  find_program(GRADSYNC_nvcc NAMES nvcc HINTS ${CUDAToolkit_BIN_DIR})
endif()
foreach(compiler gcc clang nvcc)
  if(NOT GRADSYNC_${compiler})
    gradsync_skip(headers_${compiler} "needs ${compiler}")
    continue()
  endif()
  set(environment CXX=${GRADSYNC_${compiler}} GRADSYNC_LIBRARIES=${libraries}
                  GRADSYNC_SYSTEM_INCLUDES=${paths})
  project_test(headers_link_${compiler} SCRIPT headers CASE Together ENVIRONMENT ${environment})
  if(NOT compiler STREQUAL nvcc)
    project_test(refusals_${compiler} SCRIPT refusals ENVIRONMENT ${environment})
  endif()
  if(compiler IN_LIST GRADSYNC_TEST_HEADERS_ALONE)
    project_test(headers_alone_${compiler} SCRIPT headers CASE Alone LABELS slow
                 ENVIRONMENT ${environment})
  else()
    gradsync_skip(headers_alone_${compiler} "is slow, so it needs GRADSYNC_TEST_HEADERS_ALONE=${compiler}")
  endif()
endforeach()
