# The benchmark's program, as users run it. Nothing here depends on how long a step takes.
find_package(benchmark 1.7 QUIET)
find_package(Python3 3.10 QUIET COMPONENTS Interpreter)
if(NOT (benchmark_FOUND AND Python3_FOUND AND TARGET gradsync::mpi))
  gradsync_skip(benchmarking "needs MPI, Python 3.10 and Google Benchmark (on Debian, libbenchmark-dev)")
  return()
endif()

add_executable(benchmark_program benchmarking/program.cpp)
target_link_libraries(benchmark_program PRIVATE gradsync::compiled gradsync::mpi benchmark::benchmark)
target_compile_options(benchmark_program PRIVATE -O0)  # it takes longer to compile than to run
set(environment GRADSYNC_PROGRAM=$<TARGET_FILE:benchmark_program>)
option(GRADSYNC_TEST_BENCHMARK_NCCL "Run the benchmark on the simulated runtime too" OFF)
if(NOT GRADSYNC_TEST_BENCHMARK_NCCL)
  gradsync_skip(benchmarking_nccl "is slow, so it needs GRADSYNC_TEST_BENCHMARK_NCCL=ON")
elseif(TARGET gradsync_sim)
  target_link_libraries(benchmark_program PRIVATE gradsync_sim)
  target_compile_definitions(benchmark_program PRIVATE GRADSYNC_TEST_NCCL)
  list(APPEND environment GRADSYNC_SIMULATED=1)
endif()

add_test(NAME benchmarking
         COMMAND ${Python3_EXECUTABLE} -B ${CMAKE_CURRENT_SOURCE_DIR}/benchmarking/program_test.py)
set_tests_properties(benchmarking PROPERTIES LABELS "benchmarking;mpi" ENVIRONMENT "${environment}"
                     TIMEOUT 600)
