# The sharded optimizer on threads. It joins the program of the area `host`. To save time, the
# presets with a sanitizer or libc++ leave it out: add it to their GRADSYNC_TEST_AREAS.
target_sources(host_tests PRIVATE sharded_optimizer_test.cpp)
