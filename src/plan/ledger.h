/* The cost model: what each rank computes, stores and moves under an assignment that changes. */
#ifndef MUON_LEDGER_H
#define MUON_LEDGER_H

#include "plan/balance.h"
#include "plan/schedule.h"

enum { MUON_SENT, MUON_RECEIVED };

typedef struct muon_burden {
  double work_seconds; /* at rate 1 */
  int64_t state_bytes;
  int64_t bytes[2][2][MUON_REACHES]; /* by phase, direction and reach */
} muon_burden;

/* The matrices of one lot that a rank owns. */
typedef struct muon_parcel {
  int32_t kind;
  int32_t lot;
  int64_t count;
} muon_parcel;

typedef struct muon_ledger {
  const muon_problem *problem;
  double verdict_seconds; /* no rank starts before the last has measured */
  muon_burden *loads;
  muon_bytes *parcels; /* of each rank, sorted by kind and lot; none is empty */
} muon_ledger;

/* `count` more matrices of `lot`, or fewer, belong to `owner`. */
typedef struct muon_change {
  int32_t lot;
  int32_t owner;
  int64_t count;
} muon_change;

muon_status muon_ledger_create(const muon_problem *problem, muon_ledger *ledger);
void muon_ledger_destroy(muon_ledger *ledger);
void muon_ledger_clear(muon_ledger *ledger);

/* Charges a lot's holders as if its owners were all on other nodes, once. A change then corrects
 * the ranks of one node alone, however many hold the lot. */
void muon_ledger_open(muon_ledger *ledger, int32_t lot);
muon_status muon_ledger_apply(muon_ledger *ledger, muon_change change);

/* A rank's time for a step after some changes, or none. Infinite if they break its cap. */
double muon_ledger_seconds(const muon_ledger *ledger, int32_t rank, const muon_change *changes,
                           int32_t count);

/* Fills one share per rank, once all matrices have owners. */
muon_status muon_ledger_shares(const muon_ledger *ledger, muon_share *shares);

static inline const muon_parcel *muon_ledger_parcels(const muon_ledger *ledger, int32_t rank,
                                                     int64_t *count) {
  *count = ledger->parcels[rank].size / (int64_t)sizeof(muon_parcel);
  return (const muon_parcel *)ledger->parcels[rank].data;
}

#endif
