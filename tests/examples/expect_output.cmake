# Passes if PROGRAM succeeds and prints PATTERN. CTest's own pattern check ignores the exit status.
execute_process(COMMAND ${PROGRAM} OUTPUT_VARIABLE output COMMAND_ERROR_IS_FATAL ANY)
if(NOT output MATCHES "${PATTERN}")
  message(FATAL_ERROR "expected '${PATTERN}' in: ${output}")
endif()
