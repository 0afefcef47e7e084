/* What the last trainer alone gets wrong is an error on all of them, and changes nothing. */
#include "optimizer/optimizer.h"
#include "ranks/rig.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const float A[] = {3, 0, 0, 4, 0, 0, 0, 0};
static const float ZEROS[8];

static bool is_culprit(const test_rig *rig) { return rig->rank == rig->trainers - 1; }

static model *replicated_model(const test_rig *rig) {
  model *m = model_create(rig);
  model_add_chunk(m, jordan_matrix("w", 4, 2), -1);
  model_add_chunk(m, jordan_matrix("other", 4, 2), -1);
  model_set_gradient(m, 0, A);
  model_set_gradient(m, 1, A);
  return m;
}

#define SETUP_REFUSES(change, cause)                                                               \
  do {                                                                                             \
    model *m = replicated_model(rig);                                                              \
    muon_parameter *p = &m->pieces[0].parameter;                                                   \
    if (is_culprit(rig)) (void)p, (change);                                                        \
    REFUSED(model_start(m), cause);                                                                \
    model_destroy(m);                                                                              \
  } while (0)

static void bad_descriptions_are_refused(const test_rig *rig) {
  static char long_name[MUON_MAX_NAME_BYTES + 2] = {[0 ... MUON_MAX_NAME_BYTES] = 'x'};
  const int64_t sizes[] = {1, 2};
  SETUP_REFUSES(p->split = ((muon_split){.blocks = 2, .sizes = sizes}),
                "'w': its split sizes add up to 3");
  SETUP_REFUSES(p->split.blocks = 3, "'w': its split needs a multiple of 3");
  SETUP_REFUSES(p->dims = 1, "'w': it has one dimension");
  SETUP_REFUSES((p->dims = 4, p->shape[2] = p->shape[3] = 1), "'w': it has 4 dimensions");
  SETUP_REFUSES(p->dims = 9, "'w': it has 9 dimensions");
  SETUP_REFUSES(p->shape[1] = -2, "'w': dimension 1 has size -2");
  SETUP_REFUSES(p->shape[1] = INT64_MAX, "'w': it has more than the limit");
  SETUP_REFUSES(p->shape[0] = p->shape[1] = 100000, "'w': its matrices are 100000 x 100000");
  SETUP_REFUSES(p->gradient_type = (muon_dtype)7, "'w': its gradient type is 7");
  SETUP_REFUSES(p->name = NULL, "has no name");
  SETUP_REFUSES(p->name = long_name, "longer than the limit");
  SETUP_REFUSES(p->name = "caf\xe9", "not UTF-8");
  SETUP_REFUSES(m->pieces[0].box.offset[0] = 1, "'w': offset 1 and extent 4 do not fit");
  SETUP_REFUSES(m->pieces[0].weight.data = NULL, "'w': its weight is NULL");
  SETUP_REFUSES(m->pieces[0].weight.strides[0] = 0, "'w': its weight has stride 0");
  SETUP_REFUSES(m->pieces[1].weight = m->pieces[0].weight, "share storage");
  SETUP_REFUSES(m->pieces[1].weight.data = (float *)m->pieces[0].weight.data + 7, "share storage");
  SETUP_REFUSES(m->pieces[1].momentum = m->pieces[0].weight, "momentum of");
  SETUP_REFUSES(m->pieces[0].momentum = m->pieces[0].weight, "of 'w' share storage");
  SETUP_REFUSES(m->pieces[1].parameter.name = "w", "registers the same piece twice");
  SETUP_REFUSES(m->pieces[0].box.extent[0] = 3,
                rig->trainers > 1 ? "'w': pieces of ranks" : "'w': its pieces leave a gap");
  SETUP_REFUSES((p->name = "new", m->pieces[0].box.extent[0] = 3), "'new': its pieces leave a gap");
  SETUP_REFUSES((p->name = "new", p->method.steps = 1000), "parameter 'new': ");
  SETUP_REFUSES(m->config.size = 0, "MUON_CONFIG_INIT");
  SETUP_REFUSES(m->config.max_grad_norm = NAN, "max_grad_norm is nan");
  SETUP_REFUSES(m->config.resources.threads = -1, "threads is -1");
  SETUP_REFUSES(m->config.profile_path = "no/such/profile", "no/such/profile");
}

static void ranks_that_disagree_at_setup_are_refused(const test_rig *rig) {
  SETUP_REFUSES(p->shape[0] = 5, "'w' differ in its shape");
  SETUP_REFUSES(p->weight_type = MUON_BF16, "'w' differ in its types");
  SETUP_REFUSES(p->partial = true, "'w' differ in its kind of gradients");
  SETUP_REFUSES(p->method.steps = 6, "'w' differ in its cut, split, scale, rules or method");
  SETUP_REFUSES(m->config.seed = 1, "the setting 'seed'");
  SETUP_REFUSES(m->config.delay = true, "the setting 'delay'");
}

