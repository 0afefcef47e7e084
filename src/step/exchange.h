/* Moves gradients, or the Nesterov inputs that holders form of them, to their owners, and results
 * back to the holders. Every rank posts the same transfers in the same order. Rounds are counted,
 * so `rounds` of 2 means rounds 0 and 1. */
#ifndef MUON_EXCHANGE_H
#define MUON_EXCHANGE_H

#include "step/decision.h"
#include "step/workspace.h"

/* One direction of a route in motion. Transfers alternate between two slots. */
typedef struct muon_flow {
  struct muon_cursor {
    int32_t round;
    int32_t slice;
    int64_t count; /* of transfers */
    int32_t moved; /* the rounds up to the latest whole one that had a transfer */
  } posted, finished;
} muon_flow;

/* Of one route. Passive gradients are finished before a matrix's updates move. */
typedef struct muon_exchange {
  const muon_route *route;
  muon_unit_buffers *buffers;
  const muon_decision *decision;
  muon_workspace *workspace;
  const muon_link *link; /* for device memory */
  muon_flow flows[2];    /* by direction */
  /* Which parameters the gather is for. Holders need the verdict to advance their momenta, so a
   * gather that precedes it leaves them to a second one. */
  enum muon_gathering { MUON_GATHER_GRADIENTS, MUON_GATHER_ALL, MUON_GATHER_INPUTS } gathering;
} muon_exchange;

/* Starts both directions from their first round. */
void muon_exchange_rewind(muon_exchange *exchange, enum muon_gathering gathering);
/* Has the gradients of `rounds` rounds summed at their owners, and those of the next round that has
 * any on their way. */
muon_status muon_gather(muon_exchange *exchange, int32_t rounds);
/* Sends whatever has been handed over and has a free slot. */
muon_status muon_gather_handed_over(muon_exchange *exchange);
/* Has the results of `sent` rounds on their way, and those of `applied` rounds at their holders. */
muon_status muon_scatter(muon_exchange *exchange, int32_t sent, int32_t applied);
/* Posts every transfer of the scatter and finishes none, for a link that only notes them. */
muon_status muon_scatter_post_all(muon_exchange *exchange);

#endif
