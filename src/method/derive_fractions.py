"""Derives gram_rational's constants: python derive_fractions.py > fractions.inc

For given poles, the best weights solve a linear Chebyshev problem, which Remez's exchange does
exactly. The poles are then moved by a simplex search.
"""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

Vector = NDArray[np.float64]

LOW = 1.25e-3  # MUON_FRACTION_LOW
HIGH = 1.005  # rounding X to bf16 can raise its norm by 0.4%
GRID = np.geomspace(LOW, HIGH, 4000)
FORMS = [(2, 3), (3, 2)]  # poles, terms of the polynomial


def basis(roots: Vector, terms: int) -> Vector:
    powers = [GRID ** (2 * i + 1) for i in range(terms)]
    return np.stack(powers + [GRID / (GRID**2 + root**2) for root in roots], axis=1)


def peaks(error: Vector, count: int) -> NDArray[np.intp]:
    """The largest error of each run of one sign, less the smaller ends if there are too many."""
    runs = np.split(np.arange(len(error)), np.flatnonzero(np.diff(error > 0)) + 1)
    found = [run[np.abs(error[run]).argmax()] for run in runs]
    while len(found) > count:
        found.pop(0 if abs(error[found[0]]) < abs(error[found[-1]]) else -1)
    return np.array(found)


def remez(columns: Vector) -> tuple[Vector, float]:
    """The combination of the columns that is closest to 1, and its distance."""
    count = columns.shape[1] + 1
    signs = (-1.0) ** np.arange(count)
    weights = np.linalg.lstsq(columns, np.ones(len(GRID)), rcond=None)[0]
    for _ in range(8):
        points = peaks(columns @ weights - 1, count)
        weights = np.linalg.solve(np.column_stack([columns[points], signs]), np.ones(count))[:-1]
    return weights, float(np.abs(columns @ weights - 1).max())


def derive(poles: int, terms: int) -> str:
    """One initializer of a muon_fraction."""
    start = np.log(np.geomspace(LOW, 0.3, 2 * poles + 1)[1::2])
    search = minimize(
        lambda logs: math.log(remez(basis(np.exp(logs), terms))[1]),
        start,
        method="Nelder-Mead",
        options={"xatol": 1e-6, "fatol": 1e-8, "maxfev": 10000},
    )
    roots = np.sort(np.exp(search.x))
    weights, distance = remez(basis(roots, terms))
    polynomial = ", ".join(f"{c:.7f}F" for c in weights[:terms])
    pairs = ", ".join(f"{{{w:.6e}F, {r:.6e}F}}" for w, r in zip(weights[terms:], roots, strict=True))
    return f"{{{math.ceil(distance * 1000) / 1000}F, {{{polynomial}}}, {poles}, {{{pairs}}}}},"


if __name__ == "__main__":
    print("/* Written by derive_fractions.py. */")
    for form in FORMS:
        print(derive(*form))
