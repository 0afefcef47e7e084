/* See sizes.h. */
#include "optimizer/sizes.h"

#include <string.h>

#define FIRST_METHOD_BYTES offsetof(muon_method_options, floor)
#define FIRST_PARAMETER_BYTES (offsetof(muon_parameter, method) + FIRST_METHOD_BYTES)

const muon_sizes muon_first_sizes = {.size = sizeof(muon_sizes),
                                     .piece = offsetof(muon_piece, momentum) -
                                              sizeof(muon_parameter) + FIRST_PARAMETER_BYTES,
                                     .group = offsetof(muon_group, nesterov) + sizeof(double),
                                     .step_args = offsetof(muon_step_args, active) + sizeof(bool *),
                                     .parameter = FIRST_PARAMETER_BYTES,
                                     .method_options = FIRST_METHOD_BYTES};

/* Each struct's own bytes, without the struct that can grow inside it. */
static muon_sizes own_bytes(muon_sizes s) {
  s.piece -= s.parameter;
  s.parameter -= s.method_options;
  return s;
}

#define FITS(member) (given.member >= least.member && given.member <= most.member)

muon_status muon_sizes_check(const muon_sizes *sizes) {
  const muon_sizes least = own_bytes(muon_first_sizes);
  const muon_sizes most = own_bytes(muon_sizes_here());
  const muon_sizes given =
      sizes && sizes->size == sizeof *sizes ? own_bytes(*sizes) : (muon_sizes){0};
  MUON_REQUIRE(FITS(piece) && FITS(group) && FITS(step_args) && FITS(parameter) &&
                   FITS(method_options),
               "the sizes of the caller's structs are not those of muonshard " MUON_VERSION
               " or an earlier version");
  return MUON_OK;
}

/* Inserts zeros for the fields that a member lacks, from byte `first` up to byte `end`. */
static void widen(void *whole, size_t whole_bytes, size_t first, size_t end) {
  memmove((char *)whole + end, (char *)whole + first, whole_bytes - end);
  memset((char *)whole + first, 0, end - first);
}

void muon_piece_read(const muon_piece *pieces, int64_t index, const muon_sizes *sizes,
                     muon_piece *piece) {
  const size_t method = offsetof(muon_piece, parameter.method);
  const size_t method_bytes = sizeof(muon_method_options);
  muon_struct_read(piece, sizeof *piece, (const char *)pieces + index * sizes->piece, sizes->piece);
  widen(piece, sizeof *piece, method + sizes->method_options, method + method_bytes);
  widen(piece, sizeof *piece, own_bytes(*sizes).parameter + method_bytes, sizeof(muon_parameter));
}

void muon_orthogonalize_args_read(const muon_orthogonalize_args *given, const muon_sizes *sizes,
                                  muon_orthogonalize_args *args) {
  const size_t end = offsetof(muon_orthogonalize_args, method) + sizeof args->method;
  const size_t lacking = sizeof args->method - sizes->method_options;
  muon_struct_read(args, sizeof *args, given, sizeof *args - lacking);
  widen(args, sizeof *args, end - lacking, end);
}
