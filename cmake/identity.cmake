# What `muonshard info` says of the build. pip configures anew each time, so it can name the commit;
# in a checkout's own build folder that would go stale.
set(source "a checkout")
if(SKBUILD)
  execute_process(COMMAND git --git-dir=.git describe --always --dirty OUTPUT_VARIABLE commit
                  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  string(STRIP "pip ${commit}" source)
endif()
set_property(SOURCE src/cli/info.c TARGET_DIRECTORY muon_program PROPERTY COMPILE_DEFINITIONS
             "MUON_SOURCE=\"${source}\""
             "MUON_COMPILER=\"${CMAKE_C_COMPILER_ID} ${CMAKE_C_COMPILER_VERSION}, ${CMAKE_BUILD_TYPE}\"")
