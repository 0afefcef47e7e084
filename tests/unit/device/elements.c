/* element.h against the definitions of the formats. The other files hold devices to element.h. */
#include "device/momentum.h"
#include "support/fixture.h"

#include <float.h>

static const struct format {
  int fraction_bits;
  int bias;
  uint16_t infinity;
  float (*widen)(uint16_t);
  uint16_t (*nearest)(float);
  uint16_t (*stochastic)(float, uint32_t);
} formats[] = {{7, 127, 0x7F80, muon_from_bf16, muon_to_bf16, muon_to_bf16_stochastic},
               {10, 15, 0x7C00, muon_from_f16, muon_to_f16, muon_to_f16_stochastic}};

static double value_of(const struct format *f, int bits) {
  const int exponent = bits >> f->fraction_bits;
  const int fraction = bits & ((1 << f->fraction_bits) - 1);
  return ldexp(fraction + (exponent ? 1 << f->fraction_bits : 0),
               (exponent ? exponent : 1) - f->bias - f->fraction_bits);
}

Test(element, every_half_converts_exactly_and_ties_go_to_even) {
  for (const struct format *f = formats; f < formats + 2; f++) {
    for (int bits = 0; bits < f->infinity; bits++) {
      const float value = (float)value_of(f, bits);
      const float tie = (float)((value_of(f, bits) + value_of(f, bits + 1)) / 2);
      const bool right = f->widen(bits) == value && f->widen(bits | 0x8000) == -value &&
                         f->nearest(value) == bits && f->nearest(-value) == (bits | 0x8000) &&
                         f->stochastic(value, UINT32_MAX) == bits &&
                         f->nearest(tie) == bits + (bits & 1) &&
                         f->nearest(nextafterf(tie, 0)) == bits &&
                         f->nearest(nextafterf(tie, INFINITY)) == bits + 1;
      if (!right) cr_assert_fail("%d fraction bits, encoding %#x", f->fraction_bits, bits);
    }
    cr_expect(f->widen(f->nearest(-INFINITY)) == -INFINITY);
    cr_expect(isnan(f->widen(f->nearest(muon_from_bits(0x7F800001)))));
    cr_expect(isnan(f->widen(f->stochastic(NAN, UINT32_MAX))));
  }
}

Test(element, stochastic_rounding_is_unbiased_and_saturates) {
  const float values[] = {1.001F, -37.77F, 3.3e-6F, 1e-8F};
  const int draws = 1 << 16;
  for (const struct format *f = formats; f < formats + 2; f++) {
    for (int64_t v = 0; v < COUNT_OF(values); v++) {
      const double spacing = fabsf(f->widen(f->stochastic(values[v], UINT32_MAX)) -
                                   f->widen(f->stochastic(values[v], 0)));
      double sum = 0;
      for (int i = 0; i < draws; i++) sum += f->widen(f->stochastic(values[v], muon_random(7, i)));
      cr_expect(fabs(sum / draws - values[v]) < 0.01 * spacing, "%g", values[v]);
    }
    cr_expect(f->stochastic(FLT_MAX, UINT32_MAX) == f->infinity - 1);
    cr_expect(f->stochastic(INFINITY, UINT32_MAX) == f->infinity);
    cr_expect(isnan(f->widen(f->stochastic(muon_from_bits(0x7FFFFFFFU), UINT32_MAX))));
  }
}

/* Halfway between two values, each element should round up in half of the steps, and agree with its
 * neighbour and with its own last step in half of them. */
Test(element, a_bf16_momentum_rounds_independently_in_each_element_and_step) {
  enum { ELEMENTS = 64, STEPS = 4096 };
  const float halfway = 1 + 0x1p-8F;
  for (uint32_t index = 0; index < ELEMENTS; index++) {
    int ups = 0, like_neighbour = 0, like_last = 0;
    bool last = false;
    for (int step = 0; step < STEPS; step++) {
      const uint64_t key = (uint64_t)muon_random(1, step) << 32 | muon_random(1, STEPS + step);
      const muon_momentum_rates rates = {.one_minus_beta = 1, .key = key};
      const bool up = muon_advance_bf16(rates, halfway, 0, index) > 1;
      ups += up;
      like_neighbour += up == (muon_advance_bf16(rates, halfway, 0, index + 1) > 1);
      like_last += up == last;
      last = up;
    }
    const int counts[] = {ups, like_neighbour, like_last};
    for (int i = 0; i < 3; i++)
      cr_expect(fabs(counts[i] / (double)STEPS - 0.5) < 0.035, "count %d of element %u", i, index);
  }
}

Test(element, random_bits_depend_on_all_of_the_key_and_the_index) {
  for (int bit = 0; bit < 63; bit++) {
    cr_expect(muon_random(UINT64_C(1) << bit, 5) != muon_random(0, 5), "key bit %d", bit);
    cr_expect(muon_random(5, INT64_C(1) << bit) != muon_random(5, 0), "index bit %d", bit);
  }
}

Test(element, the_checksum_sees_pairs_of_sign_flips_and_swaps) {
  for (int64_t i = 0; i < 200; i++) {
    const uint64_t sum = muon_checksum(1.5F, i) + muon_checksum(2, i + 1);
    cr_assert(sum != muon_checksum(-1.5F, i) + muon_checksum(-2, i + 1));
    cr_assert(sum != muon_checksum(2, i) + muon_checksum(1.5F, i + 1));
  }
  cr_expect(muon_checksum(0, 3) == muon_checksum(-0.0F, 3));
}
