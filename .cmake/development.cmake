# Flags of the project's own tests, examples, benchmarks and C library. Consumers never see them.

set(GRADSYNC_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")
option(GRADSYNC_WARNINGS_AS_ERRORS "Fail on compiler warnings" OFF)

set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
if(GRADSYNC_WARNINGS_AS_ERRORS)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Werror>)
endif()
if(GRADSYNC_SANITIZE)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${GRADSYNC_SANITIZE};-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=${GRADSYNC_SANITIZE})
endif()
