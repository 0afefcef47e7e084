if(NOT MUONSHARD_EXAMPLES)
  return()
endif()

muon_add_unit_test(example-gradients gradients.c)
target_link_libraries(test-example-gradients PRIVATE moe)

muon_add_script_test(example-alone example alone)
if(MPI_FOUND)
  muon_add_script_test(example-service example service)
  muon_add_script_test(example-preemption example preemption)
  # A sanitized library runs only in a sanitized program.
  if(NOT MUONSHARD_SANITIZE)
    muon_add_script_test(package package)
    muon_add_script_test(modules modules)
  endif()
endif()
