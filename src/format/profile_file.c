/* Reads and writes profiles. A key that is not known is refused, since it may be a misspelt one. */
#include "format/profile_file.h"

#include "format/user_file.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define CONSTANT(name, least, most)                                                                \
  { #name, offsetof(muon_profile, name), least, most }

#define LEAST_RATE 1e3
#define MOST_RATE 1e21

static const struct constant {
  const char *key;
  size_t offset;
  double least;
  double most;
} constants[] = {
    CONSTANT(half_flops_per_second, LEAST_RATE, MOST_RATE),
    CONSTANT(full_flops_per_second, LEAST_RATE, MOST_RATE),
    CONSTANT(memory_bytes_per_second, LEAST_RATE, MOST_RATE),
    CONSTANT(node_bytes_per_second, LEAST_RATE, MOST_RATE),
    CONSTANT(network_bytes_per_second, LEAST_RATE, MOST_RATE),
    CONSTANT(host_bytes_per_second, LEAST_RATE, MOST_RATE),
    CONSTANT(hashes_per_second, LEAST_RATE, MOST_RATE),
    CONSTANT(overlap, 0, 1),
    CONSTANT(latency_seconds, 0, 100),
    CONSTANT(batch_seconds, 0, 100),
    CONSTANT(cholesky_seconds_per_row, 0, 1),
    {0},
};

static muon_status read_sample(json_t *sample, muon_profile *profile) {
  const char *name;
  double side, square, oblong;
  json_error_t error;
  MUON_CHECK(json_unpack_ex(sample, &error, JSON_STRICT, "{s:s, s:F, s:F, s:F}", "method", &name,
                            "short_side", &side, "square_flops_per_second", &square,
                            "oblong_flops_per_second", &oblong) == 0,
             MUON_ERROR_FILE, "in \"samples\": %s", error.text);
  muon_method method;
  MUON_TRY(muon_method_parse(name, &method));
  MUON_CHECK(method != MUON_METHOD_AUTO && fmin(square, oblong) >= LEAST_RATE &&
                 fmax(square, oblong) <= MOST_RATE,
             MUON_ERROR_FILE, "a sample needs a method other than auto, and rates from %g to %g",
             LEAST_RATE, MOST_RATE);
  for (int32_t i = 0; i < MUON_PROFILE_SIDES; i++) {
    if (side != (double)muon_profile_side(i)) continue;
    double *rates = profile->measured_flops_per_second[method][i];
    MUON_CHECK(rates[0] == 0, MUON_ERROR_FILE, "there are two samples of %s at short side %g", name,
               side);
    rates[0] = square;
    rates[1] = oblong;
    return MUON_OK;
  }
  return MUON_FAIL(MUON_ERROR_FILE,
                   "\"short_side\" is %g; it must be a power of two from %ld to %ld", side,
                   muon_profile_side(0), muon_profile_side(MUON_PROFILE_SIDES - 1));
}

static muon_status read_member(const char *key, json_t *value, muon_profile *profile) {
  if (strcmp(key, "device") == 0) return MUON_OK;
  if (strcmp(key, "samples") == 0) {
    MUON_CHECK(json_is_array(value), MUON_ERROR_FILE, "\"samples\" is not a list");
    for (size_t i = 0; i < json_array_size(value); i++)
      MUON_TRY(read_sample(json_array_get(value, i), profile));
    return MUON_OK;
  }
  for (const struct constant *c = constants; c->key; c++) {
    if (strcmp(key, c->key) != 0) continue;
    const double number = json_number_value(value);
    MUON_CHECK(json_is_number(value) && number >= c->least && number <= c->most, MUON_ERROR_FILE,
               "\"%s\" must be a number from %g to %g, without quotes", key, c->least, c->most);
    memcpy((char *)profile + c->offset, &number, sizeof number);
    return MUON_OK;
  }
  return MUON_FAIL(MUON_ERROR_FILE, "unknown key \"%s\"", key);
}

static muon_status read_object(json_t *object, muon_profile *profile) {
  const char *device = json_string_value(json_object_get(object, "device"));
  MUON_CHECK(device && (strcmp(device, "cpu") == 0 || strcmp(device, "cuda") == 0), MUON_ERROR_FILE,
             "\"device\" must be \"cpu\" or \"cuda\"");
  *profile = muon_profile_default(strcmp(device, "cpu") == 0 ? MUON_DEVICE_CPU : MUON_DEVICE_CUDA);
  const char *key;
  json_t *value;
  json_object_foreach(object, key, value) MUON_TRY(read_member(key, value, profile));
  return MUON_OK;
}

muon_status muon_profile_read(const char *path, muon_profile *profile) {
  muon_bytes text = {0};
  json_t *object = NULL;
  muon_status status = muon_user_file_read(path, &text);
  if (status == MUON_OK) status = muon_user_json_parse(text.data, text.size, &object);
  if (status == MUON_OK) status = read_object(object, profile);
  json_decref(object);
  free(text.data);
  return status == MUON_OK ? status : MUON_FAIL(status, "profile %s: %s", path, muon_last_error());
}

static json_t *samples_of(const muon_profile *profile) {
  json_t *samples = json_array();
  for (muon_method method = 0; method < MUON_PROFILE_METHODS; method++) {
    for (int32_t i = 0; i < MUON_PROFILE_SIDES; i++) {
      const double *rates = profile->measured_flops_per_second[method][i];
      if (rates[0] == 0) continue;
      json_array_append_new(samples, json_pack("{s:s, s:i, s:f, s:f}", "method",
                                               muon_method_name(method), "short_side",
                                               (int)muon_profile_side(i), "square_flops_per_second",
                                               rates[0], "oblong_flops_per_second", rates[1]));
    }
  }
  return samples;
}

muon_status muon_profile_write(const char *path, const muon_profile *profile) {
  json_t *object =
      json_pack("{s:s}", "device", profile->device == MUON_DEVICE_CUDA ? "cuda" : "cpu");
  for (const struct constant *c = constants; c->key; c++) {
    double number;
    memcpy(&number, (const char *)profile + c->offset, sizeof number);
    json_object_set_new(object, c->key, json_real(number));
  }
  json_object_set_new(object, "samples", samples_of(profile));
  const int failed = json_dump_file(object, path, JSON_INDENT(2) | JSON_REAL_PRECISION(5));
  const int cause = errno;
  json_decref(object);
  MUON_CHECK(!failed, MUON_ERROR_FILE, "cannot write the profile %s: %s", path, strerror(cause));
  return MUON_OK;
}
