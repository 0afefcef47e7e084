/* See beside.h. */
#include "cli/beside.h"

#include "cli/node_ranks.h"

#include <errno.h>
#include <omp.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* For the thread that launches kernels, autograd's, NCCL's and a data loader. */
enum { USUAL_TRAINER_CORES = 4 };

static int by_place(const void *left, const void *right) {
  const muon_processor *a = left, *b = right;
  if (a->package != b->package) return MUON_COMPARE(a->package, b->package);
  return a->core != b->core ? MUON_COMPARE(a->core, b->core) : MUON_COMPARE(a->number, b->number);
}

muon_status muon_processors_share(muon_processor *processors, int32_t *count, int32_t trainers,
                                  int32_t trainer_cores, int32_t index) {
  qsort(processors, (size_t)*count, sizeof *processors, by_place);
  int64_t cores = 0;
  for (int32_t i = 0; i < *count; i++)
    cores += i == 0 || processors[i].core != processors[i - 1].core;
  const int64_t least = muon_max(trainer_cores, 1);
  /* A small virtual machine has too few cores, but may have enough hardware threads. */
  const bool by_thread = cores <= trainers * least;
  if (by_thread) cores = *count;
  MUON_REQUIRE(cores > trainers * least,
               "this rank may use %d processors, which leaves none for a service beside %d "
               "trainers with %ld each; allocate whole nodes, have the launcher bind no rank, or "
               "lower --trainer-cores",
               *count, trainers, least);
  const int64_t each = trainer_cores > 0
                           ? trainer_cores
                           : muon_max(1, muon_min(USUAL_TRAINER_CORES, cores / trainers / 2));
  int32_t kept = 0, last = -1;
  for (int64_t i = 0, core = -1, run = 0; i < *count; i++) {
    const bool first_thread = by_thread || processors[i].core != last;
    last = processors[i].core;
    core += first_thread;
    run += core == (run + 1) * cores / trainers;
    const bool spare = core - run * cores / trainers >= each;
    if (spare ? index == trainers && first_thread : index == run)
      processors[kept++] = processors[i];
  }
  *count = kept;
  return MUON_OK;
}

/* The first number in one of the kernel's files on a processor. Some sandboxes have no such file.
 */
static int32_t topology(int32_t processor, const char *name, int32_t otherwise) {
  char text[128];
  snprintf(text, sizeof text, "/sys/devices/system/cpu/cpu%d/topology/%s", processor, name);
  FILE *file = fopen(text, "re");
  if (!file) return otherwise;
  const bool read = fgets(text, sizeof text, file);
  fclose(file);
  return read ? (int32_t)strtol(text, NULL, 10) : otherwise;
}

static muon_status bind_rank(int32_t trainers, int32_t trainer_cores, int32_t index,
                             int32_t *count) {
  static muon_processor processors[CPU_SETSIZE];
  cpu_set_t set;
  MUON_CHECK(sched_getaffinity(0, sizeof set, &set) == 0, MUON_ERROR_DEVICE,
             "cannot list this rank's processors: %s", strerror(errno));
  *count = 0;
  for (int32_t p = 0; p < CPU_SETSIZE; p++) {
    if (!CPU_ISSET(p, &set)) continue;
    processors[(*count)++] = (muon_processor){p, topology(p, "physical_package_id", 0),
                                              topology(p, "thread_siblings_list", p)};
  }
  MUON_TRY(muon_processors_share(processors, count, trainers, trainer_cores, index));
  CPU_ZERO(&set);
  for (int32_t i = 0; i < *count; i++) CPU_SET(processors[i].number, &set);
  MUON_CHECK(sched_setaffinity(0, sizeof set, &set) == 0, MUON_ERROR_DEVICE,
             "cannot bind this rank to its processors: %s", strerror(errno));
  return MUON_OK;
}

muon_status muon_beside(char **trainer, int32_t trainer_cores, int32_t *cores) {
  const muon_node_ranks node = muon_node_ranks_find();
  MUON_REQUIRE(node.count >= 0 || !getenv("PRTE_LAUNCHED"),
               "--beside cannot learn this node's ranks from mpirun; unset PMIX_MCA_pmdl");
  MUON_REQUIRE(node.index >= 0 && node.index < node.count && node.count > 1,
               "--beside needs Open MPI's mpirun or srun to start at least two ranks on each node");
  /* OpenMP has then bound this process to one core already, before main(). */
  MUON_REQUIRE(omp_get_proc_bind() == omp_proc_bind_false,
               "--beside divides the node's cores itself; unset OMP_PROC_BIND, OMP_PLACES and "
               "GOMP_CPU_AFFINITY, or "
               "set them for the trainer alone, as in: env OMP_PROC_BIND=true TRAINER");
  MUON_TRY(bind_rank(node.count - 1, trainer_cores, node.index, cores));
  if (node.index == node.count - 1) return MUON_OK;
  setenv("MUONSHARD_SERVICES", "1", true); /* a trainer that does not look for it is stopped */
  execvp(trainer[0], trainer);
  return MUON_FAIL(MUON_ERROR_FILE, "cannot run %s: %s", trainer[0], strerror(errno));
}
