# The reducer on thread ranks.
gradsync_test(host_tests NO_REGISTER SOURCES
  bucketing/bucketing_test.cpp core/float16_test.cpp core/trace_test.cpp cost_test.cpp
  device/host/loops_test.cpp detail/plan/forecast_test.cpp faults_test.cpp misuse_test.cpp
  precision/precision_test.cpp property_test.cpp scale_test.cpp step_test.cpp support/heap.cpp
  unused/policies_test.cpp core/concepts_test.cpp core/device_test.cpp adapter_access_test.cpp
  precision/wire_state_test.cpp detail/util/text_test.cpp block_test.cpp collectives_test.cpp
  detail/reducer/head_starts_test.cpp)
set_source_files_properties(support/heap.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# At the preset's -Og, g++ would not vectorise the loops under test.
target_compile_options(host_tests PRIVATE $<$<CONFIG:Release>:-O1>)

add_test(NAME host COMMAND host_tests --test-suite-exclude=faults,scale,sweep)
add_test(NAME thread_faults COMMAND host_tests --test-suite=faults)
set_tests_properties(host PROPERTIES LABELS host TIMEOUT 600)
set_tests_properties(thread_faults PROPERTIES LABELS "host;faults" TIMEOUT 600)

# Under a sanitizer, thread_faults runs every seventh combination of the policies.
if(NOT GRADSYNC_SANITIZE)
  add_test(NAME scale COMMAND host_tests --test-suite=scale)
  add_test(NAME policy_sweep COMMAND host_tests --test-suite=sweep)
  set_tests_properties(scale policy_sweep PROPERTIES LABELS host TIMEOUT 600)
endif()

foreach(isa portable avx2)
  add_test(NAME loops_${isa} COMMAND host_tests --test-suite=loops)
  set_tests_properties(loops_${isa} PROPERTIES LABELS host ENVIRONMENT GRADSYNC_ISA=${isa})
endforeach()
