/* Sorts a model's matrices into classes, and sums each rank's fixed work. Shardings and classes
 * are each found by interning a key, so that equal ones are stored once. */
#include "plan/problem.h"

#include "plan/schedule.h"
#include "plan/schema.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Roughly what a GPU's workspace needs for each element of a round, the transfers' half included.
 */
#define CAP_BYTES_PER_ELEMENT 24

#define ALL_OWNERS 0 /* the first set of ranks */

/* One replica of one shard of a matrix. */
typedef struct replica {
  int32_t node;
  int32_t rank;
  int64_t shard; /* counts only the shards that the matrix meets */
  int64_t elements;
} replica;

/* A sharding as it is looked up. Neither struct has padding. */
typedef struct sharding_key {
  int32_t wire_bytes;
  int16_t averaged;
  int16_t momentum_held;
  replica replicas[];
} sharding_key;

/* Speeds further apart than this are no noise of measuring: some rank needs relief. */
#define LIKE_SPEEDS 1.25

/* A service on the trainers' own hosts works during their pass, when the network is theirs. The
 * cost model cannot price that, so such a service keeps to its node even if loads stay uneven. */
static muon_status find_node_local(muon_problem *problem) {
  const muon_member *members = problem->args.members;
  const int32_t ranks = problem->args.member_count;
  int32_t *roles; /* of each node: a bit for trainers, and one for service ranks */
  MUON_NEW(roles, ranks);
  double slowest = INFINITY, fastest = 0;
  for (const muon_member *member = members; member < members + ranks; member++) {
    roles[member->node] |= 1 << member->service;
    if (member->service) slowest = fmin(slowest, member->speed);
    if (member->service) fastest = fmax(fastest, member->speed);
  }
  problem->node_local = problem->device == MUON_DEVICE_CPU && fastest <= LIKE_SPEEDS * slowest;
  for (int32_t rank = 0; rank < ranks; rank++)
    problem->node_local &= roles[members[rank].node] == 3;
  free(roles);
  return MUON_OK;
}

muon_status muon_problem_create(const muon_assign_args *args, muon_problem *problem) {
  const muon_layout *layout = args->layout;
  *problem = (muon_problem){.args = *args, .device = (muon_device_kind)args->profile->device};
  if (layout->recipe_count > 0) problem->device = layout->recipes->device;
  MUON_NEW(problem->fixed_work, args->member_count);
  MUON_NEW(problem->matrix_classes, layout->matrix_count);

  if (args->members[args->member_count - 1].service) {
    while (!args->members[problem->first_owner].service) problem->first_owner++;
  }
  if (problem->first_owner > 0) MUON_TRY(find_node_local(problem));
  for (int32_t rank = problem->first_owner; rank < args->member_count; rank++)
    MUON_TRY(muon_bytes_append(&problem->candidates, &rank, sizeof rank));
  MUON_TRY(muon_bytes_resize(&problem->overlaps, 0));
  int32_t id;
  return muon_intern_add(&problem->rank_sets, problem->candidates.data, problem->candidates.size,
                         &id);
}

void muon_problem_destroy(muon_problem *problem) {
  const muon_bytes arrays[] = {problem->overlaps,     problem->shardings, problem->classes,
                               problem->sharding_key, problem->order,     problem->candidates};
  for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++) free(arrays[i].data);
  muon_intern_destroy(&problem->sharding_ids);
  muon_intern_destroy(&problem->class_ids);
  muon_intern_destroy(&problem->rank_sets);
  free(problem->fixed_work);

  free(problem->matrix_classes);
  *problem = (muon_problem){0};
}

/* ---- Shardings ---- */

static int by_node_and_shard(const void *left, const void *right) {
  const replica *a = left, *b = right;
  return a->node != b->node ? MUON_COMPARE(a->node, b->node) : MUON_COMPARE(a->shard, b->shard);
}

static int by_rank(const void *left, const void *right) {
  return MUON_COMPARE(((const replica *)left)->rank, ((const replica *)right)->rank);
}

/* `replicas` are those of one node, sorted by shard. */
static muon_status add_overlaps(muon_problem *problem, replica *replicas, int64_t count,
                                muon_sharding *sharding) {
  muon_rank_overlap overlap = {.node = replicas->node};
  for (int64_t i = 0; i < count; i++) {
    overlap.node_copies += replicas[i].elements;
    if (i == 0 || replicas[i].shard != replicas[i - 1].shard)
      overlap.node_distinct += replicas[i].elements;
  }
  qsort(replicas, (size_t)count, sizeof *replicas, by_rank);
  for (int64_t i = 0; i < count; i++) {
    overlap.rank = replicas[i].rank;
    overlap.elements += replicas[i].elements;
    if (i + 1 < count && replicas[i + 1].rank == overlap.rank) continue;
    MUON_TRY(muon_bytes_append(&problem->overlaps, &overlap, sizeof overlap));
    MUON_TRY(muon_bytes_append(&problem->candidates, &overlap.rank, sizeof overlap.rank));
    sharding->overlap_count++;
    overlap.elements = 0;
  }
  return MUON_OK;
}

