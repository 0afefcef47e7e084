"""How an entry of a state dict holds a delayed update with a look-ahead.

torch.distributed.checkpoint opens only saves that have every key of an entry, and those of version
0.1.0 have just `delayed` and `delayed_update`. So the look-ahead is kept within these two:

- `delayed` is 0 if nothing waits, 1 for an update that takes the next step's rate, and otherwise
  the bits of its own rate as a float64.
- `delayed_update` is float64. Its values are fp16 numbers, which leaves their last 16 bits to hold
  the look-ahead as fp16.
"""

import struct
from typing import Any

import torch

from ._binding.library import ArgumentError

_BETWEEN = 2**42 - 2**16  # the bits that neither half has


def mark(waits: bool, rate: float) -> int:
    return int.from_bytes(struct.pack("<d", rate), "little") if rate else int(waits)


def rate_of(mark: Any) -> float:
    number = int(mark)
    return struct.unpack("<d", struct.pack("<q", number))[0] if number > 1 else 0.0


def packed(update: torch.Tensor, ahead: torch.Tensor) -> torch.Tensor:
    both = update.double()
    both.view(torch.int64).bitwise_or_(ahead.half().view(torch.int16).int().bitwise_and_(0xFFFF))
    return both


def ahead_of(what: str, value: torch.Tensor) -> torch.Tensor:
    """Refuses what arithmetic or a cast has made of a packed value, whose last bits are noise."""
    if value.dtype is not torch.float64 or (value.view(torch.int64) & _BETWEEN).any():
        raise ArgumentError(
            f"{what} holds a look-ahead in its last bits, and has been cast or changed. To edit or "
            "average saves, first take a step without gradients, which leaves no update waiting"
        )
    return value.view(torch.int64).to(torch.int16).view(torch.float16)
