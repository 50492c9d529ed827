find_package(benchmark 1.7 REQUIRED)

if(TARGET gradsync::mpi)
  add_executable(host_bench host/main.cpp host/steps.cpp host/policies.cpp host/overlap.cpp
                 host/optimizer.cpp)
  set_target_properties(host_bench PROPERTIES UNITY_BUILD ON)
  target_link_libraries(host_bench PRIVATE gradsync::mpi benchmark::benchmark)
  target_compile_definitions(host_bench PRIVATE
    GRADSYNC_GRADIENT_SETS="${CMAKE_CURRENT_SOURCE_DIR}/gradient_sets")

  # bench/race.sh builds this for each MPI. The target is for editors and clang-tidy.
  add_executable(race EXCLUDE_FROM_ALL race/race.cpp)
  target_link_libraries(race PRIVATE gradsync::compiled gradsync::mpi)

  add_subdirectory(table)
else()
  message(STATUS "The host benchmarks need ${gradsync_mpi_MISSING}")
endif()
