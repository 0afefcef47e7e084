/* Local search. It takes the slowest rank and looks for a move or a swap of one matrix that leaves
 * both ranks faster than that, until there is none or its budget of trials is spent. */
#include "plan/search.h"
#include "plan/tournament.h"

#include <math.h>

/* The moves that one search may price. */
#define TRIALS_PER_MATRIX 2
#define TRIALS_AT_LEAST 400000

/* A smaller share of the time is rounding error, and could be won in circles. */
#define LEAST_GAIN 1e-9

#define NO_CLASS (-1)

/* One matrix of class `given` goes to another rank. In a swap, one of class `taken` comes back. */
typedef struct move {
  int32_t from;
  int32_t to;
  int32_t given;
  int32_t taken;
  double seconds; /* of the slower of the two afterwards */
} move;

typedef struct search {
  muon_cost_model *model;
  bool move_whole;
  int64_t trials_left;
  muon_tournament slowest; /* of all that may own anything; a key is minus the time */
  muon_tournament idlest;
  int32_t *next_on_node; /* a ring of each node's owners */
  int32_t *last_of_node;
  int32_t cursor; /* where the latest scan of all ranks ended */
} search;

static int32_t changes_of(const move *m, muon_change changes[4]) {
  changes[0] = (muon_change){m->given, m->from, -1};
  changes[1] = (muon_change){m->given, m->to, 1};
  changes[2] = (muon_change){m->taken, m->to, -1};
  changes[3] = (muon_change){m->taken, m->from, 1};
  return m->taken == NO_CLASS ? 2 : 4;
}

/* Stops early once the time reaches `limit`. */
static double price(const muon_cost_model *model, const move *m, double limit) {
  muon_change changes[4];
  const int32_t count = changes_of(m, changes);
  const double receiver = muon_cost_model_seconds(model, m->to, changes, count);
  if (receiver > limit) return receiver;
  return fmax(receiver, muon_cost_model_seconds(model, m->from, changes, count));
}

static muon_status execute(muon_cost_model *model, const move *m) {
  muon_change changes[4];
  const int32_t count = changes_of(m, changes);
  for (int32_t i = 0; i < count; i++) MUON_TRY(muon_cost_model_apply(model, changes[i]));
  return MUON_OK;
}

static bool holds_whole(const muon_problem *problem, int32_t class_id, int32_t rank) {
  const muon_sharding *sharding = muon_class_sharding(problem, class_id);
  return muon_sharding_on_rank(problem, sharding, rank).elements == sharding->distinct;
}

static bool may_move(const search *s, int32_t class_id, int32_t from, int32_t to) {
  const muon_problem *problem = s->model->problem;
  if (problem->node_local)
    return muon_sharding_on_rank(problem, muon_class_sharding(problem, class_id), to).node_copies;
  return s->move_whole || !holds_whole(problem, class_id, from) ||
         holds_whole(problem, class_id, to);
}

static void consider(search *s, move m, move *best) {
  m.seconds = price(s->model, &m, best->seconds);
  if (m.seconds < best->seconds) *best = m;
}

/* Improves `best` with the moves to one rank, or with the swaps. */
static void try_partner(search *s, int32_t to, bool swaps, move *best) {
  const int32_t from = best->from;
  if (to == from) return;
  int64_t mine, theirs;
  const muon_owned_class *given = muon_cost_model_owned(s->model, from, &mine);
  const muon_owned_class *taken = muon_cost_model_owned(s->model, to, &theirs);
  for (int64_t g = 0; g < mine && s->trials_left-- > 0; g++) {
    if (!may_move(s, given[g].class_id, from, to)) continue;
    if (!swaps) consider(s, (move){from, to, given[g].class_id, NO_CLASS, 0}, best);
    for (int64_t t = 0; swaps && t < theirs; t++, s->trials_left--) {
      if (taken[t].class_id != given[g].class_id && may_move(s, taken[t].class_id, to, from))
        consider(s, (move){from, to, given[g].class_id, taken[t].class_id, 0}, best);
    }
  }
}

static int32_t idlest_on_node(const search *s, int32_t rank) {
  const double *seconds = s->idlest.keys;
  int32_t idlest = rank;
  for (int32_t other = s->next_on_node[rank]; other != rank; other = s->next_on_node[other]) {
    if (seconds[other] < seconds[idlest]) idlest = other;
  }
  return idlest;
}

