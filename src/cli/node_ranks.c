/* See node_ranks.h. */
#include "cli/node_ranks.h"

#include "base/module.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static const muon_node_ranks unknown = {-1, -1};

static int32_t variable(const char *name) {
  const char *text = getenv(name);
  return text ? (int32_t)strtol(text, NULL, 10) : -1;
}

/* Slurm lists the nodes' tasks as in "9(x2),5". */
static int32_t slurm_tasks_here(void) {
  char *next = getenv("SLURM_STEP_TASKS_PER_NODE");
  for (int64_t node = variable("SLURM_NODEID"); next; next = strchr(next, ',')) {
    const int32_t tasks = (int32_t)strtol(next + (*next == ','), &next, 10);
    node -= strncmp(next, "(x", 2) == 0 ? strtol(next + 2, NULL, 10) : 1;
    if (node < 0) return tasks;
  }
  return -1;
}

/* The little that we need of PMIx's standard ABI, so that a build needs no header of PMIx. */
typedef struct pmix_process {
  char job[256];
  uint32_t rank;
} pmix_process;

typedef struct pmix_value {
  uint16_t type;
  union {
    uint16_t u16;
    uint32_t u32;
    void *aligned;
  };
} pmix_value;

static muon_node_ranks ask_pmix(void) {
  /* This loads the PMIx that belongs to our MPI, wherever that is. */
  const void *mpi = NULL;
  (void)muon_module_open("mpi", MUON_ERROR_TRANSPORT, &mpi);
  void *library = dlopen("libpmix.so.2", RTLD_NOW | RTLD_GLOBAL);
  if (!library) return unknown;
  int (*start)(pmix_process *, void *, size_t);
  int (*get)(const pmix_process *, const char *, const void *, size_t, pmix_value **);
  int (*finish)(const void *, size_t);
  *(void **)&start = dlsym(library, "PMIx_Init");
  *(void **)&get = dlsym(library, "PMIx_Get");
  *(void **)&finish = dlsym(library, "PMIx_Finalize");
  pmix_process process = {0};
  if (!start || !get || !finish || start(&process, NULL, 0) != 0) return unknown;
  muon_node_ranks found = unknown;
  pmix_value *value = NULL;
  if (get(&process, "pmix.lrank", NULL, 0, &value) == 0) found.index = value->u16;
  process.rank = UINT32_MAX - 1; /* PMIX_RANK_WILDCARD, for facts about the job */
  if (get(&process, "pmix.local.size", NULL, 0, &value) == 0) found.count = (int32_t)value->u32;
  finish(NULL, 0);
  return found;
}

/* A child asks, so that PMIx leaves no thread or state in the process that MPI will start in. */
static muon_node_ranks ask_pmix_apart(void) {
  /* PMIx's stores in shared memory may admit a rank only once, and MPI's turn is still to come. The
   * launcher remembers the choice, so it must hold for the trainer too. */
  setenv("PMIX_MCA_gds", "hash", true);
  int ends[2];
  if (pipe(ends) != 0) return unknown;
  muon_node_ranks found = unknown;
  const pid_t child = fork();
  if (child == 0) {
    found = ask_pmix();
    _exit(write(ends[1], &found, sizeof found) != sizeof found);
  }
  close(ends[1]);
  if (read(ends[0], &found, sizeof found) != sizeof found) found = unknown;
  close(ends[0]);
  if (child > 0) waitpid(child, NULL, 0);
  return found;
}

/* Slurm comes last: an mpirun within a job has its variables too, but they describe the daemons. */
muon_node_ranks muon_node_ranks_find(void) {
  if (getenv("OMPI_COMM_WORLD_LOCAL_RANK")) {
    return (muon_node_ranks){variable("OMPI_COMM_WORLD_LOCAL_RANK"),
                             variable("OMPI_COMM_WORLD_LOCAL_SIZE")};
  }
  /* Under PMIX_MCA_pmdl=^ompi, the mpirun of Open MPI 5 sets no OMPI_COMM_WORLD variable. */
  if (getenv("PRTE_LAUNCHED")) return ask_pmix_apart();
  return (muon_node_ranks){variable("SLURM_LOCALID"), slurm_tasks_here()};
}
