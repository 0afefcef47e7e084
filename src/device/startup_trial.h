/* One case of the start-up test, and the means to run it on two devices and compare the results.
 *
 * A case is a function that is called once for the CPU and then for the GPU. It asks for its
 * stacks, says which of them are outputs, calls muon_trial_start() and queues its operation. All
 * stacks lie in one block of memory, whose layout and contents are the same on both devices. Every
 * byte that is not part of an output must come out the same too: inputs, padding and flags. */
#ifndef MUON_STARTUP_TRIAL_H
#define MUON_STARTUP_TRIAL_H

#include "device/algebra.h"

typedef struct muon_trial muon_trial;

typedef struct muon_case {
  const char *name; /* for the user, if it fails */
  muon_status (*run)(muon_trial *trial, const struct muon_case *self);
  int64_t rows;
  int64_t cols;
  int64_t depth;   /* of a product's sums */
  muon_dtype from; /* the inputs' type */
  muon_dtype to;   /* the output's */
  /* Of its stacks, only `transposed` is read, and the type of a term. */
  muon_product product;
  bool in_place;  /* the first term is the output itself */
  bool owed;      /* the work has a muon_work.owed */
  bool small;     /* it takes the narrow tiles of a small product; the others do not */
  bool scattered; /* the jobs' memory is not in their order */
  bool crowded;   /* it has more tiles than the GPU has multiprocessors */
  bool rules;     /* it has MUON_TRIAL_RULES jobs, each with other rules */
} muon_case;

extern const muon_case muon_startup_cases[];
extern const int64_t muon_startup_case_count;

/* What a new stack holds. Values are pseudo-random in [-1, 1], and padding is NaN. */
typedef struct muon_sample {
  muon_dtype type;
  int64_t rows;
  int64_t cols;
  bool transposed;
  muon_fill fill; /* a triangle has zeros outside it */
  float diagonal; /* is added to the diagonal */
  bool coarse;    /* multiples of 2^-7, whose squares add up exactly in any order */
  bool blank;     /* all NaN */
} muon_sample;

typedef struct muon_output {
  muon_stack stack;
  muon_fill fill;
  /* The largest error, as a share of the largest element, beside the rounding to a 16-bit type.
   * With 0 the values must be equal. With INFINITY the stack may hold anything. */
  float tolerance;
  bool binding; /* its values count even for a matrix that has failed */
  bool owes;    /* on each device, it is to be multiplied by that device's muon_work.owed */
} muon_output;

enum { MUON_TRIAL_OUTPUTS = 8, MUON_TRIAL_RULES = 5 };

struct muon_trial {
  muon_work work; /* for the device whose turn it is */
  const muon_algebra *algebra;
  muon_job *jobs; /* those of `work`, for a case to fill in */
  bool on_cpu;

  /* The rest belongs to startup_trial.c. */
  char *memory;   /* the block, on the device whose turn it is */
  char *inputs;   /* host copies of it: before the operation, */
  char *expected; /* after the CPU's, */
  char *result;   /* and after the GPU's */
  int64_t used_bytes;
  muon_output outputs[MUON_TRIAL_OUTPUTS];
  int32_t output_count;
};

/* ---- For a case ---- */

muon_stack muon_trial_stack(muon_trial *trial, muon_sample sample);
/* Changes an element before the start. */
void muon_trial_set(muon_trial *trial, const muon_stack *stack, int64_t matrix, int64_t row,
                    int64_t col, float value);
void muon_trial_expect(muon_trial *trial, muon_output output);
/* Copies the block to the device. */
muon_status muon_trial_start(muon_trial *trial);

/* ---- For the test ---- */

/* Runs a case of `count` matrices on the CPU. muon_trial_end() must follow, whatever it returns. */
muon_status muon_trial_begin(muon_trial *trial, const muon_case *c, int64_t count,
                             muon_device *cpu);
/* Runs it on the GPU. A wrong result is MUON_ERROR_DEVICE. After MUON_ERROR_TIMEOUT the GPU is
 * still busy, and its memory is not released, since that would wait for it. */
muon_status muon_trial_check(muon_trial *trial, const muon_case *c, muon_device *gpu);
void muon_trial_end(muon_trial *trial);

#endif
