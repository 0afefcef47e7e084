/* A trainer for tests. Every trainer runs the same test, and a failed check ends the job. */
#ifndef TEST_RIG_H
#define TEST_RIG_H

#include "device/device.h"
#include "plan/geometry.h"

typedef struct test_rig {
  muon_world *world;
  int32_t rank;
  int32_t trainers;
  int32_t services;
  muon_config config; /* with the device and the transport under test */
  muon_device *device;
  int32_t trials;   /* of a seeded search */
  bool cpu_service; /* the service computes on the CPU, whatever the trainers' device */
} test_rig;

typedef struct test {
  const char *name;
  void (*run)(const test_rig *rig);
  int32_t least_trainers;
} test;

#define TEST(function, least_trainers)                                                             \
  { #function, function, least_trainers }

/* Each list ends with an empty entry. */
extern const test holder_tests[], replan_tests[], case_tests[], error_tests[], option_tests[],
    property_tests[], rule_tests[], large_tests[], qk_clip_tests[], wave_tests[];

/* What a failure prints beside its own message, such as the seed. */
extern _Thread_local char rig_context[256];

_Noreturn void rig_fail(const char *file, int line, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

#define EXPECT(condition, ...)                                                                     \
  do {                                                                                             \
    if (!(condition)) rig_fail(__FILE__, __LINE__, __VA_ARGS__);                                   \
  } while (0)

#define OK(call) EXPECT((call) == MUON_OK, "%s: %s", #call, muon_last_error())

#define REFUSED(call, cause)                                                                       \
  EXPECT((call) != MUON_OK && strstr(muon_last_error(), cause), "expected '%s', got '%s'", cause,  \
         muon_last_error())

void *rig_allocate(int64_t count, size_t size);

enum { MOST_PIECES = 160 };

/* A box in device memory, with its own strides. Whatever lies between its elements is NaN. */
typedef struct buffer {
  muon_dtype type;
  int32_t dims;
  muon_box box;
  int64_t span; /* in elements, from the one before the first */
  void *memory;
  muon_tensor tensor;
} buffer;

/* Arrangement 0 is dense; any other is a seed for the order of dimensions and the gaps. Either way
 * the data starts one element past an aligned address. */
buffer buffer_create(const test_rig *rig, muon_dtype type, int32_t dims, muon_box box,
                     uint64_t arrangement);
void buffer_destroy(const test_rig *rig, buffer *b);
/* `whole` is a dense array of `shape`, of which these touch the buffer's box. NULL writes NaN. */
void buffer_write(const test_rig *rig, const buffer *b, const int64_t *shape, const float *whole);
void buffer_read(const test_rig *rig, const buffer *b, const int64_t *shape, float *whole);

typedef struct model {
  const test_rig *rig;
  muon_world *world;
  muon_config config;
  muon_group groups[2]; /* lr 1, with no decay and no momentum */
  double loss_scale;
  int32_t count;
  muon_piece pieces[MOST_PIECES];
  buffer weights[MOST_PIECES]; /* zero at first */
  bool holders;                /* pieces that are added from now on bring a momentum */
  buffer momenta[MOST_PIECES];
  buffer second_moments[MOST_PIECES]; /* zeros, with room to spare, for a test to lend */
  buffer gradient_buffers[MOST_PIECES];
  muon_gradient gradients[MOST_PIECES];
  bool active[MOST_PIECES];
  muon_optimizer *optimizer;
  muon_verdict verdict;
} model;

model *model_create(const test_rig *rig);
void model_destroy(model *m);
int32_t model_add(model *m, muon_parameter parameter, muon_box box, uint64_t arrangement);
/* Adds this rank's chunk along `axis`, as FSDP cuts it, or with -1 the whole parameter. */
int32_t model_add_chunk(model *m, muon_parameter parameter, int32_t axis);
/* `config`, with a transport that allows its options. */
muon_config model_config(const model *m);
muon_status model_start(model *m);
/* `whole` is the whole parameter's, or NULL for none. */
void model_set_gradient(model *m, int32_t piece, const float *whole);
muon_step_args model_args(model *m);
muon_status model_step(model *m);
/* Compares the buffer's box with that of `whole`. A tolerance of 0 asks for the same bits. */
void model_expect(const model *m, int32_t piece, const buffer *b, const float *whole,
                  double tolerance, const char *file, int line);
#define EXPECT_WEIGHT(m, piece, whole, tolerance)                                                  \
  model_expect(m, piece, &(m)->weights[piece], whole, tolerance, __FILE__, __LINE__)
#define EXPECT_GRADIENT(m, piece, whole, tolerance)                                                \
  model_expect(m, piece, &(m)->gradient_buffers[piece], whole, tolerance, __FILE__, __LINE__)
/* Collective. Reads a whole field of the given shape. */
void model_read_state(model *m, const char *name, muon_field field, int32_t dims,
                      const int64_t *shape, float *whole);
/* Collective. Adds up the counters of all ranks; `workspace_bytes` is the largest. */
muon_stats model_totals(model *m);

/* Collective. A temporary folder under the working directory, which all ranks share. */
typedef struct folder {
  char path[32];
} folder;

folder folder_create(const test_rig *rig);
void folder_destroy(const test_rig *rig, const folder *f);

/* A matrix under five steps of PyTorch's coefficients. */
muon_parameter jordan_matrix(const char *name, int64_t rows, int64_t cols);
/* What those steps make of a singular value, in fp64. */
double jordan_gain(double sigma);
int64_t parameter_elements(const muon_parameter *parameter);

uint64_t random_next(uint64_t *state);
int64_t random_below(uint64_t *state, int64_t bound);
/* Values in [-1, 1] that `type` holds exactly. */
float *random_values(uint64_t seed, int64_t count, muon_dtype type);

#endif
