/* Lays out a case's memory, runs the case on a device, and compares the GPU's bytes with the CPU's.
 */
#include "device/startup_trial.h"

#include "device/element.h"

#include <stdlib.h>

enum {
  /* Address space for the block. Only the part that a case uses is ever touched. */
  BLOCK_BYTES = 128 << 20,
  /* The caller's own work may be queued ahead of ours. */
  TIMEOUT_MS = 300000
};

/* Where a host copy of the block holds what the device has at `data`. */
static void *within(const muon_trial *t, char *copy, const void *data) {
  return copy + ((const char *)data - t->memory);
}

/* The next bytes of the block. They start as NaN. */
static void *take(muon_trial *t, int64_t bytes) {
  const int64_t start = t->used_bytes;
  t->used_bytes += muon_round_up(bytes, MUON_ALIGNMENT);
  /* muon_trial_start() reports a block that is too small. */
  if (t->used_bytes > BLOCK_BYTES) return t->memory;
  if (t->on_cpu) memset(t->inputs + start, 0xFF, (size_t)(t->used_bytes - start));
  return t->memory + start;
}

/* The CPU's turn comes first and writes the inputs, which the GPU's turns reuse. */
static bool writes_inputs(const muon_trial *t) { return t->on_cpu && t->used_bytes <= BLOCK_BYTES; }

static float draw(const muon_sample *s, uint64_t key, int64_t row, int64_t col) {
  if (s->fill == MUON_FILL_LOWER ? col > row : s->fill == MUON_FILL_UPPER && col < row) return 0;
  const bool mirrored = s->fill == MUON_FILL_SYMMETRIC && col > row;
  const uint32_t random = muon_random(key, mirrored ? col * s->cols + row : row * s->cols + col);
  const float value = (float)(random & (s->coarse ? 0xFF000000U : 0xFFFFFF00U)) * 0x1p-31F - 1;
  return row == col ? value + s->diagonal : value;
}

muon_stack muon_trial_stack(muon_trial *t, muon_sample s) {
  const int64_t ld = muon_round_up(s.transposed ? s.rows : s.cols, 8) + 8;
  const int64_t stride = ld * ((s.transposed ? s.cols : s.rows) + 1);
  const muon_stack stack = {.data = take(t, t->work.count * stride * muon_dtype_bytes(s.type)),
                            .type = s.type,
                            .transposed = s.transposed,
                            .rows = s.rows,
                            .cols = s.cols,
                            .ld = ld,
                            .stride = stride};
  if (s.blank || !writes_inputs(t)) return stack;
  void *values = within(t, t->inputs, stack.data);
  for (int64_t matrix = 0; matrix < t->work.count; matrix++) {
    const uint64_t key = (uint64_t)matrix << 32 | (uint64_t)t->used_bytes;
    for (int64_t row = 0; row < s.rows; row++)
      for (int64_t col = 0; col < s.cols; col++)
        muon_store(values, s.type, muon_stack_index(&stack, matrix, row, col),
                   draw(&s, key, row, col));
  }
  return stack;
}

void muon_trial_set(muon_trial *t, const muon_stack *stack, int64_t matrix, int64_t row,
                    int64_t col, float value) {
  if (!writes_inputs(t)) return;
  muon_store(within(t, t->inputs, stack->data), stack->type,
             muon_stack_index(stack, matrix, row, col), value);
}

void muon_trial_expect(muon_trial *t, muon_output output) {
  if (t->output_count < MUON_TRIAL_OUTPUTS) t->outputs[t->output_count] = output;
  t->output_count++;
}

muon_status muon_trial_start(muon_trial *t) {
  MUON_CHECK(t->used_bytes <= BLOCK_BYTES && t->output_count <= MUON_TRIAL_OUTPUTS,
             MUON_ERROR_MEMORY, "a case with %ld bytes and %d outputs is too large", t->used_bytes,
             t->output_count);
  return t->work.device->table->transfer(t->work.device, t->memory, t->inputs, t->used_bytes);
}

