add_executable(own_policies main.cpp)
target_link_libraries(own_policies PRIVATE gradsync::compiled)
