/* Runs a batch through its method's entry in the table, and sees that every matrix ends with a
 * sound update. Operations never stop at a fault: they flag the matrix, and it is repaired
 * afterwards.
 *
 * A GPU runs a batch as stacks, and repairs flagged matrices when the batch is finished. The CPU
 * gives each thread one matrix at a time, from momentum to repair, so that it stays in cache. Tiny
 * matrices go many at a time (lanes.h). */
#include "method/frame.h"
#include "method/lanes.h"
#include "method/series.h"

enum { REDONE = 1, DROPPED = 2 };

static muon_dtype fastest_type(const muon_device *device, const muon_recipe *recipe) {
  const muon_algebra *algebra = device->table->algebra;
  return !algebra->fast_half || algebra->fast_half() ? recipe->type : MUON_F32;
}

static muon_footprint measure(const muon_device *device, const muon_recipe *recipe, muon_dtype type,
                              int64_t count) {
  muon_frame frame;
  return muon_frame_place((muon_device *)device, recipe, type, count, NULL, NULL, &frame);
}

/* Prefetches run this far past a buffer's end, and would take the next thread's lines from it. */
#define SLOT_GAP_BYTES (INT64_C(12) << 10)

/* One thread's scratch on the CPU, where a matrix may turn out to need fp32. */
static int64_t slot_bytes(const muon_device *device, const muon_recipe *recipe) {
  return SLOT_GAP_BYTES + muon_max(measure(device, recipe, MUON_F32, 1).scratch_bytes,
                                   measure(device, recipe, recipe->type, 1).scratch_bytes);
}

muon_footprint muon_recipe_footprint(const muon_device *device, const muon_recipe *recipe,
                                     int64_t count) {
  if (!device->table->algebra->spread) return measure(device, recipe, recipe->type, count);
  return (muon_footprint){0, muon_min(count, device->threads) * slot_bytes(device, recipe)};
}

/* Zeroes the last eight rows or columns where X is padded. prepare then fills in the real ones. */
static muon_status zero_padding(const muon_frame *frame, muon_stack stored) {
  if (stored.rows > frame->recipe->rows)
    MUON_TRY(
        muon_combine(frame, muon_block(stored, stored.rows - 8, 0, 8, stored.cols), (muon_sum){0}));
  if (stored.cols > frame->recipe->cols)
    MUON_TRY(muon_combine(frame, muon_columns(stored, stored.cols - 8, 8), (muon_sum){0}));
  return MUON_OK;
}

static muon_status prepare(const muon_frame *frame, bool advance) {
  const muon_stack stored = frame->x.transposed ? muon_transposed(frame->x) : frame->x;
  const muon_stack real = muon_block(stored, 0, 0, frame->recipe->rows, frame->recipe->cols);
  MUON_TRY(zero_padding(frame, stored));
  return muon_frame_algebra(frame)->prepare(&frame->work, &real, MUON_X_NORM, advance);
}

static muon_status zero_update(const muon_frame *frame) {
  const muon_region region = {frame->recipe->rows, frame->recipe->cols,
                              .to = frame->work.jobs->update};
  return frame->work.device->table->blend(frame->work.device, &region, 1);
}

/* Whether X is zeros, because the input was, or was not finite. */
static bool is_empty(int32_t flags) { return flags & (MUON_FLAG_ZERO | MUON_FLAG_BAD_INPUT); }

/* Gives one matrix a sound update, or else zeros. Its flags on the device have been cleared. On a
 * GPU even the same method may do better now, since it avoids the hand-written kernels. */
static muon_status repair(const muon_frame *frame, int32_t flags, int32_t *outcome) {
  const muon_method_entry *method = muon_methods[frame->recipe->method];
  const bool empty = is_empty(flags);
  if (empty && method->restore) MUON_TRY(method->restore(frame));
  if (!empty && (method->falls_back || frame->work.library_only)) {
    MUON_TRY(method->repair(frame, flags));
    MUON_TRY(muon_frame_take_flags(frame, &flags));
  }
  const bool dropped = flags & (MUON_FLAG_BAD_INPUT | MUON_FLAG_BAD_UPDATE);
  *outcome = (*frame->redone ? REDONE : 0) | (dropped ? DROPPED : 0);
  return dropped || empty ? zero_update(frame) : MUON_OK;
}

static muon_status apply_updates(const muon_frame *frame) {
  const muon_recipe *recipe = frame->recipe;
  return muon_frame_algebra(frame)->apply_updates(&frame->work, recipe->rows, recipe->cols);
}

/* How the CPU shares a batch out. */
typedef struct task_list {
  const muon_batch *batch;
  muon_dtype type; /* to try first */
  int64_t slot_bytes;
  int64_t slots;
  int64_t matrices_per_task;
  int64_t lanes_width;
  bool all_scratch; /* every job has a weight */
} task_list;

