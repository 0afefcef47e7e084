/* The device memory that steps use and that holds nothing between them. It is allocated once, and
 * divided among the transfers and the rounds as the plan says. */
#ifndef MUON_WORKSPACE_H
#define MUON_WORKSPACE_H

#include "state/state.h"

/* Of a matrix, or of a chunk of a passive gradient. */
typedef struct muon_unit_buffers {
  float *sum;   /* what is gathered; NULL for a direct unit */
  void *result; /* a matrix's fp16 update, which with `delay` is state; a chunk's sum */
  bool applied; /* in the open step, it and its unlisted units (muon_unit) need no scatter */
  /* Where holders keep the second moment: this rank's piece of the matrix, or else room for it. */
  int32_t piece;
  float *second_moment;
} muon_unit_buffers;

/* What one slot of the link sends and receives. */
typedef struct muon_transfer_buffer {
  char *data;
  int64_t bytes;
  muon_message *messages; /* the sends, then the receives */
  int32_t count;
  int64_t sent_bytes;
} muon_transfer_buffer;

typedef struct muon_workspace {
  const muon_state *state;
  char *memory; /* within the cap */
  int64_t bytes;
  char *whole_sums; /* beside it, if the plan gathers first */
  int64_t whole_sum_bytes;
  int32_t *moving; /* per owned matrix: muon_job.moving */
  /* Also beside it: the room for second moments, and hyperball's updates. */
  char *held_memory;
  int64_t held_bytes;
  void **held_updates;       /* per piece: NULL, or dense fp16 for its box */
  const muon_segment **held; /* where this rank's pieces meet matrices, whoever owns those */
  int64_t held_count;

  muon_unit_buffers *matrices; /* one per unit of each route */
  muon_unit_buffers *passive;
  muon_transfer_buffer slots[MUON_LINK_SLOTS];
  /* Two rounds are under way at a time. Each has its updates first, and then its batches' memory.
   */
  char *kept[2];
  int64_t *update_bytes; /* per round */
  char *scratch;
} muon_workspace;

/* `state` is set. */
muon_status muon_workspace_create(muon_workspace *w);
void muon_workspace_destroy(muon_workspace *w);
/* An owned matrix's, wherever it is during a step. */
float *muon_workspace_second_moment(const muon_workspace *w, int32_t unit);
/* The memory for the sums of a passive route's largest round. */
int64_t muon_passive_round_bytes(const muon_route *route);

#endif
