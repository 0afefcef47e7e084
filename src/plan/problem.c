#include "plan/problem.h"

#include <stdlib.h>
#include <string.h>

#define ALL_OWNERS 0 /* the first team */

/* One replica of one shard of a matrix. */
typedef struct claim {
  int32_t node;
  int32_t rank;
  int64_t shard;
  int64_t elements;
} claim;

/* A home as it is looked up. Neither struct has padding. */
typedef struct description {
  int32_t wire_bytes;
  int32_t averaged;
  claim claims[];
} description;

muon_status muon_problem_create(const muon_assign_args *args, muon_device_kind device,
                                muon_problem *problem) {
  *problem = (muon_problem){.args = *args, .device = device};
  MUON_NEW(problem->chores, args->member_count);
  if (args->members[args->member_count - 1].service) {
    while (!args->members[problem->first_owner].service) problem->first_owner++;
  }
  for (int32_t rank = problem->first_owner; rank < args->member_count; rank++)
    MUON_TRY(muon_bytes_append(&problem->team, &rank, sizeof rank));
  MUON_TRY(muon_bytes_resize(&problem->stakes, 0));
  int32_t id;
  return muon_intern_add(&problem->teams, problem->team.data, problem->team.size, &id);
}

void muon_problem_destroy(muon_problem *problem) {
  const muon_bytes arrays[] = {problem->kinds, problem->stakes,      problem->homes,
                               problem->lots,  problem->matrix_lots, problem->description,
                               problem->order, problem->team};
  for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++) free(arrays[i].data);
  muon_intern_destroy(&problem->kind_ids);
  muon_intern_destroy(&problem->home_ids);
  muon_intern_destroy(&problem->lot_ids);
  muon_intern_destroy(&problem->teams);
  free(problem->chores);
  *problem = (muon_problem){0};
}

/* ---- Homes ---- */

static int by_node_and_shard(const void *left, const void *right) {
  const claim *a = left, *b = right;
  return a->node != b->node ? MUON_COMPARE(a->node, b->node) : MUON_COMPARE(a->shard, b->shard);
}

static int by_rank(const void *left, const void *right) {
  return MUON_COMPARE(((const claim *)left)->rank, ((const claim *)right)->rank);
}

/* `claims` are those of one node, sorted by shard. */
static muon_status add_stakes(muon_problem *problem, claim *claims, int64_t count,
                              muon_home *home) {
  muon_stake stake = {.node = claims->node};
  for (int64_t i = 0; i < count; i++) {
    stake.node_copies += claims[i].elements;
    if (i == 0 || claims[i].shard != claims[i - 1].shard) stake.node_distinct += claims[i].elements;
  }
  qsort(claims, (size_t)count, sizeof *claims, by_rank);
  for (int64_t i = 0; i < count; i++) {
    stake.rank = claims[i].rank;
    stake.elements += claims[i].elements;
    if (i + 1 < count && claims[i + 1].rank == stake.rank) continue;
    MUON_TRY(muon_bytes_append(&problem->stakes, &stake, sizeof stake));
    MUON_TRY(muon_bytes_append(&problem->team, &stake.rank, sizeof stake.rank));
    home->stake_count++;
    stake.elements = 0;
  }
  return MUON_OK;
}

