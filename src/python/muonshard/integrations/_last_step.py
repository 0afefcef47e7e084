"""The step without gradients that ends a run with `delay`; see docs/service.md#the-delay."""

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from .._optimizer import Muon


def apply_delayed_update(optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
    """Collective. It changes no weight if no update waits."""
    if not (isinstance(optimizer, Muon) and optimizer._settings.delay):
        return
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # an evaluation leaves whole copies, which the step would not reach
    optimizer.zero_grad()
    optimizer.step()
