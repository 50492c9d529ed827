# find_package(gradsync [COMPONENTS c compiled mpi gloo cuda nccl]) of an installed gradsync.

cmake_policy(VERSION 3.21)
include(CMakeFindDependencyMacro)
find_dependency(Threads)

include(${CMAKE_CURRENT_LIST_DIR}/gradsync-targets.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/gradsync-c-targets.cmake OPTIONAL)
include(${CMAKE_CURRENT_LIST_DIR}/components.cmake)
gradsync_add_components(compiled ${gradsync_FIND_COMPONENTS})

set(gradsync_NOT_FOUND_MESSAGE "")
foreach(gradsync_name IN LISTS gradsync_FIND_COMPONENTS)
  if(TARGET gradsync::${gradsync_name})
    set(gradsync_${gradsync_name}_FOUND TRUE)
  else()
    set(gradsync_${gradsync_name}_FOUND FALSE)
    if(gradsync_FIND_REQUIRED_${gradsync_name})
      set(gradsync_FOUND FALSE)
      string(APPEND gradsync_NOT_FOUND_MESSAGE
             "gradsync::${gradsync_name} needs ${gradsync_${gradsync_name}_MISSING}.\n")
    endif()
  endif()
endforeach()
