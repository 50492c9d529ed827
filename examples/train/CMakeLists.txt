# All but the backend. Each main_* file adds one, so that a build needs only that one's dependency.
add_library(train_common STATIC trainer.cpp job.cpp progress.cpp settings.cpp text.cpp)
set_target_properties(train_common PROPERTIES UNITY_BUILD ON)
target_link_libraries(train_common PUBLIC gradsync::compiled train_model)
target_compile_definitions(train_common PRIVATE TRAIN_DEFAULT_TEXT="${gradsync_SOURCE_DIR}/LICENSE")

# Optimised in every build, since training is most of the time that its tests take.
add_library(train_model STATIC model.cpp adam.cpp)
target_compile_features(train_model PUBLIC cxx_std_20)
target_compile_options(train_model PRIVATE -O3 -fno-math-errno)
target_include_directories(train_model PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})

add_executable(train_threads main_threads.cpp)
target_link_libraries(train_threads PRIVATE train_common)

add_executable(train_processes main_processes.cpp)
target_link_libraries(train_processes PRIVATE train_common)

if(TARGET gradsync::gloo)
  add_executable(train_gloo main_gloo.cpp)
  target_link_libraries(train_gloo PRIVATE train_common gradsync::gloo)
endif()

if(TARGET gradsync::mpi)
  add_executable(train_mpi main_mpi.cpp)
  target_link_libraries(train_mpi PRIVATE train_common gradsync::mpi)
endif()

if(TARGET gradsync::nccl AND CMAKE_CUDA_COMPILER_LOADED)
  add_executable(train_nccl main_nccl.cu)
  target_link_libraries(train_nccl PRIVATE train_common gradsync::nccl)
endif()
