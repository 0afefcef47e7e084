#include "stacks.h"

muon_work work_for(muon_device *device, int64_t length) {
  const int64_t spare = device->table->algebra->spare_bytes(device, STACKED, length, length, true);
  return (muon_work){.device = device,
                     .count = STACKED,
                     .flags = uploaded(device, (int32_t[STACKED]){0}, sizeof(int32_t[STACKED])),
                     .spare = device_memory(device, spare),
                     .spare_bytes = spare};
}

int32_t flags_of(const muon_work *work, int64_t index) {
  return *(int32_t *)downloaded(work->device, work->flags + index, sizeof(int32_t));
}

static int64_t stack_bytes(const muon_stack *stack, int64_t matrices) {
  return matrices * stack->stride * muon_dtype_bytes(stack->type);
}

muon_stack stack_new(muon_device *device, muon_dtype type, int64_t rows, int64_t cols,
                     bool transposed) {
  const int64_t ld = muon_round_up((transposed ? rows : cols) + 1, 8);
  muon_stack stack = {
      NULL, type, transposed, rows, cols, ld, ((transposed ? cols : rows) + 1) * ld};
  stack.data = device_memory(device, stack_bytes(&stack, STACKED));
  return stack;
}

matrix stack_write(muon_device *device, const muon_stack *stack, int64_t index, matrix a) {
  matrix_write(device, stack->transposed ? matrix_transposed(a) : a,
               (char *)stack->data + stack_bytes(stack, index), stack->type, stack->ld);
  return matrix_rounded(a, stack->type);
}

matrix stack_read(muon_device *device, const muon_stack *stack, int64_t index) {
  return matrix_read(device, stack->rows, stack->cols,
                     (char *)stack->data + stack_bytes(stack, index), stack->type, stack->ld);
}

bool stack_padding_intact(muon_device *device, const muon_stack *stack) {
  const unsigned char *bytes = downloaded(device, stack->data, stack_bytes(stack, STACKED));
  const int64_t size = muon_dtype_bytes(stack->type);
  for (int64_t i = 0; i < STACKED * stack->stride; i++) {
    const bool padding =
        i % stack->ld >= stack->cols || i % stack->stride / stack->ld >= stack->rows;
    if (padding && bytes[i * size] != 0xFF) return false;
  }
  return true;
}
