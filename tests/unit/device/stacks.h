/* Stacks on a device, made from float64 matrices. */
#ifndef MUON_TESTS_STACKS_H
#define MUON_TESTS_STACKS_H

#include "support/matrix.h"

#define STACKED 2

/* With clear flags, and spare memory for matrices of sides up to `length`. */
muon_work work_for(muon_device *device, int64_t length);
int32_t flags_of(const muon_work *work, int64_t index);

/* Full of NaN, with padding after each row. */
muon_stack stack_new(muon_device *device, muon_dtype type, int64_t rows, int64_t cols,
                     bool transposed);
/* Returns the matrix as it was stored. */
matrix stack_write(muon_device *device, const muon_stack *stack, int64_t index, matrix a);
matrix stack_read(muon_device *device, const muon_stack *stack, int64_t index);
bool stack_padding_intact(muon_device *device, const muon_stack *stack);

/* The largest relative error of rounding to the type. */
static inline double roundoff(muon_dtype type) {
  return type == MUON_F32 ? 0x1p-24 : type == MUON_F16 ? 0x1p-11 : 0x1p-8;
}

#endif
