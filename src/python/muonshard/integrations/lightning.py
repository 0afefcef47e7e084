"""Lightning beside service ranks. Without them it needs no adapter."""

import os

from lightning.fabric.plugins.environments import TorchElasticEnvironment

from .._launch import init


class MuonEnvironment(TorchElasticEnvironment):  # type: ignore[misc]
    """Shows Lightning only the trainers: `Trainer(plugins=[MuonEnvironment()])`.

    You need it only beside service ranks, which Lightning's own environments for MPI and Slurm
    would count as trainers. See docs/frameworks/lightning.md.

    Args:
        backend: Passed to `muonshard.init`, which exports the variables that `torchrun` would.
    """

    def __init__(self, backend: str | None = None) -> None:
        super().__init__()
        self.ranks = init(backend)

    def node_rank(self) -> int:
        return self.ranks.rank // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
