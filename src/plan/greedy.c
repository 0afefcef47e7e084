/* First assignments. Largest-first (LPT) scheduling gives each matrix to the rank with the best
 * score, by one of several criteria. Round robin gives them out in turn. */
#include "plan/search.h"
#include "plan/tournament.h"

#include <math.h>

typedef enum criterion {
  SOONEST,    /* the rank that would finish first */
  LEAST_M2N,  /* the rank with the least sum of short^2 x long */
  TIGHTEST,   /* the rank with the least room under its cap: best-fit packing */
  EVEN_LINKS, /* the rank with the least time on its link as an owner */
  FREE_LINKS  /* likewise, but a large matrix also blocks the link in the other direction */
} criterion;

typedef struct queued_class {
  bool pinned; /* classes without a choice go first, so that the others can fill in around them */
  double size;
  int32_t choices; /* of equal sizes, the fewest go first */
  int32_t class_id;
} queued_class;

typedef struct greedy {
  muon_cost_model *model;
  criterion criterion;
  double level; /* the chosen rank takes further matrices while its score is below this */
  queued_class *queue;
  double *sums; /* of the weights of each rank's matrices */
  muon_tournament candidates;
} greedy;

static int by_precedence(const void *left, const void *right) {
  const queued_class *a = left, *b = right;
  if (a->pinned != b->pinned) return a->pinned ? -1 : 1;
  if (a->size != b->size) return MUON_COMPARE(b->size, a->size);
  return a->choices != b->choices ? MUON_COMPARE(a->choices, b->choices)
                                  : MUON_COMPARE(a->class_id, b->class_id);
}

static queued_class queue_entry(const greedy *g, int32_t class_id) {
  const muon_problem *problem = g->model->problem;
  const muon_matrix_class *each = muon_problem_class(problem, class_id);
  if (g->criterion == TIGHTEST)
    return (queued_class){muon_class_sharding(problem, class_id)->on_trainer,
                          (double)each->state_bytes, 0, class_id};
  int32_t choices;
  muon_class_candidates(problem, class_id, &choices);
  if (g->criterion >= EVEN_LINKS)
    return (queued_class){choices == 1, (double)(each->short_side * each->long_side), choices,
                          class_id};
  return (queued_class){choices == 1, g->criterion == SOONEST ? each->seconds : each->m2n, 0,
                        class_id};
}

static double weight(const greedy *g, int32_t class_id, int32_t rank) {
  const muon_problem *problem = g->model->problem;
  const muon_matrix_class *each = muon_problem_class(problem, class_id);
  if (g->criterion < EVEN_LINKS) return each->m2n;
  const muon_rank_traffic traffic = muon_owner_traffic(problem, class_id, rank);
  const bool straddles =
      g->criterion == FREE_LINKS &&
      muon_is_large(each->seconds + each->batch_seconds, g->model->stall_seconds);
  return (1 + straddles) * (traffic.seconds[MUON_GATHER] + traffic.seconds[MUON_SCATTER]) +
         (1 - problem->args.profile->overlap) * each->seconds;
}

/* The lowest is best. Infinite if the rank has no room for one more matrix of the class. */
static double score(const greedy *g, int32_t class_id, int32_t rank) {
  if (g->criterion == LEAST_M2N) return g->sums[rank];
  /* Fibonacci hashing breaks the ties. It keeps large matrices off ranks that share their experts,
   * be those neighbours or a stride apart. */
  if (g->criterion >= EVEN_LINKS)
    return g->sums[rank] + weight(g, class_id, rank) + 0x1p-72 * ((uint32_t)rank * 0x9E3779B9U);
  const double seconds =
      muon_cost_model_seconds(g->model, rank, &(muon_change){class_id, rank, 1}, 1);
  if (g->criterion == SOONEST || isinf(seconds)) return seconds;
  const int64_t cap = g->model->problem->args.members[rank].state_cap_bytes;
  return (double)((cap > 0 ? cap : INT64_MAX) - g->model->loads[rank].state_bytes);
}

/* Gives out matrices until none is `left` or the ranks are full. */
static muon_status assign_among(greedy *g, int32_t class_id, const int32_t *ranks, int32_t count,
                                int64_t *left) {
  if (*left == 0) return MUON_OK;

  for (int32_t i = 0; i < count; i++) g->candidates.keys[i] = score(g, class_id, ranks[i]);
  muon_tournament_start(&g->candidates, count);
  for (int32_t i = muon_tournament_winner(&g->candidates); *left > 0; --*left) {
    if (g->candidates.keys[i] >= g->level) i = muon_tournament_winner(&g->candidates);
    if (isinf(g->candidates.keys[i])) break;
    MUON_TRY(muon_cost_model_apply(g->model, (muon_change){class_id, ranks[i], 1}));
    g->sums[ranks[i]] += weight(g, class_id, ranks[i]);
    muon_tournament_set(&g->candidates, i, score(g, class_id, ranks[i]));
  }
  return MUON_OK;
}

