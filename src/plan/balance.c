/* The balanced policy runs several searches (search.h) and keeps the best result: a greedy start,
 * refined first with whole matrices left on their holders and then with all free to move, and
 * perhaps a second start that makes fewer batches. The plain policies give the time to beat. */
#include "plan/balance.h"

#include "plan/search.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A predicted gain below this share of the step is within the model's error, and so is no reason to
 * move a matrix that is whole where it is. */
#define WORTH_MOVING 0.01

typedef struct balancer {
  muon_cost_model model; /* holds the current assignment */
  muon_rank_cost *trial;
  int32_t *owners; /* these three describe the best so far */
  muon_rank_cost *costs;
  double seconds;
} balancer;

const char *muon_policy_name(muon_policy policy) {
  static const char *const names[] = {"balanced", "m2n", "round_robin", "equal_counts"};
  return (size_t)policy < sizeof names / sizeof *names ? names[policy] : NULL;
}

static int32_t first_past_cap(const muon_problem *problem, const muon_rank_cost *costs) {
  for (int32_t rank = 0; rank < problem->args.member_count; rank++) {
    const int64_t cap = problem->args.members[rank].state_cap_bytes;
    if (cap > 0 && costs[rank].state_bytes > cap) return rank;
  }
  return -1;
}

muon_status muon_costs_check_caps(const muon_problem *problem, const muon_rank_cost *costs) {
  const int32_t rank = first_past_cap(problem, costs);
  MUON_REQUIRE(
      rank < 0,
      "the policy gives rank %d %ld bytes of state, past its cap of %ld; only the balanced "
      "policy looks at caps",
      rank, costs[rank].state_bytes, problem->args.members[rank].state_cap_bytes);
  return MUON_OK;
}

double muon_costs_seconds(const muon_problem *problem, const muon_rank_cost *costs) {
  double seconds = 0;
  for (int32_t rank = 0; rank < problem->args.member_count; rank++)
    seconds = fmax(seconds, costs[rank].seconds);
  return seconds;
}

double muon_costs_imbalance(const muon_problem *problem, const muon_rank_cost *costs) {
  double most = 0, work = 0, rates = 0, fastest = 0, costliest = 0;
  for (int32_t rank = 0; rank < problem->args.member_count; rank++) {
    if (rank < problem->first_owner && costs[rank].matrices == 0) continue;
    const double rate = muon_problem_rate(problem, rank);
    most = fmax(most, costs[rank].work_seconds);
    work += costs[rank].work_seconds * rate;
    rates += rate;
    fastest = fmax(fastest, rate);
  }
  for (int32_t class_id = 0; class_id < problem->class_ids.count; class_id++) {
    const muon_matrix_class *each = muon_problem_class(problem, class_id);
    costliest = fmax(costliest, each->seconds + each->batch_seconds);
  }
  return most > 0 ? most / fmax(work / rates, costliest / fastest) : 1;
}

/* ---- From counts to owners ---- */

/* A rank takes one matrix of a class. */
typedef struct pick {
  int32_t class_id;
  int32_t rank;
  double position; /* among the rank's picks of the class, from 0 to 1 */
} pick;

static int by_position(const void *left, const void *right) {
  const pick *a = left, *b = right;
  if (a->class_id != b->class_id) return MUON_COMPARE(a->class_id, b->class_id);
  return a->position != b->position ? MUON_COMPARE(a->position, b->position)
                                    : MUON_COMPARE(a->rank, b->rank);
}

/* The search decides only how many matrices of a class a rank owns. This spreads them evenly over
 * the class, and so over the layers: gradients that are handed over during the backward pass then
 * keep all links busy, not one after another. */
static muon_status list_owners(const muon_cost_model *model, int32_t *owners) {
  const muon_problem *problem = model->problem;
  pick *picks = muon_allocate(problem->args.layout->matrix_count, sizeof *picks);
  int64_t *next = muon_allocate(problem->class_ids.count, sizeof *next);
  const bool allocated = picks && next;
  if (allocated) {
    int64_t filled = 0, count;
    for (int32_t rank = 0; rank < problem->args.member_count; rank++) {
      const muon_owned_class *owned = muon_cost_model_owned(model, rank, &count);
      for (int64_t p = 0; p < count; p++) {
        for (int64_t i = 0; i < owned[p].count; i++)
          picks[filled++] = (pick){owned[p].class_id, rank, (double)i / (double)owned[p].count};
      }
    }
    qsort(picks, (size_t)filled, sizeof *picks, by_position);
    while (filled-- > 0) next[picks[filled].class_id] = filled;
    for (int64_t matrix = 0; matrix < problem->args.layout->matrix_count; matrix++)
      owners[matrix] = picks[next[problem->matrix_classes[matrix]]++].rank;
  }
  free(picks);
  free(next);
  return allocated ? MUON_OK : MUON_ERROR_MEMORY;
}

