"""Lightning beside service ranks, and with `delay`. Otherwise it needs no adapter."""

import os
from typing import Any

from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.pytorch import Callback, LightningModule, Trainer

from .._launch import init
from ._last_step import apply_delayed_update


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


class MuonDelay(Callback):  # type: ignore[misc]
    """With `delay`, applies the update that waits at the end: `Trainer(callbacks=[MuonDelay()])`.

    A finished run does so before its last validation and checkpoint. One that stops early does so
    in `on_train_end`, so a checkpoint from before that resumes exactly. List it before a callback
    that averages the weights.
    """

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        ends_epoch = trainer.is_last_batch or index + 1 == trainer.num_training_batches
        last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        if trainer.global_step == trainer.max_steps or (ends_epoch and last_epoch):
            self.on_train_end(trainer, module)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        for optimizer in trainer.optimizers:
            apply_delayed_update(optimizer, module)
