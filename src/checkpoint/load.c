/* Every rank tests all that it will read, and only when all have passed does any of them write.
 * The state of a new optimizer is zeros and easy to put back, so it is filled as it is tested. */
#include "checkpoint/load.h"

#include "checkpoint/save.h"
#include "format/saves.h"

#include <stdlib.h>
#include <string.h>

/* The bits of the option that trainers announce. */
enum { CHANGE_METHODS = 1, PARTIAL = 2 };

static muon_status match_geometry(const muon_loading *l, const char *name, const json_t *saved) {
  const json_t *ours = json_object_get(json_object_get(l->parameters, name), "geometry");
  const json_t *theirs = json_object_get(saved, "geometry");
  if (json_equal(ours, theirs)) return MUON_OK;
  char texts[2][400] = {""};
  json_dumpb(theirs, texts[0], sizeof texts[0] - 1, JSON_COMPACT);
  json_dumpb(ours, texts[1], sizeof texts[1] - 1, JSON_COMPACT);
  return MUON_FAIL(MUON_ERROR_MISMATCH, "%s has parameter '%s' as %s, but this optimizer as %s",
                   l->checkpoint.path, name, texts[0], texts[1]);
}

/* Auto stands only for methods that keep no state, and that take the parameter's options. */
static bool can_adopt(const muon_layout *layout, int64_t matrix, muon_method method) {
  const muon_recipe *now = muon_layout_recipe(layout, matrix);
  muon_method_options options =
      layout->entries[layout->matrices[matrix].parameter].parameter.method;
  if (options.method != MUON_METHOD_AUTO) return false;
  muon_recipe recipe;
  options.method = method;
  return muon_recipe_resolve(&options, now->device, now->rows, now->cols, &recipe) == MUON_OK &&
         muon_recipe_state_floats(&recipe) == 0;
}

static muon_status match_parameter(muon_loading *l, int64_t e) {
  const muon_layout *layout = &l->state->plan->layout;
  const muon_entry *entry = &layout->entries[e];
  const char *path = l->checkpoint.path, *name = entry->parameter.name;
  const json_t *saved = json_object_get(l->checkpoint.manifest.parameters, name);
  for (int64_t m = entry->first_matrix; m < entry->first_matrix + entry->matrix_count; m++)
    l->methods[m] = muon_layout_recipe(layout, m)->method;
  if (!saved && l->options & PARTIAL) return MUON_OK;
  MUON_CHECK(saved, MUON_ERROR_MISMATCH, "%s has no matrices of parameter '%s'", path, name);
  MUON_TRY(match_geometry(l, name, saved));

  muon_delayed *delayed = &l->delayed[e];
  *delayed = (muon_delayed){json_is_true(json_object_get(saved, "delayed")),
                            json_number_value(json_object_get(saved, "delayed_rate"))};
  MUON_CHECK(delayed->rate == 0 || (delayed->waits && delayed->rate > 0 && delayed->rate <= 1e15),
             MUON_ERROR_FILE, "%s has a bad delayed_rate for '%s'", path, name);
  MUON_CHECK(!delayed->waits || l->state->plan->delay, MUON_ERROR_MISMATCH,
             "%s holds a delayed update of '%s', so this optimizer needs `delay` too", path, name);
  MUON_CHECK(delayed->rate == 0 || l->state->plan->look_ahead > 0, MUON_ERROR_MISMATCH,
             "%s holds a look-ahead of '%s', so this optimizer needs `look_ahead` too, above 0",
             path, name);
  const json_t *lines = json_object_get(saved, "normalized");
  l->normalized[e] =
      json_equal(lines, json_object_get(json_object_get(l->parameters, name), "normalized"));
  MUON_CHECK(l->normalized[e] || !lines || l->options & CHANGE_METHODS, MUON_ERROR_MISMATCH,
             "%s has second moments of '%s'; ask for the saved `normalize`, or set change_methods",
             path, name);

  for (int64_t m = entry->first_matrix; m < entry->first_matrix + entry->matrix_count; m++) {
    const char *method = json_string_value(
        json_array_get(json_object_get(saved, "methods"), (size_t)layout->matrices[m].block));
    MUON_CHECK(method && muon_method_parse(method, &l->saved_methods[m]) == MUON_OK &&
                   l->saved_methods[m] != MUON_METHOD_AUTO,
               MUON_ERROR_FILE, "%s has an unknown method for '%s'", path, name);
    if (l->options & CHANGE_METHODS || l->saved_methods[m] == l->methods[m]) continue;
    MUON_CHECK(can_adopt(layout, m, l->saved_methods[m]), MUON_ERROR_MISMATCH,
               "%s trained '%s' with %s, but this optimizer uses %s; ask for the saved method, "
               "or set change_methods",
               path, name, method, muon_method_name(l->methods[m]));
    l->methods[m] = l->saved_methods[m];
    l->changes_methods = true;
  }
  return MUON_OK;
}

