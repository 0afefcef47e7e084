/* Finds a module beside the library, opens it once, and checks its version. See module.h. */
#include "base/module.h"

#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* cmake/modules.cmake defines these for the modules that a build leaves out. */
#ifndef MUON_WHY_NO_CUDA
#define MUON_WHY_NO_CUDA NULL
#endif
#ifndef MUON_WHY_NO_MPI
#define MUON_WHY_NO_MPI NULL
#endif

enum { PATH_BYTES = PATH_MAX + 64 };
/* The major versions of CUDA whose folders are looked for. */
enum { OLDEST_CUDA = 12, NEWEST_CUDA = 19 };

/* What an error tells the user. The NCCL module is built and found with the CUDA module. */
typedef struct advice {
  const char *why_not_built;
  const char *to_build;
  const char *to_load;
} advice;

static const advice cuda_advice = {
    MUON_WHY_NO_CUDA,
    "Install the wheel that launch/wheel makes, or build again with nvcc on PATH and "
    "MUONSHARD_REQUIRE=cuda",
    "It needs the cuBLAS of a CUDA that it was built for, which for the wheel is 12 or 13: install "
    "a PyTorch for that CUDA, or put its toolkit's libraries on LD_LIBRARY_PATH. For another CUDA, "
    "build from source"};

static const advice mpi_advice = {
    MUON_WHY_NO_MPI,
    "Install the wheel that launch/wheel makes, or build again with mpicc on PATH and "
    "MUONSHARD_REQUIRE=mpi. Only mpirun, srun and service ranks need it; torchrun does not",
    "It needs the MPI that it was built for, which for the wheel is Open MPI 4 or 5: install that "
    "or load its module, and put its libraries on LD_LIBRARY_PATH. For another MPI, build from "
    "source"};

const char *muon_last_error(void) { return muon_error_buffer(); }
const char *muon_version(void) { return MUON_VERSION; }

/* The prefix, one level above the library or program that holds this code. */
static const char *own_prefix(char buffer[PATH_MAX]) {
  Dl_info info;
  struct link_map *map = NULL;
  if (!dladdr1(&muon_error_buffer, &info, (void **)&map, RTLD_DL_LINKMAP)) return NULL;
  if (!realpath(map->l_name[0] ? map->l_name : "/proc/self/exe", buffer)) return NULL;
  return dirname(dirname(buffer));
}

/* A `major` of 0 means the folder of a build for one toolkit, and of the MPI module. */
static const char *module_path(const char *prefix, int major, const char *name,
                               char path[PATH_BYTES]) {
  if (major == 0)
    snprintf(path, PATH_BYTES, "%s/lib/muonshard/%s.so", prefix, name);
  else
    snprintf(path, PATH_BYTES, "%s/lib/muonshard/cuda%d/%s.so", prefix, major, name);
  return path;
}

static bool has_cublas(int major) {
  char name[32];
  snprintf(name, sizeof name, "libcublas.so.%d", major);
  void *library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
  if (library) dlclose(library);
  return library != NULL;
}

/* A wheel has a folder of modules for each major version of CUDA. This takes the one whose cuBLAS
 * is in the process already, as PyTorch's is. Next comes MUONSHARD_CUDA_MAJOR, by which the wheel's
 * `muonshard` command names PyTorch's, then the newest that loads, then the newest. The module's
 * cuBLAS stays loaded, so later calls give the same answer. Returns 0 if there is no such folder.
 */
static int choose_cuda(const char *prefix) {
  char path[PATH_BYTES];
  const char *text = getenv("MUONSHARD_CUDA_MAJOR");
  const long named = text ? strtol(text, NULL, 10) : 0;
  int newest = 0;
  bool has_named = false;
  for (int major = OLDEST_CUDA; major <= NEWEST_CUDA; major++) {
    if (access(module_path(prefix, major, "cuda", path), F_OK) != 0) continue;
    if (has_cublas(major)) return major;
    has_named |= major == named;
    newest = major;
  }
  if (has_named) return (int)named;
  for (int major = newest; major >= OLDEST_CUDA; major--)
    if (dlopen(module_path(prefix, major, "cuda", path), RTLD_NOW)) return major;
  return newest;
}

muon_status muon_module_open(const char *name, muon_status failure, const void **table) {
  char buffer[PATH_MAX];
  char path[PATH_BYTES];
  char symbol[64];
  const bool is_mpi = strcmp(name, "mpi") == 0;
  const advice *help = is_mpi ? &mpi_advice : &cuda_advice;
  const char *prefix = own_prefix(buffer);
  MUON_CHECK(prefix, failure, "cannot locate libmuonshard to load its %s module", name);
  module_path(prefix, is_mpi ? 0 : choose_cuda(prefix), name, path);
  snprintf(symbol, sizeof symbol, "muon_module_%s", name);
  if (access(path, F_OK) != 0) {
    MUON_CHECK(!help->why_not_built, failure, "muonshard was built without its %s module: %s. %s",
               name, help->why_not_built, help->to_build);
    return MUON_FAIL(failure, "the %s module was built, but %s is missing; install muonshard again",
                     name, path);
  }

  /* Open MPI's own plug-ins look for libmpi's symbols in the global scope. */
  void *library = dlopen(path, RTLD_NOW | (is_mpi ? RTLD_GLOBAL : RTLD_LOCAL));
  const muon_module *module = library ? dlsym(library, symbol) : NULL;
  MUON_CHECK(module, failure, "cannot load the %s module: %s. %s", name, dlerror(), help->to_load);
  MUON_CHECK(strcmp(module->version, MUON_VERSION) == 0, failure,
             "%s is version %s, but the library is %s; install muonshard again", path,
             module->version, MUON_VERSION);
  *module->error_buffer = muon_error_buffer;
  *table = module;
  return MUON_OK;
}
