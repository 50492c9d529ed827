gradsync_test(policy_tests LABELS host SOURCES sparse_test.cpp buffers_test.cpp)
