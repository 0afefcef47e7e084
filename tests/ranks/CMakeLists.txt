find_package(Threads REQUIRED)

muon_add_unit_test(deadlines deadlines.c threads.c)
target_link_libraries(test-deadlines PRIVATE Threads::Threads)

add_executable(test-ranks main.c rig.c threads.c cases.c errors.c holders.c large.c options.c property.c
                          qk_clip.c replan.c rules.c)
target_link_libraries(test-ranks PRIVATE muon_core Threads::Threads)

set(program $<TARGET_FILE:test-ranks>)
set(suites cases errors holders options property replan qk-clip rules)
foreach(ranks 1 2 3 4)
  muon_add_mpi_test(embedded-${ranks} -n ${ranks} ${program} ${suites})
endforeach()
muon_add_mpi_test(service-1-1 -n 2 ${program} --services 1 ${suites})
muon_add_mpi_test(service-2-2 -n 4 ${program} --services 2 ${suites})
muon_add_mpi_test(staged-fp16 -n 3 ${program} --services 1 --device checking --transport staged
                  --trials 10 ${suites})
muon_add_mpi_test(large -n 2 ${program} large)

add_test(NAME ordered-embedded COMMAND test-ranks --threads 5 ${suites})
add_test(NAME ordered-service COMMAND test-ranks --threads 6 --services 3 ${suites})
add_test(NAME ordered-waves COMMAND test-ranks --threads 4 --device checking waves)
add_test(NAME ordered-waves-service COMMAND test-ranks --threads 4 --services 2 --device checking waves)
add_test(NAME unbuffered-staged COMMAND test-ranks --threads 3 --services 1 --device checking
                                        --transport staged options)
add_test(NAME ordered-deep COMMAND test-ranks --threads 36 --services 2 --trials 3 property)

include(${PROJECT_SOURCE_DIR}/cmake/manual.cmake)
muon_add_manual_program(test-manual c-api.md "A whole program")
add_test(NAME c-manual COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/manual $<TARGET_FILE:test-manual>
                               ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/muonshard
         WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
