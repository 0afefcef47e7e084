/* See remez.h. The best function's error takes its extremes with alternating signs, at one more
 * point than it has constants. Remez's exchange finds those points on a grid. The shifts enter
 * nonlinearly, so each round also solves for a small change of each, as in Newton's method. */
#include "method/remez.h"

#include <math.h>

#define MOST_UNKNOWNS (MUON_MOST_POWERS + 2 * MUON_MOST_POLES)
#define GRID 384
#define ROUNDS 12
#define SETTLING_ROUNDS 3   /* in which only the points move */
#define LONGEST_MOVE 0.5    /* of a shift's logarithm */
#define BETWEEN_POINTS 1.01 /* how much larger the error can be off the grid */

/* What the unknowns multiply: the powers, the poles, and the poles' derivatives by the logarithms
 * of their shifts. */
static void basis_at(const muon_odd_function *f, double x, double *basis) {
  for (int i = 0; i < f->powers; i++) basis[i] = i ? basis[i - 1] * x * x : x;
  for (int i = 0; i < f->poles; i++) {
    const double inverse = 1 / (x * x + f->shifts[i]);
    basis[f->powers + i] = x * inverse;
    basis[f->powers + f->poles + i] = -f->shifts[i] * x * inverse * inverse;
  }
}

static double combined(const muon_odd_function *f, double x, const double *weights, int count) {
  double basis[MOST_UNKNOWNS] = {0}, sum = 0;
  basis_at(f, x, basis);
  for (int i = 0; i < count; i++) sum += weights[i] * basis[i];
  return sum;
}

double muon_odd_value(const muon_odd_function *f, double x) {
  return combined(f, x, f->weights, f->powers + f->poles);
}

/* Gauss-Jordan elimination of `size` equations, whose solution replaces column `size`. */
static void solve(double rows[][MOST_UNKNOWNS + 2], int size) {
  for (int k = 0; k < size; k++) {
    int best = k;
    for (int i = k; i < size; i++) best = fabs(rows[i][k]) > fabs(rows[best][k]) ? i : best;
    for (int j = size; j >= k; j--) {
      const double scaled = rows[best][j] / rows[best][k];
      rows[best][j] = rows[k][j];
      rows[k][j] = scaled;
    }
    for (int i = 0; i < size; i++)
      for (int j = size; j >= k && i != k; j--) rows[i][j] -= rows[i][k] * rows[k][j];
  }
}

static double sign_at(int point) { return point % 2 ? 1 : -1; }

/* Finds the unknowns for which the errors at the points alternate between -e and e. Returns e. */
static double level(const muon_odd_function *f, const double *grid, const int *points, int count,
                    double *unknowns) {
  double rows[MOST_UNKNOWNS + 1][MOST_UNKNOWNS + 2] = {{0}};
  for (int i = 0; i <= count; i++) {
    basis_at(f, grid[points[i]], rows[i]);
    rows[i][count] = -sign_at(i);
    rows[i][count + 1] = 1;
  }
  solve(rows, count + 1);
  for (int i = 0; i < count; i++) unknowns[i] = rows[i][count + 1];
  return rows[count][count + 1];
}

/* Moves each point to the largest error of its sign between its neighbours. */
static void exchange(const double *errors, double e, int *points, int count) {
  for (int i = 0; i <= count; i++) {
    const int end = i < count ? points[i + 1] : GRID;
    for (int at = i > 0 ? points[i - 1] + 1 : 0; at < end; at++)
      if (sign_at(i) * e * (errors[at] - errors[points[i]]) > 0) points[i] = at;
  }
}

muon_odd_function muon_remez(int32_t powers, int32_t poles, double low, double high) {
  muon_odd_function f = {powers, poles};
  const int count = powers + 2 * poles;
  double grid[GRID], errors[GRID], unknowns[MOST_UNKNOWNS] = {0};
  int points[MOST_UNKNOWNS + 1] = {0};
  for (int at = 0; at < GRID; at++) {
    const double turn = 2 * M_PI * at / (GRID - 1); /* extremes crowd towards both ends */
    grid[at] = low * pow(high / low, (turn - 0.7 * sin(turn)) / (2 * M_PI));
  }
  for (int i = 0; i <= count; i++) points[i] = i * (GRID - 1) / count;
  /* Zolotarev's poles are spaced evenly on a logarithmic scale, from about half the low end. */
  for (int i = 0; i < poles; i++)
    f.shifts[i] = pow(low / 2 * pow(3 * high / low, (2 * i + 1.0) / (2 * poles + 1)), 2);
  for (int round = 0; round < ROUNDS; round++) {
    for (int i = 0; i < poles && round >= SETTLING_ROUNDS; i++) {
      const double move = unknowns[powers + poles + i] / unknowns[powers + i];
      f.shifts[i] *= exp(fmax(-LONGEST_MOVE, fmin(move, LONGEST_MOVE)));
    }
    const double e = level(&f, grid, points, count, unknowns);
    for (int at = 0; at < GRID; at++) errors[at] = combined(&f, grid[at], unknowns, count) - 1;
    exchange(errors, e, points, count);
  }
  for (int i = 0; i < powers + poles; i++) f.weights[i] = unknowns[i];
  for (int at = 0; at < GRID; at++) {
    const double error = BETWEEN_POINTS * fabs(muon_odd_value(&f, grid[at]) - 1);
    f.error = fmax(f.error, isnan(error) ? INFINITY : error); /* fmax() would drop a NaN */
  }
  return f;
}
