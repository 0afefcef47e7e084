/* The odd functions closest to 1 on an interval of singular values, which fit.c builds
 * gram_rational's forms from. With one power they are Zolotarev's, and with one pole too, the
 * weighted Halley step. */
#ifndef MUON_REMEZ_H
#define MUON_REMEZ_H

#include "method/forms.h"

#define MUON_MOST_POWERS 10

/* f(x) = the sum of weights[i] x^(2 i + 1), and of weights[powers + i] x / (x^2 + shifts[i]) */
typedef struct muon_odd_function {
  int32_t powers;
  int32_t poles;
  double shifts[MUON_MOST_POLES]; /* rising */
  double weights[MUON_MOST_POWERS + MUON_MOST_POLES];
  double error; /* a bound on its distance from 1 */
} muon_odd_function;

double muon_odd_value(const muon_odd_function *f, double x);

/* It runs on the host, in some tens of microseconds. It diverges on an interval so narrow that the
 * best error is under about 5e-5, and `error` is then large. */
muon_odd_function muon_remez(int32_t powers, int32_t poles, double low, double high);

#endif
