# The backends that need no MPI. Their ranks are processes that run_processes forks.

gradsync_test(forked_tests NO_REGISTER LIBRARIES gradsync::compiled SOURCES
  backend/forked/processes_test.cpp backend/forked/run_processes_test.cpp support/heap.cpp)
set_source_files_properties(support/heap.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_options(forked_tests PRIVATE -O0)  # it takes longer to compile than to run
set(suites processes)

if(TARGET gradsync::gloo)
  target_sources(forked_tests PRIVATE backend/forked/gloo_test.cpp
                                      backend/forked/environment_test.cpp)
  target_link_libraries(forked_tests PRIVATE gradsync::gloo)
  list(APPEND suites gloo)
else()
  gradsync_skip(gloo "needs ${gradsync_gloo_MISSING}")
endif()

foreach(suite IN LISTS suites)
  add_test(NAME forked_${suite} COMMAND forked_tests --test-suite=${suite})
  set_tests_properties(forked_${suite} PROPERTIES LABELS "forked;faults" TIMEOUT 400)
endforeach()
