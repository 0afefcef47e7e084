"""Checks that replicas really are replicas, before the first step with partial gradients.

With reduced gradients a step sees that two ranks' tensors are unrelated, because their gradients
differ. Partial gradients always differ, so unrelated tensors would be averaged without a word.
"""

import torch

from ._binding.library import ArgumentError, Error
from ._binding.world import World
from ._options import Group
from ._slot import Slot

ADVICE = (
    "If ranks hold different tensors under one name, as with hand-made expert or pipeline "
    "parallelism, declare them in layouts= as muonshard.Local() or muonshard.Sharded(group). "
    "If they are replicas, wrap the model in DDP and run the last backward pass outside no_sync(), "
    'or pass gradients="partial"'
)


def require_declaration(slot: Slot, group: Group) -> None:
    """Experts from one seed are equal on all ranks at first, so their values prove nothing."""
    stack = not slot.passive and slot.param.dim() > 2 and group["cut"] != "flatten"
    if (stack or "experts" in slot.name.split(".")) and not slot.distributed and not slot.layout:
        raise ArgumentError(
            f'{slot.name} holds experts, so with gradients="partial" it must be declared in '
            'layouts=, for example {"*.experts.*": muonshard.Replicated()}. If each rank has its '
            "own experts, use muonshard.Local() or muonshard.Sharded(group)"
        )


def _checksum(weight: torch.Tensor) -> int:
    """A wrapping sum of the bits, which no order of addition changes."""
    bits = torch.int32 if weight.element_size() == 4 else torch.int16
    return int(weight.detach().view(bits).sum(dtype=bits))


def check_equal_weights(world: World, slots: list[Slot]) -> None:
    """Collective. No DDP wrapper has broadcast the weights, so they may never have been equal."""
    with world.together():
        mine = {
            (slot.name, *slot.holding.regions): _checksum(slot.weight())
            for slot in slots
            if slot.holding.regions
        }
    first: dict[object, tuple[int, int]] = {}
    failure = None
    for rank, checksums in enumerate(world.gather(mine)):
        for key, checksum in checksums.items():
            holder, expected = first.setdefault(key, (rank, checksum))
            if checksum != expected and failure is None:
                failure = Error(
                    f"{key[0]} has different values on ranks {holder} and {rank}. Replicas must "
                    f"start equal: seed all ranks alike, or broadcast the weights",
                    "mismatch",
                )
    world.agree(failure)
