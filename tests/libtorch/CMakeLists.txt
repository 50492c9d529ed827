# The libtorch example and the adapter's tests. run.sh builds and runs them.
cmake_minimum_required(VERSION 3.21)
project(gradsync_libtorch_tests LANGUAGES CXX)

set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -Werror)
add_subdirectory(../../examples/libtorch example)

add_executable(torch_test torch_test.cpp)
target_link_libraries(torch_test PRIVATE gradsync::gradsync torch_on_cpu)
