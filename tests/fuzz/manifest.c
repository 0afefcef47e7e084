/* Each input gets a right checksum, or none would get past it, and is then used as a real save. */
#include "format/manifest.h"

#include "../checkpoint/toy.h"
#include "fuzz.h"

static void read_arrays(const muon_checkpoint *checkpoint) {
  muon_array array;
  for (int64_t i = 0; muon_checkpoint_array(checkpoint, i, &array) == MUON_OK; i++) {
    const int64_t bytes =
        muon_shape_elements(array.dims, array.shape) * muon_element_bytes(array.type);
    if (bytes > 1 << 20) continue;
    array.tensor.data = malloc((size_t)bytes + 1);
    (void)muon_checkpoint_read(checkpoint, &array, 1, NULL, 0);
    free(array.tensor.data);
  }
}

static void load(void) {
  static toy model;
  if (!model.optimizer) {
    muon_world *world = NULL;
    HOLDS(muon_world_create_linked(NULL, NULL, &world) == MUON_OK);
    HOLDS(toy_create(world, &(toy_options){MUON_METHOD_STREAMING_POWER, .delay = true}, &model) ==
          MUON_OK);
  }
  /* A refusal must leave the optimizer in use. */
  uint64_t digest = 0;
  if (toy_load(&model, "checkpoint", false) != MUON_OK)
    HOLDS(toy_digest(&model, &digest) == MUON_OK);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  char *text = memcpy(malloc(size + 1), data, size);
  muon_manifest_seal(text, (int64_t)size);
  write_input("checkpoint/" MUON_MANIFEST_NAME, text, size);
  free(text);

  muon_checkpoint *checkpoint = NULL;
  if (muon_checkpoint_open("checkpoint", &checkpoint) != MUON_OK) {
    HOLDS(strstr(muon_last_error(), MUON_MANIFEST_NAME));
    return 0;
  }
  HOLDS(muon_checkpoint_describe(checkpoint).bytes >= 0);
  (void)muon_checkpoint_verify(checkpoint);
  read_arrays(checkpoint);
  muon_checkpoint_close(checkpoint);
  load();
  return 0;
}