/* Takes one matrix from momentum to update, unless it leaves flags that call for more. */
static muon_status attempt(const muon_frame *frame, bool advance, int32_t *flags) {
  int32_t later = 0;
  MUON_TRY(prepare(frame, advance));
  MUON_TRY(muon_frame_take_flags(frame, flags));
  if (is_empty(*flags)) return MUON_OK;
  MUON_TRY(muon_methods[frame->recipe->method]->run(frame));
  MUON_TRY(muon_frame_take_flags(frame, &later));
  *flags |= later;
  return MUON_OK;
}

/* If bf16 does not do for a matrix, for any reason, it starts again in fp32. */
static muon_status run_alone(const muon_frame *frame, bool advance, void *scratch,
                             int32_t *outcome) {
  muon_frame single;
  int32_t flags = 0;
  MUON_TRY(attempt(frame, advance, &flags));
  if (!is_empty(flags) && muon_has_failed(flags) && frame->x.type != MUON_F32) {
    muon_frame_place(frame->work.device, frame->recipe, MUON_F32, 1, NULL, scratch, &single);
    single.work.jobs = frame->work.jobs;
    single.redone = frame->redone;
    frame = &single;
    MUON_TRY(attempt(frame, false, &flags));
  }
  *outcome = *frame->redone ? REDONE : 0;
  return is_empty(flags) || muon_has_failed(flags) ? repair(frame, flags, outcome) : MUON_OK;
}

/* Past this size, what is fetched early has left the L2 cache again before it is needed. */
#define MOST_FORESEEN_ELEMENTS (INT64_C(128) << 10)

static void foresee(const muon_frame *frame, muon_view weight, const muon_job *next) {
  const int64_t rows = frame->recipe->rows, cols = frame->recipe->cols;
  const muon_view views[MUON_FORESEEN] = {weight, next->gradient, muon_job_momentum(next, cols)};
  if (rows * cols <= MOST_FORESEEN_ELEMENTS)
    muon_frame_algebra(frame)->foresee(frame->work.device, views, rows, cols);
}

/* Takes matrices [first, end) one by one. */
static muon_status run_each(muon_device *worker, int32_t slot, const task_list *tasks,
                            int64_t first, int64_t end, bool advance) {
  const muon_batch *batch = tasks->batch;
  char *scratch = (char *)batch->scratch + slot * tasks->slot_bytes;
  muon_frame frame;
  muon_frame_place(worker, batch->recipe, tasks->type, 1, NULL, scratch, &frame);
  /* An update that is only scratch goes where the thread's last one was, which is in the cache.
   * The weight then takes the step by the same pass as it would later, and gets the same bits. */
  const muon_view own_update = muon_series_at(batch, slot * batch->count / tasks->slots).job.update;
  muon_series next = muon_series_at(batch, first);
  for (int64_t i = first; i < end; i++) {
    muon_job job = next.job;
    if (i + 1 < end) muon_series_advance(batch, 1, &next);
    if (tasks->all_scratch) job.update = own_update;
    bool redone = false;
    frame.work.jobs = &job;
    frame.redone = &redone;
    foresee(&frame, job.weight, i + 1 < end ? &next.job : &(muon_job){0});
    MUON_TRY(run_alone(&frame, advance, scratch, &batch->flags[i]));
    MUON_TRY(apply_updates(&frame));
  }
  return MUON_OK;
}

static muon_status run_task(muon_device *worker, int32_t slot, int64_t task, void *context) {
  const task_list *tasks = context;
  const muon_batch *batch = tasks->batch;
  const int64_t first = task * tasks->matrices_per_task;
  const int64_t end = muon_min(first + tasks->matrices_per_task, batch->count);
  if (tasks->lanes_width == 0) return run_each(worker, slot, tasks, first, end, true);
  for (int64_t i = first; i < end; i += tasks->lanes_width)
    MUON_TRY(muon_lanes_run(worker, batch, i, muon_min(tasks->lanes_width, end - i)));
  for (int64_t i = first; i < end; i++) {
    if (batch->flags[i]) MUON_TRY(run_each(worker, slot, tasks, i, i + 1, false));
  }
  return MUON_OK;
}

/* What a matrix costs the CPU beyond its arithmetic, in FLOPs that take as long. */
#define FLOPS_PER_MATRIX 2e5
#define FLOPS_PER_LANE 1e3
#define FLOPS_PER_ELEMENT 128
/* A task takes about a millisecond's worth of matrices, if that leaves each thread a few tasks. */
#define FLOPS_PER_TASK 3e8
#define TASKS_PER_THREAD 8

