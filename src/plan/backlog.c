/* See backlog.h. */
#include "plan/backlog.h"

#include "device/cpu/cpu.h"

#include <stdlib.h>
#include <string.h>

enum { KNOWN_FOOTPRINTS = 4096, SLOT_SLACK_BYTES = 16 << 20 };

struct muon_known_footprint {
  int32_t recipe;
  int32_t threads;
  int64_t count;
  muon_footprint footprint;
};

struct muon_batch_size {
  int64_t round; /* the count is stale unless this is `rounds_opened` */
  int64_t count;
};

/* ---- Memory ---- */

/* A GPU's products need about one fp32 copy of a matrix, and use 64 MiB if there are many. */
static int64_t guess_spare_bytes(const muon_device *device, int64_t count, int64_t side,
                                 int64_t length, bool single) {
  (void)single;
  const int64_t one = device->kind == MUON_DEVICE_CUDA ? 4 * side * length : 0;
  return muon_max(one, muon_min(count * one, 64 << 20));
}

/* A live owner takes the others' devices to be like its own, but for their threads. Anyone else has
 * only a sketch of a device, which is enough to size a batch. */
static muon_footprint measure(const muon_backlog *b, const muon_recipe *recipe, int32_t threads,
                              int64_t count) {
  static const muon_algebra algebras[] = {{MUON_CPU_LEAF, .spare_bytes = guess_spare_bytes},
                                          {MUON_CPU_LEAF, .spare_bytes = guess_spare_bytes,
                                           .fixed_point_bytes = muon_cpu_most_fixed_point_bytes,
                                           .spread = muon_cpu_spread}};
  const muon_device_table table = {.algebra = &algebras[recipe->device == MUON_DEVICE_CPU]};
  const muon_device *own = b->own.device;
  const muon_device sketch = {&table, recipe->device, threads};
  const muon_device *device = own && own->kind == recipe->device ? own : &sketch;
  if (device->kind != MUON_DEVICE_CPU || device->threads == threads)
    return muon_recipe_footprint(device, recipe, count);
  const int64_t per_thread = muon_recipe_footprint(device, recipe, 1).scratch_bytes;
  return (muon_footprint){0, muon_min(count, threads) * per_thread};
}

/* Thousands of owners ask for the same few batches. */
static muon_footprint footprint(muon_backlog *b, const muon_queued *matrix, int64_t count) {
  if (count == 0) return (muon_footprint){0};
  const int32_t recipe = matrix->recipe, threads = b->problem->args.members[matrix->owner].threads;
  struct muon_known_footprint *known = &b->footprints[(recipe * 257LL + count) % KNOWN_FOOTPRINTS];
  if (known->recipe != recipe || known->threads != threads || known->count != count) {
    *known = (struct muon_known_footprint){
        recipe, threads, count,
        measure(b, &b->problem->args.layout->recipes[recipe], threads, count)};
  }
  return known->footprint;
}

static muon_round_memory larger(muon_round_memory a, muon_round_memory b) {
  return (muon_round_memory){muon_max(a.kept_bytes, b.kept_bytes),
                             muon_max(a.sum_bytes, b.sum_bytes),
                             muon_max(a.scratch_bytes, b.scratch_bytes)};
}

static int64_t total_bytes(muon_round_memory memory) {
  return 2 * memory.kept_bytes + memory.sum_bytes + memory.scratch_bytes;
}

/* A round's memory once `matrix` joins the `peers` of its recipe that are in it. */
static muon_round_memory with_matrix(muon_backlog *b, muon_round_memory memory,
                                     const muon_queued *matrix, int64_t peers) {
  const muon_recipe *recipe = &b->problem->args.layout->recipes[matrix->recipe];
  const muon_footprint after = footprint(b, matrix, peers + 1);
  const int64_t elements = recipe->rows * recipe->cols;
  memory.kept_bytes += after.kept_bytes - footprint(b, matrix, peers).kept_bytes;
  if (!b->problem->args.delay) memory.kept_bytes += muon_round_up(2 * elements, MUON_ALIGNMENT);
  if (!b->problem->args.gather_first && !matrix->direct)
    memory.sum_bytes += muon_round_up(4 * elements, MUON_ALIGNMENT);
  memory.scratch_bytes = muon_max(memory.scratch_bytes, after.scratch_bytes);
  return memory;
}

