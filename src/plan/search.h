/* The balancer's ways to start an assignment and to improve one. */
#ifndef MUON_SEARCH_H
#define MUON_SEARCH_H

#include "plan/ledger.h"

/* Fills a ledger from scratch. The balanced policy gives each matrix, the costliest first, to the
 * holder that finishes it soonest; MUON_ERROR_ARGUMENT means that the caps left it no room. */
muon_status muon_search_start(muon_ledger *ledger, muon_policy policy);

/* As the balanced start, but a rank that takes a matrix goes on taking its like until it reaches
 * `level_seconds`, which makes few and large batches. */
muon_status muon_search_fill(muon_ledger *ledger, double level_seconds);

/* Fills a ledger from scratch with an eye on the caps alone: the largest matrix first, to the rank
 * that it leaves the least room on. */
muon_status muon_search_pack(muon_ledger *ledger);

/* Relieves the slowest rank by moves and swaps, in time linear in the matrices. A matrix that is
 * whole on its owner goes to a rank that lacks it only if `uproot`. */
muon_status muon_search_refine(muon_ledger *ledger, bool uproot);

/* Returns matrices to ranks that hold them whole, as long as no rank passes `limit_seconds`. */
muon_status muon_search_return_home(muon_ledger *ledger, double limit_seconds);

#endif