static muon_status place_class(greedy *g, int32_t class_id) {
  const muon_problem *problem = g->model->problem;
  const muon_matrix_class *each = muon_problem_class(problem, class_id);
  int64_t left = each->count;
  int32_t count;
  muon_cost_model_charge_holders(g->model, class_id, each->count);
  const int32_t *ranks = muon_class_candidates(problem, class_id, &count);
  if (g->criterion != TIGHTEST || muon_class_sharding(problem, class_id)->on_trainer)
    MUON_TRY(assign_among(g, class_id, ranks, count, &left));
  ranks = muon_problem_owners(problem, &count);
  MUON_TRY(assign_among(g, class_id, ranks, count, &left));
  MUON_REQUIRE(
      left == 0,
      "the state caps leave no rank room for a matrix of %ld x %ld, which needs %ld bytes; "
      "raise the caps or add ranks",
      each->short_side, each->long_side, each->state_bytes);
  return MUON_OK;
}

static muon_status place_classes(greedy *g) {
  const muon_problem *problem = g->model->problem;
  const int32_t classes = problem->class_ids.count;
  MUON_NEW(g->queue, classes);
  MUON_NEW(g->sums, problem->args.member_count);
  MUON_TRY(muon_tournament_create(&g->candidates, problem->args.member_count));
  for (int32_t class_id = 0; class_id < classes; class_id++)
    g->queue[class_id] = queue_entry(g, class_id);
  qsort(g->queue, (size_t)classes, sizeof *g->queue, by_precedence);
  for (int32_t i = 0; i < classes; i++) MUON_TRY(place_class(g, g->queue[i].class_id));
  return MUON_OK;
}

static muon_status largest_first(muon_cost_model *model, criterion by, double level) {
  greedy g = {.model = model, .criterion = by, .level = level};
  muon_cost_model_clear(model);
  const muon_status status = place_classes(&g);
  muon_tournament_destroy(&g.candidates);
  free(g.queue);
  free(g.sums);
  return status;
}

/* ---- Round robin ---- */

/* Classes with the same candidates share a counter; with `by_shape`, only if their sides match. */
static muon_status find_counters(const muon_problem *problem, bool by_shape, int32_t *counters) {
  muon_intern ids = {0};
  muon_status status = MUON_OK;
  for (int32_t class_id = 0; class_id < problem->class_ids.count && status == MUON_OK; class_id++) {
    const muon_matrix_class *each = muon_problem_class(problem, class_id);
    const int64_t key[] = {muon_class_sharding(problem, class_id)->candidates, each->short_side,
                           each->long_side};
    status = muon_intern_add(&ids, key, by_shape ? sizeof key : sizeof *key, &counters[class_id]);
  }
  muon_intern_destroy(&ids);
  return status;
}

static muon_status round_robin(muon_cost_model *model, bool by_shape) {
  const muon_problem *problem = model->problem;
  const int32_t classes = problem->class_ids.count;
  int32_t *counters;
  MUON_NEW(counters, 2 * (int64_t)classes);
  int32_t *assigned = counters + classes;
  muon_cost_model_clear(model);
  for (int32_t class_id = 0; class_id < classes; class_id++)
    muon_cost_model_charge_holders(model, class_id, muon_problem_class(problem, class_id)->count);
  muon_status status = find_counters(problem, by_shape, counters);
  for (int64_t m = 0; m < problem->args.layout->matrix_count && status == MUON_OK; m++) {
    const int32_t class_id = problem->matrix_classes[m];
    int32_t count;
    const int32_t *ranks = muon_class_candidates(problem, class_id, &count);
    status = muon_cost_model_apply(
        model, (muon_change){class_id, ranks[assigned[counters[class_id]]++ % count], 1});
  }
  free(counters);
  return status;
}

muon_status muon_search_start(muon_cost_model *model, muon_policy policy) {
  if (policy == MUON_POLICY_BALANCED) return largest_first(model, SOONEST, 0);
  if (policy == MUON_POLICY_M2N) return largest_first(model, LEAST_M2N, 0);
  if ((int)policy >= MUON_POLICY_EVEN_LINKS)
    return largest_first(model, (int)policy == MUON_POLICY_EVEN_LINKS ? EVEN_LINKS : FREE_LINKS, 0);
  return round_robin(model, policy == MUON_POLICY_EQUAL_COUNTS);
}

muon_status muon_search_fill(muon_cost_model *model, double level_seconds) {
  return largest_first(model, SOONEST, level_seconds);
}

muon_status muon_search_pack(muon_cost_model *model) { return largest_first(model, TIGHTEST, 0); }
