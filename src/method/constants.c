/* Written by derive_constants.py. */
#include "method/rational.h"

const muon_fraction muon_fraction_constants = {0.039F,
                                               1.3994295e+00F,
                                               -6.2572857e-01F,
                                               {2.6952307e-03F, 2.0149900e-02F, 1.7120314e-01F},
                                               {2.4603418e-06F, 2.2087853e-04F, 1.5661311e-02F}};

const muon_halley muon_halley_constants = {
    0.075F,
    9.8183161e-01F,
    2.1618073e+02F,
    8.4049675e-05F,
    {4.2805758e+00F, -1.2545062e+01F, 1.7148002e+01F, -7.8876043e+00F}};
