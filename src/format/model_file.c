#include "format/model_builder.h"
#include "format/user_file.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define MAX_MODEL_ELEMENTS (1LL << 44) /* keeps the sum of short^2 x long inside 63 bits */
#define MAX_LINE_BYTES 200             /* without its comment */
#define BLANKS " \t"
#define SHAPE_FORMS "ROWSxCOLS or COUNTxROWSxCOLS, such as 64x768x2048"

muon_status muon_model_append(muon_model *model, const char *name, muon_weight weight) {
  weight.layer = model->layers - 1;
  snprintf(weight.name, sizeof weight.name, "layers.%d.%s", weight.layer, name);
  const muon_parameter parameter = muon_weight_parameter(&weight, &(muon_parameter){0});
  MUON_TRY(muon_parameter_check(&parameter));
  const int64_t stack = muon_parameter_stack(&parameter), count = model->weight_count;
  model->matrices += stack * muon_parameter_blocks(&parameter);
  model->elements += stack * weight.rows * weight.cols;
  MUON_REQUIRE(model->matrices <= MUON_MAX_MATRICES && model->elements <= MAX_MODEL_ELEMENTS &&
                   count < MUON_MAX_WEIGHTS,
               "%s takes the model past the limit of %d matrices, %lld elements or %d parameters",
               weight.name, MUON_MAX_MATRICES, MAX_MODEL_ELEMENTS, MUON_MAX_WEIGHTS);
  if ((count & (count - 1)) == 0) {
    muon_weight *grown = realloc(model->weights, (size_t)(2 * count + 1) * sizeof weight);
    MUON_CHECK(grown, MUON_ERROR_MEMORY, "out of host memory for %ld parameters", count);
    model->weights = grown;
  }
  model->weights[model->weight_count++] = weight;
  return MUON_OK;
}

void muon_model_destroy(muon_model *model) {
  free(model->weights);
  *model = (muon_model){0};
}

/* Commas part sizes only in brackets, as Python prints a shape, so "768 x 7,168" is no stack. */
static const char *past_separator(const char *at, bool bracketed) {
  if (bracketed) return at + (*at == ',');
  return at + (strncmp(at, "×", strlen("×")) == 0 ? strlen("×") : strspn(at, "xX*") > 0);
}

static bool parse_sizes(const char *line, int64_t sizes[3], int *count) {
  line += strspn(line, BLANKS);
  const bool bracketed = *line == '[' || *line == '(';
  line += bracketed;
  for (*count = 0; *count < 3;) {
    line += strspn(line, BLANKS);
    if (*line < '1' || *line > '9') return false;
    char *end;
    sizes[(*count)++] = strtoll(line, &end, 10);
    end += strspn(end, BLANKS);
    if (bracketed && (*end == ']' || *end == ')')) return *count >= 2 && !end[1 + (end[1] == ',')];
    if (!*end) return *count >= 2 && !bracketed;
    line = past_separator(end, bracketed);
    if (line == end) return false;
  }
  return false;
}

static muon_status parse_line(const char *text, int64_t size, int64_t number, muon_model *model) {
  const char *comment = memchr(text, '#', (size_t)size);
  if (comment) size = comment - text;
  while (size > 0 && isspace((unsigned char)text[size - 1])) size--;
  if (size == 0) return MUON_OK;
  char line[MAX_LINE_BYTES + 1] = {0};
  for (int64_t i = 0; i < muon_min(size, MAX_LINE_BYTES); i++)
    line[i] = (char)(iscntrl((unsigned char)text[i]) && text[i] != '\t' ? '?' : text[i]);
  int64_t sizes[3];
  int count;
  MUON_REQUIRE(size <= MAX_LINE_BYTES && parse_sizes(line, sizes, &count),
               "line %ld, \"%.60s\", is not a shape; write " SHAPE_FORMS, number, line);
  MUON_REQUIRE(model->weight_count < MUON_MAX_LISTED_SHAPES,
               "the list is longer than the limit of %d shapes; give repeated ones a count",
               MUON_MAX_LISTED_SHAPES);
  char name[32];
  snprintf(name, sizeof name, "line%ld", number);
  const muon_weight weight = {
      .stack = count == 3 ? sizes[0] : 0, .rows = sizes[count - 2], .cols = sizes[count - 1]};
  return muon_model_append(model, name, weight);
}

static muon_status from_list(const char *text, int64_t size, int64_t layers, muon_model *model) {
  snprintf(model->family, sizeof model->family, "shapes");
  model->layers = 1;
  for (int64_t start = 0, end = 0, number = 1; start < size; start = ++end, number++) {
    while (end < size && text[end] != '\n' && text[end] != '\r') end++;
    MUON_TRY(parse_line(text + start, end - start, number, model));
    if (end + 1 < size && text[end] == '\r' && text[end + 1] == '\n') end++;
  }
  const int64_t listed = model->weight_count;
  MUON_REQUIRE(listed > 0, "it is empty; give a config.json, or lines of " SHAPE_FORMS);
  while (model->layers < layers) {
    model->layers++;
    for (int64_t w = 0; w < listed; w++) {
      const muon_weight first = model->weights[w];
      MUON_TRY(muon_model_append(model, first.name + strlen("layers.0."), first));
    }
  }
  return MUON_OK;
}

static muon_status parse(const char *text, int64_t size, int64_t layers, const char *python,
                         muon_model *model) {
  *model = (muon_model){0};
  MUON_REQUIRE(layers >= 0 && layers <= MUON_MAX_LAYERS, "%ld layers are past the limit of %d",
               layers, MUON_MAX_LAYERS);
  int64_t first = 0;
  while (first < size && isspace((unsigned char)text[first])) first++;
  const muon_status status = first < size && text[first] == '{'
                                 ? muon_model_from_config(text, size, layers, python, model)
                                 : from_list(text, size, layers, model);
  if (status != MUON_OK) muon_model_destroy(model);
  return status;
}

muon_status muon_model_parse(const char *text, int64_t size, int64_t layers, muon_model *model) {
  return parse(text, size, layers, NULL, model);
}

muon_status muon_model_read(const char *path, int64_t layers, muon_model *model) {
  muon_bytes text = {0};
  *model = (muon_model){0};
  char inside[PATH_MAX + sizeof "/config.json"];
  struct stat kind;
  if (stat(path, &kind) == 0 && S_ISDIR(kind.st_mode)) {
    snprintf(inside, sizeof inside, "%s/config.json", path);
    path = inside;
  }
  muon_status status = muon_user_file_read(path, &text);
  if (status == MUON_OK)
    status = parse(text.data, text.size, layers, getenv("MUONSHARD_PYTHON"), model);
  free(text.data);
  return status == MUON_OK ? status : MUON_FAIL(status, "%s: %s", path, muon_last_error());
}
