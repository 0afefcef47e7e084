/* The delay's state from step to step. A delayed step scatters the updates that wait, and then
 * leaves its own in their place. With a look-ahead (see muon_ahead), owners form what the holders
 * will add as soon as they have the update, so that this too hides behind the trainers' next pass.
 */
#ifndef MUON_DELAY_H
#define MUON_DELAY_H

#include "step/decision.h"

/* Before the scatter: a parameter without a gradient gets what waits, less the look-ahead. */
muon_status muon_delay_take_back(const muon_decision *d);
/* After a round's arithmetic. */
muon_status muon_delay_look_ahead(const muon_decision *d, int32_t round);
/* After all rounds: notes which updates wait now. */
void muon_delay_note(const muon_decision *d);

#endif