/* ---- Comparing assignments ---- */

/* The current assignment's time, which is infinite if it breaks a cap. */
static double evaluate(balancer *b) {
  const muon_problem *problem = b->model.problem;
  muon_cost_model_report(&b->model, b->trial);
  return first_past_cap(problem, b->trial) < 0 ? muon_costs_seconds(problem, b->trial) : INFINITY;
}

/* Makes the current assignment the result if it takes no longer than `limit`. */
static muon_status keep_if_within(balancer *b, double limit) {
  const double seconds = evaluate(b);
  if (seconds > limit) return MUON_OK;
  b->seconds = seconds;
  memcpy(b->costs, b->trial, (size_t)b->model.problem->args.member_count * sizeof *b->costs);
  return b->owners ? list_owners(&b->model, b->owners) : MUON_OK;
}

/* Refines the current assignment, and keeps the result if it takes no longer than `bound`. */
static muon_status improve(balancer *b, double bound) {
  const double noise = 2 * b->model.problem->args.profile->latency_seconds;
  MUON_TRY(muon_search_refine(&b->model, false));
  MUON_TRY(keep_if_within(b, bound));
  MUON_TRY(muon_search_refine(&b->model, true));
  const double tolerated = evaluate(b) * (1 + WORTH_MOVING) + noise;
  if (b->seconds <= tolerated) return MUON_OK;
  MUON_TRY(muon_search_return_whole(&b->model, fmin(tolerated, bound)));
  return keep_if_within(b, fmin(b->seconds, bound));
}

/* The fastest of the plain policies that keeps the caps. */
static muon_status find_baseline(balancer *b, muon_policy *baseline, double *bound) {
  *bound = INFINITY;
  for (muon_policy policy = MUON_POLICY_M2N; muon_policy_name(policy); policy++) {
    MUON_TRY(muon_search_start(&b->model, policy));
    const double seconds = evaluate(b);
    if (seconds >= *bound) continue;
    *bound = seconds;
    *baseline = policy;
  }
  return MUON_OK;
}

/* Tries again with few, large batches if starting batches takes a real share of the step. */
static muon_status consolidate(balancer *b) {
  const muon_problem *problem = b->model.problem;
  const int32_t owners = problem->args.member_count - problem->first_owner;
  const double fewest = fmax(1, (double)problem->args.layout->recipe_count / owners);
  double saving = 0;
  for (int32_t rank = problem->first_owner; rank < problem->args.member_count; rank++) {
    saving += ((double)b->costs[rank].batches - fewest) * problem->args.profile->batch_seconds /
              muon_problem_rate(problem, rank) / owners;
  }
  if (saving < WORTH_MOVING * b->seconds) return MUON_OK;
  /* The nudge keeps a rank that would just reach the level from stopping one matrix short. */
  const muon_status status = muon_search_fill(&b->model, (b->seconds - saving) * (1 + 1e-9));
  if (status == MUON_OK) return improve(b, b->seconds);
  return status == MUON_ERROR_ARGUMENT ? MUON_OK : status;
}

static muon_status run_balanced(balancer *b) {
  muon_policy baseline = MUON_POLICY_M2N;
  double bound;
  MUON_TRY(find_baseline(b, &baseline, &bound));
  muon_status status = muon_search_start(&b->model, MUON_POLICY_BALANCED);
  if (status == MUON_ERROR_ARGUMENT) status = muon_search_pack(&b->model);
  if (status == MUON_OK) {
    MUON_TRY(improve(b, bound));
  } else if (status != MUON_ERROR_ARGUMENT || isinf(bound)) {
    return status;
  }
  if (!isinf(b->seconds)) return consolidate(b);
  MUON_TRY(muon_search_start(&b->model, baseline));
  MUON_TRY(keep_if_within(b, bound));
  return improve(b, bound);
}

static muon_status run(balancer *b, const muon_problem *problem, muon_policy policy) {
  MUON_TRY(muon_cost_model_create(problem, &b->model));
  MUON_NEW(b->trial, problem->args.member_count);
  if (policy == MUON_POLICY_BALANCED) return run_balanced(b);
  MUON_TRY(muon_search_start(&b->model, policy));
  return keep_if_within(b, INFINITY);
}

muon_status muon_balance(const muon_problem *problem, muon_policy policy, int32_t *owners,
                         muon_rank_cost *costs) {
  balancer b = {.owners = owners, .costs = costs, .seconds = INFINITY};
  const muon_status status = run(&b, problem, policy);
  muon_cost_model_destroy(&b.model);
  free(b.trial);
  return status;
}
