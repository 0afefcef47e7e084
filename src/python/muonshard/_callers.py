"""Looks up the call stack for the two facts that PyTorch does not pass to an optimizer."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def inside_distributed_checkpoint() -> bool:
    """Whether torch.distributed.checkpoint is calling, which it does on every rank."""
    names = (frame.f_globals.get("__name__", "") for frame in _frames())
    return any(name.startswith("torch.distributed.checkpoint.") for name in names)


def report_overflow(optimizer: Any) -> None:
    """Tells the calling GradScaler of a skip, so that all ranks lower their scales together."""
    for frame in _frames():
        scaler = frame.f_locals.get("self") if frame.f_code.co_name == "step" else None
        if isinstance(scaler, torch.amp.GradScaler):
            for found in scaler._found_inf_per_device(optimizer).values():
                found.fill_(1)
            return
