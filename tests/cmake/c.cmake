# The C interface: its functions, the installed library with the C example, and the Python caller.

gradsync_test(c_api_tests LABELS c LIBRARIES gradsync::c_static SOURCES
              c_api/backends_test.cpp c_api/elastic_test.cpp c_api/errors_test.cpp
              c_api/optimizer_test.cpp c_api/step_test.cpp)
target_compile_options(c_api_tests PRIVATE -O0)  # it takes longer to compile than to run

# The library's CUDA file, built by the host compiler against the simulated runtime.
if(TARGET gradsync::nccl AND NOT GRADSYNC_C_NCCL)
  include(${CMAKE_CURRENT_SOURCE_DIR}/sim/sim.cmake)
  configure_file(${PROJECT_BINARY_DIR}/gradsync_c_nccl.cu simulated_c_nccl.cpp COPYONLY)
  target_sources(c_api_tests PRIVATE c_api/nccl_test.cpp ${CMAKE_CURRENT_BINARY_DIR}/simulated_c_nccl.cpp)
  target_link_libraries(c_api_tests PRIVATE gradsync_sim gradsync::compiled)
endif()

if(GRADSYNC_SANITIZE)
  return()  # the rest loads the library into programs that have no sanitizer
endif()

find_package(Python3 3.10 QUIET COMPONENTS Interpreter)
find_package(PkgConfig QUIET)
if(NOT GRADSYNC_BUILD_C OR NOT Python3_FOUND OR NOT PKG_CONFIG_FOUND)
  gradsync_skip(c_package "needs GRADSYNC_BUILD_C=ON, Python 3.10 and pkg-config")
  return()
endif()
add_test(NAME c_package COMMAND ${Python3_EXECUTABLE} -B ${CMAKE_CURRENT_SOURCE_DIR}/project/c_package_test.py)
set(environment CMAKE=${CMAKE_COMMAND} GRADSYNC_BUILD=${PROJECT_BINARY_DIR})
set_tests_properties(c_package PROPERTIES LABELS c ENVIRONMENT "${environment}" TIMEOUT 600)

# Debian's NumPy is for Debian's Python, which need not be the first on the path.
foreach(python ${Python3_EXECUTABLE} /usr/bin/python3)
  execute_process(COMMAND ${python} -c "import numpy" RESULT_VARIABLE lacks_numpy ERROR_QUIET)
  if(NOT lacks_numpy)
    add_test(NAME c_from_python
             COMMAND ${python} ${PROJECT_SOURCE_DIR}/examples/c/train.py $<TARGET_FILE:gradsync_c>)
    set_tests_properties(c_from_python PROPERTIES LABELS c TIMEOUT 120)
    return()
  endif()
endforeach()
gradsync_skip(c_from_python "needs NumPy (on Debian, python3-numpy)")