static muon_status match_parameters(muon_loading *l) {
  const muon_layout *layout = &l->state->plan->layout;
  MUON_NEW(l->saved_methods, layout->matrix_count);
  MUON_NEW(l->methods, layout->matrix_count);
  MUON_NEW(l->delayed, layout->entry_count);
  MUON_NEW(l->normalized, layout->entry_count);
  MUON_TRY(muon_parameters_describe(l->state, &l->parameters));
  for (int64_t e = 0; e < layout->entry_count; e++) {
    if (layout->entries[e].matrix_count > 0) MUON_TRY(match_parameter(l, e));
  }
  if (l->options & PARTIAL) return MUON_OK;
  const char *name = NULL;
  const json_t *saved = NULL;
  json_object_foreach((json_t *)l->checkpoint.manifest.parameters, name, saved) {
    MUON_CHECK(json_object_get(l->parameters, name), MUON_ERROR_MISMATCH,
               "%s has matrices of parameter '%s', but this optimizer has none", l->checkpoint.path,
               name);
  }
  return MUON_OK;
}

static muon_status find(muon_loading *l) {
  MUON_TRY(muon_saves_find(l->args->path, l->checkpoint.path));
  MUON_CHECK(l->checkpoint.path[0], MUON_ERROR_FILE, "there is no checkpoint at %s", l->args->path);
  return MUON_OK;
}

static muon_status agree(const muon_loading *l, muon_status status) {
  return muon_channel_agree(l->state->channel, MUON_CALL_LOAD, status, NULL, NULL);
}

muon_status muon_load_match(muon_loading *l) {
  muon_checkpoint *c = &l->checkpoint;
  const bool first = l->args && l->state->channel.world->info.rank == 0;
  MUON_TRY(muon_checkpoint_share_path(l->state->channel, MUON_CALL_LOAD, first ? find(l) : MUON_OK,
                                      c->path));
  muon_status status = muon_manifest_read(c->path, &c->manifest);
  if (status == MUON_OK) status = match_parameters(l);
  if (status == MUON_OK && first) status = muon_saves_resume(c->path, &c->manifest.origin, &l->run);
  return agree(l, status);
}

/* A matrix that the save lacks, and a method or a rule that it did not use, start afresh. */
static bool is_saved(const muon_loading *l, muon_field field, int64_t matrix) {
  const int32_t e = l->state->plan->layout.matrices[matrix].parameter;
  if (muon_schema[field].form == MUON_OF_METHOD)
    return l->saved_methods[matrix] == l->methods[matrix];
  if (muon_schema[field].form == MUON_PER_LINE) return l->normalized[e];
  return l->saved_methods[matrix] != MUON_METHOD_AUTO && muon_field_is_live(field, l->delayed[e]);
}

static bool lends_momentum(const muon_loading *l, int64_t piece, bool saved) {
  const muon_entry *entry = muon_plan_entry(l->state->plan, piece);
  return entry->momentum_held && is_saved(l, MUON_FIELD_MOMENTUM, entry->first_matrix) == saved;
}

static muon_status visit(const muon_loading *l, const muon_items *items, muon_visit kind) {
  return muon_checkpoint_visit(&l->checkpoint, items, kind, l->state->queue);
}

static muon_status test(muon_loading *l) {
  const muon_plan *plan = l->state->plan;
  muon_device *device = l->state->queue->device;
  MUON_TRY(device->table->use_stream(device, l->args ? l->args->stream : NULL));
  for (int64_t u = 0; u < plan->matrices.unit_count; u++) {
    for (muon_field field = 0; field < MUON_FIELD_COUNT; field++) {
      if (is_saved(l, field, plan->matrices.units[u].matrix))
        MUON_TRY(muon_items_add_field(&l->fields, l->state, plan->matrices.units[u].matrix, field,
                                      l->state->fields[u][field]));
    }
  }
  for (int64_t i = 0; i < plan->piece_count; i++) {
    if (lends_momentum(l, i, true)) MUON_TRY(muon_items_add_piece(&l->arrays, l->state, i));
    if (l->normalized[plan->pieces[i].parameter])
      MUON_TRY(muon_items_add_second_moments(&l->arrays, l->state, i));
  }
  MUON_TRY(visit(l, &l->arrays, MUON_VISIT_TEST));
  l->fields_filled = !l->state->touched;
  return visit(l, &l->fields, l->fields_filled ? MUON_VISIT_BOTH : MUON_VISIT_TEST);
}