/* A refused step leaves the optimizer ready for the next. */
#define STEP_REFUSES(change, cause)                                                                \
  for (int early = 0; early < 2; early++) {                                                        \
    model *m = replicated_model(rig);                                                              \
    m->config.early = early;                                                                       \
    OK(model_start(m));                                                                            \
    if (is_culprit(rig)) (change);                                                                 \
    REFUSED(model_step(m), cause);                                                                 \
    expect_recovery(m);                                                                            \
  }

static void expect_recovery(model *m) {
  EXPECT_WEIGHT(m, 0, ZEROS, 0);
  EXPECT_WEIGHT(m, 1, ZEROS, 0);
  m->groups[0] = m->groups[1];
  m->loss_scale = 0;
  model_set_gradient(m, 0, A);
  OK(model_step(m));
  const float scale = -sqrtf(2);
  EXPECT_WEIGHT(
      m, 0, ((float[8]){scale * (float)jordan_gain(0.6), 0, 0, scale * (float)jordan_gain(0.8)}),
      0.02);
  model_destroy(m);
}

static void bad_step_arguments_are_refused(const test_rig *rig) {
  STEP_REFUSES(m->groups[0].lr = -1, "lr is -1")
  STEP_REFUSES(m->groups[0].weight_decay = NAN, "weight_decay is nan")
  STEP_REFUSES(m->groups[0].momentum = 1, "momentum is 1")
  STEP_REFUSES(m->loss_scale = INFINITY, "loss_scale is inf")
  STEP_REFUSES(m->gradients[0].tensor.strides[0] = -2, "'w': its gradient has stride -2")
  STEP_REFUSES(m->gradients[0].tensor.data = (char *)m->gradients[0].tensor.data + 1, "not aligned")
}

static void ranks_that_disagree_in_a_step_are_refused(const test_rig *rig) {
  STEP_REFUSES(m->groups[0].lr = 0.5, "different hyperparameters")
  STEP_REFUSES(m->loss_scale = 2, "different loss scales")
  STEP_REFUSES(model_set_gradient(m, 0, NULL), "'w': only some of its pieces have a gradient")
  STEP_REFUSES(model_set_gradient(m, 0, (float[8]){-3, 0, 0, -4}),
               "'w': its replicas have different")
  STEP_REFUSES(model_set_gradient(m, 0, (float[8]){4, 0, 0, 3}), "'w': its replicas have different")
}

/* The passive gradient is longer than one message of the relay. */
static void replicas_that_differ_in_the_last_bit_step_and_stay_equal(const test_rig *rig) {
  enum { LENGTH = 300000 };
  model *m = replicated_model(rig);
  const muon_parameter passive = {
      .name = "table", .dims = 2, .shape = {LENGTH / 100, 100}, .cut = MUON_CUT_PASSIVE};
  const int32_t table =
      model_add(m, passive, muon_box_whole(2, passive.shape), (uint64_t)rig->rank);
  float *first = random_values(1, LENGTH, MUON_F32);
  float *own = random_values(1, LENGTH, MUON_F32);
  for (int32_t i = 0; rig->rank > 0 && i < LENGTH; i += rig->rank) own[i] = nextafterf(own[i], 2);
  model_set_gradient(m, table, own);
  model_set_gradient(m, 0, (float[8]){is_culprit(rig) ? nextafterf(3, 4) : 3, 0, 0, 4});
  OK(model_start(m));
  OK(model_step(m));
  EXPECT_GRADIENT(m, table, first, 0);
  float weight[8];
  float *weights = rig_allocate(rig->trainers, sizeof weight);
  buffer_read(rig, &m->weights[0], m->pieces[0].parameter.shape, weight);
  OK(muon_world_allgather(rig->world, weight, sizeof weight, weights));
  EXPECT(weight[0] < -0.5, "the weight is %g", weight[0]);
  EXPECT_WEIGHT(m, 0, weights, 0);

  for (int32_t i = 0; is_culprit(rig) && i < LENGTH; i++) own[i] *= 1.2F;
  model_set_gradient(m, table, own);
  REFUSED(model_step(m), "'table': its replicas have different");
  model_set_gradient(m, table, first);
  m->pieces[table].group = 1;
  m->groups[1].lr = rig->rank;
  OK(muon_optimizer_destroy(m->optimizer));
  OK(model_start(m));
  REFUSED(model_step(m), "'table': its holders pass different hyperparameters");
  free(first);
  free(own);
  free(weights);
  model_destroy(m);
}

