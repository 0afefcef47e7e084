/* Ranks as threads of one process, over a link that allows no more than NCCL does: nothing is
 * buffered, data is copied as late as possible, and a rank's data batches finish one after another
 * and match in that order, whatever their slots. An order of transfers that could hang on GPUs, or
 * a buffer that is reused too soon, therefore fails here. */
#ifndef TEST_THREADS_H
#define TEST_THREADS_H

#include <muonshard/muonshard.h>

/* Runs `body` once per rank, and returns when all have. */
void threads_run(int ranks, void (*body)(const muon_link *link, void *context), void *context);

#endif
