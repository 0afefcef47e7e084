pkg_check_modules(CRITERION REQUIRED IMPORTED_TARGET criterion)

# Relative to the checkout's root, where tests run, so that a copy of the build works elsewhere.
add_compile_definitions(MUON_TEST_DATA="tests/data")
include_directories(${CMAKE_CURRENT_SOURCE_DIR})

# Adds a Criterion program, bin/test-NAME, that sees the library's internals.
function(muon_add_unit_test name)
  add_executable(test-${name} ${ARGN})
  target_link_libraries(test-${name} PRIVATE muon_core PkgConfig::CRITERION)
  add_test(NAME ${name} COMMAND test-${name} --jobs 1 WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  # Criterion ignores the exit status that a leak gives a test's process.
  set_tests_properties(${name} PROPERTIES TIMEOUT 300 FAIL_REGULAR_EXPRESSION "ERROR: LeakSanitizer")
endfunction()

# Adds a test that runs the given mpirun arguments on this host.
function(muon_add_mpi_test name)
  add_test(NAME ${name} COMMAND ${PROJECT_SOURCE_DIR}/launch/local-mpirun ${ARGN}
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)
endfunction()

# Each folder under unit/ is one program.
file(GLOB suites CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/unit unit/*)
foreach(suite ${suites})
  file(GLOB sources CONFIGURE_DEPENDS unit/${suite}/*.c)
  muon_add_unit_test(${suite} ${sources})
endforeach()
target_sources(test-plan PRIVATE ../src/cli/mesh.c)

# What a processor without AVX-512 runs in place of our own product kernels.
add_test(NAME device-portable COMMAND test-device --filter "cpu/*product*")
add_test(NAME method-portable COMMAND test-method --filter
         "cpu/@(real_momenta|a_faint|degenerate|bits_depend|low_floors|singular_values|a_failed)*")
set_tests_properties(device-portable method-portable PROPERTIES ENVIRONMENT ONEDNN_MAX_CPU_ISA=AVX2
                     WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} TIMEOUT 300)

foreach(part support ranks checkpoint cli launch gpu bench)
  add_subdirectory(${part})
endforeach()
