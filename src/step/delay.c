/* See delay.h. */
#include "step/delay.h"

static muon_ahead ahead_of(const muon_decision *d, int64_t parameter) {
  return muon_look_ahead(d->state->plan->look_ahead, d->parameters[parameter].group.lr,
                         d->state->delayed[parameter].rate);
}

/* to = to_scale to + from_scale (the other field), for an owned matrix. */
static void blend(const muon_state *state, int64_t u, muon_field to, float to_scale,
                  float from_scale) {
  const muon_area *area = &state->plan->matrices.units[u].area;
  const muon_field from =
      to == MUON_FIELD_LOOK_AHEAD ? MUON_FIELD_DELAYED_UPDATE : MUON_FIELD_LOOK_AHEAD;
  muon_queue_add(state->queue, area, &area->bounds,
                 &(muon_move){{state->fields[u][from], MUON_F16, .area = area},
                              {state->fields[u][to], MUON_F16, .area = area},
                              from_scale,
                              to_scale});
}

muon_status muon_delay_take_back(const muon_decision *d) {
  const muon_route *route = &d->state->plan->matrices;
  for (int64_t u = 0; u < route->unit_count; u++) {
    const int32_t parameter = route->units[u].parameter;
    if (d->state->delayed[parameter].rate > 0 && !d->parameters[parameter].active)
      blend(d->state, u, MUON_FIELD_DELAYED_UPDATE, 1, -1);
  }
  return muon_queue_flush(d->state->queue);
}

/* The first pass overwrites the update with what the holders will add. So the second works the new
 * look-ahead out from that and from the old one. */
muon_status muon_delay_look_ahead(const muon_decision *d, int32_t round) {
  const muon_route *route = &d->state->plan->matrices;
  for (int pass = 0; d->delays && d->state->plan->look_ahead > 0 && pass < 2; pass++) {
    for (int64_t i = route->order_start[round]; i < route->order_start[round + 1]; i++) {
      const int32_t u = route->order[i];
      if (!d->parameters[route->units[u].parameter].active) continue;
      const muon_ahead k = ahead_of(d, route->units[u].parameter);
      if (pass == 0) blend(d->state, u, MUON_FIELD_DELAYED_UPDATE, k.update, k.before);
      if (pass == 1) blend(d->state, u, MUON_FIELD_LOOK_AHEAD, -k.before * k.portion, k.portion);
    }
    MUON_TRY(muon_queue_flush(d->state->queue));
  }
  return MUON_OK;
}

void muon_delay_note(const muon_decision *d) {
  const muon_plan *plan = d->state->plan;
  for (int64_t e = 0; d->delays && e < plan->layout.entry_count; e++) {
    const bool waits = d->parameters[e].active && plan->layout.entries[e].matrix_count > 0;
    d->state->delayed[e] =
        (muon_delayed){waits, waits && plan->look_ahead > 0 ? ahead_of(d, e).rate : 0};
  }
}
