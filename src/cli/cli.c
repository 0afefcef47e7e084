/* What the subcommands share: reading the values of options, printing sizes and times, and exiting.
 */
#include "cli/cli.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static const char *const byte_units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
#define BYTE_UNITS ((int)(sizeof byte_units / sizeof *byte_units))

int muon_cli_finish(muon_status status) {
  if (status == MUON_OK && (fflush(stdout) != 0 || ferror(stdout)))
    status = MUON_FAIL(MUON_ERROR_FILE, "cannot write the output: %s", strerror(errno));
  if (status == MUON_OK) return EXIT_SUCCESS;
  fprintf(stderr, "%s: %s\n", program_invocation_name, muon_last_error());
  return EXIT_FAILURE;
}

muon_status muon_cli_print_json(json_t *report) {
  MUON_CHECK(report, MUON_ERROR_MEMORY, "out of host memory for the report");
  json_dumpf(report, stdout, JSON_INDENT(1) | JSON_REAL_PRECISION(12));
  putchar('\n');
  json_decref(report);
  return MUON_OK;
}

int64_t muon_cli_integer(const struct argp_state *state, const char *option, const char *text,
                         int64_t least, int64_t most) {
  char *end;
  errno = 0;
  const int64_t value = strtoll(text, &end, 10);
  if (errno || end == text || *end || value < least || value > most)
    argp_error(state, "%s is '%s'; it must be a whole number from %ld to %ld", option, text, least,
               most);
  return value;
}

double muon_cli_real(const struct argp_state *state, const char *option, const char *text,
                     double least, double most) {
  char *end;
  const double value = strtod(text, &end);
  if (end == text || *end || !(value >= least && value <= most))
    argp_error(state, "%s is '%s'; it must be a number from %g to %g", option, text, least, most);
  return value;
}

int64_t muon_cli_bytes(const struct argp_state *state, const char *option, const char *text) {
  char *unit;
  const double value = strtod(text, &unit);
  unit += strspn(unit, " ");
  double binary = 1, decimal = 1, bytes = *unit ? 0 : value;
  for (int i = 0; i < BYTE_UNITS; i++, binary *= 1024, decimal *= 1000) {
    const char letter[] = {byte_units[i][0], 0}, metric[] = {byte_units[i][0], 'B', 0};
    if (!strcasecmp(unit, byte_units[i]) || !strcasecmp(unit, letter)) bytes = value * binary;
    if (i > 0 && !strcasecmp(unit, metric)) bytes = value * decimal;
  }
  if (!(bytes >= 1 && bytes <= 0x1p60))
    argp_error(state, "%s is '%s'; it must be a size such as 512MiB or 80GB", option, text);
  return (int64_t)bytes;
}

int32_t muon_cli_choice(const struct argp_state *state, const char *option, const char *text,
                        const char *(*name)(int32_t)) {
  char known[256] = "";
  for (int32_t i = 0; name(i); i++) {
    if (strcasecmp(text, name(i)) == 0) return i;
    snprintf(known + strlen(known), sizeof known - strlen(known), "%s%s", i ? ", " : "", name(i));
  }
  argp_error(state, "%s is '%s'; it must be one of %s", option, text, known);
  return 0;
}

enum { THREADS = 0x100, SPEED, STATE_CAP };

static const struct argp_option resource_options[] = {
    {"threads", THREADS, "N", 0, "CPU threads of a rank (default: its share of the node)", 0},
    {"speed", SPEED, "RATIO", 0, "A rank's speed relative to the other owners (default: 1)", 0},
    {"state-cap", STATE_CAP, "SIZE", 0, "The most state that a rank may own, such as 20GiB", 0},
    {0},
};

static error_t parse_resource(int key, char *text, struct argp_state *state) {
  muon_resources *resources = state->input;
  switch (key) {
  case THREADS:
    resources->threads = (int32_t)muon_cli_integer(state, "--threads", text, 1, 1024);
    return 0;
  case SPEED:
    resources->speed = muon_cli_real(state, "--speed", text, 1e-6, 1e6);
    return 0;
  case STATE_CAP:
    resources->state_cap_bytes = muon_cli_bytes(state, "--state-cap", text);
    return 0;
  default:
    return ARGP_ERR_UNKNOWN;
  }
}

const struct argp muon_cli_resources = {.options = resource_options, .parser = parse_resource};

muon_label muon_label_bytes(double bytes) {
  int unit = 0;
  for (; bytes >= 1024 && unit + 1 < BYTE_UNITS; unit++) bytes /= 1024;
  muon_label label;
  snprintf(label.text, sizeof label.text, "%.*f %s", unit ? 1 : 0, bytes, byte_units[unit]);
  return label;
}

muon_label muon_label_seconds(double seconds) {
  muon_label label;
  if (seconds < 1) {
    snprintf(label.text, sizeof label.text, "%.*f ms", seconds < 0.01 ? 3 : 1, seconds * 1e3);
  } else {
    snprintf(label.text, sizeof label.text, "%.2f s", seconds);
  }
  return label;
}
