# The C library: gradsync::c is shared, and gradsync::c_static has the same objects. They are built
# if something links them, and with GRADSYNC_BUILD_C they are always built and are installed.

set(GRADSYNC_C_MPI AUTO CACHE STRING "Give the C library the MPI backend: ON, OFF or AUTO")
set(GRADSYNC_C_GLOO AUTO CACHE STRING "Give the C library the Gloo backend: ON, OFF or AUTO")
option(GRADSYNC_C_NCCL "Give the C library the NCCL backend, which needs nvcc" OFF)

set(c_components "")
set(c_definitions "")
foreach(component mpi gloo nccl)
  string(TOUPPER GRADSYNC_C_${component} setting)
  if(${setting} AND TARGET gradsync::${component})
    list(APPEND c_components gradsync::${component})
    list(APPEND c_definitions ${setting}=1)
  elseif(${setting} AND NOT ${setting} STREQUAL "AUTO")
    message(FATAL_ERROR "${setting} needs ${gradsync_${component}_MISSING}.")
  else()
    list(APPEND c_definitions ${setting}=0)
  endif()
endforeach()

set(c_sources ${PROJECT_BINARY_DIR}/gradsync_c.cpp)
file(CONFIGURE OUTPUT gradsync_c.cpp CONTENT "#include <gradsync/c_api/library-inl.hpp>\n")
file(CONFIGURE OUTPUT gradsync_c_nccl.cu CONTENT [[
#include <gradsync/c_api/nccl.cuh>
std::function<gradsync::backend::Any()> gradsync::detail::c::nccl_maker(
    const gradsync_nccl_options& options) {
  return cuda_nccl_maker(options);
}
gradsync::UpdateRule gradsync::detail::c::gpu_adamw(
    ReducerBase& reducer, const AdamWOptions& options, const AdjustAdamW& adjust) {
  return cuda_adamw(reducer, options, adjust);
}
]])
if(GRADSYNC_C_NCCL)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 80 90)
  endif()
  set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
  enable_language(CUDA)
  list(APPEND c_sources ${PROJECT_BINARY_DIR}/gradsync_c_nccl.cu)
endif()

add_library(gradsync_c_objects OBJECT EXCLUDE_FROM_ALL ${c_sources})
set_target_properties(gradsync_c_objects PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_definitions(gradsync_c_objects PRIVATE ${c_definitions})
target_link_libraries(gradsync_c_objects PRIVATE gradsync_compiled ${c_components})

# What a C compiler must be told to link the static library.
set(c_library_files "")
if(gradsync::mpi IN_LIST c_components)
  list(APPEND c_library_files ${MPI_CXX_LIBRARIES})
endif()
if(gradsync::gloo IN_LIST c_components)
  list(APPEND c_library_files ${GLOO_LIBRARY})
endif()
if(GRADSYNC_C_NCCL)
  list(APPEND c_library_files ${NCCL_LIBRARY} ${CUDA_cudart_LIBRARY})
endif()
set(c_runtime ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
list(FILTER c_runtime INCLUDE REGEX "^(stdc\\+\\+|c\\+\\+|m)$")
list(APPEND c_runtime ${CMAKE_DL_LIBS})
list(TRANSFORM c_runtime PREPEND -l)
set(c_private_libraries ${c_library_files} ${c_runtime} -pthread)

# The C++ inside stays private, so that it cannot clash with another copy in the program.
file(CONFIGURE OUTPUT gradsync_c.map CONTENT "{ global: gradsync_*; local: *; };\n")
set(c_objects $<TARGET_OBJECTS:gradsync_c_objects> $<TARGET_OBJECTS:gradsync_compiled>)
add_library(gradsync_c SHARED ${c_objects})
add_library(gradsync_c_static STATIC ${c_objects})
target_link_libraries(gradsync_c PRIVATE ${c_components} Threads::Threads)
target_link_options(gradsync_c PRIVATE
                    "LINKER:--version-script=${PROJECT_BINARY_DIR}/gradsync_c.map" LINKER:-z,nodelete)
# The ABI only grows, so its number does not follow the release's.
set_target_properties(gradsync_c PROPERTIES SOVERSION 1 VERSION 1.${PROJECT_VERSION}
                      INSTALL_RPATH_USE_LINK_PATH ON)
target_link_libraries(gradsync_c_static INTERFACE ${c_private_libraries})
foreach(name c c_static)
  add_library(gradsync::${name} ALIAS gradsync_${name})
  add_dependencies(gradsync_${name} gradsync_compiled)
  target_include_directories(gradsync_${name} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  set_target_properties(gradsync_${name} PROPERTIES OUTPUT_NAME gradsync EXPORT_NAME ${name}
                        LINKER_LANGUAGE CXX EXCLUDE_FROM_ALL $<NOT:$<BOOL:${GRADSYNC_BUILD_C}>>)
endforeach()

if(NOT GRADSYNC_BUILD_C OR NOT GRADSYNC_INSTALL)
  return()
endif()

install(TARGETS gradsync_c gradsync_c_static EXPORT gradsync_c
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT gradsync_c NAMESPACE gradsync:: FILE gradsync-c-targets.cmake
        DESTINATION ${package_folder})

# Its paths start from its own folder, so the prefix can be moved.
file(RELATIVE_PATH c_include_folder ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(JOIN c_private_libraries " " c_private_flags)
file(CONFIGURE OUTPUT gradsync.pc @ONLY CONTENT [[
libdir=${pcfiledir}/..
includedir=${pcfiledir}/@c_include_folder@

Name: gradsync
Description: @PROJECT_DESCRIPTION@: the C interface
Version: @PROJECT_VERSION@
Cflags: -I${includedir}
Libs: -L${libdir} -lgradsync
Libs.private: @c_private_flags@
]])
install(FILES ${PROJECT_BINARY_DIR}/gradsync.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
