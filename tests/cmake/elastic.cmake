# Jobs that lose ranks and take them in: on threads, as processes over Gloo, and on simulated GPUs.
# To save time, the presets with a sanitizer or libc++ leave it out: add it to their
# GRADSYNC_TEST_AREAS.

gradsync_test(elastic_tests NO_REGISTER LIBRARIES gradsync::compiled SOURCES
  elastic/detail/round_test.cpp elastic/detail/vote_test.cpp elastic/detail/wording_test.cpp
  elastic/faults_test.cpp elastic/membership_test.cpp
  elastic/misuse_test.cpp elastic/state_test.cpp)
target_compile_options(elastic_tests PRIVATE -O0)  # it takes longer to compile than to run
add_test(NAME elastic COMMAND elastic_tests --test-suite-exclude=processes,simulated)
set_tests_properties(elastic PROPERTIES LABELS "host;faults" TIMEOUT 600)

if("forked" IN_LIST GRADSYNC_TEST_AREAS AND TARGET gradsync::gloo)
  target_sources(elastic_tests PRIVATE elastic/gloo_test.cpp)
  target_link_libraries(elastic_tests PRIVATE gradsync::gloo)
  add_test(NAME elastic_gloo COMMAND elastic_tests --test-suite=processes)
  set_tests_properties(elastic_gloo PROPERTIES LABELS "forked;faults" TIMEOUT 400)
endif()

# The areas `c` and `cuda` build the simulated runtime anyway.
if(TARGET gradsync::nccl AND ("c" IN_LIST GRADSYNC_TEST_AREAS OR "cuda" IN_LIST GRADSYNC_TEST_AREAS))
  include(${CMAKE_CURRENT_SOURCE_DIR}/sim/sim.cmake)
  target_sources(elastic_tests PRIVATE elastic/nccl_test.cpp)
  target_link_libraries(elastic_tests PRIVATE gradsync_sim)
  add_test(NAME elastic_simulated COMMAND elastic_tests --test-suite=simulated)
  set_tests_properties(elastic_simulated PROPERTIES LABELS "simulated;faults" TIMEOUT 400)
endif()
