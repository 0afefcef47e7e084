/* Fails each allocation of a job in turn. The linker sends this program's calls to the wrappers. */
#include "jobs.h"

#include <errno.h>
#include <execinfo.h>
#include <jansson.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

TestSuite(allocations, .init = scratch_create, .fini = scratch_remove);

enum { STACK_DEPTH = 24, MAX_SITES = 4096, MAX_LIVE = 1 << 14 };

/* A site is a whole call stack, so a helper is tried once for each way that leads to it. */
static uint64_t sites[MAX_SITES];
static int site_count;
static int32_t victim_rank;
static bool armed;
static _Thread_local bool in_job, is_victim;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *live[MAX_LIVE];
static int live_count;

static bool fails(void) {
  if (!is_victim || !armed) return false;
  void *stack[STACK_DEPTH];
  const uint64_t site = XXH3_64bits(stack, backtrace(stack, STACK_DEPTH) * sizeof *stack);
  for (int i = 0; i < site_count; i++) {
    if (sites[i] == site) return false;
  }
  sites[site_count++] = site;
  armed = false;
  errno = ENOMEM;
  return true;
}

static void *track(void *old, void *memory) {
  if (!in_job) return memory;
  pthread_mutex_lock(&lock);
  int i = old ? live_count - 1 : -1;
  while (i >= 0 && live[i] != old) i--;
  if (i >= 0) live[i] = live[--live_count];
  if (memory && live_count < MAX_LIVE) live[live_count++] = memory;
  pthread_mutex_unlock(&lock);
  return memory;
}

void *__real_malloc(size_t bytes);
void *__real_calloc(size_t count, size_t bytes);
void *__real_realloc(void *old, size_t bytes);
int __real_posix_memalign(void **memory, size_t alignment, size_t bytes);
void __real_free(void *memory);

void *__wrap_malloc(size_t bytes) { return fails() ? NULL : track(NULL, __real_malloc(bytes)); }

void *__wrap_calloc(size_t count, size_t bytes) {
  return fails() ? NULL : track(NULL, __real_calloc(count, bytes));
}

void *__wrap_realloc(void *old, size_t bytes) {
  if (fails()) return NULL;
  track(old, NULL);
  return track(NULL, __real_realloc(old, bytes));
}

int __wrap_posix_memalign(void **memory, size_t alignment, size_t bytes) {
  if (fails() || __real_posix_memalign(memory, alignment, bytes) != 0) return ENOMEM;
  track(NULL, *memory);
  return 0;
}

void __wrap_free(void *memory) {
  track(memory, NULL);
  __real_free(memory);
}

/* jansson's lexer drops a character if its buffer cannot grow, and only notices when the next
 * allocation fails as well. So here memory stays short once it has run out. */
static void *allocate_for_json(size_t bytes) {
  static _Thread_local bool ran_out;
  void *memory = ran_out ? NULL : __wrap_malloc(bytes);
  ran_out = !memory;
  if (ran_out) errno = ENOMEM;
  return memory;
}

static void prepare(int32_t rank) {
  in_job = true;
  is_victim = rank == victim_rank;
}

/* A world that broke keeps its buffers for good, so only an agreed error must release all. */
static void check_release(const team *job) {
  cr_expect(job->broke || live_count == 0, "%d blocks leaked after: %s", live_count,
            job->error[victim_rank]);
  while (live_count > 0) __real_free(live[--live_count]);
}

static void fail_each_site(int32_t rank, run work) {
  json_set_alloc_funcs(allocate_for_json, __wrap_free);
  victim_rank = rank;
  char original[PATH_MAX];
  snprintf(original, sizeof original, "%s/original", scratch);
  run_ok((run){2, 0, {MUON_METHOD_GRAM_NS, .delay = true}, .steps = 1, .save = original});
  work.load = original;
  work.steps = 2;
  work.save = saves;
  work.keep = 1;
  const uint64_t expected = run_ok(work);
  do {
    team job = {work.trainers, work.services, run_train, &work, .prepare = prepare};
    armed = true;
    work.digest = 0;
    if (team_run(&job) == MUON_OK) {
      cr_expect(work.digest == expected, "site %d changed the result", site_count);
    } else {
      bool named = false;
      for (int32_t r = 0; r < job.trainers + job.services; r++)
        named |= job.status[r] == MUON_ERROR_MEMORY && strstr(job.error[r], "memory");
      cr_expect(named, "site %d: %s", site_count, muon_last_error());
    }
    check_release(&job);
    muon_checkpoint *newest = NULL;
    ASSERT_OK(muon_checkpoint_open(saves, &newest));
    ASSERT_OK(muon_checkpoint_verify(newest));
    muon_checkpoint_close(newest);
  } while (!armed && site_count < MAX_SITES);
  cr_expect(armed && site_count > 50, "%d sites", site_count);
  cr_expect(run_ok((run){1, 0, work.options, saves, .steps = 2}) == expected);
}

Test(allocations, on_the_first_trainer) { fail_each_site(0, (run){2, .options.delay = true}); }

Test(allocations, on_a_service_rank) {
  fail_each_site(2,
                 (run){2, 1, {MUON_METHOD_STREAMING_POWER, .delay = true}, .change_methods = true});
}

static muon_status step_while_armed(muon_world *world, void *context) {
  toy model;
  MUON_TRY(toy_create(world, context, &model));
  armed = true;
  MUON_TRY(toy_train(&model, 3));
  MUON_CHECK(armed, MUON_ERROR_MEMORY, "a step allocated");
  armed = false;
  return MUON_OK;
}

Test(allocations, steps_make_none) {
  for (toy_options options = {0}; muon_method_name(options.method); options.method++)
    ASSERT_OK(team_run(&(team){1, 0, step_while_armed, &options, .prepare = prepare}));
}
