if(NOT MPI_FOUND)
  return()
endif()

set(suites program)
# The rest test scripts, which a sanitizer has nothing to say about.
if(MUONSHARD_EXAMPLES AND NOT MUONSHARD_SANITIZE)
  list(APPEND suites launchers two_hosts sweep docs)
endif()
foreach(suite ${suites})
  add_test(NAME cli-${suite} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run ${PROJECT_BINARY_DIR} ${suite})
  set_tests_properties(cli-${suite} PROPERTIES TIMEOUT 600 SKIP_REGULAR_EXPRESSION "[0-9]+ skipped in")
endforeach()
