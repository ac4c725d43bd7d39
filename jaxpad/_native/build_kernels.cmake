# Builds the kernels as they are installed, because only so can a failure be caught and recorded.
set(destination "${CMAKE_INSTALL_PREFIX}/jaxpad/_native")
execute_process(
  COMMAND "${CMAKE_COMMAND}" --build "${build}" --target kernels --config Release
  RESULT_VARIABLE has_failed OUTPUT_VARIABLE log ERROR_VARIABLE log
  ECHO_OUTPUT_VARIABLE ECHO_ERROR_VARIABLE)
if(has_failed)
  string(REGEX MATCH "[^\n]*(error:|error [A-Z]|undefined|Killed)[^\n]*" first_error "${log}")
  if(NOT first_error)
    set(first_error "${log}")
  endif()
  file(WRITE "${build}/failed_build.txt" "Their build failed: ${first_error}")
  file(INSTALL "${build}/failed_build.txt" DESTINATION "${destination}")
else()
  file(GLOB libraries "${build}/libjaxpad_*.so")
  file(INSTALL ${libraries} DESTINATION "${destination}" USE_SOURCE_PERMISSIONS)
endif()
