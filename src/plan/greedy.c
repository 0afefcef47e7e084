#include "plan/search.h"
#include "plan/tournament.h"

#include <math.h>

typedef enum criterion { SOONEST, LEAST_M2N, TIGHTEST } criterion;

typedef struct turn {
  bool pinned; /* lots without a choice go first, so that the others can fill in around them */
  double size;
  int32_t lot;
} turn;

typedef struct greedy {
  muon_ledger *ledger;
  criterion criterion;
  double level; /* a winner keeps its turn while it bids less */
  turn *turns;
  double *m2n; /* of each rank */
  muon_tournament candidates;
} greedy;

static int by_precedence(const void *left, const void *right) {
  const turn *a = left, *b = right;
  if (a->pinned != b->pinned) return a->pinned ? -1 : 1;
  return a->size != b->size ? MUON_COMPARE(b->size, a->size) : MUON_COMPARE(a->lot, b->lot);
}

static turn turn_of(const greedy *g, int32_t lot) {
  const muon_problem *problem = g->ledger->problem;
  const muon_kind *kind = muon_lot_kind(problem, lot);
  if (g->criterion == TIGHTEST)
    return (turn){muon_lot_home(problem, lot)->fixed, (double)kind->state_bytes, lot};
  int32_t choices;
  muon_lot_team(problem, lot, &choices);
  return (turn){choices == 1, g->criterion == SOONEST ? kind->seconds : muon_kind_m2n(kind), lot};
}

/* The least wins. Infinite if the rank has no room for one more matrix of the lot. */
static double bid(const greedy *g, int32_t lot, int32_t rank) {
  if (g->criterion == LEAST_M2N) return g->m2n[rank];
  const double seconds = muon_ledger_seconds(g->ledger, rank, &(muon_change){lot, rank, 1}, 1);
  if (g->criterion == SOONEST || isinf(seconds)) return seconds;
  const int64_t cap = g->ledger->problem->args.members[rank].state_cap_bytes;
  return (double)((cap > 0 ? cap : INT64_MAX) - g->ledger->loads[rank].state_bytes);
}

/* Gives out matrices until none is `left` or the ranks are full. */
static muon_status auction(greedy *g, int32_t lot, const int32_t *ranks, int32_t count,
                           int64_t *left) {
  if (*left == 0) return MUON_OK;
  const double m2n = muon_kind_m2n(muon_lot_kind(g->ledger->problem, lot));
  for (int32_t i = 0; i < count; i++) g->candidates.keys[i] = bid(g, lot, ranks[i]);
  muon_tournament_start(&g->candidates, count);
  for (int32_t i = muon_tournament_winner(&g->candidates); *left > 0; --*left) {
    if (g->candidates.keys[i] >= g->level) i = muon_tournament_winner(&g->candidates);
    if (isinf(g->candidates.keys[i])) break;
    MUON_TRY(muon_ledger_apply(g->ledger, (muon_change){lot, ranks[i], 1}));
    g->m2n[ranks[i]] += m2n;
    muon_tournament_set(&g->candidates, i, bid(g, lot, ranks[i]));
  }
  return MUON_OK;
}

static muon_status place_lot(greedy *g, int32_t lot) {
  const muon_problem *problem = g->ledger->problem;
  int64_t left = muon_problem_lot(problem, lot)->count;
  int32_t count;
  muon_ledger_open(g->ledger, lot);
  const int32_t *ranks = muon_lot_team(problem, lot, &count);
  if (g->criterion != TIGHTEST) MUON_TRY(auction(g, lot, ranks, count, &left));
  ranks = muon_lot_owners(problem, lot, &count);
  MUON_TRY(auction(g, lot, ranks, count, &left));
  const muon_kind *kind = muon_lot_kind(problem, lot);
  MUON_REQUIRE(
      left == 0,
      "the state caps leave no rank room for a matrix of %ld x %ld, which needs %ld bytes; "
      "raise the caps or add ranks",
      kind->short_side, kind->long_side, kind->state_bytes);
  return MUON_OK;
}

static muon_status place_lots(greedy *g) {
  const muon_problem *problem = g->ledger->problem;
  const int32_t lots = problem->lot_ids.count;
  MUON_NEW(g->turns, lots);
  MUON_NEW(g->m2n, problem->args.member_count);
  MUON_TRY(muon_tournament_create(&g->candidates, problem->args.member_count));
  for (int32_t lot = 0; lot < lots; lot++) g->turns[lot] = turn_of(g, lot);
  qsort(g->turns, (size_t)lots, sizeof *g->turns, by_precedence);
  for (int32_t i = 0; i < lots; i++) MUON_TRY(place_lot(g, g->turns[i].lot));
  return MUON_OK;
}

static muon_status largest_first(muon_ledger *ledger, criterion by, double level) {
  greedy g = {.ledger = ledger, .criterion = by, .level = level};
  muon_ledger_clear(ledger);
  const muon_status status = place_lots(&g);
  muon_tournament_destroy(&g.candidates);
  free(g.turns);
  free(g.m2n);
  return status;
}

/* ---- Dealing in turn ---- */

/* Lots of one team share a pack; with `by_shape`, only if they have the same two sides. */
static muon_status find_packs(const muon_problem *problem, bool by_shape, int32_t *packs) {
  muon_intern ids = {0};
  muon_status status = MUON_OK;
  for (int32_t lot = 0; lot < problem->lot_ids.count && status == MUON_OK; lot++) {
    const muon_kind *kind = muon_lot_kind(problem, lot);
    const int64_t key[] = {muon_lot_home(problem, lot)->team, kind->short_side, kind->long_side};
    status = muon_intern_add(&ids, key, by_shape ? sizeof key : sizeof *key, &packs[lot]);
  }
  muon_intern_destroy(&ids);
  return status;
}

static muon_status in_turn(muon_ledger *ledger, bool by_shape) {
  const muon_problem *problem = ledger->problem;
  const int32_t lots = problem->lot_ids.count;
  int32_t *packs;
  MUON_NEW(packs, 2 * (int64_t)lots);
  int32_t *dealt = packs + lots;
  muon_ledger_clear(ledger);
  for (int32_t lot = 0; lot < lots; lot++) muon_ledger_open(ledger, lot);
  muon_status status = find_packs(problem, by_shape, packs);
  for (int64_t matrix = 0; matrix < problem->matrix_count && status == MUON_OK; matrix++) {
    const int32_t lot = muon_problem_lot_of(problem, matrix);
    int32_t count;
    const int32_t *ranks = muon_lot_team(problem, lot, &count);
    status = muon_ledger_apply(ledger, (muon_change){lot, ranks[dealt[packs[lot]]++ % count], 1});
  }
  free(packs);
  return status;
}

muon_status muon_search_start(muon_ledger *ledger, muon_policy policy) {
  if (policy == MUON_POLICY_BALANCED) return largest_first(ledger, SOONEST, 0);
  if (policy == MUON_POLICY_M2N) return largest_first(ledger, LEAST_M2N, 0);
  return in_turn(ledger, policy == MUON_POLICY_EQUAL_COUNTS);
}

muon_status muon_search_fill(muon_ledger *ledger, double level_seconds) {
  return largest_first(ledger, SOONEST, level_seconds);
}

muon_status muon_search_pack(muon_ledger *ledger) { return largest_first(ledger, TIGHTEST, 0); }
