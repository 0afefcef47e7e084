#include "format/model_file.h"

#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  muon_model model;
  muon_error_buffer()[0] = 0;
  if (muon_model_parse((const char *)data, (int64_t)size, 0, &model) == MUON_OK) {
    muon_model_destroy(&model);
  } else {
    HOLDS(muon_last_error()[0]);
  }
  return 0;
}
