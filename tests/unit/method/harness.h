/* Runs methods on float64 inputs, and judges their updates. */
#ifndef MUON_TESTS_HARNESS_H
#define MUON_TESTS_HARNESS_H

#include "method/method.h"
#include "support/matrix.h"

#define METHOD_COUNT 4
extern const muon_method all_methods[METHOD_COUNT];
extern const float jordan[3];

muon_recipe recipe_for(const muon_device *device, muon_method_options options, int64_t rows,
                       int64_t cols);

/* A job with fp32 in and out, and no momentum or state. */
muon_job job_for(muon_device *device, matrix gradient);
float *zero_floats(muon_device *device, int64_t count);
matrix update_of(muon_device *device, const muon_recipe *recipe, const muon_job *job);

/* Its memory is full of NaN. */
muon_batch batch_for(muon_device *device, const muon_recipe *recipe, const muon_job *jobs,
                     int64_t count);
muon_outcome run_jobs(muon_device *device, const muon_recipe *recipe, const muon_job *jobs,
                      int64_t count);
matrix run_method(muon_device *device, muon_method_options options, matrix x);

/* What the recipe's steps make of a singular value, without rounding. */
double newton_schulz_value(const muon_recipe *recipe, double value);
/* And what its form of gram_rational does. */
double rational_value(const muon_recipe *recipe, double value);

/* The RMS distance from the polar factor, over the singular values from `floor` up. */
double error_above(const svd *input, matrix update, double floor);

typedef struct accuracy {
  double error;   /* RMS distance from the polar factor, over singular values of 1e-3 and more */
  double norm;    /* spectral */
  double express; /* the error of five exact Polar Express steps */
} accuracy;

accuracy accuracy_of(const svd *input, matrix update);
void expect_in_band(muon_method method, const svd *input, matrix update, const char *label);
/* Every method, with default options, two low floors, and gram_rational's second form in fp16. */
void expect_all_in_band(muon_device *device, matrix x, const char *label);

#define VOCABULARY 151936 /* Qwen's */

#define REAL_MOMENTA 5
matrix real_momentum(int64_t index);
/* Between random bases; the spectrum is stretched to the short side. */
matrix with_spectrum(int64_t rows, int64_t cols, const double *values, int64_t count);

#endif
