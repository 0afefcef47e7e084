"""Names the library's figures for each matrix, as loggers want them."""

import math
from ctypes import POINTER, c_int64

from ._binding import abi
from ._binding.library import call
from ._engine import Engine

_KINDS = ("gradient_norm", "update_rms", "momentum_norm")


def gather(engine: Engine, every: int) -> dict[str, float]:
    """Collective. What was not recorded is left out."""
    first, count = POINTER(abi.Metrics)(), c_int64()
    call("metrics_gather", engine.handle, every, engine.stream, first, count)
    matrices = first[: count.value]
    stacked = {matrix.name for matrix in matrices if matrix.stack_index}
    split = {matrix.name for matrix in matrices if matrix.block}
    figures = {}
    for matrix in matrices:
        name = matrix.name.decode()
        name += f"/{matrix.stack_index}" if matrix.name in stacked else ""
        name += f"/block_{matrix.block}" if matrix.name in split else ""
        for kind in _KINDS:
            if not math.isnan(value := getattr(matrix, kind)):
                figures[f"{kind}/{name}"] = value
    return figures
