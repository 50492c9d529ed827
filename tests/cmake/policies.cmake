# Companions and conformance suites. They join the program of the area `host`, so that the library
# compiles once for both.
target_sources(host_tests PRIVATE
  buffers_test.cpp checkpoint_test.cpp manual_test.cpp sparse_test.cpp examples/power_sgd_test.cpp
  testing/backend_test.cpp testing/precision_test.cpp testing/pure_policies_test.cpp)

if(TARGET own_policies)
  add_test(NAME own_policies COMMAND own_policies)
  set_tests_properties(own_policies PROPERTIES LABELS host TIMEOUT 300)
endif()

# It links gradsync::compiled, so it also finds a body that the library lacks.
if(NOT GRADSYNC_SANITIZE)
  add_executable(released_program released/program.cpp)
  target_link_libraries(released_program PRIVATE gradsync::compiled)
  add_test(NAME released_program COMMAND released_program)
  set_tests_properties(released_program PROPERTIES LABELS host TIMEOUT 300)
endif()
