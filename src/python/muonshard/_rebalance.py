"""`Muon.rebalance()`: the library's call, its result, and the warning that names slow ranks."""

import ctypes
import warnings
from dataclasses import dataclass

from ._binding import abi
from ._binding.library import call
from ._binding.link import name_ranks
from ._engine import Engine


@dataclass(frozen=True)
class Balance:
    """What `Muon.rebalance()` found and did. Ranks count the trainers, then the service ranks.

    Attributes:
        moved: The number of matrices that have a new owner.
        speeds: The speed of each rank's arithmetic, where 1 is a typical rank's. It is None for a
            rank that had too little work to tell.
        slow: The ranks whose speed is below 0.75.
    """

    moved: int
    speeds: list[float | None]
    slow: list[int]


def rebalance(engine: Engine) -> Balance:
    """Collective."""
    world, moved = engine.world, ctypes.c_int64()
    found = (abi.RankSpeed * (world.trainers + world.services))()
    call("optimizer_rebalance", engine.handle, found, moved, engine.stream)
    speeds = [each.speed if each.measured else None for each in found]
    slow = [rank for rank, each in enumerate(found) if each.slow]
    if slow and world.rank == 0:
        slowest = min(slow, key=lambda rank: found[rank].speed)
        role = "a trainer" if slowest < world.trainers else "a service rank"
        warnings.warn(
            f"slow {name_ranks(slow)}: rank {slowest}, {role}, computes at "
            f"{found[slowest].speed:.0%} of the expected speed; {moved.value} matrices were moved",
            RuntimeWarning,
            stacklevel=3,
        )
    return Balance(moved.value, speeds, slow)
