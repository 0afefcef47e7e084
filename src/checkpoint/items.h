/* To a save, everything is a named tensor that ranks hold boxes of: a matrix's momentum as much as
 * the caller's arrays and blob. Items are this rank's boxes. */
#ifndef MUON_ITEMS_H
#define MUON_ITEMS_H

#include "format/manifest.h"
#include "state/state.h"

#define MUON_ARRAY_PREFIX "array/"
#define MUON_BLOB_KEY "blob"

/* Arrays that are named by their keys, with their boxes and strides spelled out and zero past their
 * dimensions. Zero is empty. */
typedef struct muon_items {
  muon_bytes storage;
  muon_array *at;
  int64_t count;
  muon_bytes copies;       /* dense stand-ins for lent momenta whose strides no box can describe */
  const muon_state *state; /* whose those are */
} muon_items;

/* Checks the caller's arguments and adds them. */
muon_status muon_items_add_arrays(muon_items *items, const muon_array *arrays, int64_t count,
                                  const void *blob, int64_t blob_bytes);
/* Adds a matrix's field, which is dense at `data`, unless that is NULL. */
muon_status muon_items_add_field(muon_items *items, const muon_state *state, int64_t serial,
                                 muon_field field, void *data);
/* Adds those that this rank lends for a piece. */
muon_status muon_items_add_second_moments(muon_items *items, const muon_state *state,
                                          int64_t piece);
/* Adds the momentum that this rank lends for a piece, as boxes of the matrices that owners save. */
muon_status muon_items_add_piece(muon_items *items, const muon_state *state, int64_t piece);
/* Fills the dense stand-ins from the holders' momenta, or the other way round. */
muon_status muon_items_copy(const muon_items *items, bool to_holders);
void muon_items_destroy(muon_items *items);

muon_stored muon_item_whole(const muon_array *item);

typedef struct muon_shape_text {
  char text[16 + 24 * MUON_MAX_DIMS];
} muon_shape_text;

/* As "F32 [4, 2]". */
muon_shape_text muon_stored_text(const muon_stored *tensor);

/* The manifest's "parameters": how each is cut, its methods, and whether an update waits. */
muon_status muon_parameters_describe(const muon_state *state, json_t **parameters);

#endif