/* Returns `refusal`, unless the device fails. */
static muon_status undo(const muon_loading *l, muon_status refusal) {
  if (!l->fields_filled) return refusal;
  const muon_status status = muon_queue_clear(l->state->queue, l->state->memory, l->state->bytes);
  l->state->faulted |= status != MUON_OK;
  return status == MUON_OK ? refusal : status;
}

static muon_status clear_unsaved(const muon_loading *l) {
  const muon_plan *plan = l->state->plan;
  for (const muon_unit *u = plan->matrices.units;
       u < plan->matrices.units + plan->matrices.unit_count; u++) {
    for (muon_field field = 0; field < MUON_FIELD_COUNT; field++) {
      if (!is_saved(l, field, u->matrix)) MUON_TRY(muon_state_clear(l->state, field, u->matrix));
    }
  }
  for (int64_t i = 0; i < plan->piece_count; i++) {
    int64_t m = 0;
    const int64_t end = muon_state_moment_matrices(l->state, i, &m);
    if (m < end && !l->normalized[plan->pieces[i].parameter]) {
      float *moments = l->state->lent[i].second_moment;
      const int32_t blocks = muon_parameter_blocks(&muon_plan_entry(plan, i)->parameter);
      muon_queue_zero(l->state->queue, moments,
                      (end - m) / blocks *
                          muon_lines_before(&plan->layout, plan->pieces[i].parameter, blocks));
    }
    const muon_move zero = {.to = muon_state_momentum(l->state, i)};
    if (!zero.to.data || !lends_momentum(l, i, false)) continue;
    const muon_area area = muon_area_of_box(muon_plan_entry(plan, i)->parameter.dims, zero.to.box);
    muon_queue_add(l->state->queue, &area, zero.to.box, &zero);
  }
  return muon_queue_flush(l->state->queue);
}

static muon_status fill(muon_loading *l) {
  MUON_TRY(clear_unsaved(l));
  if (!l->fields_filled) MUON_TRY(visit(l, &l->fields, MUON_VISIT_FILL));
  MUON_TRY(visit(l, &l->arrays, MUON_VISIT_FILL));
  MUON_TRY(muon_items_copy(&l->arrays, true));
  return muon_queue_wait(l->state->queue);
}

muon_status muon_load_fill(muon_loading *l) {
  muon_state *state = l->state;
  muon_status status = agree(l, test(l));
  if (status == MUON_OK) {
    /* From here an error can only come from the machine, and leaves the state half new. */
    state->touched = true;
    status = agree(l, fill(l));
    state->faulted = status != MUON_OK;
    memcpy(state->delayed, l->delayed,
           (size_t)state->plan->layout.entry_count * sizeof *l->delayed);
    state->progress = l->checkpoint.manifest.progress;
  } else {
    status = undo(l, status);
  }
  /* They may have memory on the state's device, which the caller may now close. */
  muon_items_destroy(&l->arrays);
  return status;
}

void muon_load_destroy(muon_loading *l) {
  muon_manifest_destroy(&l->checkpoint.manifest);
  json_decref(l->parameters);
  free(l->saved_methods);
  free(l->methods);
  free(l->delayed);
  free(l->normalized);
  muon_items_destroy(&l->arrays);
  muon_items_destroy(&l->fields);
}

muon_status muon_load_announce(muon_loading *l, bool partial) {
  const muon_load_args *args = l->args;
  const muon_status status =
      args ? muon_items_add_arrays(&l->arrays, args->arrays, args->array_count, args->blob,
                                   args->blob_bytes)
           : MUON_FAIL(MUON_ERROR_ARGUMENT, "muon_checkpoint_load: the arguments are NULL");
  l->options = (args && args->change_methods ? CHANGE_METHODS : 0) | (partial ? PARTIAL : 0);
  return muon_checkpoint_announce(l->state->channel, MUON_CALL_LOAD, status, args ? args->path : "",
                                  l->options);
}
