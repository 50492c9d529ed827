# Link gradsync_sim in place of gradsync::nccl to build CUDA code with the host compiler.
include_guard()
set(sim ${CMAKE_CURRENT_LIST_DIR})
file(GLOB sim_sources CONFIGURE_DEPENDS ${sim}/*.cpp)
list(FILTER sim_sources EXCLUDE REGEX "_test\\.cpp$")
add_library(gradsync_sim STATIC ${sim_sources})
set_target_properties(gradsync_sim PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(gradsync_sim PRIVATE -O1)
target_include_directories(gradsync_sim PUBLIC ${sim}/include ${sim}/..)
target_include_directories(gradsync_sim SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
target_link_libraries(gradsync_sim PUBLIC gradsync::gradsync)

# Thrust runs on its CPP system. CUDA 13 keeps it in a folder of its own.
list(TRANSFORM CUDAToolkit_INCLUDE_DIRS APPEND /cccl OUTPUT_VARIABLE cccl)
target_include_directories(gradsync_sim SYSTEM PUBLIC ${cccl})
target_compile_definitions(gradsync_sim PUBLIC THRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_CPP)
