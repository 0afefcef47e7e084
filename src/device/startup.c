/* Runs the start-up test once for each GPU, remembers the outcome, and chooses the kernels. */
#include "device/startup.h"

#include "device/cpu/cpu.h"
#include "device/startup_trial.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { FAILURE_BYTES = 512 };

typedef enum verdict { UNTESTED, PASSED, FAILED } verdict;

/* A GPU on which the plain path has passed. One on which it failed is tested again if reopened. */
typedef struct outcome {
  struct outcome *next;
  int32_t gpu;
  double seconds;
  verdict hopper;
  char hopper_failure[FAILURE_BYTES];
} outcome;

bool muon_startup_may_trust;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static outcome *outcomes; /* the latest first */

static const outcome *outcome_of(int32_t gpu) {
  const outcome *found = outcomes;
  while (found && found->gpu != gpu) found = found->next;
  return found;
}

typedef struct test {
  const muon_cuda_module *cuda;
  muon_device *gpu;
  muon_device *cpu;
  outcome outcome; /* the Hopper kernels count as passed until a case fails */
} test;

/* A wrong result, or a launch that is refused, only rules the Hopper kernels out. An error inside a
 * kernel breaks the process's whole CUDA context, which the plain path then shows. */
static muon_status check_hopper(test *t, muon_trial *trial, const muon_case *c) {
  muon_status status = t->cuda->use_hopper(t->gpu, true);
  if (status == MUON_OK) status = muon_trial_check(trial, c, t->gpu);
  MUON_TRY(t->cuda->use_hopper(t->gpu, false));
  if (status != MUON_ERROR_DEVICE) return status;
  char cause[FAILURE_BYTES / 2];
  snprintf(cause, sizeof cause, "%s", muon_last_error());
  MUON_CHECK(muon_trial_check(trial, c, t->gpu) == MUON_OK, MUON_ERROR_DEVICE,
             "a Hopper kernel left the GPU unusable; start again with MUONSHARD_HOPPER=0: %s",
             cause);
  t->outcome.hopper = FAILED;
  snprintf(t->outcome.hopper_failure, FAILURE_BYTES, "%s: %s", c->name, cause);
  return MUON_OK;
}

static muon_status check_case(test *t, const muon_case *c) {
  /* A crowded case has at least two tiles in each matrix. */
  const int64_t count = (c->rules ? MUON_TRIAL_RULES : 2) +
                        (c->crowded ? t->cuda->traits(t->gpu).multiprocessors / 2 : 0);
  muon_trial trial;
  muon_status status = muon_trial_begin(&trial, c, count, t->cpu);
  if (status == MUON_OK) status = muon_trial_check(&trial, c, t->gpu);
  if (status == MUON_OK && t->outcome.hopper == PASSED) status = check_hopper(t, &trial, c);
  muon_trial_end(&trial);
  MUON_CHECK(status == MUON_OK, status, "GPU %d (%s) failed its start-up test at '%s': %s",
             t->outcome.gpu, t->gpu->name, c->name, muon_last_error());
  return MUON_OK;
}

/* The checking device is the CPU's code, with fp16 as its 16-bit type. */
static muon_status run_test(test *t) {
  const double start = muon_seconds();
  MUON_TRY(muon_cpu_open(MUON_DEVICE_CHECKING, &(muon_resources){.threads = 1}, &t->cpu));
  muon_status status = MUON_OK;
  for (int64_t i = 0; i < muon_startup_case_count && status == MUON_OK; i++)
    status = check_case(t, &muon_startup_cases[i]);
  t->cpu->table->close(t->cpu);
  t->outcome.seconds = muon_seconds() - start;
  return status;
}

/* Tests the GPU, unless that has been done, and clears `hopper` if those kernels failed. */
static muon_status test_once(const muon_cuda_module *cuda, muon_device *device, int32_t gpu,
                             bool *hopper) {
  const outcome *known = outcome_of(gpu);
  if (!known || (*hopper && known->hopper == UNTESTED)) {
    test t = {cuda, device, NULL, {outcomes, gpu, .hopper = *hopper ? PASSED : UNTESTED}};
    MUON_TRY(run_test(&t));
    outcome *kept = NULL;
    MUON_NEW(kept, 1);
    *kept = t.outcome;
    known = outcomes = kept;
    /* The only line that the library prints: no call fails, yet every step will be slower. */
    if (known->hopper == FAILED)
      fprintf(stderr,
              "muonshard: the Hopper kernels failed their start-up test on GPU %d (%s), so cuBLAS "
              "takes their place, which is slower. MUONSHARD_HOPPER=0 leaves them untried. The "
              "failure: %s\n",
              gpu, device->name, known->hopper_failure);
  }
  *hopper &= known->hopper == PASSED;
  return MUON_OK;
}

/* Leaves `on` alone if the variable is unset or empty. */
static muon_status read_switch(const char *name, bool *on) {
  const char *text = getenv(name);
  if (!text || !*text) return MUON_OK;
  MUON_REQUIRE(strcmp(text, "0") == 0 || strcmp(text, "1") == 0, "%s is '%s'; it must be 0 or 1",
               name, text);
  *on = *text == '1';
  return MUON_OK;
}

static muon_status choose_kernels(const muon_cuda_module *cuda, muon_device *device, int32_t gpu) {
  bool tested = true;
  MUON_TRY(read_switch("MUONSHARD_STARTUP_TEST", &tested));
  bool hopper = tested; /* without the test, they must be asked for */
  MUON_TRY(read_switch("MUONSHARD_HOPPER", &hopper));
  hopper &= cuda->traits(device).hopper;
  tested |= hopper && !muon_startup_may_trust;
  if (tested) {
    pthread_mutex_lock(&lock);
    const muon_status status = test_once(cuda, device, gpu, &hopper);
    pthread_mutex_unlock(&lock);
    MUON_TRY(status);
  }
  return cuda->use_hopper(device, hopper);
}

muon_status muon_startup_open(const muon_cuda_module *cuda, const muon_resources *resources,
                              muon_device **device) {
  muon_device *opened = NULL;
  MUON_TRY(cuda->open(resources, &opened));
  const muon_status status = choose_kernels(cuda, opened, resources->gpu);
  if (status == MUON_OK) *device = opened;
  /* Closing waits for the GPU, so one that hangs is left open. */
  if (status != MUON_OK && status != MUON_ERROR_TIMEOUT) opened->table->close(opened);
  return status;
}

void muon_startup_describe(int32_t gpu, char *text, size_t capacity) {
  static const char *const hopper[] = {[UNTESTED] = "on the plain kernels and cuBLAS",
                                       [PASSED] = "with and without the Hopper kernels",
                                       [FAILED] = "on cuBLAS, but the Hopper kernels failed: "};
  pthread_mutex_lock(&lock);
  const outcome *known = outcome_of(gpu);
  pthread_mutex_unlock(&lock);
  if (known)
    snprintf(text, capacity, "%ld cases passed in %.2f s, %s%s", muon_startup_case_count,
             known->seconds, hopper[known->hopper], known->hopper_failure);
  else
    snprintf(text, capacity, "skipped");
}
