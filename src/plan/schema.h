/* The fields of an optimizer's state: each one's name, type and shape, and where it lives. This is
 * the only list of them. The store, the mover, checkpoints, the planner and muon_field_describe()
 * all read it, so a new field is a value of muon_field and a row in schema.c. */
#ifndef MUON_SCHEMA_H
#define MUON_SCHEMA_H

#include "plan/layout.h"

#define MUON_FIELD_COUNT (MUON_FIELD_LOOK_AHEAD + 1)

typedef enum muon_field_form {
  MUON_LIKE_MATRIX,
  MUON_OF_METHOD, /* as muon_method_field_dims() says */
  MUON_PER_LINE   /* of NorMuon */
} muon_field_form;

typedef struct muon_field_spec {
  const char *name; /* in saves, so it never changes */
  muon_dtype type;  /* but see muon_field_type() */
  muon_field_form form;
  bool of_delay; /* it holds nothing unless an update waits */
} muon_field_spec;

extern const muon_field_spec muon_schema[MUON_FIELD_COUNT];

muon_dtype muon_field_type(muon_field field, const muon_parameter *parameter);
muon_placement muon_field_placement(muon_field field, const muon_entry *entry,
                                    const muon_recipe *recipe, bool delay, bool looks_ahead);

/* Of one matrix's part. Returns the number of dimensions. */
int32_t muon_field_sides(muon_field field, const muon_parameter *parameter,
                         const muon_recipe *recipe, int64_t sides[2]);
int64_t muon_field_bytes(muon_field field, const muon_parameter *parameter,
                         const muon_recipe *recipe);
/* What a matrix's state takes on its owner. */
int64_t muon_owner_state_bytes(const muon_entry *entry, const muon_recipe *recipe, bool delay,
                               bool looks_ahead);

/* The number of NorMuon's lines in the first `blocks` blocks of one of the stack's matrices. */
int64_t muon_lines_before(const muon_layout *layout, int64_t entry, int32_t blocks);

/* Of the whole field, which is either the parameter's, a stack of one block's parts, or a stack of
 * all blocks' lines. Returns the number of dimensions. */
int32_t muon_field_shape(muon_field field, const muon_layout *layout, int64_t entry, int32_t block,
                         int64_t shape[MUON_MAX_DIMS]);
/* Where a matrix's part lies in that. */
muon_area muon_field_area(muon_field field, const muon_layout *layout, int64_t matrix);

#endif
