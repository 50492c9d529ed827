gradsync_test(host_tests NO_REGISTER SOURCES
  property_test.cpp)
add_test(NAME host COMMAND host_tests --test-suite-exclude=faults)
add_test(NAME thread_faults COMMAND host_tests --test-suite=faults)
set_tests_properties(host PROPERTIES LABELS host TIMEOUT 600)
set_tests_properties(thread_faults PROPERTIES LABELS "host;faults" TIMEOUT 600)
