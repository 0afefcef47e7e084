/* Ranks as threads of one process, over a link that allows no more than NCCL does: nothing is
 * buffered, data is copied as late as possible, and a rank's data batches finish one after another
 * and match in that order, whatever their slots. An order of transfers that could hang on GPUs, or
 * a buffer that is reused too soon, therefore fails here. */
#ifndef TEST_THREADS_H
#define TEST_THREADS_H

#include <muonshard/muonshard.h>

typedef void threads_body(const muon_link *link, void *context);

/* Runs `body` once per rank, and returns when all have. */
void threads_run(int ranks, threads_body *body, void *context);

/* The same, but the slots are independent, as muon_link promises and MPI's tags are. It is for the
 * staged transport, which never runs over NCCL and relies on that (step/prefetch.h). */
void threads_run_tagged(int ranks, threads_body *body, void *context);

#endif
