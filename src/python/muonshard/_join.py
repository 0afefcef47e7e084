"""Uneven inputs under `torch.distributed.algorithms.Join`.

A rank that has run out of inputs still owns matrices and holds replicas, so it goes on stepping.
DDP gives it no gradients and its scheduler stands still, so a rank that trains sends it both.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import JoinHook

from ._binding.world import World
from ._layout import Replicated, declared, is_distributed
from ._options import Group, named
from ._settings import Settings

_SCHEDULED = ("lr", "weight_decay", "momentum", "betas", "eps")


class Hook(JoinHook):
    def __init__(self, step: Callable[[], None]) -> None:
        self._step = step

    def main_hook(self) -> None:
        self._step()


class Inputs(NamedTuple):
    """What a step takes besides its groups."""

    loss_scale: float
    overflow: bool | None  # None without a GradScaler
    gradients: dict[torch.Tensor, torch.Tensor | None]  # in place of the parameters' own


def _replicas(groups: list[Group], settings: Settings) -> dict[str, torch.Tensor]:
    """The parameters whose gradients DDP has made the same on all ranks that still train."""
    return {
        name: param
        for group in ([] if settings.partial else groups)
        for name, param in named(group)
        if not is_distributed(param)
        and declared(settings.layouts, name, param) in (None, Replicated())
    }


def shared_inputs(
    world: World,
    ranks: dist.ProcessGroup,
    groups: list[Group],
    settings: Settings,
    own: Inputs | None,
) -> Inputs:
    """Collective. A rank that has joined has no inputs of its `own`, and gets another's."""
    training = [flag == b"\1" for flag in world.allgather(bytes([own is not None]))]
    if own and all(training):
        return own
    source, replicas = training.index(True), _replicas(groups, settings)
    sent = {name: p.grad for name, p in replicas.items() if p.grad is not None}
    rates = [{key: group[key] for key in _SCHEDULED if key in group} for group in groups]
    header: list[Any] = [own, rates, [(name, g.shape, g.dtype) for name, g in sent.items()]]
    dist.broadcast_object_list(header, group=ranks, group_src=source)
    inputs: Inputs = own or header[0]
    if own is None:
        inputs.gradients.update((param, None) for group in groups for param in group["params"])
        for group, values in zip(groups, header[1], strict=True):
            group.update(values)
    for name, shape, dtype in header[2]:
        if world.rank == source:
            gradient = sent[name].contiguous()
        else:
            gradient = torch.empty(shape, dtype=dtype, device=replicas[name].device)
        dist.broadcast(gradient, group=ranks, group_src=source)
        if own is None:
            inputs.gradients[replicas[name]] = gradient
    return inputs
