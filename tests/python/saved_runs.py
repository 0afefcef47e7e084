"""Models for the tests of checkpoints, and the runs that version 0.1.0 saved in tests/data/0.1.0.

With that version on the path, this writes them again:

  python saved_runs.py DIRECTORY && torchrun --nproc-per-node 2 saved_runs.py DIRECTORY
"""

import os
import sys
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

import muonshard
from support import ROOT, noise, whole

RELEASED = ROOT / "tests/data/0.1.0"


class Fused(nn.Linear):
    """Its state dict has the weight in two halves, as torchtitan's attention has."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.register_state_dict_post_hook(Fused._split)
        self.register_load_state_dict_pre_hook(Fused._join)

    def _split(self, entries, prefix, _):
        halves = entries.pop(prefix + "weight").detach().chunk(2, dim=1)
        entries[prefix + "left"], entries[prefix + "right"] = (half.clone() for half in halves)

    def _join(self, entries, prefix, *_):
        if prefix + "left" in entries:
            halves = entries.pop(prefix + "left"), entries.pop(prefix + "right")
            weight = torch.cat(halves, dim=1)
            if isinstance(
                weight, DTensor
            ):  # PyTorch 2.16 replicates one with fewer rows than ranks
                weight = weight.redistribute(placements=self.weight.placements)
            entries[prefix + "weight"] = weight


def advance(model, optimizer, index):
    """A step whose gradients and buffers are the same in any layout."""
    for name, param in model.named_parameters():
        if param.requires_grad:
            gradient = noise(zlib.crc32(name.encode()) + index, *param.shape).to(param.dtype)
            if isinstance(param, DTensor):
                mesh, placements = param.device_mesh, param.placements
                gradient = distribute_tensor(gradient, mesh, placements, src_data_rank=None)
            param.grad = gradient
    optimizer.step()
    optimizer.zero_grad()
    for group in optimizer.param_groups:
        group["lr"] *= 0.9
    for buffer in model.buffers():
        buffer += 1


def gathered(model, optimizer):
    """Collective. A copy of every weight, buffer, state and rate, whole and by name."""
    found = dict((*model.named_parameters(), *model.named_buffers()))
    optimizer.methods()  # which plans, so that there is a state even before the first step
    saved = optimizer.state_dict()
    for group in saved["param_groups"]:
        for name, index in zip(group["param_names"], group["params"], strict=True):
            entry = saved["state"].get(index, {})
            found |= {f"{name}/{key}": value for key, value in entry.items()}
            found[f"{name}/lr"] = torch.tensor(group["lr"], dtype=torch.float64)
    return {name: whole(value).clone() for name, value in found.items()}


def bf16_run(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), Fused(6, 4)).bfloat16()
    named = dict(model.named_parameters())
    matrices = [(name, named.pop(name)) for name in ("0.weight", "2.weight")]
    groups = [
        {"params": matrices[:1], "adjust_lr_fn": "match_rms_adamw"},
        {"params": matrices[1:], "method": "streaming_power"},
        {"params": list(named.items()), "algorithm": "adamw"},
    ]
    return model, muonshard.Muon(groups, lr=0.02 + seed, seed=seed + 5)


def fused_run(seed, group):
    torch.manual_seed(seed)
    mesh = dist.DeviceMesh.from_group(group, torch.get_default_device().type)
    model = fully_shard(nn.Sequential(Fused(6, 4), nn.Linear(4, 4)), mesh=mesh)
    named = list(model.named_parameters())
    groups = [{"params": named[::2]}, {"params": named[1::2], "algorithm": "adamw"}]
    return model, muonshard.Muon(groups, lr=0.02, process_group=group)


def main(directory):
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        model, optimizer = fused_run(0, dist.group.WORLD)
        advance(model, optimizer, 0)
        optimizer.save_checkpoint(directory / "sharded-hook", model)
        state = gathered(model, optimizer)
        if dist.get_rank() == 0:
            torch.save(state, directory / "sharded-hook.pt")
        dist.destroy_process_group()
        return
    model, optimizer = bf16_run(0)
    for index in range(3):
        advance(model, optimizer, index)
    optimizer.save_checkpoint(directory / "native", model, {"step": 3})
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save({**saved, "gathered": gathered(model, optimizer)}, directory / "state_dict.pt")
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=directory / "distributed")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