static muon_status list_services_beside(muon_problem *problem, const muon_sharding *sharding) {
  problem->candidates.size = 0;
  for (int32_t rank = problem->first_owner; rank < problem->args.member_count; rank++) {
    if (muon_sharding_on_rank(problem, sharding, rank).node_copies > 0)
      MUON_TRY(muon_bytes_append(&problem->candidates, &rank, sizeof rank));
  }
  return MUON_OK;
}

static muon_status add_sharding(muon_problem *problem, sharding_key *found, int64_t count) {
  replica *replicas = found->replicas;
  const int64_t known = problem->overlaps.size / (int64_t)sizeof(muon_rank_overlap);
  muon_sharding sharding = {
      .first_overlap = known, .candidates = ALL_OWNERS, .wire_bytes = found->wire_bytes};
  for (int64_t i = 0; i < count; i++) {
    sharding.copies += replicas[i].elements;
    if (i == 0 || replicas[i].shard != replicas[i - 1].shard)
      sharding.distinct += replicas[i].elements;
  }
  sharding.all_send = found->averaged || sharding.copies == sharding.distinct;
  qsort(replicas, (size_t)count, sizeof *replicas, by_node_and_shard);
  problem->candidates.size = 0;
  for (int64_t first = 0, end = 0; first < count; first = end) {
    while (end < count && replicas[end].node == replicas[first].node) end++;
    MUON_TRY(add_overlaps(problem, replicas + first, end - first, &sharding));
  }
  sharding.on_trainer =
      problem->first_owner > 0 && problem->args.mixed && sharding.overlap_count == 1;
  if (problem->node_local && !sharding.on_trainer)
    MUON_TRY(list_services_beside(problem, &sharding));
  if (count > 0 && (sharding.on_trainer || problem->node_local || problem->first_owner == 0))
    MUON_TRY(muon_intern_add(&problem->rank_sets, problem->candidates.data,
                             problem->candidates.size, &sharding.candidates));
  return muon_bytes_append(&problem->shardings, &sharding, sizeof sharding);
}

/* A shard, and the range that it covers of the last dimension that indexes the stack. */
typedef struct span {
  int64_t begin;
  int64_t end;
  int64_t shard;
} span;

/* The shards that one stack index may meet. */
typedef struct window {
  const span *first;
  const span *end;
} window;

static muon_status find_sharding(muon_problem *problem, const muon_entry *entry, window active,
                                 const muon_area *area, int32_t *id) {
  const bool from_gpus = problem->device == MUON_DEVICE_CUDA || problem->args.gpu_profile;
  const bool sixteen_bits =
      entry->momentum_held ? from_gpus : entry->parameter.gradient_type != MUON_F32;
  const sharding_key head = {.wire_bytes = sixteen_bits || problem->args.bf16_wire ? 2 : 4,
                             .averaged = entry->averaged,
                             .momentum_held = entry->momentum_held};
  muon_bytes *bytes = &problem->sharding_key;
  bytes->size = 0;
  MUON_TRY(muon_bytes_append(bytes, &head, sizeof head));
  int64_t count = 0, shards_met = 0;
  for (const span *s = active.first; s < active.end; s++) {
    const muon_shard *shard = &entry->shards[s->shard];
    const int64_t elements = muon_area_overlap(area, &shard->box);
    if (elements == 0) continue;
    MUON_TRY(
        muon_bytes_resize(bytes, bytes->size + shard->holder_count * (int64_t)sizeof(replica)));
    replica *replicas = ((sharding_key *)bytes->data)->replicas;
    for (int32_t h = 0; h < shard->holder_count; h++) {
      const int32_t rank = shard->holders[h].rank;
      replicas[count++] = (replica){problem->args.members[rank].node, rank, shards_met, elements};
    }
    shards_met++;
  }
  const int32_t known = problem->sharding_ids.count;
  MUON_TRY(muon_intern_add(&problem->sharding_ids, bytes->data, bytes->size, id));
  return *id < known ? MUON_OK : add_sharding(problem, (sharding_key *)bytes->data, count);
}

/* ---- Classes ---- */

