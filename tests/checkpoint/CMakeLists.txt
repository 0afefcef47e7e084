add_library(checkpoint_toy OBJECT toy.c)
target_link_libraries(checkpoint_toy PUBLIC muon_core)
add_library(checkpoint_jobs OBJECT jobs.c team.c ../ranks/threads.c)
target_link_libraries(checkpoint_jobs PUBLIC muon_core PkgConfig::CRITERION)

# A Criterion program whose calls to the functions after WRAP go to its own wrappers.
function(add_checkpoint_test name)
  cmake_parse_arguments(test "" "" WRAP ${ARGN})
  muon_add_unit_test(${name} ${test_UNPARSED_ARGUMENTS})
  target_link_libraries(test-${name} PRIVATE checkpoint_toy checkpoint_jobs pthread)
  list(TRANSFORM test_WRAP PREPEND LINKER:--wrap=)
  target_link_options(test-${name} PRIVATE ${test_WRAP})
endfunction()

add_checkpoint_test(checkpoint resume.c refusal.c arrays.c conversion.c directory.c versions.c)
add_checkpoint_test(checkpoint-disk disk.c WRAP write pread fsync rename mkdir)
add_checkpoint_test(allocations allocations.c WRAP malloc calloc realloc posix_memalign free)

add_executable(toy-trainer trainer.c)
target_link_libraries(toy-trainer PRIVATE checkpoint_toy muon_core)

include(${PROJECT_SOURCE_DIR}/cmake/manual.cmake)
muon_add_manual_program(checkpoint-manual c-api.md Checkpoints)

# tests/fuzz links these by itself. Here they get the same warnings and lint as other code.
file(GLOB fuzzers CONFIGURE_DEPENDS ../fuzz/*.c)
add_library(fuzzers OBJECT ${fuzzers})
target_link_libraries(fuzzers PRIVATE muon_core)

# Adds a test that runs a script of the current folder with the build's bin folder.
function(muon_add_script_test name script)
  add_test(NAME ${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/${script}
                                ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${ARGN}
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300 SKIP_RETURN_CODE 77)
endfunction()

muon_add_script_test(checkpoint-inspect inspect)
if(MPI_FOUND)
  foreach(fault killed-trainer killed-service stopped-first-trainer stopped-trainer stopped-service
                early-exit slow-trainers full-disk)
    muon_add_script_test(fault-${fault} faults ${fault})
  endforeach()
  muon_add_script_test(checkpoint-kills kills 4)
  muon_add_script_test(checkpoint-manual manual)
endif()