/* Looks at the likely partners first, and at all ranks only when those fail. */
static bool find_move(search *s, move *best) {
  const muon_problem *problem = s->model->problem;
  const int32_t from = muon_tournament_winner(&s->slowest);
  const int32_t owners = problem->args.member_count - problem->first_owner;
  *best = (move){from, from, NO_CLASS, NO_CLASS, s->idlest.keys[from] * (1 - LEAST_GAIN)};
  for (int swaps = 0; swaps < 2 && best->given == NO_CLASS; swaps++) {
    try_partner(s, idlest_on_node(s, from), swaps, best);
    try_partner(s, muon_tournament_winner(&s->idlest), swaps, best);
  }
  for (int swaps = 0; swaps < 2; swaps++) {
    for (int32_t i = 0; i < owners && best->given == NO_CLASS && s->trials_left > 0; i++) {
      s->cursor = (s->cursor + 1) % owners;
      try_partner(s, problem->first_owner + s->cursor, swaps, best);
    }
  }
  return best->given != NO_CLASS;
}

/* A move changes the traffic of every holder on the two nodes. */
static void retime_node(search *s, int32_t first) {
  int32_t rank = first;
  do {
    const double seconds = muon_cost_model_seconds(s->model, rank, NULL, 0);
    if (seconds != s->idlest.keys[rank]) {
      muon_tournament_set(&s->slowest, rank, -seconds);
      muon_tournament_set(&s->idlest, rank, seconds);
    }
    rank = s->next_on_node[rank];
  } while (rank != first);
}

static muon_status prepare(search *s) {
  const muon_problem *problem = s->model->problem;
  const int32_t ranks = problem->args.member_count;
  MUON_NEW(s->next_on_node, ranks);
  MUON_NEW(s->last_of_node, ranks);
  MUON_TRY(muon_tournament_create(&s->slowest, ranks));
  MUON_TRY(muon_tournament_create(&s->idlest, ranks));
  for (int32_t rank = 0; rank < ranks; rank++) {
    s->slowest.keys[rank] = s->idlest.keys[rank] = INFINITY;
    s->last_of_node[rank] = -1;
  }
  for (int32_t rank = problem->first_owner; rank < ranks; rank++) {
    s->idlest.keys[rank] = muon_cost_model_seconds(s->model, rank, NULL, 0);
    s->slowest.keys[rank] = -s->idlest.keys[rank];
    int32_t *last = &s->last_of_node[problem->args.members[rank].node];
    s->next_on_node[rank] = *last < 0 ? rank : s->next_on_node[*last];
    if (*last >= 0) s->next_on_node[*last] = rank;
    *last = rank;
  }
  muon_tournament_start(&s->slowest, ranks);
  muon_tournament_start(&s->idlest, ranks);
  return MUON_OK;
}

muon_status muon_search_refine(muon_cost_model *model, bool move_whole) {
  search s = {.model = model,
              .move_whole = move_whole,
              .trials_left =
                  TRIALS_AT_LEAST + TRIALS_PER_MATRIX * model->problem->args.layout->matrix_count};
  muon_status status = prepare(&s);
  move best;
  while (status == MUON_OK && find_move(&s, &best)) {
    status = execute(model, &best);
    retime_node(&s, best.from);
    retime_node(&s, best.to);
  }
  muon_tournament_destroy(&s.slowest);
  muon_tournament_destroy(&s.idlest);
  free(s.next_on_node);
  free(s.last_of_node);
  return status;
}

/* ---- Returning whole matrices ---- */

static bool find_return(const muon_cost_model *model, int32_t rank, double limit, move *found) {
  const muon_problem *problem = model->problem;
  int64_t count;
  const muon_owned_class *owned = muon_cost_model_owned(model, rank, &count);
  for (int64_t p = 0; p < count; p++) {
    const muon_sharding *sharding = muon_class_sharding(problem, owned[p].class_id);
    const muon_rank_overlap *overlaps = muon_sharding_overlaps(problem, sharding);
    if (holds_whole(problem, owned[p].class_id, rank)) continue;
    for (int32_t s = 0; s < sharding->overlap_count && overlaps[s].elements == sharding->distinct;
         s++) {
      *found = (move){rank, overlaps[s].rank, owned[p].class_id, NO_CLASS, 0};
      if (price(model, found, limit) <= limit) return true;
    }
  }
  return false;
}

muon_status muon_search_return_whole(muon_cost_model *model, double limit_seconds) {
  if (model->problem->first_owner > 0) return MUON_OK;
  /* A matrix that leaves a rank makes room for that rank's own, so sweep until nothing moves. */
  for (bool moved = true; moved;) {
    moved = false;
    for (int32_t rank = 0; rank < model->problem->args.member_count; rank++) {
      for (move back; find_return(model, rank, limit_seconds, &back); moved = true)
        MUON_TRY(execute(model, &back));
    }
  }
  return MUON_OK;
}