static muon_status find_class(muon_problem *problem, const muon_entry *entry, int32_t shape,
                              int32_t sharding, int32_t *id) {
  const muon_assign_args *args = &problem->args;
  const muon_recipe *recipe = &args->layout->recipes[shape];
  muon_matrix_class added = {
      .shape = shape,
      .sharding = sharding,
      .state_bytes = muon_owner_state_bytes(entry, recipe, args->delay, args->looks_ahead)};
  const int32_t known = problem->class_ids.count;
  MUON_TRY(muon_intern_add(&problem->class_ids, &added, sizeof added, id));
  if (*id < known) return MUON_OK;
  added.short_side = muon_min(recipe->rows, recipe->cols);
  added.long_side = muon_max(recipe->rows, recipe->cols);
  added.m2n = (double)(added.short_side * added.short_side * added.long_side);
  added.flops = muon_recipe_flops(recipe).total;
  added.batch_seconds = muon_profile_batch_seconds(problem->args.profile, recipe);
  added.seconds = muon_profile_seconds(problem->args.profile, recipe, !entry->momentum_held);
  const int64_t stated = problem->args.workspace_bytes;
  const int64_t cap = stated > 0 ? stated : muon_default_cap(problem->device, 0);
  added.restart_seconds =
      added.batch_seconds *
      fmin(1, CAP_BYTES_PER_ELEMENT * (double)(recipe->rows * recipe->cols) / (double)cap);
  return muon_bytes_append(&problem->classes, &added, sizeof added);
}

static int by_begin(const void *left, const void *right) {
  const span *a = left, *b = right;
  return a->begin != b->begin ? MUON_COMPARE(a->begin, b->begin) : MUON_COMPARE(a->shard, b->shard);
}

/* `dim` is -1 for a single matrix. */
static muon_status sort_shards(muon_problem *problem, const muon_entry *entry, int32_t dim) {
  MUON_TRY(muon_bytes_resize(&problem->order, entry->shard_count * (int64_t)sizeof(span)));
  span *spans = (span *)problem->order.data;
  for (int32_t s = 0; s < entry->shard_count; s++) {
    const muon_box *box = &entry->shards[s].box;
    spans[s] = dim < 0 ? (span){0, 1, s}
                       : (span){box->offset[dim], box->offset[dim] + box->extent[dim], s};
  }
  if (dim >= 0) qsort(spans, (size_t)entry->shard_count, sizeof *spans, by_begin);
  return MUON_OK;
}

/* Sweeps the stack, so that the time is not its depth times the shards. A shard ends only where
 * another begins, so between such places a matrix is in the class of the one before it. */
static muon_status fill_block(muon_problem *problem, const muon_entry *entry, int32_t dim,
                              int32_t block) {
  const muon_parameter *parameter = &entry->parameter;
  const int64_t stack = muon_parameter_stack(parameter), blocks = muon_parameter_blocks(parameter);
  const span *spans = (const span *)problem->order.data;
  window active = {spans, spans};
  const int32_t shape = problem->args.layout->matrices[entry->first_matrix + block].recipe;
  int32_t sharding, class_id = 0;
  for (int64_t index = 0; index < stack; index++) {
    const int64_t position = dim < 0 ? 0 : index % parameter->shape[dim];
    if (position == 0) active = (window){spans, spans};
    const span *seen = active.end;
    while (active.end < spans + entry->shard_count && active.end->begin <= position) active.end++;
    while (active.first < active.end && active.first->end <= position) active.first++;
    if (index == 0 || active.end != seen) {
      const muon_area area = muon_parameter_area(parameter, index, block);
      MUON_TRY(find_sharding(problem, entry, active, &area, &sharding));
      MUON_TRY(find_class(problem, entry, shape, sharding, &class_id));
    }
    ((muon_matrix_class *)problem->classes.data)[class_id].count++;
    problem->matrix_classes[entry->first_matrix + index * blocks + block] = class_id;
  }
  return MUON_OK;
}

/* ---- Fixed work ---- */

/* Replicas of a passive parameter each sum a part and pass it on, as a ring all-reduce does. */
static double averaging_seconds(const muon_problem *problem, const muon_shard *shard,
                                double bytes) {
  const muon_member *members = problem->args.members;
  const int32_t count = shard->holder_count;
  bool one_node = true;
  for (int32_t h = 1; h < count; h++)
    one_node &= members[shard->holders[h].rank].node == members[shard->holders->rank].node;
  const muon_profile *profile = muon_problem_profile(problem, shard->holders->rank);
  return 2 * bytes * (count - 1) / count /
         (one_node ? profile->node_bytes_per_second : profile->network_bytes_per_second);
}

/* What one holder of a shard does, at rate 1. Replicas that should be equal are compared by
 * checksum, and 16-bit weights are rounded stochastically; both cost a hash per element. */
