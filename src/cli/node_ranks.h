/* A process's place among the ranks of its node, as its launcher tells it before MPI starts. */
#ifndef MUON_NODE_RANKS_H
#define MUON_NODE_RANKS_H

#include "base/base.h"

/* A member is -1 if no launcher says. */
typedef struct muon_node_ranks {
  int32_t index;
  int32_t count;
} muon_node_ranks;

muon_node_ranks muon_node_ranks_find(void);

#endif
