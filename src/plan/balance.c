#include "plan/balance.h"

#include "plan/search.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A predicted gain below this share of the step is within the model's error, and so is no reason to
 * move a matrix that is whole where it is. */
#define WORTH_MOVING 0.01

typedef struct contest {
  muon_ledger ledger; /* the assignment being worked on */
  muon_share *trial;
  int32_t *owners; /* these three describe the best so far */
  muon_share *shares;
  double seconds;
} contest;

const char *muon_policy_name(muon_policy policy) {
  static const char *const names[] = {"balanced", "m2n", "round_robin", "equal_counts"};
  return (size_t)policy < sizeof names / sizeof *names ? names[policy] : NULL;
}

static int32_t first_past_cap(const muon_problem *problem, const muon_share *shares) {
  for (int32_t rank = 0; rank < problem->args.member_count; rank++) {
    const int64_t cap = problem->args.members[rank].state_cap_bytes;
    if (cap > 0 && shares[rank].state_bytes > cap) return rank;
  }
  return -1;
}

muon_status muon_shares_check(const muon_problem *problem, const muon_share *shares) {
  const int32_t rank = first_past_cap(problem, shares);
  MUON_REQUIRE(
      rank < 0,
      "the policy gives rank %d %ld bytes of state, past its cap of %ld; only the balanced "
      "policy looks at caps",
      rank, shares[rank].state_bytes, problem->args.members[rank].state_cap_bytes);
  return MUON_OK;
}

double muon_shares_seconds(const muon_problem *problem, const muon_share *shares) {
  double seconds = 0;
  for (int32_t rank = 0; rank < problem->args.member_count; rank++)
    seconds = fmax(seconds, shares[rank].seconds);
  return seconds;
}

double muon_shares_imbalance(const muon_problem *problem, const muon_share *shares) {
  double most = 0, work = 0, rates = 0, fastest = 0, costliest = 0;
  for (int32_t rank = 0; rank < problem->args.member_count; rank++) {
    if (rank < problem->first_owner && shares[rank].matrices == 0) continue;
    const double rate = muon_problem_rate(problem, rank);
    most = fmax(most, shares[rank].work_seconds);
    work += shares[rank].work_seconds * rate;
    rates += rate;
    fastest = fmax(fastest, rate);
  }
  for (int32_t lot = 0; lot < problem->lot_ids.count; lot++)
    costliest = fmax(costliest, muon_lot_kind(problem, lot)->seconds);
  costliest += problem->args.profile->batch_seconds;
  return most > 0 ? most / fmax(work / rates, costliest / fastest) : 1;
}

/* ---- From parcels to owners ---- */

typedef struct seat {
  int32_t lot;
  int32_t rank;
  double place; /* in its lot, from 0 to 1 */
} seat;

static int by_place(const void *left, const void *right) {
  const seat *a = left, *b = right;
  if (a->lot != b->lot) return MUON_COMPARE(a->lot, b->lot);
  return a->place != b->place ? MUON_COMPARE(a->place, b->place) : MUON_COMPARE(a->rank, b->rank);
}

/* Spreads each owner's matrices evenly over their lot, and so over the layers: gradients that are
 * handed over during the backward pass then keep all links busy, not one after another. */
static muon_status deal(const muon_ledger *ledger, int32_t *owners) {
  const muon_problem *problem = ledger->problem;
  seat *seats = muon_allocate(problem->matrix_count, sizeof *seats);
  int64_t *next = muon_allocate(problem->lot_ids.count, sizeof *next);
  const bool allocated = seats && next;
  if (allocated) {
    int64_t filled = 0, count;
    for (int32_t rank = 0; rank < problem->args.member_count; rank++) {
      const muon_parcel *parcels = muon_ledger_parcels(ledger, rank, &count);
      for (int64_t p = 0; p < count; p++) {
        for (int64_t i = 0; i < parcels[p].count; i++)
          seats[filled++] = (seat){parcels[p].lot, rank, (double)i / (double)parcels[p].count};
      }
    }
    qsort(seats, (size_t)filled, sizeof *seats, by_place);
    while (filled-- > 0) next[seats[filled].lot] = filled;
    for (int64_t matrix = 0; matrix < problem->matrix_count; matrix++)
      owners[matrix] = seats[next[muon_problem_lot_of(problem, matrix)]++].rank;
  }
  free(seats);
  free(next);
  return allocated ? MUON_OK : MUON_ERROR_MEMORY;
}

/* ---- The contest ---- */

