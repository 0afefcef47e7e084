/* Trains moe.h's model on text, data parallel. Each trainer computes gradients on its share of the
 * batch and muonshard averages them, so the trainer itself needs no MPI.
 *
 *   mpirun -n 2 train-moe book.txt                             the trainers own the matrices
 *   mpirun -n 2 train-moe book.txt : -n 2 muonshard serve      service ranks own them
 *
 * With --device cuda the optimizer runs on GPUs. The model's passes stay on the CPU, so this
 * program copies gradients and weights, which a real trainer would have on the GPU already. */
#define _GNU_SOURCE
#include "gpu_memory.h"
#include "moe.h"

#include <argp.h>
#include <cblas.h>
#include <err.h>
#include <errno.h>
#include <math.h>
#include <muonshard/checkpoint.h>
#include <muonshard/muonshard.h>
#include <muonshard/preemption.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TRY(call) ((call) == MUON_OK ? (void)0 : errx(1, "%s", muon_last_error()))

enum { BATCH = MAX_TOKENS, WARMUP_STEPS = 10, VALIDATION_TOKENS = 16 * BATCH };

typedef struct {
  char **files;
  long steps, seed, width, save_every, print_every, delay_after;
  double lr, look_ahead;
  muon_parameter recipe; /* what all matrices have in common */
  bool adamw, delay, early, cuda, share_gpus;
  const char *checkpoint;
} options;

/* Saved as the checkpoint's blob. Batches are a function of these two. */
typedef struct {
  int64_t step, seed;
} position;

typedef struct {
  options options;
  uint8_t *text;
  size_t text_bytes, training_bytes;
  moe_model model;
  float *moments[TENSORS][2]; /* AdamW's; NULL for Muon's tensors */
  /* What the optimizer works on: the model's own memory, or copies of it on the GPU. */
  float *weights[TENSORS], *gradients[TENSORS];
  position position;
  muon_world *world;
  muon_world_info info;
  muon_optimizer *optimizer;
} trainer;

static void *allocate(size_t count, size_t size) {
  void *memory = calloc(count, size);
  if (!memory) errx(1, "out of memory");
  return memory;
}

static long parse_count(struct argp_state *state, const char *text, long least) {
  char *end = NULL;
  errno = 0;
  const long value = strtol(text, &end, 10);
  if (errno || end == text || *end || value < least)
    argp_error(state, "'%s' is not a whole number of at least %ld", text, least);
  return value;
}

static double parse_number(struct argp_state *state, const char *text) {
  char *end = NULL;
  const double value = strtod(text, &end);
  if (end == text || *end || !(value >= 0 && isfinite(value)))
    argp_error(state, "'%s' is not a number of at least 0", text);
  return value;
}

static void parse_rule(struct argp_state *state, const char *name, muon_parameter *recipe) {
  if (strcmp(name, "normuon") == 0)
    recipe->normalize = MUON_NORMALIZE_ROWS;
  else if (strcmp(name, "cautious") == 0)
    recipe->cautious = true;
  else if (strcmp(name, "hyperball") == 0)
    recipe->hyperball = true;
  else if (strcmp(name, "bf16-momentum") == 0)
    recipe->momentum_type = MUON_BF16;
  else
    argp_error(state, "there is no rule '%s'", name);
}

enum { FLOOR = 256, TOLERANCE, LOOK_AHEAD, DELAY_AFTER };

