cmake_minimum_required(VERSION 3.21)
project(trainer LANGUAGES CXX)
enable_testing()

include(FetchContent)
FetchContent_Declare(gradsync GIT_REPOSITORY ${GRADSYNC_URL} GIT_TAG main)
FetchContent_MakeAvailable(gradsync)
add_executable(trainer quickstart.cpp)
target_link_libraries(trainer PRIVATE gradsync::gradsync)
