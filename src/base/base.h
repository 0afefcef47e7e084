/* Errors, host memory, time and integer helpers, for the library and its modules. */
#ifndef MUON_BASE_H
#define MUON_BASE_H

#include <muonshard/muonshard.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifdef __CUDACC__
#define MUON_INLINE static inline __host__ __device__
#else
#define MUON_INLINE static inline
#endif

#define MUON_ERROR_BYTES 1536

/* This thread's message. A module points it at the library's when it is attached. */
extern char *(*muon_error_buffer)(void);

/* The arguments may include muon_last_error(), to add context to it. */
void muon_error_set(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Records the message and evaluates to `status`. */
#define MUON_FAIL(status, ...) (muon_error_set(__VA_ARGS__), (status))

#define MUON_CHECK(condition, status, ...)                                                         \
  do {                                                                                             \
    if (!(condition)) return MUON_FAIL(status, __VA_ARGS__);                                       \
  } while (0)

#define MUON_REQUIRE(condition, ...) MUON_CHECK(condition, MUON_ERROR_ARGUMENT, __VA_ARGS__)

#define MUON_TRY(call)                                                                             \
  do {                                                                                             \
    const muon_status tried = (call);                                                              \
    if (tried != MUON_OK) return tried;                                                            \
  } while (0)

/* Zeroed host memory, released by free(). A count of 0 still gives a pointer. */
void *muon_allocate(int64_t count, size_t size);

/* Sets `pointer` to `count` zeroed elements, or returns the error from the calling function. */
#define MUON_NEW(pointer, count)                                                                   \
  do {                                                                                             \
    (pointer) = (__typeof__(pointer))muon_allocate(count, sizeof(__typeof__(*(pointer))));         \
    if (!(pointer)) return MUON_ERROR_MEMORY;                                                      \
  } while (0)

/* Bytes that grow. Zero is empty, and free(data) releases them. */
typedef struct muon_bytes {
  char *data;
  int64_t size;
  int64_t capacity;
} muon_bytes;

muon_status muon_bytes_resize(muon_bytes *bytes, int64_t size);
muon_status muon_bytes_append(muon_bytes *bytes, const void *data, int64_t size);

/* For a local variable that is a pointer or muon_bytes: frees its memory when it goes out of scope,
 * so that the function may return anywhere. */
#define MUON_AUTOFREE __attribute__((cleanup(muon_free_at)))
void muon_free_at(void *variable);

/* Goes through a packed list: muon_bytes with items of varying length, each of which begins with
 * `int64_t size`, the distance to the next. */
#define MUON_EACH_PACKED(type, item, list)                                                         \
  for (type *item = (type *)(list)->data; /* NOLINT(bugprone-macro-parentheses) */                 \
       (item) && (char *)(item) < (list)->data + (list)->size;                                     \
       (item) = (type *)((char *)(item) + (item)->size))

/* Copies a public struct of `given_bytes`, which an older program's may be less than `bytes`, and
 * zeroes the fields that it lacks. */
void muon_struct_read(void *to, size_t bytes, const void *from, size_t given_bytes);

/* A monotonic clock. */
double muon_seconds(void);

/* One pause of a polling loop that began at `start_seconds`: a yield at first, then sleeps that
 * grow with the wait, up to `longest_us`. Returns false once `timeout_ms` (-1: none) has passed. */
bool muon_pause(double start_seconds, int64_t timeout_ms, int64_t longest_us);

MUON_INLINE int64_t muon_min(int64_t a, int64_t b) { return a < b ? a : b; }
MUON_INLINE int64_t muon_max(int64_t a, int64_t b) { return a > b ? a : b; }
MUON_INLINE int64_t muon_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
MUON_INLINE int64_t muon_round_up(int64_t a, int64_t b) { return muon_ceil_div(a, b) * b; }
MUON_INLINE int64_t muon_dtype_bytes(muon_dtype type) { return type == MUON_F32 ? 4 : 2; }

/* Hands out parts of one allocation. With no `base` it only counts, so that one function both sizes
 * and divides a buffer. */
typedef struct muon_arena {
  char *base;
  int64_t used;
} muon_arena;

static inline void *muon_arena_take(muon_arena *arena, int64_t bytes, int64_t alignment) {
  void *part = arena->base ? arena->base + arena->used : NULL;
  arena->used += muon_round_up(bytes, alignment);
  return part;
}

/* For qsort: negative, zero or positive. */
#define MUON_COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

#ifdef __cplusplus
}
#endif

#endif
