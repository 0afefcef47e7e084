#include "plan/ledger.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define UPDATE_BYTES 2

/* fmax() is a call into libm, on the balancer's hottest path. */
static double larger(double a, double b) { return a > b ? a : b; }

muon_status muon_ledger_create(const muon_problem *problem, muon_ledger *ledger) {
  const int32_t ranks = problem->args.member_count;
  *ledger = (muon_ledger){.problem = problem};
  MUON_NEW(ledger->loads, ranks);
  MUON_NEW(ledger->parcels, ranks);
  const double agreement = ranks > 1 ? problem->args.profile->latency_seconds : 0;
  for (int32_t rank = 0; rank < ranks; rank++) {
    ledger->verdict_seconds =
        larger(ledger->verdict_seconds, problem->chores[rank].measure_seconds + agreement);
  }
  return MUON_OK;
}

void muon_ledger_destroy(muon_ledger *ledger) {
  for (int32_t rank = 0; ledger->parcels && rank < ledger->problem->args.member_count; rank++)
    free(ledger->parcels[rank].data);
  free(ledger->parcels);
  free(ledger->loads);
}

void muon_ledger_clear(muon_ledger *ledger) {
  for (int32_t rank = 0; rank < ledger->problem->args.member_count; rank++) {
    ledger->loads[rank] = (muon_burden){0};
    ledger->parcels[rank].size = 0;
  }
}

/* ---- Traffic ---- */

/* Which replica sends a reduced gradient is the schedule's choice; muon_ledger_shares() spreads
 * those bytes over the replicas. */
static void charge_holder(muon_burden *load, const muon_home *home, int reach, int64_t elements) {
  if (home->all_send) load->bytes[MUON_GATHER][MUON_SENT][reach] += elements * home->wire_bytes;
  load->bytes[MUON_SCATTER][MUON_RECEIVED][reach] += elements * UPDATE_BYTES;
}

/* For `count` matrices whose owner shares the holder's node, or is the holder. */
static void correct_holder(muon_burden *load, const muon_home *home, const muon_stake *stake,
                           muon_change change) {
  charge_holder(load, home, MUON_FAR, -change.count * stake->elements);
  if (stake->rank != change.owner)
    charge_holder(load, home, MUON_NEAR, change.count * stake->elements);
}

static void charge_owner(muon_burden *load, const muon_home *home, const muon_stake *stake,
                         int64_t count) {
  const int64_t near = home->all_send ? stake->node_copies : stake->node_distinct;
  const int64_t all = home->all_send ? home->copies : home->distinct;
  int64_t *gathered = load->bytes[MUON_GATHER][MUON_RECEIVED];
  int64_t *scattered = load->bytes[MUON_SCATTER][MUON_SENT];
  gathered[MUON_NEAR] += count * home->wire_bytes * (near - stake->elements);
  gathered[MUON_FAR] += count * home->wire_bytes * (all - near);
  scattered[MUON_NEAR] += count * UPDATE_BYTES * (stake->node_copies - stake->elements);
  scattered[MUON_FAR] += count * UPDATE_BYTES * (home->copies - stake->node_copies);
}

void muon_ledger_open(muon_ledger *ledger, int32_t lot) {
  const muon_home *home = muon_lot_home(ledger->problem, lot);
  const muon_stake *stakes = muon_home_stakes(ledger->problem, home);
  const int64_t count = muon_problem_lot(ledger->problem, lot)->count;
  for (int32_t s = 0; s < home->stake_count; s++)
    charge_holder(&ledger->loads[stakes[s].rank], home, MUON_FAR, count * stakes[s].elements);
}

/* ---- Ownership ---- */

