# The float64 references use BLAS and LAPACK, which share no code with the library's products.
pkg_check_modules(REFERENCE REQUIRED IMPORTED_TARGET openblas lapacke)
add_library(muon_support STATIC fixture.c matrix.c)
target_link_libraries(muon_support PUBLIC muon_base PkgConfig::CRITERION PkgConfig::REFERENCE)

foreach(suite device method)
  if(TARGET test-${suite})
    target_link_libraries(test-${suite} PRIVATE muon_support)
  endif()
endforeach()
