if(NOT TARGET muon_cuda)
  return()
endif()

muon_add_unit_test(gpu products.c)
add_executable(bench-products bench_products.c)
target_link_libraries(bench-products PRIVATE muon_core)

pkg_check_modules(LAPACKE IMPORTED_TARGET openblas lapacke)
if(LAPACKE_FOUND AND TARGET muon_nccl AND TARGET MPI::MPI_C)
  add_subdirectory(emulator)
endif()
