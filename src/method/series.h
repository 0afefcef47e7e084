/* How the CPU reads a batch whose jobs are not all listed (muon_batch.unlisted): as series of
 * matrices that lie evenly spaced in memory and are otherwise alike. */
#ifndef MUON_SERIES_H
#define MUON_SERIES_H

#include "method/method.h"

typedef struct muon_series {
  int64_t first; /* among the batch's matrices */
  int64_t count;
  muon_job job; /* the first's */
  /* From one matrix to the next. */
  int64_t gradient_bytes, momentum_bytes, state_bytes, update_bytes, weight_bytes, squares_bytes;
} muon_series;

/* What is left of a matrix's series, from that matrix on. */
muon_series muon_series_at(const muon_batch *batch, int64_t matrix);
/* Goes on by `count` matrices, into another series if need be. The batch must have that many more.
 */
void muon_series_advance(const muon_batch *batch, int64_t count, muon_series *series);

#endif