static void divide_cap(muon_backlog *b, int32_t rank, const muon_rank_cost *cost) {
  const muon_problem *problem = b->problem;
  muon_queues *queues = &b->ranks[rank];
  muon_rank_memory *memory = &queues->memory;
  for (const muon_queued *matrix = queues->start[0]; matrix < queues->start[MUON_QUEUES]; matrix++)
    memory->least = larger(memory->least, with_matrix(b, (muon_round_memory){0}, matrix, 0));
  /* Transfers have up to half of the cap on a rank with traffic. */
  const int64_t shares = cost->traffic.bytes[MUON_SCATTER] > 0 || b->own.passive_traffic ? 2 : 1;
  memory->needed_bytes = shares * muon_max(total_bytes(memory->least), 2 * b->own.passive_bytes);
  const int64_t usual = muon_default_cap(
      muon_problem_profile(problem, rank)->device == MUON_DEVICE_CUDA ? MUON_DEVICE_CUDA
                                                                      : MUON_DEVICE_CPU,
      memory->needed_bytes * problem->args.members[rank].threads);
  const int64_t cap =
      muon_max(problem->args.workspace_bytes > 0 ? problem->args.workspace_bytes : usual,
               memory->needed_bytes);
  memory->cap_bytes = memory->budget_bytes = cap;
  const int64_t *bytes = cost->traffic.bytes;
  for (muon_direction d = MUON_GATHER; d <= MUON_SCATTER && shares > 1; d++) {
    /* Each direction has two slots. It gets two to four twelfths of the cap, by its bytes, but
     * little more than its whole step's: the rest pays for padding and for a replica's uneven
     * turns. */
    const int64_t twelfths = 2 * bytes[d] > 3 * bytes[!d]   ? 4
                             : 3 * bytes[d] < 2 * bytes[!d] ? 2
                                                            : 3;
    const int64_t enough =
        b->own.passive_traffic ? cap : bytes[d] + bytes[d] / 8 + SLOT_SLACK_BYTES;
    memory->slot_bytes[d] = muon_min(cap / 24 * twelfths, enough) / MUON_ALIGNMENT * MUON_ALIGNMENT;
    memory->budget_bytes -= 2 * memory->slot_bytes[d];
  }
}

/* ---- The queues ---- */

static muon_queued describe(const muon_backlog *b, int32_t class_id, int32_t owner) {
  const muon_problem *problem = b->problem;
  const muon_matrix_class *each = muon_problem_class(problem, class_id);
  const muon_rank_traffic traffic = muon_owner_traffic(problem, class_id, owner);
  const int64_t classes = problem->class_ids.count, ranks = problem->args.member_count;
  const int64_t first = classes * (ranks - 1 - owner) / (ranks - problem->first_owner);
  return (muon_queued){
      .priority = (float)each->seconds,
      .wire_bytes = (float)traffic.bytes[MUON_GATHER],
      .seconds = each->seconds / muon_problem_rate(problem, owner),
      .batch_seconds = (float)(each->batch_seconds / muon_problem_rate(problem, owner)),
      .wire_seconds = {(float)traffic.seconds[MUON_GATHER], (float)traffic.seconds[MUON_SCATTER]},
      .owner = owner,
      .recipe = each->shape,
      .class_id = class_id,
      .turn = (int32_t)((class_id + first) % classes),
      .direct = traffic.bytes[MUON_GATHER] == 0};
}

static int by_queue_and_priority(const void *left, const void *right) {
  const muon_queued *a = left, *b = right;
  if (a->queue != b->queue) return MUON_COMPARE(a->queue, b->queue);
  if (a->priority != b->priority) return MUON_COMPARE(b->priority, a->priority);
  /* If memory leaves a few for one more wave, they should be those that come from nearest. */
  const int nearer = MUON_COMPARE(muon_queued_wire(b), muon_queued_wire(a));
  if (nearer) return nearer;
  if (a->recipe != b->recipe) return MUON_COMPARE(a->recipe, b->recipe);
  if (a->turn != b->turn) return MUON_COMPARE(a->turn, b->turn);
  return MUON_COMPARE(a->matrix, b->matrix);
}

