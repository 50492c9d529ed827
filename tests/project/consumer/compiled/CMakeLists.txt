cmake_minimum_required(VERSION 3.21)
project(trainer LANGUAGES CXX)

find_package(gradsync REQUIRED)
add_executable(trainer quickstart.cpp)
target_link_libraries(trainer PRIVATE gradsync::compiled)
