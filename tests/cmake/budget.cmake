# What a step costs on the simulated runtime, against DDP. See docs/gpu-budget.md.
find_package(Python3 3.10 QUIET COMPONENTS Interpreter)
if(NOT TARGET gradsync::nccl)
  gradsync_skip(simulated "the budget needs the headers of ${gradsync_nccl_MISSING}")
  return()
elseif(NOT Python3_FOUND)
  gradsync_skip(budget "needs Python 3.10")
  return()
endif()
include(${CMAKE_CURRENT_SOURCE_DIR}/sim/sim.cmake)

add_executable(budget_count budget/count.cpp)
target_link_libraries(budget_count PRIVATE gradsync::compiled gradsync_sim ${CMAKE_DL_LIBS})

add_test(NAME budget COMMAND ${Python3_EXECUTABLE} -B -m budget.native_test
         WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(budget PROPERTIES LABELS budget TIMEOUT 600
                     ENVIRONMENT GRADSYNC_BUDGET_COUNT=$<TARGET_FILE:budget_count>)