/* The index of the rank's first parcel that is not before (kind, lot). */
static int64_t lower_bound(const muon_parcel *parcels, int64_t count, int32_t kind, int32_t lot) {
  int64_t low = 0;
  while (low < count) {
    const int64_t middle = (low + count) / 2;
    if (parcels[middle].kind < kind ||
        (parcels[middle].kind == kind && parcels[middle].lot < lot)) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

/* Whether the change starts a batch on its owner (1), ends one (-1), or neither. */
static int batches_gained(const muon_ledger *ledger, muon_change change) {
  int64_t count;
  const muon_parcel *parcels = muon_ledger_parcels(ledger, change.owner, &count);
  const int32_t kind = muon_problem_lot(ledger->problem, change.lot)->kind;
  const int64_t first = lower_bound(parcels, count, kind, 0);
  if (first == count || parcels[first].kind != kind) return change.count > 0;
  const bool alone = first + 1 == count || parcels[first + 1].kind != kind;
  return alone && parcels[first].count + change.count == 0 ? -1 : 0;
}

static void charge(const muon_ledger *ledger, muon_burden *load, int32_t rank, muon_change change) {
  const muon_problem *problem = ledger->problem;
  if (problem->args.members[rank].node != problem->args.members[change.owner].node) return;
  const muon_home *home = muon_lot_home(problem, change.lot);
  const muon_stake stake = muon_home_stake(problem, home, rank);
  correct_holder(load, home, &stake, change);
  if (rank != change.owner) return;
  const muon_kind *kind = muon_lot_kind(problem, change.lot);
  charge_owner(load, home, &stake, change.count);
  load->state_bytes += change.count * kind->state_bytes;
  load->work_seconds += (double)change.count * kind->seconds +
                        batches_gained(ledger, change) * problem->args.profile->batch_seconds;
}

static muon_status update_parcels(muon_ledger *ledger, muon_change change) {
  muon_bytes *bytes = &ledger->parcels[change.owner];
  const int32_t kind = muon_problem_lot(ledger->problem, change.lot)->kind;
  int64_t count;
  const muon_parcel *before = muon_ledger_parcels(ledger, change.owner, &count);
  const int64_t at = lower_bound(before, count, kind, change.lot);
  const bool known = at < count && before[at].lot == change.lot;
  if (!known) MUON_TRY(muon_bytes_resize(bytes, bytes->size + (int64_t)sizeof(muon_parcel)));
  muon_parcel *parcel = (muon_parcel *)bytes->data + at;
  if (!known) {
    memmove(parcel + 1, parcel, (size_t)(count - at) * sizeof *parcel);
    *parcel = (muon_parcel){kind, change.lot, change.count};
  } else if ((parcel->count += change.count) == 0) {
    memmove(parcel, parcel + 1, (size_t)(count - at - 1) * sizeof *parcel);
    bytes->size -= (int64_t)sizeof *parcel;
  }
  return MUON_OK;
}

muon_status muon_ledger_apply(muon_ledger *ledger, muon_change change) {
  const muon_problem *problem = ledger->problem;
  const muon_home *home = muon_lot_home(problem, change.lot);
  int32_t count;
  const muon_stake *stakes =
      muon_home_on_node(problem, home, problem->args.members[change.owner].node, &count);
  for (const muon_stake *stake = stakes; stake < stakes + count; stake++) {
    if (stake->rank != change.owner)
      correct_holder(&ledger->loads[stake->rank], home, stake, change);
  }
  charge(ledger, &ledger->loads[change.owner], change.owner, change);
  return update_parcels(ledger, change);
}

/* ---- Time ---- */

/* Links carry both directions at once. Between the CPUs of a node, though, a transfer is copying,
 * and each end does half of it. */
static double phase_seconds(const muon_profile *profile, const int64_t bytes[2][MUON_REACHES]) {
  double sent = (double)bytes[MUON_SENT][MUON_NEAR] / profile->node_bytes_per_second;
  double received = (double)bytes[MUON_RECEIVED][MUON_NEAR] / profile->node_bytes_per_second;
  if (profile->device != MUON_DEVICE_CUDA) sent = received = (sent + received) / 2;
  sent += (double)bytes[MUON_SENT][MUON_FAR] / profile->network_bytes_per_second;
  received += (double)bytes[MUON_RECEIVED][MUON_FAR] / profile->network_bytes_per_second;
  return sent + received > 0 ? larger(sent, received) + profile->latency_seconds : 0;
}

static double wire_seconds(const muon_profile *profile, const muon_burden *load) {
  return phase_seconds(profile, load->bytes[MUON_GATHER]) +
         phase_seconds(profile, load->bytes[MUON_SCATTER]);
}

static double step_seconds(const muon_ledger *ledger, int32_t rank, const muon_burden *load) {
  const muon_problem *problem = ledger->problem;
  const double busy =
      load->work_seconds / muon_problem_rate(problem, rank) + problem->chores[rank].other_seconds;
  const double wire = wire_seconds(problem->args.profile, load);
  const double hidden = problem->args.profile->overlap * (busy < wire ? busy : wire);
  return ledger->verdict_seconds + busy + wire - hidden;
}

double muon_ledger_seconds(const muon_ledger *ledger, int32_t rank, const muon_change *changes,
                           int32_t count) {
  muon_burden load = ledger->loads[rank];
  for (int32_t i = 0; i < count; i++) charge(ledger, &load, rank, changes[i]);
  const int64_t cap = ledger->problem->args.members[rank].state_cap_bytes;
  return cap > 0 && load.state_bytes > cap ? INFINITY : step_seconds(ledger, rank, &load);
}

/* ---- Shares ---- */

/* Adds up a rank's parcels, and what it fetches of each lot. */
static void count_parcels(const muon_ledger *ledger, int32_t rank, muon_share *share,
                          int64_t (*fetched)[MUON_REACHES]) {
  const muon_problem *problem = ledger->problem;
  int64_t count;
  const muon_parcel *parcels = muon_ledger_parcels(ledger, rank, &count);
  *share = (muon_share){0};
  for (int64_t p = 0; p < count; p++) {
    const muon_kind *kind = muon_lot_kind(problem, parcels[p].lot);
    const muon_home *home = muon_lot_home(problem, parcels[p].lot);
    const muon_stake stake = muon_home_stake(problem, home, rank);
    share->matrices += parcels[p].count;
    share->batches += p == 0 || parcels[p].kind != parcels[p - 1].kind;
    share->m2n += (double)parcels[p].count * muon_kind_m2n(kind);
    share->flops += (double)parcels[p].count * kind->flops;
    share->work_seconds += (double)parcels[p].count * kind->seconds;
    muon_burden load = {0};
    charge_owner(&load, home, &stake, parcels[p].count);
    for (int reach = 0; reach < MUON_REACHES; reach++)
      fetched[parcels[p].lot][reach] += load.bytes[MUON_GATHER][MUON_RECEIVED][reach];
  }
  share->work_seconds += (double)share->batches * problem->args.profile->batch_seconds;
}

/* Replicas take equal turns at sending a reduced gradient. */
static void spread_sends(const muon_problem *problem, const muon_home *home,
                         const int64_t fetched[MUON_REACHES], muon_burden *loads) {
  const muon_stake *stakes = muon_home_stakes(problem, home);
  for (int reach = 0; reach < MUON_REACHES; reach++) {
    int64_t bytes = fetched[reach], copies = home->copies;
    for (int32_t s = 0; s < home->stake_count && bytes > 0; s++) {
      const int64_t part = (int64_t)((double)bytes * ((double)stakes[s].elements / (double)copies));
      loads[stakes[s].rank].bytes[MUON_GATHER][MUON_SENT][reach] += part;
      bytes -= part;
      copies -= stakes[s].elements;
    }
  }
}

/* The work is summed afresh, so that equal assignments get equal times however they came about. */
static void finish_share(const muon_ledger *ledger, int32_t rank, muon_burden load,
                         muon_share *share) {
  load.work_seconds = share->work_seconds;
  share->work_seconds /= muon_problem_rate(ledger->problem, rank);
  share->state_bytes = load.state_bytes;
  share->wire_seconds = wire_seconds(ledger->problem->args.profile, &load);
  share->seconds = step_seconds(ledger, rank, &load);
  for (int phase = MUON_GATHER; phase <= MUON_SCATTER; phase++) {
    for (int reach = 0; reach < MUON_REACHES; reach++) {
      share->sent_bytes[reach] += load.bytes[phase][MUON_SENT][reach];
      share->received_bytes[reach] += load.bytes[phase][MUON_RECEIVED][reach];
    }
  }
}

muon_status muon_ledger_shares(const muon_ledger *ledger, muon_share *shares) {
  const muon_problem *problem = ledger->problem;
  const int32_t ranks = problem->args.member_count, lots = problem->lot_ids.count;
  int64_t(*fetched)[MUON_REACHES] = muon_allocate(lots, sizeof *fetched);
  muon_burden *loads = muon_allocate(ranks, sizeof *loads);
  const bool allocated = fetched && loads;
  if (allocated) {
    memcpy(loads, ledger->loads, (size_t)ranks * sizeof *loads);
    for (int32_t rank = 0; rank < ranks; rank++)
      count_parcels(ledger, rank, &shares[rank], fetched);
    for (int32_t lot = 0; lot < lots; lot++) {
      const muon_home *home = muon_lot_home(problem, lot);
      if (!home->all_send) spread_sends(problem, home, fetched[lot], loads);
    }
    for (int32_t rank = 0; rank < ranks; rank++)
      finish_share(ledger, rank, loads[rank], &shares[rank]);
  }
  free(fetched);
  free(loads);
  return allocated ? MUON_OK : MUON_ERROR_MEMORY;
}