static muon_status add_home(muon_problem *problem, description *found, int64_t count) {
  claim *claims = found->claims;
  muon_home home = {.first_stake = problem->stakes.size / (int64_t)sizeof(muon_stake),
                    .team = ALL_OWNERS,
                    .wire_bytes = found->wire_bytes};
  for (int64_t i = 0; i < count; i++) {
    home.copies += claims[i].elements;
    if (i == 0 || claims[i].shard != claims[i - 1].shard) home.distinct += claims[i].elements;
  }
  home.all_send = found->averaged || home.copies == home.distinct;
  qsort(claims, (size_t)count, sizeof *claims, by_node_and_shard);
  problem->team.size = 0;
  for (int64_t first = 0, end = 0; first < count; first = end) {
    while (end < count && claims[end].node == claims[first].node) end++;
    MUON_TRY(add_stakes(problem, claims + first, end - first, &home));
  }
  home.fixed = problem->first_owner > 0 && problem->args.mixed && home.stake_count == 1;
  if (home.fixed || (problem->first_owner == 0 && count > 0))
    MUON_TRY(muon_intern_add(&problem->teams, problem->team.data, problem->team.size, &home.team));
  return muon_bytes_append(&problem->homes, &home, sizeof home);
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

static muon_status find_home(muon_problem *problem, const muon_entry *entry, window near,
                             const muon_area *area, int32_t *id) {
  const bool narrowed = problem->args.bf16_wire || entry->parameter.gradient_type != MUON_F32;
  const description head = {.wire_bytes = narrowed ? 2 : 4, .averaged = entry->averaged};
  muon_bytes *bytes = &problem->description;
  bytes->size = 0;
  MUON_TRY(muon_bytes_append(bytes, &head, sizeof head));
  int64_t count = 0, met = 0;
  for (const span *s = near.first; s < near.end; s++) {
    const muon_shard *shard = &entry->shards[s->shard];
    const int64_t elements = muon_area_overlap(area, &shard->box);
    if (elements == 0) continue;
    MUON_TRY(muon_bytes_resize(bytes, bytes->size + shard->holder_count * (int64_t)sizeof(claim)));
    claim *claims = ((description *)bytes->data)->claims;
    for (int32_t h = 0; h < shard->holder_count; h++) {
      const int32_t rank = shard->holders[h].rank;
      claims[count++] = (claim){problem->args.members[rank].node, rank, met, elements};
    }
    met++;
  }
  const int32_t known = problem->home_ids.count;
  MUON_TRY(muon_intern_add(&problem->home_ids, bytes->data, bytes->size, id));
  return *id < known ? MUON_OK : add_home(problem, (description *)bytes->data, count);
}

/* ---- Kinds and lots ---- */

static muon_status find_kind(muon_problem *problem, const muon_parameter *parameter, int32_t block,
                             int32_t *id) {
  int64_t rows, cols;
  muon_parameter_block_shape(parameter, block, &rows, &cols);
  muon_recipe recipe;
  MUON_TRY(muon_recipe_resolve(&parameter->method, problem->device, rows, cols, &recipe));
  const int32_t known = problem->kind_ids.count;
  MUON_TRY(muon_intern_add(&problem->kind_ids, &recipe, sizeof recipe, id));
  if (*id < known) return MUON_OK;
  const muon_kind kind = {.short_side = muon_min(rows, cols),
                          .long_side = muon_max(rows, cols),
                          .method = recipe.method,
                          .flops = muon_recipe_flops(&recipe).total,
                          .seconds = muon_profile_seconds(problem->args.profile, &recipe),
                          .state_bytes = 4 * (rows * cols + muon_recipe_state_floats(&recipe))};
  return muon_bytes_append(&problem->kinds, &kind, sizeof kind);
}

static muon_status find_lot(muon_problem *problem, int32_t kind, int32_t home, int32_t *id) {
  const muon_lot lot = {.kind = kind, .home = home};
  const int32_t known = problem->lot_ids.count;
  MUON_TRY(muon_intern_add(&problem->lot_ids, &lot, sizeof lot, id));
  return *id < known ? MUON_OK : muon_bytes_append(&problem->lots, &lot, sizeof lot);
}

/* ---- Parameters ---- */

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
 * another begins, so between such places a matrix is in the lot of the one before it. */
static muon_status fill_block(muon_problem *problem, const muon_entry *entry, int32_t dim,
                              int32_t block, int32_t *lots) {
  const muon_parameter *parameter = &entry->parameter;
  const int64_t stack = muon_parameter_stack(parameter), blocks = muon_parameter_blocks(parameter);
  const span *spans = (const span *)problem->order.data;
  window near = {spans, spans};
  int32_t kind, home, lot = 0;
  MUON_TRY(find_kind(problem, parameter, block, &kind));
  for (int64_t index = 0; index < stack; index++) {
    const int64_t place = dim < 0 ? 0 : index % parameter->shape[dim];
    if (place == 0) near = (window){spans, spans};
    const span *seen = near.end;
    while (near.end < spans + entry->shard_count && near.end->begin <= place) near.end++;
    while (near.first < near.end && near.first->end <= place) near.first++;
    if (index == 0 || near.end != seen) {
      const muon_area area = muon_parameter_area(parameter, index, block);
      MUON_TRY(find_home(problem, entry, near, &area, &home));
      MUON_TRY(find_lot(problem, kind, home, &lot));
    }
    ((muon_lot *)problem->lots.data)[lot].count++;
    lots[index * blocks + block] = lot;
  }
  return MUON_OK;
}

/* Replicas of a passive parameter each sum a part and pass it on, as a ring all-reduce does. */
static double averaging_seconds(const muon_problem *problem, const muon_shard *shard,
                                double bytes) {
  const muon_member *members = problem->args.members;
  const int32_t count = shard->holder_count;
  const bool one_node =
      members[shard->holders[0].rank].node == members[shard->holders[count - 1].rank].node;
  const muon_profile *profile = problem->args.profile;
  return 2 * bytes * (count - 1) / count /
         (one_node ? profile->node_bytes_per_second : profile->network_bytes_per_second);
}

/* At rate 1. Replicas that should be equal are compared by checksum. */
static muon_chores passes_over(const muon_profile *profile, const muon_parameter *parameter,
                               const muon_shard *shard, double elements) {
  const double byte = elements / profile->memory_bytes_per_second;
  const double hash = elements / profile->hashes_per_second;
  const bool compared = shard->holder_count > 1 && !parameter->partial;
  const double apply = byte * (double)(2 * muon_dtype_bytes(parameter->weight_type) + 2) +
                       (parameter->weight_type == MUON_F32 ? 0 : hash);
  return (muon_chores){byte * (double)muon_dtype_bytes(parameter->gradient_type) +
                           (compared ? hash : 0),
                       parameter->cut == MUON_CUT_PASSIVE ? 0 : apply};
}

static void add_chores(muon_problem *problem, const muon_entry *entry, const muon_shard *shard) {
  const muon_parameter *parameter = &entry->parameter;
  const double elements = (double)muon_box_elements(parameter->dims, &shard->box);
  const muon_chores passes = passes_over(problem->args.profile, parameter, shard, elements);
  const double bytes = elements * (double)muon_dtype_bytes(parameter->gradient_type);
  const double averaging = parameter->cut == MUON_CUT_PASSIVE && entry->averaged
                               ? averaging_seconds(problem, shard, bytes)
                               : 0;
  for (int32_t h = 0; h < shard->holder_count; h++) {
    const int32_t rank = shard->holders[h].rank;
    const double rate = muon_problem_rate(problem, rank);
    problem->chores[rank].measure_seconds += passes.measure_seconds / rate;
    problem->chores[rank].other_seconds += passes.other_seconds / rate + averaging;
  }
}

muon_status muon_problem_add(muon_problem *problem, const muon_entry *entry) {
  const muon_parameter *parameter = &entry->parameter;
  for (int32_t s = 0; s < entry->shard_count; s++) add_chores(problem, entry, &entry->shards[s]);
  const int64_t stack = muon_parameter_stack(parameter), first = problem->matrix_count;
  if (stack == 0) return MUON_OK;
  const int32_t blocks = muon_parameter_blocks(parameter);
  const int32_t dim = stack > 1 ? parameter->dims - 3 : -1;
  MUON_REQUIRE(stack <= (MUON_MAX_MATRICES - first) / blocks,
               "%s takes the model past the limit of %d matrices", parameter->name,
               MUON_MAX_MATRICES);
  problem->matrix_count += stack * blocks;
  MUON_TRY(
      muon_bytes_resize(&problem->matrix_lots, problem->matrix_count * (int64_t)sizeof(int32_t)));
  MUON_TRY(sort_shards(problem, entry, dim));
  for (int32_t block = 0; block < blocks; block++)
    MUON_TRY(fill_block(problem, entry, dim, block, (int32_t *)problem->matrix_lots.data + first));
  return MUON_OK;
}

/* ---- Queries ---- */

static const int32_t *team_ranks(const muon_problem *problem, int32_t team, int32_t *count) {
  int64_t size;
  const int32_t *ranks = muon_intern_key(&problem->teams, team, &size);
  *count = (int32_t)(size / (int64_t)sizeof *ranks);
  return ranks;
}

const int32_t *muon_lot_team(const muon_problem *problem, int32_t lot, int32_t *count) {
  return team_ranks(problem, muon_lot_home(problem, lot)->team, count);
}

const int32_t *muon_lot_owners(const muon_problem *problem, int32_t lot, int32_t *count) {
  const muon_home *home = muon_lot_home(problem, lot);
  return team_ranks(problem, home->fixed ? home->team : ALL_OWNERS, count);
}

/* The index of the first stake that is not before (node, rank). */
static int32_t lower_bound(const muon_stake *stakes, int32_t count, int32_t node, int32_t rank) {
  int32_t low = 0;
  while (low < count) {
    const int32_t middle = (low + count) / 2;
    const muon_stake *stake = &stakes[middle];
    if (stake->node < node || (stake->node == node && stake->rank < rank)) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

const muon_stake *muon_home_on_node(const muon_problem *problem, const muon_home *home,
                                    int32_t node, int32_t *count) {
  const muon_stake *stakes = muon_home_stakes(problem, home);
  const int32_t first = lower_bound(stakes, home->stake_count, node, 0);
  for (*count = 0; first + *count < home->stake_count && stakes[first + *count].node == node;)
    ++*count;
  return stakes + first;
}

muon_stake muon_home_stake(const muon_problem *problem, const muon_home *home, int32_t rank) {
  const muon_stake *stakes = muon_home_stakes(problem, home);
  const int32_t node = problem->args.members[rank].node;
  int32_t at = lower_bound(stakes, home->stake_count, node, rank);
  if (at == home->stake_count || stakes[at].node != node) at--;
  muon_stake stake = at >= 0 && stakes[at].node == node ? stakes[at] : (muon_stake){.node = node};
  if (stake.rank != rank) stake.elements = 0;
  stake.rank = rank;
  return stake;
}
