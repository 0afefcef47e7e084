"""The peers' algorithms in batched PyTorch, on stacks [count, rows, cols]."""

import functools
import importlib.util
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from workloads import FIVE, Judge, Schedule, real_momenta

Method = Callable[[Tensor], Tensor]
HAS_QUACK = importlib.util.find_spec("quack") is not None


@functools.cache
def cpu_has_bf16() -> bool:
    return "avx512_bf16" in Path("/proc/cpuinfo").read_text()


def normalized(x: Tensor, dtype: torch.dtype) -> Tensor:
    """It may overwrite an x in fp32, which is a temporary wherever one is passed."""
    norm = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True, dtype=torch.float32)
    norm = norm.clamp_(min=1e-7)
    return (x.div_(norm) if x.dtype == torch.float32 else x / norm).to(dtype)


def full_product(a: Tensor, b: Tensor, c: Tensor | None = None, **scales: float) -> Tensor:
    """alpha a b + beta c, which is known to be symmetric."""
    return a @ b if c is None else torch.baddbmm(c, a, b, **scales)


def gram(x: Tensor, symmetric: Callable) -> Tensor:
    return symmetric(x.mT, x) if x.shape[1] > x.shape[2] else symmetric(x, x.mT)


def operands(factor: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """A tall matrix is multiplied from the right, which saves two transposed copies."""
    return (x, factor) if x.shape[1] > x.shape[2] else (factor, x)


def newton_schulz(
    x: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    symmetric: Callable = full_product,
    schedule: Schedule = FIVE,
) -> Tensor:
    x = normalized(x, dtype)
    for a, b, c in schedule.steps:
        r = gram(x, symmetric)
        x = torch.baddbmm(x, *operands(symmetric(r, r, r, beta=b, alpha=c), x), beta=a)
    return x


def gram_newton_schulz(
    x: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    restart: bool = True,
    symmetric: Callable = full_product,
    schedule: Schedule = FIVE,
) -> Tensor:
    """Dao AI Lab's recipe, which takes the standard iteration where that costs less."""
    segments = schedule.segments if restart else (schedule.steps,)
    # Within a segment a step costs 8 n^3 FLOPs, and the standard one 4 n^2 m + 2 n^3.
    if 2 * max(x.shape[1:]) <= 3 * min(x.shape[1:]):
        return newton_schulz(x, dtype, symmetric, schedule)
    x = normalized(x, dtype)
    for steps in segments:
        r = gram(x, symmetric)
        q = torch.eye(r.shape[1], dtype=dtype, device=x.device)
        for i, (a, b, c) in enumerate(steps):
            z = symmetric(r, r, r, beta=b, alpha=c)
            q = z.add(q, alpha=a) if i == 0 else symmetric(q, z, q, beta=a)
            if i + 1 < len(steps):
                rz = symmetric(r, z, r, beta=a)
                r = symmetric(z, rz, rz, beta=a)
        x = torch.bmm(*operands(q, x))
    return x


@functools.cache
def fastest_gram(device: str) -> functools.partial[Tensor]:
    """Gram Newton-Schulz in the fastest type that keeps the band on the real momenta."""
    stack = torch.stack([m for m in real_momenta() if len(m) < m.shape[1]]).to(device)
    judge = Judge(stack)
    timed = stack[:1, :128, :384].clone() if device == "cpu" else stack.repeat(64, 2, 2)
    seconds = {}
    for dtype, restart in [
        (torch.float32, False),
        (torch.float32, True),
        (torch.bfloat16, True),
        (torch.float16, True),
    ]:
        method = functools.partial(gram_newton_schulz, dtype=dtype, restart=restart)
        runs = []
        while len(runs) < 5 and sum(runs[1:]) < 0.2:
            start = time.perf_counter()
            method(timed)[0, 0, 0].item()
            runs.append(time.perf_counter() - start)
        if min(runs) < min(seconds.values(), default=1e9) and judge(method(stack.clone())).in_band:
            seconds[method] = min(runs)
    return min(seconds, key=seconds.__getitem__)


def quack_gram() -> Method:
    """Gram Newton-Schulz as Dao AI Lab runs it: fp16, one restart, and quack's symmetric kernel."""
    from quack.gemm_interface import gemm_symmetric

    def symmetric(a: Tensor, b: Tensor, c: Tensor | None = None, **scales: float) -> Tensor:
        return gemm_symmetric(a, b, C=c, **scales)

    return functools.partial(
        gram_newton_schulz, dtype=torch.float16, restart=True, symmetric=symmetric
    )


def compiled(function: Callable, device: str) -> Callable:
    """On the CPU the products dwarf what compiling would fuse, so it is not worth its time."""
    return function if device == "cpu" else torch.compile(function, dynamic=False, fullgraph=True)


class StreamingPower:
    """Streaming power iteration by shifted Cholesky QR in fp32, without any fallback."""

    def __init__(self) -> None:
        self.basis: Tensor | None = None

    @staticmethod
    def divide_by_cholesky(a: Tensor, s: Tensor) -> Tensor:
        diagonal = s.diagonal(dim1=1, dim2=2)
        diagonal += 1e-7 * diagonal.amax(dim=1, keepdim=True)
        factor = torch.linalg.cholesky_ex(s).L
        return torch.linalg.solve_triangular(factor.mT, a, upper=True, left=False)

    def __call__(self, x: Tensor) -> Tensor:
        x = normalized(x, torch.float32)
        g, v = x @ x.mT, self.basis
        if v is None:
            v = torch.eye(x.shape[1], device=x.device).expand_as(g)
        for _ in range(8 if self.basis is None else 1):
            a = g @ v
            b = self.divide_by_cholesky(a, v.mT @ a)
            v = self.divide_by_cholesky(b, b.mT @ b)
        self.basis = v
        rows = v.mT @ x
        return (v / rows.norm(dim=2).clamp(min=1e-3)[:, None]) @ rows


def muon_update(
    method: Method, weight: Tensor, gradient: Tensor, momentum: Tensor, lr: float
) -> None:
    momentum.lerp_(gradient, 0.05)
    update = method(gradient.lerp(momentum, 0.95))
    weight.mul_(1 - 0.1 * lr).add_(
        update, alpha=-lr * max(1, weight.shape[1] / weight.shape[2]) ** 0.5
    )


def batched_step(
    update: Callable, weight: Tensor, gradient: Tensor, lr: float
) -> Callable[[], None]:
    """A whole step. On the CPU it takes the stack in parts that stay in the cache."""
    part = max(1, 2**20 // weight[0].numel()) if weight.is_cpu else len(weight)
    tensors = (weight, gradient, torch.zeros_like(weight))
    parts = list(zip(*(tensor.split(part) for tensor in tensors), strict=True))

    def step() -> None:
        for arguments in parts:
            update(*arguments, lr)

    return step
