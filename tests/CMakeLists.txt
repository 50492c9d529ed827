find_path(DOCTEST_INCLUDE_DIR doctest/doctest.h REQUIRED)

add_library(gradsync_test_headers INTERFACE)
target_include_directories(gradsync_test_headers INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(gradsync_test_headers SYSTEM INTERFACE ${DOCTEST_INCLUDE_DIR})
target_compile_definitions(gradsync_test_headers INTERFACE DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
target_link_libraries(gradsync_test_headers INTERFACE gradsync::gradsync)

add_library(gradsync_doctest STATIC support/doctest.cpp)
add_library(gradsync_doctest_main STATIC support/main.cpp)
target_link_libraries(gradsync_doctest PUBLIC gradsync_test_headers)
target_link_libraries(gradsync_doctest_main PUBLIC gradsync_doctest)

add_library(gradsync_numbers STATIC support/numbers.cpp)
target_compile_options(gradsync_numbers PRIVATE -O2 -fno-sanitize=all)
target_link_libraries(gradsync_numbers PUBLIC gradsync_test_headers)

# gradsync_test(name SOURCES ... [LIBRARIES ...] [LABELS ...] [OWN_MAIN] [NO_REGISTER])
# One doctest program. Its sources form one translation unit, so the library compiles once.
function(gradsync_test name)
  cmake_parse_arguments(ARG "OWN_MAIN;NO_REGISTER" "" "SOURCES;LIBRARIES;LABELS" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_link_libraries(${name} PRIVATE ${ARG_LIBRARIES} gradsync_doctest gradsync_numbers)
  if(GRADSYNC_SANITIZE MATCHES address)  # instrumented, the library takes long to compile
    target_link_libraries(${name} PRIVATE gradsync::compiled)
  endif()
  if(NOT ARG_OWN_MAIN)
    target_link_libraries(${name} PRIVATE gradsync_doctest_main)
  endif()
  if(NOT ARG_NO_REGISTER)
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES LABELS "${ARG_LABELS}" TIMEOUT 600)
  endif()
endfunction()

# Records a suite that cannot be built here. tests/run.sh prints the list.
file(WRITE ${PROJECT_BINARY_DIR}/skipped-suites.txt "")
function(gradsync_skip suite reason)
  file(APPEND ${PROJECT_BINARY_DIR}/skipped-suites.txt "${suite}: ${reason}\n")
endfunction()

set(GRADSYNC_TEST_AREAS
    "host;policies;optimizer;elastic;forked;c;mpi;cuda;budget;cuda_programs;benchmarking;examples;project" CACHE STRING
    "The fragments of tests/cmake to build")
foreach(area IN LISTS GRADSYNC_TEST_AREAS)
  include(cmake/${area}.cmake)
endforeach()
