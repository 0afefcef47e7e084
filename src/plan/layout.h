/* The model as all ranks know it: parameters, the distinct boxes that are held, and matrices. */
#ifndef MUON_LAYOUT_H
#define MUON_LAYOUT_H

#include "method/method.h"
#include "plan/geometry.h"

/* A nonempty piece of some rank, as it is announced to the others. */
typedef struct muon_holding {
  int32_t parameter;
  int32_t rank;
  int32_t piece; /* its index on that rank */
  muon_box box;  /* zero past the parameter's dimensions */
  int32_t holds_momentum;
  int32_t holds_second_moment;
} muon_holding;

typedef struct muon_holder {
  int32_t rank;
  int32_t piece;
} muon_holder;

/* A box of a parameter, with the ranks that hold a replica of it in ascending order. */
typedef struct muon_shard {
  muon_box box;
  const muon_holder *holders;
  int32_t holder_count;
} muon_shard;

typedef struct muon_entry {
  muon_parameter parameter;
  uint64_t name_hash;
  const muon_shard *shards; /* disjoint; together they cover the parameter */
  int32_t shard_count;
  int32_t holder_count; /* over all shards */
  int32_t first_piece;  /* the lowest index that any rank gave it: its place in the forward pass */
  bool averaged;        /* partial, and some shard has replicas */
  bool momentum_held;   /* by the holders, who send the Nesterov input; never if `averaged` */
  bool second_moment_held; /* likewise; it travels to the owner and back */
  int64_t first_matrix;    /* then by stack index, then by block */
  int64_t matrix_count;
} muon_entry;

typedef struct muon_matrix {
  int32_t parameter;
  int32_t block;
  int32_t stack_index;
  int32_t recipe;
} muon_matrix;

typedef struct muon_layout {
  muon_entry *entries; /* sorted by name */
  int64_t entry_count;
  muon_matrix *matrices;
  int64_t matrix_count;
  muon_recipe *recipes; /* distinct */
  int64_t recipe_count;
  muon_shard *shards;
  muon_holder *holders;
} muon_layout;

/* `parameters` are valid and sorted by name, and what they point to outlives the layout. Sorts
 * `holdings`, and refuses pieces that leave a gap or partly overlap. `device` is the owners'. */
muon_status muon_layout_build(const muon_parameter *parameters, int64_t parameter_count,
                              muon_holding *holdings, int64_t holding_count,
                              muon_device_kind device, muon_layout *layout);
/* Chooses the recipes anew. `preferred`, if not NULL, has a method per matrix to take the place of
 * MUON_METHOD_AUTO; a stack follows its first matrix. */
muon_status muon_layout_resolve(muon_layout *layout, const muon_method *preferred,
                                muon_device_kind device);
/* Gives each parameter the methods that it had `before`, if its shapes and options mean the same.
 * They may have come from a save, or from other counts. */
muon_status muon_layout_keep_methods(muon_layout *layout, const muon_layout *before,
                                     muon_device_kind device);
void muon_layout_destroy(muon_layout *layout);

/* The entry's index, or -1. */
int64_t muon_layout_find(const muon_layout *layout, const char *name);

/* The given rank among the holders, or NULL. */
const muon_holder *muon_shard_holder(const muon_shard *shard, int32_t rank);

static inline const muon_recipe *muon_layout_recipe(const muon_layout *layout, int64_t matrix) {
  return &layout->recipes[layout->matrices[matrix].recipe];
}

static inline const muon_entry *muon_layout_entry(const muon_layout *layout, int64_t matrix) {
  return &layout->entries[layout->matrices[matrix].parameter];
}

/* Where a matrix lies in its parameter. */
muon_area muon_layout_area(const muon_layout *layout, int64_t matrix);

#endif