/* Infinite if the ledger's assignment breaks a cap. */
static muon_status judge(contest *c, double *seconds) {
  const muon_problem *problem = c->ledger.problem;
  MUON_TRY(muon_ledger_shares(&c->ledger, c->trial));
  *seconds =
      first_past_cap(problem, c->trial) < 0 ? muon_shares_seconds(problem, c->trial) : INFINITY;
  return MUON_OK;
}

/* Makes the ledger's assignment the result if it takes no longer than `limit`. */
static muon_status offer(contest *c, double limit) {
  double seconds;
  MUON_TRY(judge(c, &seconds));
  if (seconds > limit) return MUON_OK;
  c->seconds = seconds;
  memcpy(c->shares, c->trial, (size_t)c->ledger.problem->args.member_count * sizeof *c->shares);
  return c->owners ? deal(&c->ledger, c->owners) : MUON_OK;
}

/* Offers what refinement makes of the ledger, if that takes no longer than `bound`. */
static muon_status improve(contest *c, double bound) {
  const double noise = 2 * c->ledger.problem->args.profile->latency_seconds;
  MUON_TRY(muon_search_refine(&c->ledger, false));
  MUON_TRY(offer(c, bound));
  MUON_TRY(muon_search_refine(&c->ledger, true));
  double uprooted;
  MUON_TRY(judge(c, &uprooted));
  const double tolerated = uprooted * (1 + WORTH_MOVING) + noise;
  if (c->seconds <= tolerated) return MUON_OK;
  MUON_TRY(muon_search_return_home(&c->ledger, fmin(tolerated, bound)));
  return offer(c, fmin(c->seconds, bound));
}

/* The fastest of the plain policies that keeps the caps. */
static muon_status find_rival(contest *c, muon_policy *rival, double *bound) {
  *bound = INFINITY;
  for (muon_policy policy = MUON_POLICY_M2N; muon_policy_name(policy); policy++) {
    double seconds;
    MUON_TRY(muon_search_start(&c->ledger, policy));
    MUON_TRY(judge(c, &seconds));
    if (seconds >= *bound) continue;
    *bound = seconds;
    *rival = policy;
  }
  return MUON_OK;
}

/* Tries again with few, large batches if starting batches takes a real share of the step. */
static muon_status consolidate(contest *c) {
  const muon_problem *problem = c->ledger.problem;
  const int32_t owners = problem->args.member_count - problem->first_owner;
  const double fewest = fmax(1, (double)problem->kind_ids.count / owners);
  double saving = 0;
  for (int32_t rank = problem->first_owner; rank < problem->args.member_count; rank++) {
    saving += ((double)c->shares[rank].batches - fewest) * problem->args.profile->batch_seconds /
              muon_problem_rate(problem, rank) / owners;
  }
  if (saving < WORTH_MOVING * c->seconds) return MUON_OK;
  /* The nudge keeps a rank that would just reach the level from stopping one matrix short. */
  const muon_status status = muon_search_fill(&c->ledger, (c->seconds - saving) * (1 + 1e-9));
  if (status == MUON_OK) return improve(c, c->seconds);
  return status == MUON_ERROR_ARGUMENT ? MUON_OK : status;
}

static muon_status run_balanced(contest *c) {
  muon_policy rival = MUON_POLICY_M2N;
  double bound;
  MUON_TRY(find_rival(c, &rival, &bound));
  muon_status status = muon_search_start(&c->ledger, MUON_POLICY_BALANCED);
  if (status == MUON_ERROR_ARGUMENT) status = muon_search_pack(&c->ledger);
  if (status == MUON_OK) {
    MUON_TRY(improve(c, bound));
  } else if (status != MUON_ERROR_ARGUMENT || isinf(bound)) {
    return status;
  }
  if (!isinf(c->seconds)) return consolidate(c);
  MUON_TRY(muon_search_start(&c->ledger, rival));
  MUON_TRY(offer(c, bound));
  return improve(c, bound);
}

static muon_status run(contest *c, const muon_problem *problem, muon_policy policy) {
  MUON_REQUIRE(muon_policy_name(policy), "%d is not a policy", (int)policy);
  MUON_TRY(muon_ledger_create(problem, &c->ledger));
  MUON_NEW(c->trial, problem->args.member_count);
  if (policy == MUON_POLICY_BALANCED) return run_balanced(c);
  MUON_TRY(muon_search_start(&c->ledger, policy));
  return offer(c, INFINITY);
}

muon_status muon_balance(const muon_problem *problem, muon_policy policy, int32_t *owners,
                         muon_share *shares) {
  contest c = {.owners = owners, .shares = shares, .seconds = INFINITY};
  const muon_status status = run(&c, problem, policy);
  muon_ledger_destroy(&c.ledger);
  free(c.trial);
  return status;
}
