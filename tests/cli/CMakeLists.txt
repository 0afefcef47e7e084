if(NOT MPI_FOUND)
  return()
endif()

set(suites program)
# The rest test scripts, which a sanitizer has nothing to say about.
if(MUONSHARD_EXAMPLES AND NOT MUONSHARD_SANITIZE)
  list(APPEND suites launchers slurm preemption two_hosts service sweep docs)
endif()
foreach(suite ${suites})
  add_test(NAME cli-${suite} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run ${PROJECT_BINARY_DIR} ${suite})
  # A suite in which one test failed and another was skipped has failed.
  set_tests_properties(cli-${suite} PROPERTIES TIMEOUT 600
                       SKIP_REGULAR_EXPRESSION "\n([0-9]+ passed, )?[0-9]+ skipped in")
endforeach()

muon_add_unit_test(beside beside.c ${PROJECT_SOURCE_DIR}/src/cli/beside.c
                   ${PROJECT_SOURCE_DIR}/src/cli/node_ranks.c)

add_executable(signalled-trainer signalled_trainer.c)
target_link_libraries(signalled-trainer PRIVATE muonshard)
add_test(NAME preemption-agreement COMMAND ${PROJECT_SOURCE_DIR}/launch/local-mpirun
         -n 2 $<TARGET_FILE:signalled-trainer> : -n 1 ${PROJECT_BINARY_DIR}/bin/muonshard serve)
set_tests_properties(preemption-agreement PROPERTIES TIMEOUT 120)