/* Lays out what every case has, and lets the case do the rest. */
static muon_status run_case(muon_trial *t, const muon_case *c, muon_device *device) {
  const int64_t count = t->work.count;
  t->algebra = device->table->algebra;
  t->used_bytes = 0;
  t->output_count = 0;
  t->work.device = device;
  t->work.flags = take(t, count * (int64_t)sizeof(int32_t));
  if (t->on_cpu) memset(within(t, t->inputs, t->work.flags), 0, (size_t)count * sizeof(int32_t));
  float *owed = take(t, count * (int64_t)sizeof(float));
  for (int64_t i = 0; i < count && t->on_cpu; i++)
    ((float *)within(t, t->inputs, owed))[i] = 0.9F - 0.25F * (float)(i % 3);
  t->work.as_if_large = !c->small;
  t->work.owed = c->owed ? owed : NULL;
  return c->run(t, c);
}

muon_status muon_trial_begin(muon_trial *t, const muon_case *c, int64_t count, muon_device *cpu) {
  *t = (muon_trial){.work.count = count, .on_cpu = true};
  MUON_NEW(t->jobs, count);
  t->work.jobs = t->jobs;
  t->inputs = malloc(BLOCK_BYTES);
  t->expected = t->memory = aligned_alloc(MUON_ALIGNMENT, BLOCK_BYTES);
  MUON_CHECK(t->inputs && t->expected, MUON_ERROR_MEMORY, "out of host memory");
  MUON_TRY(run_case(t, c, cpu));
  t->on_cpu = false;
  MUON_NEW(t->result, t->used_bytes);
  return MUON_OK;
}

void muon_trial_end(muon_trial *t) {
  free(t->jobs);
  free(t->inputs);
  free(t->expected);
  free(t->result);
}

/* ---- The comparison ---- */

static int64_t wanted_cols(const muon_output *o, int64_t row) {
  return o->fill == MUON_FILL_LOWER ? row + 1 : o->stack.cols;
}

static float largest_of(const muon_output *o, const void *values, int64_t matrix) {
  float largest = 0;
  for (int64_t row = 0; row < o->stack.rows; row++) {
    for (int64_t col = 0; col < wanted_cols(o, row); col++) {
      const float size =
          fabsf(muon_load(values, o->stack.type, muon_stack_index(&o->stack, matrix, row, col)));
      largest = size > largest ? size : largest;
    }
  }
  return largest;
}

static muon_status compare_matrix(const muon_trial *t, const muon_output *o, int64_t matrix) {
  const muon_stack *s = &o->stack;
  const void *expected = within(t, t->expected, s->data);
  const void *result = within(t, t->result, s->data);
  const float scale = o->owes ? ((const float *)within(t, t->expected, t->work.owed))[matrix] /
                                    ((const float *)within(t, t->result, t->work.owed))[matrix]
                              : 1;
  const float noise = o->tolerance * scale * largest_of(o, expected, matrix);
  /* Each device may be a whole step of the type away from the exact value. */
  const float step = s->type == MUON_F16 ? 0x1p-10F : s->type == MUON_BF16 ? 0x1p-7F : 0;
  const float rounding = o->tolerance > 0 ? 2 * step : 0;
  for (int64_t row = 0; row < s->rows; row++) {
    for (int64_t col = 0; col < wanted_cols(o, row); col++) {
      const float wanted =
          scale * muon_load(expected, s->type, muon_stack_index(s, matrix, row, col));
      const float got = muon_load(result, s->type, muon_stack_index(s, matrix, row, col));
      MUON_CHECK(fabsf(got - wanted) <= noise + rounding * fabsf(wanted), MUON_ERROR_DEVICE,
                 "matrix %ld has %.7g at (%ld, %ld), where the CPU has %.7g", matrix, got, row, col,
                 wanted);
      if (o->fill != MUON_FILL_SYMMETRIC || col >= row) continue;
      MUON_CHECK(got == muon_load(result, s->type, muon_stack_index(s, matrix, col, row)),
                 MUON_ERROR_DEVICE, "matrix %ld is not symmetric at (%ld, %ld)", matrix, row, col);
    }
  }
  return MUON_OK;
}

/* Replaces the GPU's elements by the CPU's, so that any bytes that still differ are stray writes.
 */
