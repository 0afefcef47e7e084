/* The fuzzers run in a scratch folder that holds a copy of tests/data/checkpoint. */
#ifndef FUZZ_H
#define FUZZ_H

#include "base/base.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define HOLDS(condition) ((condition) ? (void)0 : abort())

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static inline void write_input(const char *path, const void *data, size_t size) {
  remove(path); /* ext4 flushes a file that is truncated and rewritten */
  FILE *file = fopen(path, "wb");
  HOLDS(file && fwrite(data, 1, size, file) == size && fclose(file) == 0);
}

#endif