static error_t parse_option(int key, char *text, struct argp_state *state) {
  options *o = state->input;
  char *end = NULL;
  /* clang-format off */
  switch (key) {
  case 'n': o->steps = parse_count(state, text, 1); break;
  case 's': o->seed = parse_count(state, text, 0); break;
  case 'k': o->save_every = parse_count(state, text, 1); break;
  case 'p': o->print_every = parse_count(state, text, 1); break;
  case 'm': TRY(muon_method_parse(text, &o->recipe.method.method)); break;
  case FLOOR: o->recipe.method.floor = parse_number(state, text); break;
  case TOLERANCE: o->recipe.method.tolerance = (float)parse_number(state, text); break;
  case 'r': parse_rule(state, text, &o->recipe); break;
  case LOOK_AHEAD: o->look_ahead = parse_number(state, text); break;
  case DELAY_AFTER: o->delay_after = parse_count(state, text, 0); break;
  case 'a': o->adamw = true; break;
  case 'd': o->delay = true; break;
  case 'e': o->early = true; break;
  case 'g': o->share_gpus = true; break;
  case 'w':
    o->width = parse_count(state, text, 1);
    if (o->width > MAX_WIDTH) argp_error(state, "the width is at most %d", MAX_WIDTH);
    break;
  case 'D':
    o->cuda = strcmp(text, "cuda") == 0;
    if (!o->cuda && strcmp(text, "cpu") != 0) argp_error(state, "'%s' is not cpu or cuda", text);
    break;
  case 'c': o->checkpoint = text; break;
  case 'l':
    o->lr = strtod(text, &end);
    if (*end || !(o->lr > 0 && isfinite(o->lr))) argp_error(state, "'%s' is not a rate", text);
    break;
  case ARGP_KEY_ARGS: o->files = state->argv + state->next; break;
  case ARGP_KEY_END:
    if (o->save_every && !o->checkpoint) argp_error(state, "--save-every needs --checkpoint");
    break;
  default: return ARGP_ERR_UNKNOWN;
  }
  /* clang-format on */
  return 0;
}

static options parse_options(int argc, char **argv) {
#define LICENSE(name) "/usr/share/common-licenses/" name
  static char *licenses[] = {LICENSE("Apache-2.0"), LICENSE("Artistic"), LICENSE("GFDL-1.3"),
                             LICENSE("GPL-3"),      LICENSE("LGPL-2.1"), LICENSE("MPL-1.1"),
                             LICENSE("CC0-1.0"),    LICENSE("MPL-2.0"),  NULL};
  static const struct argp_option list[] = {
      {"steps", 'n', "N", .doc = "Length of the run (300)"},
      {"seed", 's', "N", .doc = "Of weights and batches (1)"},
      {"lr", 'l', "RATE", .doc = "Peak learning rate (0.005)"},
      {"method", 'm', "NAME",
       .doc = "auto (default), gram_ns, gram_rational, streaming_power or newton_schulz"},
      {"floor", FLOOR, "SHARE", .doc = "The least singular value that the tolerance covers"},
      {"tolerance", TOLERANCE, "ERROR", .doc = "How far from 1 a singular value may end up"},
      {"rule", 'r', "NAME",
       .doc = "normuon, cautious, hyperball or bf16-momentum; may be repeated"},
      {"width", 'w', "N", .doc = "Of an expert's hidden layer (64)"},
      {"device", 'D', "KIND", .doc = "Where the optimizer runs: cpu (default) or cuda"},
      {"share-gpus", 'g', .doc = "Let ranks share a GPU, which needs MPI in place of NCCL"},
      {"adamw", 'a', .doc = "Use AdamW for every tensor, for comparison"},
      {"delay", 'd', .doc = "Apply Muon's updates one step late"},
      {"delay-after", DELAY_AFTER, "N", .doc = "But not in the first N steps (100)"},
      {"look-ahead", LOOK_AHEAD, "FACTOR", .doc = "Of the delay (1.5)"},
      {"early", 'e', .doc = "Hand gradients to the service during the backward pass"},
      {"checkpoint", 'c', "DIR",
       .doc = "Resume from DIR. Save there at the end, and on SIGTERM or SIGUSR1 before exiting"},
      {"save-every", 'k', "N", .doc = "Also save every N steps"},
      {"print-every", 'p', "N", .doc = "Print the loss every N steps (10)"},
      {0}};
  const struct argp parser = {list, parse_option, "[FILE...]",
                              .doc = "Trains a small MoE on the files' bytes, by default those of "
                                     "the system's licenses. The last tenth is for validation."};
  const muon_config usual = MUON_CONFIG_INIT;
  options o = {.look_ahead = usual.look_ahead,
               .delay_after = usual.delay_after,
               .files = licenses,
               .steps = 300,
               .seed = 1,
               .width = 64,
               .print_every = 10,
               .lr = 0.005};
  argp_parse(&parser, argc, argv, 0, NULL, &o);
  return o;
}

