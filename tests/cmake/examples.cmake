# The examples and the DLPack adapter. Tests labelled `scripts` build on their own, as a user would,
# so one run of them serves every configuration; those also labelled `pypi` install from PyPI.

set(example_tests ${CMAKE_CURRENT_SOURCE_DIR}/examples)
set(examples ${PROJECT_SOURCE_DIR}/examples)

# example_test(name LABELS ... COMMAND ... [ENVIRONMENT ...])
function(example_test name)
  cmake_parse_arguments(ARG "" "" "LABELS;COMMAND;ENVIRONMENT" ${ARGN})
  add_test(NAME ${name} COMMAND ${ARG_COMMAND})
  list(PREPEND ARG_LABELS examples)
  set_tests_properties(${name} PROPERTIES LABELS "${ARG_LABELS}" ENVIRONMENT "${ARG_ENVIRONMENT}"
                       TIMEOUT 900)
endfunction()

find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h)
if(NOT DLPACK_INCLUDE_DIR)
  gradsync_skip(dlpack "needs dlpack.h (on Debian, libdlpack-dev)")
else()
  gradsync_test(dlpack_tests LABELS examples LIBRARIES gradsync::compiled
                SOURCES adapters/dlpack_test.cpp)
  target_include_directories(dlpack_tests SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
  if(TARGET gradsync_sim)
    target_sources(dlpack_tests PRIVATE adapters/dlpack_cuda_test.cpp)
    target_link_libraries(dlpack_tests PRIVATE gradsync_sim)
  endif()
endif()

if(NOT GRADSYNC_BUILD_EXAMPLES)
  gradsync_skip(examples "needs GRADSYNC_BUILD_EXAMPLES=ON")
  return()
endif()

function(expect_output example pattern)
  example_test(${example} COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:${example}>
               "-DPATTERN=${pattern}" -P ${example_tests}/expect_output.cmake)
endfunction()

expect_output(quickstart "weight: 1.5, head: absent")
expect_output(survive "weights: 1.000, 1.000, 1.000")
expect_output(flat_block "loss 2 at first, and at most 0.000000 at the end")
expect_output(flat_buffer "y = 3.000 x . 2.000, with overlap")
expect_output(processes "^mean: 1.5")
expect_output(replica_threads "are equal after 6720 examples, with a loss of 0.0")
if(TARGET eigen_view)
  expect_output(eigen_view "weight.1, 2. = -6.000")
else()
  gradsync_skip(eigen "needs Eigen 3.4 (on Debian, libeigen3-dev)")
endif()

gradsync_test(train_model_tests LABELS examples LIBRARIES train_model SOURCES examples/model_test.cpp)

find_package(Python3 3.10 QUIET COMPONENTS Interpreter)
if(NOT Python3_FOUND)
  gradsync_skip(trainer "needs Python 3.10")
  return()
endif()

set(trainer_test ${Python3_EXECUTABLE} ${example_tests}/trainer_test.py)
set(programs TRAIN_THREADS=$<TARGET_FILE:train_threads>)
example_test(trainer_input COMMAND ${trainer_test} Input ENVIRONMENT ${programs})

if(TARGET simulated_train)
  example_test(trainer_simulated_nccl LABELS simulated COMMAND ${trainer_test} SimulatedNccl
               ENVIRONMENT ${programs} TRAIN_NCCL=$<TARGET_FILE:simulated_train>)
endif()

if(GRADSYNC_SANITIZE)
  return()  # the rest is long training, or builds on its own
endif()

example_test(trainer_learning COMMAND ${trainer_test} Learning ENVIRONMENT ${programs})
list(APPEND programs TRAIN_PROCESSES=$<TARGET_FILE:train_processes>)
example_test(trainer_processes LABELS forked COMMAND ${trainer_test} Processes ENVIRONMENT ${programs})
if(TARGET train_gloo)
  list(APPEND programs TRAIN_GLOO=$<TARGET_FILE:train_gloo>)
  example_test(trainer_gloo LABELS forked COMMAND ${trainer_test} Gloo ENVIRONMENT ${programs})
endif()
if(TARGET train_mpi)
  add_library(byte_counter MODULE backend/processes/count_sends.cpp)
  target_link_libraries(byte_counter PRIVATE gradsync::mpi gradsync_test_headers)
  list(APPEND programs TRAIN_MPI=$<TARGET_FILE:train_mpi> BYTE_COUNTER=$<TARGET_FILE:byte_counter>)
  example_test(trainer_mpi LABELS mpi COMMAND ${trainer_test} Mpi ENVIRONMENT ${programs})
endif()

example_test(trainer_script LABELS scripts COMMAND ${trainer_test} Script
             ENVIRONMENT ${programs} GRADSYNC_BUILD_DIR=${CMAKE_CURRENT_BINARY_DIR}/run-sh)

option(GRADSYNC_TEST_PYPI "Test the DLPack module, which installs nanobind and NumPy from PyPI" OFF)
if(GRADSYNC_TEST_PYPI)
  example_test(dlpack_module LABELS scripts pypi ENVIRONMENT CXX=${CMAKE_CXX_COMPILER}
               COMMAND ${example_tests}/dlpack_module.sh ${CMAKE_CURRENT_BINARY_DIR}/dlpack-module
                       ${DOCTEST_INCLUDE_DIR} $<TARGET_FILE:gradsync_doctest_main>
                       $<TARGET_FILE:gradsync_doctest>)
else()
  gradsync_skip(dlpack_module "installs from PyPI, so it needs GRADSYNC_TEST_PYPI=ON")
endif()
