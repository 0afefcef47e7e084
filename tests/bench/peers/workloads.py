"""Shapes, inputs, and the accuracy band."""

import functools
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

ROOT = Path(__file__).resolve().parents[3]
INPUTS = ("gaussian", "real", "rank-20")

# arXiv 2505.16932, with a safety factor of 1.05.
POLAR_EXPRESS = [
    (a / 1.05, b / 1.05**3, c / 1.05**5)
    for a, b, c in [
        (8.28721201814563, -23.595886519098837, 17.300387312530933),
        (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
        (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
        (3.3184196573706015, -2.488488024314874, 0.51004894012372),
        (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    ]
]


@dataclass(frozen=True)
class Schedule:
    """Newton-Schulz steps, and the options with which muonshard stands in for them."""

    name: str
    segments: tuple  # of (a, b, c); Gram Newton-Schulz restarts between segments
    floor: float = 1e-3  # of the singular values that the error counts
    tolerance: float | None = None

    @property
    def steps(self) -> list[tuple[float, float, float]]:
        return [step for segment in self.segments for step in segment]

    @property
    def options(self) -> dict[str, float]:
        return {"floor": self.floor, "tolerance": self.tolerance} if self.tolerance else {}


# Polar Express again, with a safety factor of 1.01.
EIGHT_STEPS = [
    (8.2051, -22.9019, 16.4607),
    (4.0664, -2.8612, 0.5184),
    (3.9096, -2.8234, 0.5250),
    (3.2856, -2.4153, 0.4853),
    (2.2779, -1.6198, 0.3985),
    (1.8726, -1.2307, 0.3585),
    (1.8564, -1.2132, 0.3568),
    (1.8750, -1.2500, 0.3750),
]
JORDAN, FINISH = (3.4445, -4.7750, 2.0315), (2.0, -1.5, 0.5)
FIVE = Schedule("five steps", (POLAR_EXPRESS[:2], POLAR_EXPRESS[2:]))
EIGHT = Schedule("eight steps", (EIGHT_STEPS[:2], EIGHT_STEPS[2:4], EIGHT_STEPS[4:]), 3.3e-4, 0.01)
TEN = Schedule("ten steps", ([JORDAN] * 3, [JORDAN] * 3, [JORDAN] * 2 + [FINISH] * 2), 2.3e-5, 0.01)


@dataclass(frozen=True)
class Case:
    name: str
    count: int
    rows: int
    cols: int
    quick: bool = False

    def __str__(self) -> str:
        return f"{self.name} {self.count}x{self.rows}x{self.cols}"


# Sizes and counts keep the whole benchmark near two minutes on two cores. That leaves out
# Mixtral's 4096x14336 experts and the attention matrices of the largest models.
CPU_CASES = [
    Case("Qwen3-30B up", 2, 768, 2048, quick=True),
    Case("Qwen3-30B down", 2, 2048, 768),
    Case("Qwen3-Next up", 4, 512, 2048),
    Case("OLMoE down", 2, 2048, 1024),
    Case("Moonlight up", 2, 1408, 2048),
    Case("Kimi-K2 up", 1, 2048, 7168),
    Case("OLMoE o_proj", 1, 2048, 2048),
    Case("gpt-oss k_proj", 2, 512, 2880),
    Case("Kimi-K2 kv_a_proj", 2, 576, 7168),
    Case("Qwen3-30B q heads", 32, 128, 2048, quick=True),
    Case("small experts", 32, 192, 512),
    Case("small experts", 64, 384, 96),
    Case("small attention", 16, 256, 256, quick=True),
    Case("odd", 8, 333, 1001),
    Case("odd", 4, 1237, 509, quick=True),
]
SMALL_CASES = [
    Case("tiny", 20000, 4, 4),
    Case("tiny", 5000, 9, 9),
    Case("rank-1 LoRA A", 128, 1, 4096),
    Case("tiny", 1000, 16, 32, quick=True),
    Case("tiny", 500, 48, 24),
    Case("small", 200, 40, 40),
    Case("small", 200, 64, 192, quick=True),
    Case("small", 64, 320, 80),
    Case("LoRA A", 32, 8, 2048),
    Case("LoRA B", 32, 4096, 32, quick=True),
    Case("gpt-oss k heads", 8, 64, 2880),
    Case("single", 1, 64, 64),
    Case("single", 1, 96, 96, quick=True),
    Case("single", 1, 128, 512),
    Case("single", 1, 256, 256),
]
CUDA_CASES = [
    Case("Qwen3-30B up", 128, 768, 2048, quick=True),
    Case("Qwen3-Next up", 128, 512, 2048, quick=True),
    Case("Moonlight up", 128, 1408, 2048, quick=True),
    Case("gpt-oss down", 128, 2880, 2880, quick=True),
    Case("Qwen3-30B down", 128, 2048, 768),
    Case("GLM-4.6 down", 32, 5120, 1536),
    Case("Mixtral up", 8, 14336, 4096),
    Case("Qwen3-30B q_proj", 48, 4096, 2048),
    Case("Kimi-K2 kv_a_proj", 61, 576, 7168),
    Case("odd", 128, 1237, 509),
    Case("small", 2000, 64, 192),
]


@dataclass(frozen=True)
class Family:
    """Shapes to draw from. Each quantity is log-uniform, and wide and tall are equally likely."""

    draws: int
    short_sides: tuple[int, int]
    multiple: int  # of both sides, as in real models; the peers are slower on odd ones
    most_aspect: int
    elements: tuple[int, int] | None  # of a stack, which has two matrices or more; None: it has one

    def draw(self, source: random.Random) -> Case:
        def between(low: float, high: float) -> float:
            return low * (high / low) ** source.random()

        def rounded(side: float) -> int:
            return self.multiple * round(side / self.multiple)

        short = rounded(between(*self.short_sides))
        long = rounded(between(short, min(self.most_aspect * short, LONGEST_DRAWN_SIDE)))
        count = (
            2 * max(1, round(between(*self.elements) / (2 * short * long))) if self.elements else 1
        )
        return Case("drawn", count, *((short, long) if source.random() < 0.5 else (long, short)))


LONGEST_DRAWN_SIDE = 4096
LARGE_FAMILIES = (Family(12, (96, 1536), 32, 16, (2**19, 2**23)),)
SMALL_FAMILIES = (Family(12, (4, 92), 4, 1024, (2**17, 2**21)), Family(4, (16, 256), 8, 4, None))


def drawn_cases(families: tuple[Family, ...], seed: int) -> list[Case]:
    """Python keeps the sequence of random() the same from version to version."""
    source = random.Random(seed)
    return [family.draw(source) for family in families for _ in range(family.draws)]


@functools.cache
def real_momenta() -> list[Tensor]:
    """The latest step first."""
    saved = load_file(ROOT / "tests/data/momenta.safetensors")
    return [saved[name] for name in sorted(saved, reverse=True)]


@functools.cache
def real_spectra() -> list[np.ndarray]:
    return [torch.linalg.svdvals(m.double()).numpy() for m in real_momenta()]


def stretched(spectrum: np.ndarray, size: int) -> Tensor:
    places = np.linspace(0, len(spectrum) - 1, size)
    logs = np.interp(places, np.arange(len(spectrum)), np.log(spectrum / spectrum[0] + 1e-30))
    return torch.from_numpy(np.exp(logs)).float()


def make_input(case: Case, kind: str, device: str, dtype: torch.dtype = torch.float32) -> Tensor:
    """A stack of Gaussian matrices, of the gradients of 20 Gaussian tokens, or of the real
    momenta's spectra between random bases."""
    torch.manual_seed(case.rows * case.cols)
    stack = torch.empty(case.count, case.rows, case.cols, device=device, dtype=dtype)
    if kind == "gaussian":
        return stack.normal_()
    if kind == "rank-20":
        for matrix in stack:
            errors, inputs = (torch.randn(20, side, device=device) for side in matrix.shape)
            matrix.copy_(errors.T @ inputs)
        return stack
    n = min(case.rows, case.cols)
    left, right = (torch.linalg.qr(torch.randn(s, n, device=device)).Q for s in stack.shape[1:])
    spectra = [stretched(spectrum, n).to(device) for spectrum in real_spectra()]
    for i, matrix in enumerate(stack):
        first, second = torch.randperm(n, device=device), torch.randperm(n, device=device)
        matrix.copy_((left[:, first] * spectra[i % len(spectra)]) @ right[:, second].T)
    return stack


@dataclass(frozen=True)
class Accuracy:
    error: float  # RMS distance from the polar factor, over directions with sigma >= floor |X|
    norm: float  # spectral
    in_band: bool

    def __str__(self) -> str:
        return f"{self.error:.3f} / {self.norm:.2f}" + ("" if self.in_band else " !")


def wide(matrix: Tensor) -> Tensor:
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix


class Judge:
    """Compares updates with the polar factors of a stack's first matrices, from float64."""

    def __init__(self, stack: Tensor, floor: float = FIVE.floor) -> None:
        n = min(stack.shape[1:])
        samples = len(real_momenta()) if n <= 512 else 2
        self.references = [self.reference(wide(m).double(), floor) for m in stack[:samples]]

    @staticmethod
    def reference(x: Tensor, floor: float) -> tuple[Tensor, Tensor, float]:
        x = x / x.norm()
        squares, left = torch.linalg.eigh(x @ x.T)
        kept = squares >= floor**2
        sigma, left = squares[kept].sqrt(), left[:, kept].T
        right = left @ x / sigma[:, None]
        for a, b, c in POLAR_EXPRESS:
            sigma = a * sigma + b * sigma**3 + c * sigma**5
        return (
            left.float(),
            right.float(),
            max(0.16, (sigma - 1).square().mean().item() ** 0.5 + 0.025),
        )

    def __call__(self, updates: Tensor, lagging: bool = False) -> Accuracy:
        """The worst of the samples. `lagging` selects streaming_power's wider band."""
        errors, norms, in_band = [], [], True
        for (left, right, limit), stored in zip(self.references, updates, strict=False):
            update = wide(stored).float()
            if not update.abs().max() < 1e6:  # the peers diverge on some inputs
                return Accuracy(float("nan"), float("nan"), False)
            errors.append((left @ update - right).norm().item() / len(left) ** 0.5)
            norms.append(spectral_norm(update))
            in_band &= errors[-1] <= (0.25 if lagging else limit)
            in_band &= norms[-1] <= (2 if lagging else 1.25)
        return Accuracy(max(errors), max(norms), in_band)


def spectral_norm(x: Tensor) -> float:
    """By 60 steps of subspace iteration: under the true norm by a few parts in a thousand."""
    block = torch.randn(len(x), min(16, len(x)), device=x.device)
    gram = x @ x.T
    for _ in range(12):
        for _ in range(5):
            block = gram @ block
            block /= block.norm().clamp(min=1e-30)
        block = torch.linalg.qr(block).Q
    return torch.linalg.matrix_norm(block.T @ x, 2).item()