static void read_text(trainer *t) {
  FILE *all = open_memstream((char **)&t->text, &t->text_bytes);
  for (char **path = t->options.files; *path; path++) {
    char chunk[1 << 16];
    FILE *file = fopen(*path, "rb");
    for (size_t got = 0; file && (got = fread(chunk, 1, sizeof chunk, file)) > 0;)
      if (!all || fwrite(chunk, 1, got, all) != got) errx(1, "out of memory for %s", *path);
    if (!file || ferror(file)) err(1, "cannot read %s", *path);
    fclose(file);
  }
  if (!all || fclose(all) != 0) errx(1, "out of memory");
  if (t->text_bytes < 100) errx(1, "the text has %zu bytes; it needs 100", t->text_bytes);
  t->training_bytes = t->text_bytes / 10 * 9;
}

/* Copies a tensor between the model and the optimizer, unless they share it. */
static void copy(const trainer *t, int index, float *to, const float *from) {
  if (to != from) gpu_copy(to, from, t->model.tensors[index].count);
}

static void create_optimizer(trainer *t) {
  const options *o = &t->options;
  muon_config config = MUON_CONFIG_INIT;
  config.delay = o->delay;
  config.look_ahead = o->look_ahead;
  config.delay_after = o->delay_after;
  config.early = o->early;
  config.share_gpus = o->share_gpus;
  if (o->share_gpus) config.transport = MUON_TRANSPORT_STAGED;
  if (o->cuda) {
    config.device = MUON_DEVICE_CUDA;
    config.resources.gpu = gpu_choose(t->info.local_rank);
  }
  muon_piece pieces[TENSORS];
  for (int i = 0; i < TENSORS; i++) {
    const moe_tensor *tensor = &t->model.tensors[i];
    const bool passive = tensor->role == ROLE_TABLE || o->adamw;
    muon_parameter parameter = o->recipe;
    parameter.name = tensor->name;
    parameter.dims = tensor->dims;
    parameter.partial = true;
    memcpy(parameter.shape, tensor->shape, sizeof tensor->shape);
    if (passive) {
      parameter.cut = MUON_CUT_PASSIVE;
      for (int m = 0; m < 2; m++) t->moments[i][m] = allocate(tensor->count, sizeof(float));
    } else {
      parameter.split.blocks = tensor->role == ROLE_GATE_UP ? 2 : 1;
      parameter.scale = MUON_SCALE_MATCH_RMS_ADAMW;
    }
    t->weights[i] = o->cuda ? gpu_allocate(tensor->count) : tensor->weight;
    t->gradients[i] = o->cuda ? gpu_allocate(tensor->count) : tensor->gradient;
    copy(t, i, t->weights[i], tensor->weight);
    pieces[i] = (muon_piece){parameter, .whole = true, .weight.data = t->weights[i]};
  }
  TRY(muon_optimizer_create(t->world, &config, pieces, TENSORS, &t->optimizer));
}

/* Saves the weights, AdamW's moments and the position with Muon's state, or loads them from
 * `from`. */
