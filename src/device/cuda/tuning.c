/* Reads MUONSHARD_CUDA_TUNING; see tuning.h. The defaults are the best by tests/gpu/predict. */
#include "device/cuda/tuning.h"

#include <stdlib.h>
#include <string.h>

#define CONSTANT(name, usual, least, most, step)                                                   \
  { #name, offsetof(muon_tuning, name), usual, least, most, step }

static const struct constant {
  const char *name;
  size_t offset;
  int32_t usual;
  int32_t least;
  int32_t most;
  int32_t step; /* it divides the value */
} constants[] = {
    CONSTANT(least_split_side, 384, 128, 65536, 1),
    CONSTANT(block_side, 256, 128, 2048, 128),
    CONSTANT(most_strips, 8, 1, 32, 1),
    CONSTANT(least_hopper_side, 128, 64, 65536, 1),
    CONSTANT(tile_width, 0, 0, 256, 64),
    CONSTANT(hopper_delivery, 1, 0, 1, 1),
    CONSTANT(delivery_groups, 8, 1, 64, 1),
};
#define CONSTANTS (sizeof constants / sizeof *constants)

static int32_t *field(muon_tuning *tuning, const struct constant *c) {
  return (int32_t *)((char *)tuning + c->offset);
}

/* `text` is name=value, up to `length`. */
static muon_status assign(muon_tuning *tuning, const char *text, size_t length) {
  const size_t named = strcspn(text, "=,");
  for (const struct constant *c = constants; c < constants + CONSTANTS; c++) {
    if (named != strlen(c->name) || strncmp(text, c->name, named) != 0) continue;
    char *end = NULL;
    const long value = named + 1 < length ? strtol(text + named + 1, &end, 10) : 0;
    MUON_REQUIRE(end == text + length && value >= c->least && value <= c->most &&
                     value % c->step == 0,
                 "MUONSHARD_CUDA_TUNING has '%.*s'; %s goes from %d to %d in steps of %d",
                 (int)length, text, c->name, c->least, c->most, c->step);
    *field(tuning, c) = (int32_t)value;
    return MUON_OK;
  }
  return MUON_FAIL(MUON_ERROR_ARGUMENT, "MUONSHARD_CUDA_TUNING has '%.*s', which is no constant",
                   (int)named, text);
}

muon_status muon_tuning_read(muon_tuning *tuning) {
  for (size_t i = 0; i < CONSTANTS; i++) *field(tuning, &constants[i]) = constants[i].usual;
  const char *text = getenv("MUONSHARD_CUDA_TUNING");
  while (text && *(text += strspn(text, ", "))) {
    const size_t length = strcspn(text, ", ");
    MUON_TRY(assign(tuning, text, length));
    text += length;
  }
  return MUON_OK;
}
