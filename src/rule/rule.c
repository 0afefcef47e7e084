/* The table of rules. With default options they are those of torch.optim.Muon. See rule.h. */
#include "rule/rule.h"

#include <float.h>
#include <math.h>
#include <xxhash.h>

static void momentum(const muon_rule_input *in, muon_matrix_step *step) {
  const muon_group *group = in->group;
  step->momentum = (muon_momentum_rates){(float)in->gradient_scale, (float)group->momentum,
                                         (float)(1 - group->momentum), group->nesterov,
                                         in->parameter->momentum_type == MUON_BF16};
  step->eps = (float)group->eps;
}

static void normalize(const muon_rule_input *in, muon_matrix_step *step) {
  const muon_parameter *p = in->parameter;
  if (p->normalize) step->normalize_beta = p->normalize_beta > 0 ? p->normalize_beta : 0.95;
}

bool muon_normalizes_columns(const muon_parameter *parameter, int64_t rows, int64_t cols) {
  const bool by_length = parameter->normalize == MUON_NORMALIZE_LONG_SIDE && rows != cols;
  return by_length ? cols > rows : parameter->transposed;
}

static void scale(const muon_rule_input *in, muon_matrix_step *step) {
  const muon_parameter *p = in->parameter;
  const double outputs = (double)(p->transposed ? in->cols : in->rows);
  const double inputs = (double)(p->transposed ? in->rows : in->cols);
  const double rms = p->update_rms > 0 ? p->update_rms : 0.2;
  const double scales[] = {[MUON_SCALE_ORIGINAL] = sqrt(fmax(1, outputs / inputs)),
                           [MUON_SCALE_MATCH_RMS_ADAMW] = rms * sqrt(fmax(outputs, inputs)),
                           [MUON_SCALE_SPECTRAL] = sqrt(outputs / inputs),
                           [MUON_SCALE_NONE] = 1};
  step->scale = scales[p->hyperball ? MUON_SCALE_NONE : p->scale];
}

static void decay(const muon_rule_input *in, muon_matrix_step *step) {
  step->decay -= in->group->lr * in->group->weight_decay;
  step->cautious = in->parameter->cautious;
}

/* In the order in which they apply. */
static void (*const rules[])(const muon_rule_input *in,
                             muon_matrix_step *step) = {momentum, normalize, scale, decay};

muon_matrix_step muon_rules_apply(const muon_rule_input *input) {
  muon_matrix_step step = {
      .decay = 1, .rate = input->delayed_rate > 0 ? input->delayed_rate : input->group->lr};
  for (size_t i = 0; i < sizeof rules / sizeof *rules; i++) rules[i](input, &step);
  return step;
}

muon_update_rules muon_rules_for_device(const muon_parameter *parameter, int64_t rows, int64_t cols,
                                        const muon_matrix_step *step, float *moments) {
  return (muon_update_rules){moments,
                             (float)step->normalize_beta,
                             (float)(1 - step->normalize_beta),
                             muon_normalizes_columns(parameter, rows, cols),
                             step->cautious,
                             parameter->hyperball};
}

/* Stochastic rounding adds a little to the norm of a 16-bit weight at every step. Rounding the
 * radius to 9 bits takes that away again, so it cannot build up, and R need not be stored. */
static double radius_of(const muon_parameter *parameter, double norm) {
  int exponent = 0;
  const double fraction = frexp(norm, &exponent);
  return parameter->weight_type == MUON_F32 ? norm : ldexp(round(512 * fraction), exponent - 9);
}

void muon_hyperball_apply(const muon_parameter *parameter, muon_ball_sums sums,
                          muon_matrix_step *step) {
  const muon_weight_step ball =
      muon_ball_step(sums, radius_of(parameter, sqrt(sums.weight)), -muon_update_factor(step));
  step->decay = ball.decay;
  step->rate = -ball.rate;
}

muon_ahead muon_look_ahead(double look_ahead, double lr, double last_rate) {
  /* The unit follows a falling lr slowly enough for the A before to fit in fp16. */
  const double rate = fmax(fmax(lr, last_rate / 8), FLT_MIN);
  return (muon_ahead){rate, (float)((1 + look_ahead) * lr / rate), (float)(-last_rate / rate),
                      (float)(look_ahead / (1 + look_ahead))};
}

muon_status muon_rules_check(const muon_parameter *parameter) {
  const muon_parameter *p = parameter;
  MUON_REQUIRE((unsigned)p->scale <= MUON_SCALE_NONE, "its scale rule is %d", p->scale);
  MUON_REQUIRE((unsigned)p->momentum_type <= MUON_BF16,
               "its momentum type is %d; it must be fp32 or bf16", p->momentum_type);
  MUON_REQUIRE((unsigned)p->normalize <= MUON_NORMALIZE_LONG_SIDE, "its normalize is %d",
               p->normalize);
  MUON_REQUIRE(p->normalize_beta >= 0 && p->normalize_beta < 1,
               "normalize_beta is %g; it must be in (0, 1)", p->normalize_beta);
  MUON_REQUIRE(p->update_rms >= 0 && p->update_rms <= 1e6,
               "update_rms is %g; it must be in (0, 1e6]", p->update_rms);
  MUON_REQUIRE(p->update_rms == 0 || p->scale == MUON_SCALE_MATCH_RMS_ADAMW,
               "update_rms belongs to the scale match_rms_adamw, which it does not have");
  MUON_REQUIRE(!p->hyperball || !p->cautious, "hyperball has no decay, so it cannot be cautious");
  return MUON_OK;
}

muon_status muon_group_check(const muon_group *group, int32_t index) {
  const struct {
    const char *name;
    double value;
  } rates[] = {{"lr", group->lr}, {"weight_decay", group->weight_decay}, {"eps", group->eps}};
  for (size_t i = 0; i < sizeof rates / sizeof *rates; i++) {
    MUON_REQUIRE(rates[i].value >= 0 && rates[i].value <= 1e15,
                 "group %d: %s is %g; it must be in [0, 1e15]", index, rates[i].name,
                 rates[i].value);
  }
  MUON_REQUIRE(group->momentum >= 0 && group->momentum < 1,
               "group %d: momentum is %g; it must be in [0, 1)", index, group->momentum);
  return MUON_OK;
}

uint64_t muon_group_hash(const muon_group *group) {
  /* Adding 0 makes the two zeros alike. */
  const double values[] = {group->lr + 0.0, group->weight_decay + 0.0, group->momentum + 0.0,
                           group->eps + 0.0, group->nesterov};
  return XXH3_64bits(values, sizeof values);
}

bool muon_groups_same_for_owners(const muon_group *a, const muon_group *b) {
  return a->momentum == b->momentum && a->eps == b->eps && a->nesterov == b->nesterov;
}