static muon_status spread(muon_device *device, const muon_batch *batch) {
  const muon_recipe *recipe = batch->recipe;
  const int64_t width = muon_lanes_width(device, recipe);
  const double flops = muon_recipe_flops(recipe).total +
                       (width ? FLOPS_PER_LANE : FLOPS_PER_MATRIX) +
                       FLOPS_PER_ELEMENT * (double)(recipe->rows * recipe->cols);
  const int64_t wanted =
      muon_min(1 + (int64_t)(FLOPS_PER_TASK / flops),
               muon_max(batch->count / ((int64_t)TASKS_PER_THREAD * device->threads), 1));
  const int64_t per_task = muon_round_up(wanted, muon_max(width, 1));
  task_list tasks = {batch,
                     fastest_type(device, recipe),
                     slot_bytes(device, recipe),
                     muon_min(batch->count, device->threads),
                     per_task,
                     width,
                     true};
  for (int64_t i = 0; i < batch->count - batch->unlisted; i++)
    tasks.all_scratch &= batch->jobs[i].weight.data != NULL;
  return device->table->algebra->spread(device, muon_ceil_div(batch->count, per_task),
                                        flops * (double)per_task, run_task, &tasks);
}

/* Whether the job takes a plain step, on a weight that cuBLAS can have as a product's output. */
static bool suits_last_product(const muon_job *job, int64_t cols) {
  const muon_view *weight = &job->weight;
  const muon_update_rules *rules = &job->rules;
  return !rules->moments && !rules->cautious && !rules->hyperball && weight->data &&
         weight->col_stride == 1 && weight->row_stride >= cols && weight->row_stride <= INT32_MAX &&
         weight->row_stride % 4 == 0 && (uintptr_t)weight->data % 16 == 0;
}

static muon_frame whole_frame(muon_device *device, const muon_batch *batch) {
  muon_frame frame;
  muon_frame_place(device, batch->recipe, batch->recipe->type, batch->count, batch->kept,
                   batch->scratch, &frame);
  frame.work.jobs = batch->jobs;
  frame.pinned_flags = batch->flags;
  frame.event = batch->event;
  frame.applies = muon_recipe_can_apply(batch->recipe);
  for (int64_t i = 0; i < batch->count; i++)
    frame.applies &= suits_last_product(&batch->jobs[i], batch->recipe->cols);
  return frame;
}

muon_status muon_batch_start(muon_device *device, const muon_batch *batch) {
  if (batch->count == 0) return MUON_OK;
  if (device->table->algebra->spread) return spread(device, batch);
  const muon_frame frame = whole_frame(device, batch);
  MUON_TRY(prepare(&frame, true));
  MUON_TRY(muon_methods[batch->recipe->method]->run(&frame));
  /* muon_deliver() has sent the flags. */
  return frame.applies ? MUON_OK : device->table->event_record(device, frame.event);
}

/* Turns each matrix's flags into its outcome. */
static muon_status repair_flagged(muon_device *device, const muon_batch *batch,
                                  int64_t timeout_ms) {
  MUON_TRY(device->table->event_wait(device, batch->event, timeout_ms));
  const muon_frame frame = whole_frame(device, batch);
  for (int64_t i = 0; i < batch->count; i++) {
    const int32_t flags = batch->flags[i];
    batch->flags[i] = 0;
    MUON_CHECK(!(flags & MUON_FLAG_STALLED), MUON_ERROR_DEVICE,
               "on %s, a kernel waited in vain for its data; MUONSHARD_HOPPER=0 turns the Hopper "
               "kernels off",
               device->name);
    if (!muon_has_failed(flags) &&
        !(is_empty(flags) && muon_methods[batch->recipe->method]->restore))
      continue;
    bool redone = false;
    muon_frame one = muon_frame_select(&frame, i);
    one.redone = &redone;
    one.work.library_only = true;
    one.pinned_flags += i;
    one.timeout_ms = timeout_ms;
    MUON_TRY(device->table->zero(device, one.work.flags, sizeof(int32_t)));
    MUON_TRY(repair(&one, flags, &batch->flags[i]));
    if (!muon_has_failed(flags)) continue;
    /* The batch's last product has only decayed this weight, or has left it alone. */
    muon_job job = *one.work.jobs;
    if (frame.applies) job.decay = 1;
    one.work.jobs = &job;
    MUON_TRY(apply_updates(&one));
  }
  return MUON_OK;
}

muon_status muon_batch_finish(muon_device *device, const muon_batch *batch, int64_t timeout_ms,
                              muon_outcome *outcome) {
  if (batch->count == 0) return MUON_OK;
  if (!device->table->algebra->spread) MUON_TRY(repair_flagged(device, batch, timeout_ms));
  for (int64_t i = 0; i < batch->count; i++) {
    outcome->redone += (batch->flags[i] & REDONE) != 0;
    outcome->dropped += (batch->flags[i] & DROPPED) != 0;
  }
  return MUON_OK;
}
