/* Loops over OpenMP's threads, which a host framework shares with us. */
#include "device/cpu/cpu.h"

#include <omp.h>
#include <pthread.h>
#include <stdlib.h>

/* Waking a thread takes about as long as this many FLOPs. */
#define FLOPS_PER_THREAD 4e6
/* Threads that share a smaller task lose more by handing its data back and forth than they gain. */
#define LEAST_SHARED_FLOPS 3e8
#define FLOPS_PER_INTERLUDE 1e8 /* a loop of about half a millisecond */

/* The plain modes round to nearest and mask every exception. */
#if defined(__x86_64__)
#include <xmmintrin.h>
enum { PLAIN_MODES = 0x1F80, FLUSH_SUBNORMALS = 0x8040 };
static uint64_t get_modes(void) { return _mm_getcsr(); }
static void set_modes(uint64_t modes) { _mm_setcsr((unsigned)modes); }
#elif defined(__aarch64__)
enum { PLAIN_MODES = 0, FLUSH_SUBNORMALS = 1 << 24 };
static uint64_t get_modes(void) {
  uint64_t modes;
  __asm__ volatile("mrs %0, fpcr" : "=r"(modes));
  return modes;
}
static void set_modes(uint64_t modes) { __asm__ volatile("msr fpcr, %0" : : "r"(modes)); }
#else
#error "The CPU device is written for x86-64 and AArch64"
#endif

/* Each thread starts on its own share of a loop's indices, and then helps with the others'. It thus
 * meets much the same data in one loop after another, and finds it in its own caches. */
typedef struct team {
  const muon_loop *loop;
  muon_cpu *workers;
  int threads;
  muon_status status;
  char *error; /* the calling thread's message */
} team;

static int64_t share_start(const team *shared, int thread) {
  return shared->loop->count * thread / shared->threads;
}

/* Returns the modes that it found. */
static uint64_t enter_modes(bool subnormals) {
  const uint64_t found = get_modes();
  set_modes(PLAIN_MODES | (subnormals ? 0 : FLUSH_SUBNORMALS));
  return found;
}

static muon_status finish_share(const team *shared, int owner, muon_cpu *worker) {
  const muon_loop *loop = shared->loop;
  const int64_t end = share_start(shared, owner + 1);
  int64_t *next = &shared->workers[owner].next_index;
  while (__atomic_load_n(next, __ATOMIC_RELAXED) < end) {
    const int64_t index = __atomic_fetch_add(next, 1, __ATOMIC_RELAXED);
    if (index < end) MUON_TRY(loop->body(worker, index, loop->context));
  }
  return MUON_OK;
}

/* oneDNN must not start threads, since its bits depend on how it cuts a product. The setting
 * belongs to this thread alone. */
static void run_thread(team *shared, int thread) {
  const int threads = omp_get_max_threads();
  if (threads != 1) omp_set_num_threads(1);
  const uint64_t modes = enter_modes(shared->loop->subnormals);
  muon_status status = MUON_OK;
  for (int i = 0; i < shared->threads && status == MUON_OK; i++)
    status = finish_share(shared, (thread + i) % shared->threads, &shared->workers[thread]);
  set_modes(modes);
  if (threads != 1) omp_set_num_threads(threads);
  if (status == MUON_OK) return;
#pragma omp critical(muon_failure)
  {
    shared->status = status;
    memmove(shared->error, muon_error_buffer(), MUON_ERROR_BYTES);
  }
}

/* A loop within a task, whose worker has the modes of muon_cpu_spread() already. A small matrix has
 * several such loops, and setting the modes takes longer than some of them. */
static muon_status run_within_task(muon_cpu *worker, const muon_loop *loop) {
  const uint64_t modes = loop->subnormals ? enter_modes(true) : 0;
  muon_status status = MUON_OK;
  for (int64_t i = 0; i < loop->count && status == MUON_OK; i++)
    status = loop->body(worker, i, loop->context);
  if (loop->subnormals) set_modes(modes);
  return status;
}

muon_status muon_cpu_for(muon_device *device, const muon_loop *loop) {
  muon_cpu *cpu = (muon_cpu *)device;
  /* A peer's transfer would otherwise stand still for as long as a large matrix takes. */
  if (device->kind == MUON_DEVICE_CPU && loop->flops >= FLOPS_PER_INTERLUDE)
    muon_device_interlude(device);
  if (!cpu->workers) return run_within_task(cpu, loop);
  const int64_t useful = muon_min(loop->count, (int64_t)fmin(loop->flops / FLOPS_PER_THREAD, 1e6));
  const int threads = (int)muon_max(muon_min(device->threads, useful), 1);
  team shared = {loop, cpu->workers, threads, .error = muon_error_buffer()};
  for (int i = 0; i < threads; i++) cpu->workers[i].next_index = share_start(&shared, i);
  if (threads == 1) {
    run_thread(&shared, 0);
  } else {
    /* libgomp ends the threads that a smaller team leaves out, so the team is always whole. */
#pragma omp parallel num_threads(device->threads)
    if (omp_get_thread_num() < threads) run_thread(&shared, omp_get_thread_num());
  }
  return shared.status;
}

int64_t muon_cpu_stack_bytes(void) {
  pthread_attr_t attributes;
  size_t bytes = 0;
  pthread_attr_init(&attributes);
  pthread_attr_getstacksize(&attributes, &bytes);
  pthread_attr_destroy(&attributes);
  return (int64_t)bytes;
}

void muon_cpu_start_team(const muon_device *device) {
#pragma omp parallel num_threads(device->threads)
  {
    void *volatile first = malloc(1); /* glibc maps a thread's heap at its first allocation */
    free(first);
  }
}

typedef struct spread_args {
  muon_cpu *cpu;
  muon_task task;
  void *context;
} spread_args;

static muon_status run_task(muon_cpu *worker, int64_t index, void *context) {
  const spread_args *args = context;
  const int32_t slot = (int32_t)(worker - args->cpu->workers);
  if (slot == 0) { /* the calling thread */
    worker->base.interlude = args->cpu->base.interlude;
    worker->base.interlude_context = args->cpu->base.interlude_context;
    muon_device_interlude(&worker->base);
  }
  return args->task(&worker->base, slot, index, args->context);
}

/* A thread is most efficient on a whole matrix. Those that are left over take turns instead, each
 * with every thread on its tiles, if that is likely to keep more threads busy. The power law is a
 * rough count of the tiles that a method's products offer at once. */
muon_status muon_cpu_spread(muon_device *device, int64_t count, double flops, muon_task task,
                            void *context) {
  const int64_t rest = count % device->threads;
  const double shared =
      flops < LEAST_SHARED_FLOPS ? 0 : fmin(0.75 * device->threads, pow(flops / 1e8, 0.4));
  const int64_t whole = shared > (double)rest ? count - rest : count;

  spread_args args = {(muon_cpu *)device, task, context};
  const muon_loop loop = {
      .count = whole, .flops = flops * (double)whole, .body = run_task, .context = &args};
  args.cpu->has_multiplied = true;
  MUON_TRY(muon_cpu_for(device, &loop));
  for (int64_t i = whole; i < count; i++) {
    muon_device_interlude(device);
    /* A task has arithmetic of its own between its loops, which must round as on a worker. */
    const uint64_t modes = enter_modes(false);
    const muon_status status = task(device, 0, i, context);
    set_modes(modes);
    MUON_TRY(status);
  }
  return MUON_OK;
}
