"""Prints the best one-thread GEMM rates of PyTorch, or of the oneDNN at a path, by type.

Each gets a process, since two copies of oneDNN do not get along in one.
"""

import ctypes
import functools
import json
import sys
import time

import numpy as np

SIDES = (384, 768, 1536, 2048)
SECONDS_EACH = 0.15


def pytorch(half, operands):
    import torch

    a, b = torch.from_numpy(operands).to(torch.bfloat16 if half else torch.float32)
    return functools.partial(torch.mm, a, b, out=torch.empty_like(a))


def onednn(half, operands):
    library = ctypes.CDLL(sys.argv[1])
    gemm = library.dnnl_gemm_bf16bf16f32 if half else library.dnnl_sgemm
    c = np.empty_like(operands[0])
    a, b = (operands.view(np.uint32) >> 16).astype(np.uint16) if half else operands
    n, plain = ctypes.c_int64(len(a)), ctypes.c_char(b"N")
    one, zero = ctypes.c_float(1), ctypes.c_float(0)
    return lambda: (
        gemm(plain, plain, n, n, n, one, a.ctypes, n, b.ctypes, n, zero, c.ctypes, n) == 0
    )


def rate(library, half, side):
    product = library(half, np.random.default_rng(0).standard_normal((2, side, side), np.float32))
    fastest, deadline = float("inf"), time.perf_counter() + SECONDS_EACH
    while (start := time.perf_counter()) < deadline:
        if product() is False:
            return 0
        fastest = min(fastest, time.perf_counter() - start)
    return 2 * side**3 / fastest


def best(library, half):
    return max((rate(library, half, side), f"{library.__name__}, side {side}") for side in SIDES)


chosen = onednn if sys.argv[1:] else pytorch
fp32 = best(chosen, half=False)
# A processor without 16-bit products runs them in fp32.
print(json.dumps({"fp32": fp32, "bf16": max(best(chosen, half=True), fp32)}))