static void fill_queues(muon_backlog *b, const int32_t *owners) {
  const muon_problem *problem = b->problem;
  const muon_layout *layout = problem->args.layout;
  const muon_route *route = b->own.route;
  double longest = 0, gathered_bytes = 0, exchanged = 0;
  for (int32_t m = 0, unit = 0; m < layout->matrix_count; m++) {
    muon_queued *matrix = b->ranks[owners[m]].start[MUON_QUEUES]++;
    *matrix = describe(b, problem->matrix_classes[m], owners[m]);
    matrix->matrix = m;
    if (b->problem->args.early)
      matrix->priority = (float)layout->entries[layout->matrices[m].parameter].first_piece;
    /* Only the route knows of matrices whose elements do not lie as a method reads them. */
    if (route && owners[m] == route->rank) matrix->direct = route->units[unit++].direct_piece >= 0;
    matrix->queue = matrix->direct && muon_queued_wire(matrix) == 0 ? MUON_LOCAL : MUON_SMALL;
    if (matrix->queue == MUON_SMALL) {
      longest = muon_larger(longest, matrix->seconds);
      gathered_bytes += matrix->wire_bytes;
      exchanged++;
      continue;
    }
    const muon_fixed_work *work = &problem->fixed_work[owners[m]];
    matrix->seconds += (work->advance_seconds + work->apply_seconds) *
                       (double)muon_class_sharding(problem, matrix->class_id)->distinct /
                       (double)muon_max(work->elements, 1);
  }
  for (muon_queued *m = b->matrices;
       !b->problem->args.early && m < b->matrices + layout->matrix_count; m++) {
    if (m->queue == MUON_LOCAL) continue;
    if (problem->args.profile->overlap > 0 && m->wire_bytes * exchanged > gathered_bytes)
      m->queue = MUON_BULKY;
    if (muon_is_large(m->seconds, longest)) m->queue = MUON_LARGE;
  }
}

muon_status muon_backlog_create(const muon_problem *problem, const int32_t *owners,
                                const muon_rank_cost *costs, const muon_own_rank *own,
                                muon_backlog *b) {
  const muon_layout *layout = problem->args.layout;
  *b = (muon_backlog){problem, *own};
  MUON_NEW(b->matrices, layout->matrix_count);
  MUON_NEW(b->ranks, problem->args.member_count);
  MUON_NEW(b->footprints, KNOWN_FOOTPRINTS);
  MUON_NEW(b->batches, layout->recipe_count);
  muon_queued *next = b->matrices;
  for (int32_t rank = 0; rank < problem->args.member_count; next += costs[rank++].matrices)
    b->ranks[rank].start[0] = b->ranks[rank].start[MUON_QUEUES] = next;
  fill_queues(b, owners);
  for (int32_t rank = 0; rank < problem->args.member_count; rank++) {
    muon_queued **start = b->ranks[rank].start;
    qsort(next = start[0], (size_t)costs[rank].matrices, sizeof *next, by_queue_and_priority);
    for (int queue = 1; queue < MUON_QUEUES; queue++) {
      while (next < start[MUON_QUEUES] && next->queue < queue) next++;
      start[queue] = next;
    }
    divide_cap(b, rank, &costs[rank]);
  }
  return MUON_OK;
}

void muon_backlog_destroy(muon_backlog *b) {
  free(b->matrices);
  free(b->ranks);
  free(b->footprints);
  free(b->batches);
}

void muon_backlog_rewind(muon_backlog *b) {
  for (muon_queues *q = b->ranks; q < b->ranks + b->problem->args.member_count; q++) {
    memcpy(q->next, q->start, sizeof q->next);
    q->memory.peak = q->memory.least;
  }
}

/* ---- Rounds ---- */

muon_open_round muon_round_open(muon_backlog *b, int32_t rank) {
  b->rounds_opened++;
  return (muon_open_round){.rank = rank};
}

void muon_round_part(muon_backlog *b, muon_open_round *round) {
  b->rounds_opened++;
  round->memory.kept_bytes = 0;
}

bool muon_round_add(muon_backlog *b, muon_open_round *round, const muon_queued *matrix) {
  muon_rank_memory *memory = &b->ranks[round->rank].memory;
  struct muon_batch_size *batch = &b->batches[matrix->recipe];
  const int64_t peers = batch->round == b->rounds_opened ? batch->count : 0;
  const muon_round_memory grown = with_matrix(b, round->memory, matrix, peers);
  const muon_round_memory peak = larger(memory->peak, grown);
  /* Without sums to limit a round, a slot does. It also holds what this rank sends. */
  const bool slot_full =
      b->problem->args.gather_first && matrix->wire_bytes > 0 &&
      2 * (round->wire_bytes + matrix->wire_bytes) > (double)memory->cap_bytes / 6;
  if (round->matrices > 0 && (slot_full || total_bytes(peak) > memory->budget_bytes)) {
    memory->fills_cap = true;
    return false;
  }
  memory->peak = peak;
  *batch = (struct muon_batch_size){b->rounds_opened, peers + 1};
  round->matrices++;
  round->memory = grown;
  round->wire_bytes += matrix->wire_bytes;
  round->seconds += matrix->seconds + (peers == 0 ? matrix->batch_seconds : 0);
  return true;
}
