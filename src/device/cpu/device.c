/* Memory, and the tables. Work is finished when a call returns, so streams and events are empty. */
#include "device/cpu/cpu.h"

#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>

#define HUGE_PAGE_BYTES (INT64_C(2) << 20)
#define CODE_BYTES (INT64_C(64) << 20)
/* glibc maps this much to place a thread's heap. A thread that got none tries again at each
 * allocation, and may then take the room that the code needs. */
#define HEAP_BYTES (INT64_C(128) << 20)

static muon_status require_room(int64_t bytes) {
  void *room = mmap(NULL, (size_t)bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  MUON_CHECK(room != MAP_FAILED, MUON_ERROR_MEMORY,
             "out of address space: threads and oneDNN's kernels need %ld MiB; raise ulimit -v",
             bytes >> 20);
  munmap(room, (size_t)bytes);
  return MUON_OK;
}

/* Products stride through their operands, which costs many TLB misses on small pages. */
static void *host_allocate(int64_t bytes) {
  const bool huge = bytes >= HUGE_PAGE_BYTES;
  void *memory = NULL;
  if (posix_memalign(&memory, huge ? HUGE_PAGE_BYTES : MUON_ALIGNMENT, (size_t)bytes)) return NULL;
  if (huge) madvise(memory, (size_t)bytes, MADV_HUGEPAGE);
  return memory;
}

/* oneDNN maps memory for the code that it generates at its first products, and crashes if it gets
 * none. libgomp ends the process if a thread gets no stack. So under a limit on the address space,
 * as `ulimit -v` or a batch system sets, the threads are started here and room is checked for. */
static muon_status check_address_space(muon_cpu *cpu) {
  struct rlimit limit;
  if (cpu->has_multiplied || getrlimit(RLIMIT_AS, &limit) || limit.rlim_cur == RLIM_INFINITY) {
    return MUON_OK;
  }
  if (!cpu->has_team) {
    MUON_TRY(require_room(CODE_BYTES + (cpu->base.threads - 1) * muon_cpu_stack_bytes()));
    muon_cpu_start_team(&cpu->base);
    cpu->has_team = true;
  }
  return require_room(cpu->base.threads > 1 ? HEAP_BYTES : CODE_BYTES);
}

static void release(muon_device *device, muon_space space, void *memory) {
  const muon_allocator *allocator = &((muon_cpu *)device)->allocator;
  if (memory && space == MUON_SPACE_DEVICE && allocator->release) {
    allocator->release(allocator->context, memory);
  } else {
    free(memory);
  }
}

static muon_status allocate(muon_device *device, muon_space space, int64_t bytes, void **memory) {
  const muon_allocator *allocator = &((muon_cpu *)device)->allocator;
  const int64_t size = muon_max(bytes, 1);
  *memory = space == MUON_SPACE_DEVICE && allocator->allocate
                ? allocator->allocate(allocator->context, size)
                : host_allocate(size);
  MUON_CHECK(*memory, MUON_ERROR_MEMORY, "out of host memory for %ld bytes", bytes);
  /* All ones is NaN in every type. */
  if (device->kind == MUON_DEVICE_CHECKING) memset(*memory, 0xFF, (size_t)size);
  const muon_status status = check_address_space((muon_cpu *)device);
  if (status == MUON_OK) return status;
  release(device, space, *memory);
  *memory = NULL;
  return status;
}

static muon_status use_stream(muon_device *device, void *stream) {
  device->stream = stream;
  return check_address_space((muon_cpu *)device);
}

static muon_status transfer(muon_device *device, void *to, const void *from, int64_t bytes) {
  (void)device;
  if (bytes > 0) memmove(to, from, (size_t)bytes);
  return MUON_OK;
}

static muon_status zero(muon_device *device, void *memory, int64_t bytes) {
  (void)device;
  if (bytes > 0) memset(memory, 0, (size_t)bytes);
  return MUON_OK;
}

static muon_status event_create(muon_device *device, muon_event **event) {
  *event = (muon_event *)device;
  return MUON_OK;
}

static void event_destroy(muon_device *device, muon_event *event) { (void)device, (void)event; }

static muon_status event_record(muon_device *device, muon_event *event) {
  (void)device, (void)event;
  return MUON_OK;
}

static muon_status event_wait(muon_device *device, muon_event *event, int64_t timeout_ms) {
  (void)device, (void)event, (void)timeout_ms;
  return MUON_OK;
}

static void mark(muon_device *device, const char *name) { (void)device, (void)name; }

static int64_t spare_bytes(const muon_device *device, int64_t count, int64_t side, int64_t length,
                           bool single) {
  (void)device, (void)count, (void)side, (void)length, (void)single;
  return 0;
}

static void foresee(muon_device *worker, const muon_view views[MUON_FORESEEN], int64_t rows,
                    int64_t cols) {
  for (int i = 0; i < MUON_FORESEEN; i++) {
    const muon_view *v = &views[i];
    const bool dense = v->data && (((rows == 1 || v->row_stride == cols) && v->col_stride == 1) ||
                                   (v->row_stride == 1 && v->col_stride == rows));
    const int64_t bytes = dense ? rows * cols * muon_dtype_bytes(v->type) : 0;
    ((muon_cpu *)worker)->foreseen[i] = (muon_lines){v->data, bytes / MUON_LINE_BYTES};
  }
}

static void close_device(muon_device *device) {
  muon_cpu *cpu = (muon_cpu *)device;
  for (int32_t i = 0; cpu->workers && i < device->threads; i++) {
    free(cpu->workers[i].tiles);
    muon_matmuls_destroy(cpu->workers[i].matmuls);
  }
  free(cpu->workers);
  free(cpu);
}

#define SHARED_ALGEBRA                                                                             \
  .leaf = MUON_CPU_LEAF, .spare_bytes = spare_bytes, .prepare = muon_cpu_prepare,                  \
  .product = muon_cpu_product, .combine = muon_cpu_combine,                                        \
  .inverse_cholesky = muon_cpu_inverse_cholesky, .shift = muon_cpu_shift,                          \
  .householder = muon_cpu_householder, .reseed = muon_cpu_reseed, .weigh = muon_cpu_weigh,         \
  .audit = muon_cpu_audit, .apply_updates = muon_cpu_apply_updates

#define SHARED_TABLE                                                                               \
  .close = close_device, .allocate = allocate, .release = release, .use_stream = use_stream,       \
  .transfer = transfer, .zero = zero, .event_create = event_create,                                \
  .event_destroy = event_destroy, .event_record = event_record, .event_wait = event_wait,          \
  .mark = mark, .blend = muon_cpu_blend, .measure = muon_cpu_measure,                              \
  .momentum = muon_cpu_momentum

static const muon_algebra cpu_algebra = {SHARED_ALGEBRA,
                                         .sum_inverses = muon_cpu_sum_inverses,
                                         .summed_side = muon_cpu_summed_side,
#ifdef __x86_64__
                                         .lanes = &muon_cpu_lanes,
#endif
                                         .foresee = foresee,
                                         .fast_half = muon_cpu_has_amx,
                                         .fixed_point_bytes = muon_cpu_fixed_point_bytes,
                                         .spread = muon_cpu_spread};
static const muon_device_table cpu_table = {SHARED_TABLE, .algebra = &cpu_algebra};

/* Without `spread`, the methods batch and defer their fallbacks as they do on a GPU. */
static const muon_algebra checking_algebra = {SHARED_ALGEBRA, .sample = muon_checking_sample,
                                              .correct = muon_checking_correct};
static const muon_device_table checking_table = {SHARED_TABLE, .algebra = &checking_algebra};

static void read_processor_name(char name[static 128]) {
  snprintf(name, 128, "CPU");
  FILE *file = fopen("/proc/cpuinfo", "re");
  if (!file) return;
  char line[256];
  while (fgets(line, sizeof line, file) && sscanf(line, "model name : %127[^\n]", name) != 1) {
  }
  fclose(file);
}

/* Not omp_get_max_threads(), which is whatever the host framework last set. */
static int32_t default_threads(void) {
  const char *text = getenv("OMP_NUM_THREADS");
  const long asked = text ? strtol(text, NULL, 10) : 0;
  return (int32_t)muon_min(asked > 0 ? asked : omp_get_num_procs(), MUON_MAX_THREADS);
}

static muon_status add_workers(muon_cpu *cpu) {
  MUON_NEW(cpu->workers, cpu->base.threads);
  for (int32_t i = 0; i < cpu->base.threads; i++) {
    muon_cpu *worker = &cpu->workers[i];
    worker->base = cpu->base;
    worker->base.threads = 1;
    worker->has_kernels = cpu->has_kernels;
    worker->tiles = host_allocate(MUON_WORKER_BYTES);
    MUON_CHECK(worker->tiles, MUON_ERROR_MEMORY, "out of host memory for the tiles of %d threads",
               cpu->base.threads);
  }
  return MUON_OK;
}

muon_status muon_cpu_open(muon_device_kind kind, const muon_resources *resources,
                          muon_device **device) {
  muon_cpu *cpu = NULL;
  MUON_NEW(cpu, 1);
  cpu->base.table = kind == MUON_DEVICE_CPU ? &cpu_table : &checking_table;
  cpu->base.kind = kind;
  cpu->base.threads = resources->threads ? resources->threads : default_threads();
  cpu->allocator = resources->allocator;
  cpu->has_kernels = kind == MUON_DEVICE_CPU && muon_cpu_has_vnni();
  read_processor_name(cpu->base.name);
  const muon_status status = add_workers(cpu);
  if (status == MUON_OK) {
    *device = &cpu->base;
  } else {
    close_device(&cpu->base);
  }
  return status;
}
