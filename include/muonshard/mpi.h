/* For trainers that use MPI themselves. libmuonshard links no MPI, so communicators cross into it
 * as Fortran handles. */
#ifndef MUONSHARD_MPI_H
#define MUONSHARD_MPI_H

#include <mpi.h>
#include <muonshard/muonshard.h>

#ifdef __cplusplus
extern "C" {
#endif

MUON_API muon_status muon_world_create_fortran(int64_t communicator,
                                               const muon_world_options *options,
                                               muon_world **world);
MUON_API muon_status muon_world_trainers_fortran(const muon_world *world, int64_t *communicator);

/* Collective over `communicator`, which is duplicated. Beside `muonshard serve` ranks it must be
 * MPI_COMM_WORLD, and this must be the first collective call on it. */
static inline muon_status muon_world_create_mpi(MPI_Comm communicator,
                                                const muon_world_options *options,
                                                muon_world **world) {
  return muon_world_create_fortran(MPI_Comm_c2f(communicator), options, world);
}

/* The trainers alone, to use in place of MPI_COMM_WORLD. The world owns it. */
static inline muon_status muon_world_trainers_mpi(const muon_world *world, MPI_Comm *trainers) {
  int64_t handle = 0;
  const muon_status status = muon_world_trainers_fortran(world, &handle);
  *trainers = status == MUON_OK ? MPI_Comm_f2c((MPI_Fint)handle) : MPI_COMM_NULL;
  return status;
}

#ifdef __cplusplus
}
#endif

#endif
