"""A step on two ranks, under DDP and FSDP2, against dion.Muon."""

import os
import pickle
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from steps import DION, HAS_DION, LR, dion_muon, scale
from timing import Row, race
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from workloads import Case, Judge, make_input

import muonshard

RANKS = 2


def layer(device: str) -> list[Case]:
    experts = 4 if device == "cpu" else 128
    return [Case("up", 2 * experts, 768, 2048), Case("down", experts, 2048, 768)]


def make_parameters(layout: str, gradients: list[Tensor], mesh: DeviceMesh) -> list:
    """Zero weights, with the gradients as the backward pass of that layout leaves them."""
    model = torch.nn.Sequential(
        *(torch.nn.Linear(g.shape[1], g.shape[0], bias=False, device=g.device) for g in gradients)
    )
    for weight in model.parameters():
        torch.nn.init.zeros_(weight)
    if layout == "FSDP2":
        fully_shard(model, mesh=mesh)
    for weight, g in zip(model.parameters(), gradients, strict=True):
        weight.grad = distribute_tensor(g, mesh, weight.placements) if layout == "FSDP2" else g
    return list(model.parameters())


def whole(weight: Tensor) -> Tensor:
    return (weight.full_tensor() if isinstance(weight, DTensor) else weight).detach()


def measure_layout(layout: str, inputs: str, mesh: DeviceMesh, repeats: int) -> Row:
    device = mesh.device_type
    stacks = [make_input(case, inputs, device) for case in layer(device)]
    for stack in stacks:
        dist.broadcast(stack, 0)
    judge = Judge(stacks[0])
    calls, accuracies = {}, {}
    for name in ["auto", DION] if HAS_DION else ["auto"]:
        weights = make_parameters(layout, [g for stack in stacks for g in stack], mesh)
        if name == DION:
            group = mesh if layout == "FSDP2" else mesh.get_group()
            calls[name] = dion_muon(
                weights, distributed_mesh=group, use_triton=device == "cuda"
            ).step
        else:
            calls[name] = muonshard.Muon(weights, lr=LR).step
        calls[name]()
        updates = torch.stack([whole(w) for w in weights[: len(judge.references)]])
        accuracies[name] = judge(updates / (-LR * scale(updates.shape)))
    shapes = " + ".join(f"{case.count}x{case.rows}x{case.cols}" for case in layer(device))
    return Row(f"{layout} {shapes}", inputs, race(calls, accuracies, device, repeats))


def run_rank(rank: int, folder: Path, device: str, inputs: list[str], repeats: int) -> None:
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = "gloo" if device == "cpu" else "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, (folder / "store").as_uri(), world_size=RANKS, rank=rank)
    mesh = init_device_mesh(device, (RANKS,))
    rows = [
        measure_layout(layout, kind, mesh, repeats)
        for layout in ("DDP", "FSDP2")
        for kind in inputs
    ]
    if rank == 0:
        (folder / "rows").write_bytes(pickle.dumps(rows))
    dist.destroy_process_group()


def measure(device: str, inputs: list[str], repeats: int) -> list[Row]:
    os.environ["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // RANKS))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        torch.multiprocessing.spawn(run_rank, (folder, device, inputs, repeats), RANKS)
        return pickle.loads((folder / "rows").read_bytes())
