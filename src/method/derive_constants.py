"""Derives gram_rational's constants: python derive_constants.py | clang-format > constants.c

The best weights of given functions solve a linear Chebyshev problem, which Remez's exchange does
exactly. The fraction's poles are then moved by a simplex search. forms.h has the forms.
"""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize  # type: ignore[import-untyped]

Array = NDArray[np.float64]

LOW = 1.25e-3  # MUON_RATIONAL_LOW
POLES = 3  # MUON_POLES
HIGH = 1.005  # rounding X to bf16 can raise its norm by 0.4%
HALLEY_HIGH = 1.02  # room for fp16's errors in R, past which the polynomial falls steeply
SAMPLES = 4000


def peaks(error: Array, count: int) -> NDArray[np.intp]:
    """The largest error of each run of one sign, less the smaller ends if there are too many."""
    runs = np.split(np.arange(len(error)), np.flatnonzero(np.diff(error > 0)) + 1)
    found = [run[np.abs(error[run]).argmax()] for run in runs]
    while len(found) > count:
        found.pop(0 if abs(error[found[0]]) < abs(error[found[-1]]) else -1)
    return np.array(found)


def remez(functions: list[Array]) -> tuple[Array, float]:
    """The combination of the sampled functions that is closest to 1, and its distance."""
    columns = np.stack(functions, axis=1)
    count = len(functions) + 1
    signs = (-1.0) ** np.arange(count)
    weights = np.linalg.lstsq(columns, np.ones(SAMPLES), rcond=None)[0]
    for _ in range(8):
        points = peaks(columns @ weights - 1, count)
        weights = np.linalg.solve(np.column_stack([columns[points], signs]), np.ones(count))[:-1]
    return weights, float(np.abs(columns @ weights - 1).max())


def literals(values: Iterable[float]) -> str:
    return ", ".join(f"{value:.7e}F" for value in values)


def tolerance(distance: float) -> str:
    return f"{math.ceil(distance * 1000) / 1000}F"


def fraction() -> str:
    s = np.geomspace(LOW, HIGH, SAMPLES)

    def fit(log_shifts: Array) -> tuple[Array, float]:
        return remez([s, s**3] + [s / (s**2 + shift) for shift in np.exp(log_shifts)])

    start = 2 * np.log(np.geomspace(1.5 * LOW, 0.15, POLES))
    options = {"xatol": 1e-7, "fatol": 1e-10, "maxfev": 10000}
    logs = minimize(lambda logs: fit(logs)[1], start, method="Nelder-Mead", options=options).x
    weights, distance = fit(logs)
    poles = f"{{{literals(weights[2:])}}}, {{{literals(np.exp(logs))}}}"
    return f"{tolerance(distance)}, {literals(weights[:2])}, {POLES}, {poles}"


def form(distance: float, first: list[float], steps: list[str]) -> str:
    return f"{{{tolerance(distance)}, {literals(first)}, {len(steps)}, {{{', '.join(steps)}}}}}"


def step(to: str, alpha: float, factors: str, terms: dict[str, float], identity: float) -> str:
    """A muon_halley_step. Its operands are letters."""
    listed = ", ".join(f"{{{literals([scale])}, MUON_{name}}}" for name, scale in terms.items())
    product = f"MUON_{to}, {literals([alpha])}, MUON_{factors[0]}, MUON_{factors[1]}"
    return f"{{{product}, {{{listed or '{0}'}}}, {literals([identity])}}}"


def nested_squares() -> str:
    """Z = b (A^2 - m)^2 + the terms, with every constant fitted. The search starts from a nest of
    Chebyshev polynomials of degree 2, which random starts over all of them lead to as well."""
    s = np.union1d(np.geomspace(LOW, HIGH, 600), np.linspace(0.1, HIGH, 200))

    def error(p: Array) -> Array:
        log_shift, slope, offset, m, b, on_a, on_w, identity, log_v = p[:-1]
        w = 1 / (1 + s**2 / np.exp(log_shift))
        a = w + slope * s**2 + offset
        z = 100 * b * (a**2 - m) ** 2 + on_a * a + on_w * w + identity
        return np.asarray(s * z * (1 + np.exp(log_v) * w) - 1)

    within = {"type": "ineq", "fun": lambda p: np.concatenate([p[-1] - error(p), p[-1] + error(p)])}
    start = [-9.75, 0.8, -0.49, 0.038, 0.84, 0, 0, 1.87, 5, 1]
    options = {"maxiter": 500, "ftol": 1e-10}
    p = minimize(lambda p: p[-1], start, method="SLSQP", constraints=within, options=options).x
    log_shift, slope, offset, m, b, on_a, on_w, identity, log_v = p[:-1]
    v = math.exp(log_v)
    steps = [
        step("M", 1, "AA", {}, -m),
        step("A", 100 * b, "MM", {"A": on_a, "H": on_w / v}, identity - on_w / v),
    ]
    return form(np.abs(error(p)).max(), [math.exp(log_shift), 1, v, slope, offset], steps)


def halley() -> str:
    """QDWH's weights a, b and c for [LOW, 1], and the best polynomial of degree 7 on the image."""
    gamma = (4 * (1 - LOW**2) / LOW**4) ** (1 / 3)
    root = math.sqrt(1 + gamma)
    a = root + math.sqrt(8 - 4 * gamma + 8 * (2 - LOW**2) / (LOW**2 * root)) / 2
    b = (a - 1) ** 2 / 4
    c = a + b - 1
    y = np.linspace(LOW * (a + b * LOW**2) / (1 + c * LOW**2), HALLEY_HIGH, SAMPLES)
    p, distance = remez([y, y**3, y**5, y**7])
    u, v, shift = b / c, a - b / c, 1 / c
    # With A = W, and G W = shift (I - W), M = G H^2 is a sum of terms that are each of order 1.
    cross, square = 2 * u * v * shift, v * v * shift
    steps = [
        step("M", -square, "AA", {"G": u * u, "A": square - cross}, cross),
        step("A", p[3], "MM", {"M": p[2]}, 0),
        step("Z", 1, "MA", {"M": p[1]}, p[0]),
    ]
    return form(distance, [shift, u, v, 0, 0], steps)


if __name__ == "__main__":
    print('/* Written by derive_constants.py. */\n#include "method/rational.h"\n')
    print(f"const muon_fraction muon_fraction_constants = {{{fraction()}}};\n")
    print(f"const muon_halley muon_halley_forms[] = {{{nested_squares()}, {halley()}}};")
