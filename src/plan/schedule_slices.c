/* Cuts the transfer of each of a route's rounds into slices that fit the workspace. */
#include "plan/schedule.h"

muon_box muon_segment_slice(const muon_segment *segment, int64_t slice, int64_t slices) {
  muon_box common = {0};
  muon_box_intersect(segment->area.dims, &segment->area.bounds, &segment->shard->box, &common);
  return muon_box_part(segment->area.dims, &common, slice, slices);
}

int64_t muon_route_slice_bytes(const muon_route *route, int32_t round, muon_direction direction,
                               int64_t slices) {
  int64_t bytes = 0;
  for (int side = 0; side < 2; side++) {
    MUON_FOR_SEGMENTS(segment, route, direction, side, round) {
      if (segment->peer == route->rank || !muon_segment_moves(segment, direction)) continue;
      const muon_box largest = muon_segment_slice(segment, 0, slices);
      const int64_t elements = muon_min(muon_box_elements(segment->area.dims, &largest),
                                        muon_area_overlap(&segment->area, &segment->shard->box));
      bytes += muon_route_wire_bytes(route, segment->parameter, direction, elements);
    }
  }
  return bytes;
}

static bool is_local(const muon_route *route, int32_t round) {
  for (int i = 0; i < 4; i++) {
    MUON_FOR_SEGMENTS(segment, route, i / 2, i % 2, round) {
      if (segment->peer != route->rank || segment->source) return false;
    }
  }
  return true;
}

void muon_route_slice(muon_route *route, const int64_t slot_bytes[2]) {
  for (int32_t round = 0; round < route->rounds; round++) {
    if (is_local(route, round)) continue;
    for (muon_direction d = MUON_GATHER; d <= MUON_SCATTER; d++) {
      const int64_t finest = muon_route_slice_bytes(route, round, d, INT32_MAX);
      const int64_t room = muon_max(slot_bytes[d], finest);
      int64_t slices = 1;
      while (muon_route_slice_bytes(route, round, d, slices) > room) slices += 1 + slices / 4;
      route->slices[2 * round + d] = (int32_t)muon_min(slices, INT32_MAX);
    }
  }
}

const muon_recipe *muon_unit_recipe(const muon_route *route, const muon_unit *unit) {
  return &route->layout->recipes[route->layout->matrices[unit->matrix].recipe];
}
