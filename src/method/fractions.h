/* gram_rational's functions. Each is the closest to 1 on [MUON_FRACTION_LOW, 1] of its form,
 *
 *   f(s) = s (c0 + c1 s^2 + c2 s^4 + sum over the poles of weight / (s^2 + root^2)). */
#ifndef MUON_FRACTIONS_H
#define MUON_FRACTIONS_H

#include <stdint.h>

#define MUON_FRACTION_LOW 1.25e-3
#define MUON_MAX_POLES 3

typedef struct muon_pole {
  float weight;
  float root;
} muon_pole;

typedef struct muon_fraction {
  float tolerance; /* the largest distance from 1, rounded up */
  float polynomial[3];
  int32_t pole_count;
  muon_pole poles[MUON_MAX_POLES];
} muon_fraction;

/* The cheapest one within the tolerance, or else the closest. */
const muon_fraction *muon_fraction_find(float tolerance);
/* f(s) / s */
double muon_fraction_gain(const muon_fraction *f, double s);

#endif
