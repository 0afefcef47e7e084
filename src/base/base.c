/* See base.h. The library and each of its modules have their own copy of this file. */
#include "base/base.h"

#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static char *own_error_buffer(void) {
  static _Thread_local char buffer[MUON_ERROR_BYTES];
  return buffer;
}

char *(*muon_error_buffer)(void) = own_error_buffer;

void muon_error_set(const char *format, ...) {
  char text[MUON_ERROR_BYTES];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  memcpy(muon_error_buffer(), text, strlen(text) + 1);
}

void *muon_allocate(int64_t count, size_t size) {
  void *memory = calloc((size_t)muon_max(count, 1), size);
  if (!memory) muon_error_set("out of host memory for %ld items of %zu bytes", count, size);
  return memory;
}

muon_status muon_bytes_resize(muon_bytes *bytes, int64_t size) {
  if (size > bytes->capacity || !bytes->data) {
    const int64_t capacity = muon_max(size, muon_max(2 * bytes->capacity, 64));
    char *data = realloc(bytes->data, (size_t)capacity);
    MUON_CHECK(data, MUON_ERROR_MEMORY, "out of host memory for %ld bytes", capacity);
    bytes->data = data;
    bytes->capacity = capacity;
  }
  bytes->size = size;
  return MUON_OK;
}

muon_status muon_bytes_append(muon_bytes *bytes, const void *data, int64_t size) {
  MUON_TRY(muon_bytes_resize(bytes, bytes->size + size));
  if (size > 0) memcpy(bytes->data + bytes->size - size, data, (size_t)size);
  return MUON_OK;
}

void muon_free_at(void *variable) { free(*(void **)variable); }

double muon_seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

bool muon_pause(double start_seconds, int64_t timeout_ms, int64_t longest_us) {
  const int64_t waited_us = (int64_t)(1e6 * (muon_seconds() - start_seconds));
  if (timeout_ms >= 0 && waited_us / 1000 >= timeout_ms) return false;
  if (waited_us < 1000) {
    sched_yield();
  } else {
    /* Oversleeping then costs a small share of the time that was lost already. */
    const struct timespec nap = {.tv_nsec = 1000 * muon_min(waited_us / 32, longest_us)};
    nanosleep(&nap, NULL);
  }
  return true;
}

void muon_struct_read(void *to, size_t bytes, const void *from, size_t given_bytes) {
  memcpy(memset(to, 0, bytes), from, given_bytes);
}
