/* `muonshard serve --beside TRAINER`: all ranks of a node run this one command. The last serves on
 * the node's spare cores, and each of the others becomes the trainer, on a few cores of its own. */
#ifndef MUON_BESIDE_H
#define MUON_BESIDE_H

#include "base/base.h"

/* Returns only on the rank that is to serve, bound to `*cores` cores. `trainer` ends with NULL.
 * `trainer_cores` 0 means half of a trainer's share of the node, and at most 4. */
muon_status muon_beside(char **trainer, int32_t trainer_cores, int32_t *cores);

/* Of one hardware thread. */
typedef struct muon_processor {
  int32_t number;
  int32_t package;
  int32_t core; /* the lowest number among its siblings */
} muon_processor;

/* Keeps the processors of rank `index` of a node with `trainers`, and sets their count. Cores are
 * cut into equal runs, one per trainer, so that trainers are spread over the sockets as GPUs are. A
 * trainer has the first cores of its run, and the service one thread on each of the others. */
muon_status muon_processors_share(muon_processor *processors, int32_t *count, int32_t trainers,
                                  int32_t trainer_cores, int32_t index);

#endif
