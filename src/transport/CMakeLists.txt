target_sources(muon_core PRIVATE staging.c)

if(MPI_C_FOUND)
  muon_add_module(mpi mpi.c)
  target_link_libraries(muon_mpi PRIVATE MPI::MPI_C)
endif()
