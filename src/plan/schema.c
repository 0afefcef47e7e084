/* See schema.h. */
#include "plan/schema.h"

#include "rule/rule.h"

#include <string.h>

const muon_field_spec muon_schema[MUON_FIELD_COUNT] = {
    [MUON_FIELD_MOMENTUM] = {"momentum", MUON_F32},
    [MUON_FIELD_DELAYED_UPDATE] = {"delayed_update", MUON_F16, .of_delay = true},
    [MUON_FIELD_BASIS] = {"basis", MUON_F32, MUON_OF_METHOD},
    [MUON_FIELD_SINGULAR_VALUES] = {"singular_values", MUON_F32, MUON_OF_METHOD},
    [MUON_FIELD_SECOND_MOMENT] = {"second_moment", MUON_F32, MUON_PER_LINE},
    [MUON_FIELD_LOOK_AHEAD] = {"look_ahead", MUON_F16, .of_delay = true}};

const char *muon_field_name(muon_field field) {
  return (unsigned)field < MUON_FIELD_COUNT ? muon_schema[field].name : NULL;
}

muon_dtype muon_field_type(muon_field field, const muon_parameter *parameter) {
  return field == MUON_FIELD_MOMENTUM ? parameter->momentum_type : muon_schema[field].type;
}

muon_placement muon_field_placement(muon_field field, const muon_entry *entry,
                                    const muon_recipe *recipe, bool delay, bool looks_ahead) {
  if ((field == MUON_FIELD_MOMENTUM && entry->momentum_held) ||
      (field == MUON_FIELD_SECOND_MOMENT && entry->second_moment_held))
    return MUON_PLACEMENT_HOLDERS;
  const bool kept[MUON_FIELD_COUNT] = {[MUON_FIELD_MOMENTUM] = true,
                                       [MUON_FIELD_DELAYED_UPDATE] = delay,
                                       [MUON_FIELD_SECOND_MOMENT] = entry->parameter.normalize,
                                       [MUON_FIELD_LOOK_AHEAD] = looks_ahead};
  return kept[field] || muon_method_field_dims(recipe->method, field) > 0 ? MUON_PLACEMENT_OWNERS
                                                                          : MUON_PLACEMENT_NONE;
}

int32_t muon_field_sides(muon_field field, const muon_parameter *parameter,
                         const muon_recipe *recipe, int64_t sides[2]) {
  const int64_t rows = recipe->rows, cols = recipe->cols;
  const int32_t count = muon_method_field_dims(recipe->method, field);
  sides[0] = count ? muon_min(rows, cols) : rows;
  sides[1] = count == 0 ? cols : count == 2 ? sides[0] : 1;
  if (muon_schema[field].form != MUON_PER_LINE) return count ? count : 2;
  sides[0] = muon_normalizes_columns(parameter, rows, cols) ? cols : rows;
  sides[1] = 1;
  return 1;
}

int64_t muon_field_bytes(muon_field field, const muon_parameter *parameter,
                         const muon_recipe *recipe) {
  int64_t sides[2];
  muon_field_sides(field, parameter, recipe, sides);
  return sides[0] * sides[1] * muon_dtype_bytes(muon_field_type(field, parameter));
}

int64_t muon_owner_state_bytes(const muon_entry *entry, const muon_recipe *recipe, bool delay,
                               bool looks_ahead) {
  int64_t bytes = 0;
  for (muon_field field = 0; field < MUON_FIELD_COUNT; field++) {
    if (muon_field_placement(field, entry, recipe, delay, looks_ahead) == MUON_PLACEMENT_OWNERS)
      bytes += muon_field_bytes(field, &entry->parameter, recipe);
  }
  return bytes;
}

int64_t muon_lines_before(const muon_layout *layout, int64_t entry, int32_t blocks) {
  const muon_entry *e = &layout->entries[entry];
  int64_t lines = 0, sides[2];
  for (int32_t block = 0; block < blocks; block++, lines += sides[0])
    muon_field_sides(MUON_FIELD_SECOND_MOMENT, &e->parameter,
                     muon_layout_recipe(layout, e->first_matrix + block), sides);
  return lines;
}

int32_t muon_field_shape(muon_field field, const muon_layout *layout, int64_t entry, int32_t block,
                         int64_t shape[MUON_MAX_DIMS]) {
  const muon_entry *e = &layout->entries[entry];
  memcpy(shape, e->parameter.shape, sizeof e->parameter.shape);
  if (muon_schema[field].form == MUON_LIKE_MATRIX) return e->parameter.dims;
  shape[0] = muon_parameter_stack(&e->parameter);
  const int32_t dims = muon_field_sides(
      field, &e->parameter, muon_layout_recipe(layout, e->first_matrix + block), shape + 1);
  if (muon_schema[field].form == MUON_PER_LINE)
    shape[1] = muon_lines_before(layout, entry, muon_parameter_blocks(&e->parameter));
  return 1 + dims;
}

muon_area muon_field_area(muon_field field, const muon_layout *layout, int64_t matrix) {
  if (muon_schema[field].form == MUON_LIKE_MATRIX) return muon_layout_area(layout, matrix);
  const muon_matrix *m = &layout->matrices[matrix];
  muon_box box = {{m->stack_index}, {1}};
  const int32_t dims = muon_field_sides(field, &layout->entries[m->parameter].parameter,
                                        muon_layout_recipe(layout, matrix), box.extent + 1);
  if (muon_schema[field].form == MUON_PER_LINE)
    box.offset[1] = muon_lines_before(layout, m->parameter, m->block);
  if (dims == 1) box.extent[2] = 0;
  return muon_area_of_box(1 + dims, &box);
}
