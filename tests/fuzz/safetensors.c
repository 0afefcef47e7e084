#include "format/safetensors.h"

#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  muon_safetensors archive;
  write_input("input", data, size);
  if (muon_safetensors_open("input", &archive) != MUON_OK) {
    HOLDS(strstr(muon_last_error(), "input"));
  } else {
    for (const muon_stored *t = archive.tensors; t < archive.tensors + archive.count; t++) {
      HOLDS(t->offset >= 8 && t->bytes >= 0 && t->bytes <= (int64_t)size - t->offset);
      HOLDS(muon_safetensors_find(&archive, t->name) == t);
    }
  }
  muon_safetensors_close(&archive);
  return 0;
}