static void save_or_load(trainer *t, const char *from) {
  static const char *const suffixes[] = {"", ".exp_avg", ".exp_avg_sq"};
  muon_array arrays[3 * TENSORS];
  char names[3 * TENSORS][64];
  int count = 0;
  for (int i = 0; i < TENSORS; i++) {
    const moe_tensor *tensor = &t->model.tensors[i];
    float *const data[] = {tensor->weight, t->moments[i][0], t->moments[i][1]};
    for (int k = 0; k < 3 && data[k]; k++, count++) {
      snprintf(names[count], sizeof names[0], "%s%s", tensor->name, suffixes[k]);
      arrays[count] = (muon_array){names[count],  MUON_ELEMENT_F32,       tensor->dims,
                                   .whole = true, .tensor.data = data[k], .host = true};
      memcpy(arrays[count].shape, tensor->shape, sizeof tensor->shape);
    }
  }
  const muon_load_args load = {from, arrays, count, &t->position, .blob_bytes = sizeof(position)};
  const muon_save_args save = {t->options.checkpoint, arrays,           count,
                               &t->position,          sizeof(position), .keep = 2};
  TRY(from ? muon_checkpoint_load(t->optimizer, &load) : muon_checkpoint_save(t->optimizer, &save));
}

static void resume(trainer *t) {
  muon_checkpoint *newest = NULL;
  TRY(muon_checkpoint_open(t->options.checkpoint, &newest));
  if (!newest) return;
  const char *path = muon_checkpoint_describe(newest).path;
  save_or_load(t, path);
  for (int i = 0; i < TENSORS; i++) copy(t, i, t->weights[i], t->model.tensors[i].weight);
  if (t->info.rank == 0) printf("resumed after %ld steps from %s\n", t->position.step, path);
  muon_checkpoint_close(newest);
}

/* Sums a value over the trainers, in rank order. */
static double sum(trainer *t, double mine) {
  double *all = allocate(t->info.trainers, sizeof mine), total = 0;
  TRY(muon_world_allgather(t->world, &mine, sizeof mine, all));
  for (int r = 0; r < t->info.trainers; r++) total += all[r];
  free(all);
  return total;
}

/* This trainer's part of the mean loss on a batch that is drawn from text[begin, end). */
static double forward(trainer *t, uint64_t seed, int64_t batch, size_t begin, size_t end) {
  const uint8_t *targets[BATCH];
  int count = 0;
  for (int i = t->info.rank; i < BATCH; i += t->info.trainers)
    targets[count++] = t->text + begin + moe_random(~seed, batch, i) % (end - begin);
  return moe_forward(&t->model, targets, count) / BATCH;
}

static void hand_over(void *context, int index) {
  const trainer *t = context;
  const muon_tensor gradient = {.data = t->gradients[index]};
  copy(t, index, t->gradients[index], t->model.tensors[index].gradient);
  if (t->options.early && !t->moments[index][0])
    TRY(muon_gradient_ready(t->optimizer, index, &gradient, NULL));
}

static void adamw(const moe_tensor *tensor, float *const moments[2], const muon_group *group,
                  int64_t step) {
  const float keep = (float)(1 - group->lr * group->weight_decay);
  const float rate = (float)(group->lr / (1 - pow(0.9, (double)step)));
  const float unbias = (float)(1 / (1 - pow(0.95, (double)step)));
  for (int64_t i = 0; i < tensor->count; i++) {
    const float g = tensor->gradient[i];
    const float m = moments[0][i] = 0.9F * moments[0][i] + 0.1F * g;
    const float v = moments[1][i] = 0.95F * moments[1][i] + 0.05F * g * g;
    tensor->weight[i] = keep * tensor->weight[i] - rate * m / (sqrtf(unbias * v) + 1e-8F);
  }
}

static double train_step(trainer *t) {
  const int64_t step = ++t->position.step;
  const double loss = forward(t, t->position.seed, step, CONTEXT, t->training_bytes);
  moe_backward(&t->model, (float)t->info.trainers / BATCH, hand_over, t);

  muon_group group = MUON_GROUP_INIT;
  group.lr = t->options.lr *
             fmin((double)step / WARMUP_STEPS, 1 - (double)(step - 1) / (double)t->options.steps);
  muon_gradient gradients[TENSORS] = {0};
  for (int i = 0; i < TENSORS; i++) gradients[i].tensor.data = t->gradients[i];
  const muon_step_args args = {.groups = &group, .group_count = 1, .gradients = gradients};
  muon_verdict verdict;
  TRY(muon_step_begin(t->optimizer, &args, &verdict));
  /* The passive gradients are averaged by now, and a service is at work on the matrices. */
  for (int i = 0; i < TENSORS && !verdict.skipped; i++) {
    if (!t->moments[i][0]) continue;
    copy(t, i, t->model.tensors[i].gradient, t->gradients[i]);
    adamw(&t->model.tensors[i], t->moments[i], &group, step);
  }
  TRY(muon_step_end(t->optimizer));
  for (int i = 0; i < TENSORS; i++)
    if (!t->moments[i][0]) copy(t, i, t->model.tensors[i].weight, t->weights[i]);
  if (verdict.skipped && t->info.rank == 0) warnx("skipped step %ld: not finite", step);
  return loss;
}

