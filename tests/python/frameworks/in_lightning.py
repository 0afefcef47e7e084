"""Lightning's Trainer."""

import logging

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import muonshard
from ranks import scratch
from support import same

from .common import (
    CLIP,
    DELAY,
    RATE,
    STEPS,
    assert_as_by_hand,
    assert_in_place,
    assert_resumes,
    linear_decay,
    run_page,
    tiny_model,
    tokens,
    watch,
    weights_of,
)


def module_of(model, dtype=None, **muon):
    from lightning import LightningModule

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def configure_model(self):
            if self.device_mesh is not None:
                for part in (*model.model.layers, model):
                    policy = MixedPrecisionPolicy(dtype, torch.float32)
                    fully_shard(part, mesh=self.device_mesh["data_parallel"], mp_policy=policy)

        def training_step(self, batch):
            return model(batch, labels=batch).loss

        def configure_optimizers(self):
            optimizer = muonshard.Muon(muonshard.param_groups(self), lr=RATE, **muon)
            return [optimizer], [{"scheduler": linear_decay(optimizer), "interval": "step"}]

        def train_dataloader(self):
            """An epoch is half of the steps, since Lightning resumes at the start of one."""
            rows = tokens(4 * STEPS).chunk(2)[self.current_epoch]
            return torch.utils.data.DataLoader(rows[self.global_rank :: 2])

    return Module()


def resumed(name, sharded_save=None, precision="32-true", clip=CLIP, **module):
    """FSDP2 if `sharded_save` is not None."""
    from lightning import Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins import MixedPrecision
    from lightning.pytorch.strategies import ModelParallelStrategy

    from muonshard.integrations.lightning import MuonDelay, MuonEnvironment

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    fsdp = sharded_save is not None

    def run(seed, resume):
        model, scaled = tiny_model(seed), precision == "16-mixed"
        unsharded = watch(model) if fsdp else None
        plugins = [MuonEnvironment()] if muonshard.init().services else []
        if scaled:  # on a CPU it would take bf16 instead
            plugins.append(MixedPrecision(precision, "cpu", torch.amp.GradScaler("cpu", 256.0)))
        trainer = Trainer(
            accelerator="cpu",
            devices=2,
            strategy=ModelParallelStrategy(2, 1, sharded_save) if fsdp else "ddp",
            plugins=plugins,
            precision=None if scaled else precision,
            max_epochs=2,
            accumulate_grad_batches=2,
            gradient_clip_val=clip,
            reload_dataloaders_every_n_epochs=1,
            use_distributed_sampler=False,
            callbacks=[
                ModelCheckpoint(scratch(f"{name} {seed}"), "{epoch}", save_top_k=-1),
                MuonDelay(),
            ],
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        halfway = scratch(f"{name} 0") / "epoch=0.ckpt"
        trainer.fit(module_of(model, **module), ckpt_path=halfway if resume else None)
        assert_in_place(trainer.optimizers[0], unsharded)
        return weights_of(model)

    return assert_resumes(run)


def check_ddp_trains_as_a_plain_loop_and_resumes():
    assert_as_by_hand(resumed("lightning ddp"))


def check_fsdp2_trains_as_a_plain_loop_and_resumes():
    assert_as_by_hand(resumed("lightning fsdp", sharded_save=True))


def check_a_finished_run_and_its_last_checkpoint_have_the_delayed_update():
    weights = resumed("lightning delay", sharded_save=False, **DELAY)
    assert_as_by_hand(weights, **DELAY)
    saved = torch.load(scratch("lightning delay 0/epoch=1.ckpt"), weights_only=False)["state_dict"]
    same({name: saved[f"model.{name}"] for name in weights}, weights)


def check_bf16_resumes():
    resumed("lightning ddp bf16", precision="bf16-mixed")
    resumed("lightning fsdp bf16", False, "bf16-mixed", dtype=torch.bfloat16)


def check_fp16_clips_in_the_optimizer():
    resumed("lightning fp16", precision="16-mixed", clip=None, max_grad_norm=CLIP)
    with pytest.raises(RuntimeError, match="does not allow for gradient clipping"):
        resumed("lightning refused", precision="16-mixed")


def check_the_page():
    trainer = run_page("lightning", model=tiny_model(), rows=tokens(16))["trainer"]
    assert trainer.global_step == 4
    assert_in_place(trainer.optimizers[0])
