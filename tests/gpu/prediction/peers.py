"""What the peers launch, in the form of our launch log, so that one price list serves both.

Each is taken at its best: compiled, so that elementwise work is fused; one batch for each shape;
tall matrices never transposed in memory; and no wait on the host.
"""

from math import ceil

STEPS = 5


def memory_pass(name, elements, bytes_each, converts=False):
    return {"kind": "pass", "name": name, "bytes": elements * bytes_each, "converts": converts}


def product(count, rows, cols, depth, elements):
    """A batched 16-bit product that reads and writes `elements` of each matrix."""
    shape = {"count": count, "rows": rows, "cols": cols, "depth": depth, "half": True}
    return {**memory_pass("cublas", count * elements, 2), **shape, "kind": "library"}


class PyTorch:
    """Full products. `baddbmm` first copies its addend to the output."""

    @staticmethod
    def add(count, elements):
        return [memory_pass("copy", count * elements, 4)]

    @staticmethod
    def square(count, n, depth, elements):
        return [product(count, n, n, depth, elements)]


class Quack:
    """Addends in the epilogue, and symmetric products on blocks of 256 x 256 of one triangle."""

    @staticmethod
    def add(_count, _elements):
        return []

    @staticmethod
    def square(count, n, depth, elements):
        blocks = ceil(n / 256) * (ceil(n / 256) + 1) // 2
        side = min(n, 256)
        return [
            product(count, side, side, depth, elements)
            | {"count": count * blocks, "tile": (128, 256)}
        ]


def newton_schulz(on, count, n, m, steps=STEPS):
    gram = on.square(count, n, m, n * m + n * n)
    factor = on.add(count, n * n) + on.square(count, n, n, 2 * n * n)
    last = [*on.add(count, n * m), product(count, n, m, n, n * n + 2 * n * m)]
    return (gram + factor + last) * steps


def gram_newton_schulz(on, count, n, m):
    """Dao AI Lab's recipe: a restart after two steps, and the standard iteration on squares."""
    if n == m:
        return newton_schulz(on, count, n, m)
    z = on.add(count, n * n) + on.square(count, n, n, 2 * n * n)
    of_two = on.add(count, n * n) + on.square(count, n, n, 3 * n * n)
    sequence = []
    for steps in (2, 3):
        sequence += on.square(count, n, m, n * m + n * n) + z + on.add(count, n * n)
        sequence += (of_two * 2 + z + of_two) * (steps - 1)  # R twice, Z and Q
        sequence.append(product(count, n, m, n, n * n + 2 * n * m))
    return sequence


def launches(peer, call, count, rows, cols, steps=STEPS):
    """Only plain Newton-Schulz takes another number of steps."""
    n, m, elements = min(rows, cols), max(rows, cols), count * rows * cols
    if call == "step":
        before = [memory_pass("momentum", elements, 14, True), memory_pass("scale", elements, 4)]
        after = [memory_pass("apply", elements, 10)]
    else:
        halves = peer != "pytorch"  # Gram Newton-Schulz needs fp16
        before = [memory_pass("norm", elements, 2), memory_pass("scale", elements, 4, halves)]
        after = [memory_pass("cast", elements, 4, True)] if halves else []
    if peer == "pytorch":
        return before + newton_schulz(PyTorch, count, n, m, steps) + after
    assert steps == STEPS
    return before + gram_newton_schulz(Quack if peer == "quack" else PyTorch, count, n, m) + after


PEERS = {
    "pytorch": "PyTorch Newton-Schulz",
    "pytorch_gram": "PyTorch Gram Newton-Schulz",
    "quack": "Gram Newton-Schulz on quack",
}