static void different_calls_are_refused(const test_rig *rig) {
  model *m = replicated_model(rig);
  model *second = replicated_model(rig);
  OK(model_start(m));
  OK(model_start(second));
  REFUSED(is_culprit(rig) ? muon_state_read(m->optimizer, NULL, 0, NULL) : model_step(m),
          "called muon_state_read");
  REFUSED(model_step(is_culprit(rig) ? second : m), "different optimizers");
  model_destroy(second);
  expect_recovery(m);
}

static void calls_out_of_order_are_refused(const test_rig *rig) {
  model *m = replicated_model(rig);
  OK(model_start(m));
  const muon_step_args args = model_args(m);
  REFUSED(muon_step_end(m->optimizer), "no step is open");
  REFUSED(muon_gradient_ready(m->optimizer, 0, &m->gradients[0].tensor, NULL), "config.early");
  OK(muon_step_begin(m->optimizer, &args, NULL));
  REFUSED(muon_step_begin(m->optimizer, &args, NULL), "a step is open");
  REFUSED(muon_state_read(m->optimizer, NULL, 0, NULL), "a step is open");
  REFUSED(muon_optimizer_destroy(m->optimizer), "a step is open");
  OK(muon_step_end(m->optimizer));
  model_destroy(m);
}

static void bad_state_boxes_are_refused(const test_rig *rig) {
  model *m = replicated_model(rig);
  OK(model_start(m));
  model_set_gradient(m, 0, (float[8]){NAN});
  const muon_tensor memory = m->gradients[0].tensor;
  const struct {
    muon_state_box box;
    const char *cause;
  } rows[] = {
      {{.name = "x", .whole = true, .tensor = memory}, "there is no parameter 'x'"},
      {{.name = "w", .field = MUON_FIELD_BASIS, .whole = true, .tensor = memory}, "keeps no basis"},
      {{.name = "w", .field = MUON_FIELD_DELAYED_UPDATE, .tensor = memory}, "does not delay"},
      {{.name = "w", .box.extent = {5, 2}, .tensor = memory}, "do not fit"},
      {{.name = "w", .whole = true}, "its state is NULL"},
      {{.name = "w", .whole = true, .tensor = memory}, "is not finite"}};
  for (size_t i = 0; i < sizeof rows / sizeof *rows; i++) {
    REFUSED(muon_state_write(m->optimizer, &rows[i].box, is_culprit(rig), NULL), rows[i].cause);
  }
  expect_recovery(m);
}

static muon_status failing_spread(muon_device *device, int64_t count, double flops, muon_task task,
                                  void *context) {
  (void)device, (void)count, (void)flops, (void)task, (void)context;
  return MUON_FAIL(MUON_ERROR_DEVICE, "the device fell over");
}

static muon_status failing_prepare(const muon_work *work, const muon_stack *x, float norm,
                                   bool advance) {
  (void)x, (void)norm, (void)advance;
  return failing_spread(work->device, 0, 0, NULL, NULL);
}

static void a_step_that_broke_off_is_not_built_upon(const test_rig *rig) {
  model *m = replicated_model(rig);
  OK(muon_world_create_linked(NULL, NULL, &m->world));
  OK(model_start(m));
  muon_device *device = m->optimizer->engine->queue.device;
  const muon_device_table *sound = device->table;
  muon_device_table failing = *sound;
  muon_algebra algebra = *sound->algebra;
  algebra.prepare = failing_prepare;
  if (algebra.spread) algebra.spread = failing_spread;
  failing.algebra = &algebra;
  device->table = &failing;
  REFUSED(model_step(m), "the device fell over");
  device->table = sound;
  REFUSED(model_step(m), "load a checkpoint");
  REFUSED(muon_state_read(m->optimizer, NULL, 0, NULL), "load a checkpoint");
  muon_world *world = m->world;
  model_destroy(m);
  OK(muon_world_destroy(world));
}

const test error_tests[] = {TEST(a_step_that_broke_off_is_not_built_upon, 1),
                            TEST(bad_descriptions_are_refused, 1),
                            TEST(ranks_that_disagree_at_setup_are_refused, 2),
                            TEST(bad_step_arguments_are_refused, 1),
                            TEST(ranks_that_disagree_in_a_step_are_refused, 2),
                            TEST(replicas_that_differ_in_the_last_bit_step_and_stay_equal, 2),
                            TEST(different_calls_are_refused, 2),
                            TEST(calls_out_of_order_are_refused, 1),
                            TEST(bad_state_boxes_are_refused, 1),
                            {0}};
