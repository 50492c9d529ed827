gradsync_test(policy_tests LABELS host SOURCES
  buffers_test.cpp manual_test.cpp sparse_test.cpp
  testing/backend_test.cpp testing/precision_test.cpp testing/pure_policies_test.cpp)

if(NOT TARGET own_policies)
  add_subdirectory(${PROJECT_SOURCE_DIR}/examples/policies own_policies)
endif()
add_test(NAME own_policies COMMAND own_policies)
set_tests_properties(own_policies PROPERTIES LABELS host TIMEOUT 300)