static void accept(const muon_trial *t, const muon_stack *s, int64_t matrix) {
  const int64_t size = muon_dtype_bytes(s->type);
  for (int64_t line = 0; line < (s->transposed ? s->cols : s->rows); line++) {
    const char *start = (char *)s->data + (matrix * s->stride + line * s->ld) * size;
    memcpy(within(t, t->result, start), within(t, t->expected, start),
           (size_t)((s->transposed ? s->rows : s->cols) * size));
  }
}

static muon_status compare(const muon_trial *t) {
  const int32_t *flags = within(t, t->result, t->work.flags);
  const int32_t *expected_flags = within(t, t->expected, t->work.flags);
  for (int64_t matrix = 0; matrix < t->work.count; matrix++) {
    MUON_CHECK(!(flags[matrix] & MUON_FLAG_STALLED), MUON_ERROR_DEVICE,
               "a kernel gave up waiting at a barrier");
    MUON_CHECK(flags[matrix] == expected_flags[matrix], MUON_ERROR_DEVICE,
               "matrix %ld has the flags %#x, where the CPU has %#x", matrix, flags[matrix],
               expected_flags[matrix]);
  }
  for (const muon_output *o = t->outputs; o < t->outputs + t->output_count; o++) {
    for (int64_t matrix = 0; matrix < t->work.count; matrix++) {
      /* A flagged matrix has failed, and its values mean nothing. */
      const bool failed =
          flags[matrix] & (MUON_FLAG_INDEFINITE | MUON_FLAG_BAD_UPDATE) && !o->binding;
      if (!failed && !isinf(o->tolerance)) MUON_TRY(compare_matrix(t, o, matrix));
      accept(t, &o->stack, matrix);
    }
  }
  if (t->work.owed)
    memcpy(within(t, t->result, t->work.owed), within(t, t->expected, t->work.owed),
           (size_t)t->work.count * sizeof(float));
  MUON_CHECK(memcmp(t->result, t->expected, (size_t)t->used_bytes) == 0, MUON_ERROR_DEVICE,
             "memory differs from the CPU's where it must be the same bit for bit");
  return MUON_OK;
}

/* ---- The GPU's turn ---- */

static int64_t spare_bytes_of(const muon_trial *t, const muon_case *c, const muon_device *gpu) {
  const int64_t length = muon_max(muon_max(c->rows, c->cols), c->depth);
  const int64_t least = muon_min(muon_min(c->rows, c->cols), c->depth);
  const int64_t side = c->rows + c->cols + c->depth - length - least;
  return gpu->table->algebra->spare_bytes(gpu, t->work.count, side, length, true);
}

static muon_status wait_for(muon_device *gpu, muon_event *event) {
  MUON_TRY(gpu->table->event_record(gpu, event));
  return gpu->table->event_wait(gpu, event, TIMEOUT_MS);
}

static muon_status run_and_compare(muon_trial *t, const muon_case *c, muon_device *gpu,
                                   muon_event *event) {
  MUON_TRY(run_case(t, c, gpu));
  /* A copy to plain host memory blocks, with no deadline, so the operation must be over first. */
  MUON_TRY(wait_for(gpu, event));
  MUON_TRY(gpu->table->transfer(gpu, t->result, t->memory, t->used_bytes));
  MUON_TRY(wait_for(gpu, event));
  return compare(t);
}

muon_status muon_trial_check(muon_trial *t, const muon_case *c, muon_device *gpu) {
  const muon_device_table *table = gpu->table;
  muon_event *event = NULL;
  t->work.spare_bytes = spare_bytes_of(t, c, gpu);
  MUON_TRY(table->allocate(gpu, MUON_SPACE_DEVICE, t->used_bytes + t->work.spare_bytes,
                           (void **)&t->memory));
  t->work.spare = t->memory + t->used_bytes;
  muon_status status = table->event_create(gpu, &event);
  if (status == MUON_OK) status = run_and_compare(t, c, gpu, event);
  table->event_destroy(gpu, event);
  if (status != MUON_ERROR_TIMEOUT) table->release(gpu, MUON_SPACE_DEVICE, t->memory);
  return status;
}
