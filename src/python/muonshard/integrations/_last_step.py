"""The step without gradients that ends a run with `delay`; see docs/service.md#the-delay."""

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from .._engine import Engine
from .._optimizer import Muon


def _an_update_waits(engine: Engine) -> bool:
    """Collective, since a rank may hold none of the matrices that wait."""
    own = any(engine.blocks(slot)[0].delayed for slot in engine.matrices)
    return b"\1" in engine.world.allgather(bytes([own]))


def apply_delayed_update(optimizer: torch.optim.Optimizer, *models: nn.Module) -> bool:
    """Collective. If no update waits, it takes no step and returns False."""
    if not (isinstance(optimizer, Muon) and optimizer._settings.delay):
        return False
    engine = optimizer._engine
    if engine is None or not _an_update_waits(engine):
        return False
    for module in nn.ModuleList(models).modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # an evaluation leaves whole copies, which the step would not reach
    optimizer.zero_grad()
    groups, grad_norm = optimizer.param_groups, optimizer.grad_norm
    scheduled = [group["lr"] for group in groups]
    # The update belongs to the latest step. A scheduler has moved on since, usually to a rate of 0.
    for group, lr in zip(groups, optimizer._latest_lrs, strict=False):
        group["lr"] = lr
    try:
        optimizer.step()
    finally:
        optimizer.grad_norm = grad_norm
        for group, lr in zip(groups, scheduled, strict=True):
            group["lr"] = lr
    return True
