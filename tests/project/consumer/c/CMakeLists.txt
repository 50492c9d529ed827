cmake_minimum_required(VERSION 3.21)
project(trainer LANGUAGES C)

find_package(gradsync REQUIRED COMPONENTS c)
add_executable(train train.c model.c)
target_link_libraries(train PRIVATE gradsync::c m)

add_executable(train_static train.c model.c)
target_link_libraries(train_static PRIVATE gradsync::c_static)
