/* Loads a save into an optimizer's state and the caller's arrays, in three collective calls.
 * Between the last two, the caller may replace `state` by a new one that has the save's methods. */
#ifndef MUON_LOAD_H
#define MUON_LOAD_H

#include "checkpoint/read.h"

typedef struct muon_loading {
  muon_state *state;
  const muon_load_args *args; /* NULL on a service rank */
  muon_run run;               /* rank 0's is brought up to date */
  int32_t options;            /* a service rank takes them from the first agreement's payload */
  muon_checkpoint checkpoint;
  muon_method *methods; /* to go on with, one per matrix */
  bool changes_methods;

  json_t *parameters;         /* the optimizer's own */
  muon_method *saved_methods; /* MUON_METHOD_AUTO for a matrix that the save lacks */
  muon_delayed *delayed;      /* one per entry of the layout */
  bool *normalized;           /* likewise: the save has its second moments */
  muon_items arrays;          /* the caller's memory */
  muon_items fields;          /* the owners' */
  bool fields_filled;         /* while they were tested */
} muon_loading;

/* The trainers' first agreement. */
muon_status muon_load_announce(muon_loading *l, bool partial);
/* Finds the save, refuses one of other matrices, and sets `methods`. */
muon_status muon_load_match(muon_loading *l);
/* A refusal changes nothing. Any later error leaves the state faulted. */
muon_status muon_load_fill(muon_loading *l);
void muon_load_destroy(muon_loading *l);

#endif