static muon_fixed_work passes_over(const muon_profile *profile, const muon_entry *entry,
                                   const muon_shard *shard, int64_t elements) {
  const muon_parameter *parameter = &entry->parameter;
  const double byte = (double)elements / profile->memory_bytes_per_second;
  const double hash = (double)elements / profile->hashes_per_second;
  const double gradient = byte * (double)muon_dtype_bytes(parameter->gradient_type);
  const bool replicated = shard->holder_count > 1;
  muon_fixed_work work = {.measure_seconds =
                              gradient + (replicated && !parameter->partial ? hash : 0)};
  if (parameter->cut == MUON_CUT_PASSIVE) return work;
  work.elements = elements;
  work.apply_seconds = byte * (double)(2 * muon_dtype_bytes(parameter->weight_type) + 2) +
                       (parameter->weight_type == MUON_F32 ? 0 : hash);
  if (!entry->momentum_held) return work;
  /* A sole holder reads its gradient anyway, to send or orthogonalize it. Most replicas would not.
   */
  work.advance_seconds = byte * MUON_MOMENTUM_PASS_BYTES + (replicated ? gradient : 0);
  work.momentum_bytes =
      elements * muon_dtype_bytes(muon_field_type(MUON_FIELD_MOMENTUM, parameter));
  return work;
}

static void add_fixed_work(muon_problem *problem, const muon_entry *entry,
                           const muon_shard *shard) {
  const muon_parameter *parameter = &entry->parameter;
  const int64_t elements = muon_box_elements(parameter->dims, &shard->box);
  const muon_fixed_work passes =
      passes_over(muon_problem_profile(problem, shard->holders->rank), entry, shard, elements);
  const double bytes = (double)(elements * muon_dtype_bytes(parameter->gradient_type));
  const double averaging = parameter->cut == MUON_CUT_PASSIVE && entry->averaged
                               ? averaging_seconds(problem, shard, bytes)
                               : 0;
  for (int32_t h = 0; h < shard->holder_count; h++) {
    const int32_t rank = shard->holders[h].rank;
    const double rate = muon_problem_rate(problem, rank);
    muon_fixed_work *work = &problem->fixed_work[rank];
    work->measure_seconds += passes.measure_seconds / rate;
    work->averaging_seconds += averaging;
    work->advance_seconds += passes.advance_seconds / rate;
    work->apply_seconds += passes.apply_seconds / rate;
    work->elements += passes.elements;
    work->momentum_bytes += passes.momentum_bytes;
  }
}

muon_status muon_problem_add(muon_problem *problem, const muon_entry *entry) {
  const muon_parameter *parameter = &entry->parameter;
  for (int32_t s = 0; s < entry->shard_count; s++)
    add_fixed_work(problem, entry, &entry->shards[s]);
  if (entry->matrix_count == 0) return MUON_OK;
  const int32_t dim = muon_parameter_stack(parameter) > 1 ? parameter->dims - 3 : -1;
  MUON_TRY(sort_shards(problem, entry, dim));
  for (int32_t block = 0; block < muon_parameter_blocks(parameter); block++)
    MUON_TRY(fill_block(problem, entry, dim, block));
  return MUON_OK;
}

/* ---- Queries ---- */

static const int32_t *rank_set(const muon_problem *problem, int32_t id, int32_t *count) {
  int64_t size;
  const int32_t *ranks = muon_intern_key(&problem->rank_sets, id, &size);
  *count = (int32_t)(size / (int64_t)sizeof *ranks);
  return ranks;
}

const int32_t *muon_class_candidates(const muon_problem *problem, int32_t class_id,
                                     int32_t *count) {
  return rank_set(problem, muon_class_sharding(problem, class_id)->candidates, count);
}

const int32_t *muon_problem_owners(const muon_problem *problem, int32_t *count) {
  return rank_set(problem, ALL_OWNERS, count);
}

const muon_rank_overlap *muon_sharding_on_node(const muon_problem *problem,
                                               const muon_sharding *sharding, int32_t node,
                                               int32_t *count) {
  const muon_rank_overlap *overlaps = muon_sharding_overlaps(problem, sharding);
  const int64_t all = sharding->overlap_count,
                first = muon_lower_bound(overlaps, all, sizeof *overlaps, node, 0);
  for (*count = 0; first + *count < all && overlaps[first + *count].node == node;) ++*count;
  return overlaps + first;
}

muon_rank_overlap muon_sharding_on_rank(const muon_problem *problem, const muon_sharding *sharding,
                                        int32_t rank) {
  const muon_rank_overlap *overlaps = muon_sharding_overlaps(problem, sharding);
  const int32_t node = problem->args.members[rank].node;
  int64_t at = muon_lower_bound(overlaps, sharding->overlap_count, sizeof *overlaps, node, rank);
  if (at == sharding->overlap_count || overlaps[at].node != node) at--;
  muon_rank_overlap overlap =
      at >= 0 && overlaps[at].node == node ? overlaps[at] : (muon_rank_overlap){.node = node};
  if (overlap.rank != rank) overlap.elements = 0;
  overlap.rank = rank;
  return overlap;
}