/* Returns whether the run is complete. */
static bool train(trainer *t) {
  const options *o = &t->options;
  bool stop = false;
  while (t->position.step < o->steps && !stop) {
    const double mine = train_step(t);
    const int64_t step = t->position.step;
    if (step == 1 || step == o->steps || step % o->print_every == 0) {
      const double loss = sum(t, mine);
      if (t->info.rank == 0) printf("step %ld loss %.6f\n", step, loss);
    }
    if (!o->checkpoint) continue;
    TRY(muon_preemption_requested(t->world, &stop));
    if (stop || step == o->steps || (o->save_every && step % o->save_every == 0)) {
      save_or_load(t, NULL);
      if (t->info.rank == 0) printf("saved after %ld steps\n", step);
    }
  }
  return t->position.step >= o->steps;
}

static void report(trainer *t) {
  double loss = 0;
  for (int batch = 0; batch < VALIDATION_TOKENS / BATCH; batch++)
    loss += forward(t, 0, batch, t->training_bytes, t->text_bytes) * BATCH / VALIDATION_TOKENS;
  loss = sum(t, loss);
  const int ranks = t->info.trainers + t->info.services;
  muon_stats *all = allocate(ranks, sizeof *all);
  TRY(muon_stats_gather(t->optimizer, all));
  if (t->info.rank == 0)
    printf("validation loss %.6f\n\n"
           "rank  role     matrices    GFLOP  sent MB  received MB  method s  optimizer s\n",
           loss);
  for (int r = 0; t->info.rank == 0 && r < ranks; r++) {
    double seconds = 0;
    for (int phase = 0; phase < MUON_PHASE_COUNT; phase++) seconds += all[r].seconds[phase];
    printf("%4d  %s  %8ld  %7.1f  %7.1f  %11.1f  %8.2f  %11.2f\n", r,
           r < t->info.trainers ? "trainer" : "service", all[r].owned_matrices, all[r].flops / 1e9,
           (double)all[r].sent_bytes / 1e6, (double)all[r].received_bytes / 1e6,
           all[r].seconds[MUON_PHASE_ORTHOGONALIZE], seconds);
  }
  free(all);
}

int main(int argc, char **argv) {
  static trainer t;
  t.options = parse_options(argc, argv);
  t.position.seed = t.options.seed;
  if (t.options.checkpoint) muon_preemption_watch();
  setlinebuf(stdout);
  openblas_set_num_threads(1); /* the products are small, and other ranks want the cores */
  read_text(&t);
  if (!moe_create(&t.model, (int)t.options.width, t.options.seed)) errx(1, "out of memory");

  TRY(muon_world_create(NULL, &t.world));
  t.info = muon_world_describe(t.world);
  create_optimizer(&t);
  if (t.options.checkpoint) resume(&t);
  if (train(&t)) report(&t);
  TRY(muon_world_destroy(t.world));

  for (int i = 0; i < TENSORS; i++)
    for (int m = 0; m < 2; m++) free(t.moments[i][m]);
  for (int i = 0; i < TENSORS && t.options.cuda; i++) {
    gpu_free(t.weights[i]);
    gpu_free(t.gradients[i]);
  }
  moe_destroy(&t.model);
  free(t.text);
  return 0;
}
