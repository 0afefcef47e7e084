/* gram_rational on tiny matrices, many at a time, with one in each lane of the CPU's vectors. */
#ifndef MUON_LANES_H
#define MUON_LANES_H

#include "method/method.h"

/* How many matrices of this recipe a thread takes at a time; 0 if it cannot use lanes. */
int64_t muon_lanes_width(const muon_device *device, const muon_recipe *recipe);

/* Advances the momenta of a batch's matrices [first, first + count), which are at most that many,
 * and delivers their updates. Any that is unusual gets no update, and flags that are not 0. */
muon_status muon_lanes_run(muon_device *worker, const muon_batch *batch, int64_t first,
                           int64_t count);

#endif
