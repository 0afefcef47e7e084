#include "plan/search.h"
#include "plan/tournament.h"

#include <math.h>

/* The trades that one search may price. */
#define TRIALS_PER_MATRIX 2
#define TRIALS_AT_LEAST 400000

/* A smaller share of the time is rounding error, and could be won in circles. */
#define LEAST_GAIN 1e-9

#define NO_LOT (-1)

/* One matrix of `given` goes from one rank to another, and one of `taken`, if any, comes back. */
typedef struct trade {
  int32_t from;
  int32_t to;
  int32_t given;
  int32_t taken;
  double seconds; /* of the slower of the two afterwards */
} trade;

typedef struct search {
  muon_ledger *ledger;
  bool uproot;
  int64_t trials_left;
  muon_tournament slowest; /* of all that may own anything; a key is minus the time */
  muon_tournament idlest;
  int32_t *next_on_node; /* a ring of each node's owners */
  int32_t *last_of_node;
  int32_t cursor; /* where the latest scan of all ranks ended */
} search;

static int32_t changes_of(const trade *t, muon_change changes[4]) {
  changes[0] = (muon_change){t->given, t->from, -1};
  changes[1] = (muon_change){t->given, t->to, 1};
  changes[2] = (muon_change){t->taken, t->to, -1};
  changes[3] = (muon_change){t->taken, t->from, 1};
  return t->taken == NO_LOT ? 2 : 4;
}

/* Stops early once the time reaches `limit`. */
static double price(const muon_ledger *ledger, const trade *t, double limit) {
  muon_change changes[4];
  const int32_t count = changes_of(t, changes);
  const double receiver = muon_ledger_seconds(ledger, t->to, changes, count);
  if (receiver > limit) return receiver;
  return fmax(receiver, muon_ledger_seconds(ledger, t->from, changes, count));
}

static muon_status execute(muon_ledger *ledger, const trade *t) {
  muon_change changes[4];
  const int32_t count = changes_of(t, changes);
  for (int32_t i = 0; i < count; i++) MUON_TRY(muon_ledger_apply(ledger, changes[i]));
  return MUON_OK;
}

static bool holds_whole(const muon_problem *problem, int32_t lot, int32_t rank) {
  const muon_home *home = muon_lot_home(problem, lot);
  return muon_home_stake(problem, home, rank).elements == home->distinct;
}

static bool may_move(const search *s, int32_t lot, int32_t from, int32_t to) {
  const muon_problem *problem = s->ledger->problem;
  return s->uproot || !holds_whole(problem, lot, from) || holds_whole(problem, lot, to);
}

static void consider(search *s, trade t, trade *best) {
  t.seconds = price(s->ledger, &t, best->seconds);
  if (t.seconds < best->seconds) *best = t;
}

/* Improves `best` with the moves to one rank, or with the swaps. */
static void try_partner(search *s, int32_t to, bool swaps, trade *best) {
  const int32_t from = best->from;
  if (to == from) return;
  int64_t mine, theirs;
  const muon_parcel *given = muon_ledger_parcels(s->ledger, from, &mine);
  const muon_parcel *taken = muon_ledger_parcels(s->ledger, to, &theirs);
  for (int64_t g = 0; g < mine && s->trials_left-- > 0; g++) {
    if (!may_move(s, given[g].lot, from, to)) continue;
    if (!swaps) consider(s, (trade){from, to, given[g].lot, NO_LOT, 0}, best);
    for (int64_t t = 0; swaps && t < theirs; t++, s->trials_left--) {
      if (taken[t].lot != given[g].lot && may_move(s, taken[t].lot, to, from))
        consider(s, (trade){from, to, given[g].lot, taken[t].lot, 0}, best);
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
static bool find_trade(search *s, trade *best) {
  const muon_problem *problem = s->ledger->problem;
  const int32_t from = muon_tournament_winner(&s->slowest);
  const int32_t owners = problem->args.member_count - problem->first_owner;
  *best = (trade){from, from, NO_LOT, NO_LOT, s->idlest.keys[from] * (1 - LEAST_GAIN)};
  for (int swaps = 0; swaps < 2 && best->given == NO_LOT; swaps++) {
    try_partner(s, idlest_on_node(s, from), swaps, best);
    try_partner(s, muon_tournament_winner(&s->idlest), swaps, best);
  }
  for (int swaps = 0; swaps < 2; swaps++) {
    for (int32_t i = 0; i < owners && best->given == NO_LOT && s->trials_left > 0; i++) {
      s->cursor = (s->cursor + 1) % owners;
      try_partner(s, problem->first_owner + s->cursor, swaps, best);
    }
  }
  return best->given != NO_LOT;
}

/* A trade changes the traffic of every holder on the two nodes. */
static void retime_node(search *s, int32_t first) {
  int32_t rank = first;
  do {
    const double seconds = muon_ledger_seconds(s->ledger, rank, NULL, 0);
    if (seconds != s->idlest.keys[rank]) {
      muon_tournament_set(&s->slowest, rank, -seconds);
      muon_tournament_set(&s->idlest, rank, seconds);
    }
    rank = s->next_on_node[rank];
  } while (rank != first);
}

static muon_status prepare(search *s) {
  const muon_problem *problem = s->ledger->problem;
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
    s->idlest.keys[rank] = muon_ledger_seconds(s->ledger, rank, NULL, 0);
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

muon_status muon_search_refine(muon_ledger *ledger, bool uproot) {
  search s = {.ledger = ledger,
              .uproot = uproot,
              .trials_left = TRIALS_AT_LEAST + TRIALS_PER_MATRIX * ledger->problem->matrix_count};
  muon_status status = prepare(&s);
  trade best;
  while (status == MUON_OK && find_trade(&s, &best)) {
    status = execute(ledger, &best);
    retime_node(&s, best.from);
    retime_node(&s, best.to);
  }
  muon_tournament_destroy(&s.slowest);
  muon_tournament_destroy(&s.idlest);
  free(s.next_on_node);
  free(s.last_of_node);
  return status;
}

/* ---- Returning home ---- */

static bool find_return(const muon_ledger *ledger, int32_t rank, double limit, trade *found) {
  const muon_problem *problem = ledger->problem;
  int64_t count;
  const muon_parcel *parcels = muon_ledger_parcels(ledger, rank, &count);
  for (int64_t p = 0; p < count; p++) {
    const muon_home *home = muon_lot_home(problem, parcels[p].lot);
    const muon_stake *stakes = muon_home_stakes(problem, home);
    if (holds_whole(problem, parcels[p].lot, rank)) continue;
    for (int32_t s = 0; s < home->stake_count && stakes[s].elements == home->distinct; s++) {
      *found = (trade){rank, stakes[s].rank, parcels[p].lot, NO_LOT, 0};
      if (price(ledger, found, limit) <= limit) return true;
    }
  }
  return false;
}

muon_status muon_search_return_home(muon_ledger *ledger, double limit_seconds) {
  if (ledger->problem->first_owner > 0) return MUON_OK;
  /* A guest that leaves makes room for its host's own matrices, so sweep until nothing moves. */
  for (bool moved = true; moved;) {
    moved = false;
    for (int32_t rank = 0; rank < ledger->problem->args.member_count; rank++) {
      for (trade back; find_return(ledger, rank, limit_seconds, &back); moved = true)
        MUON_TRY(execute(ledger, &back));
    }
  }
  return MUON_OK;
}
