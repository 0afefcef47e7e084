"""Spreads a transformers MoE over the ranks. The optimizer needs to be told none of this."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

LAYOUTS = ("ddp", "partial", "fsdp", "hsdp", "tp", "ep")
DEGREE = 2  # of replication, tensor parallelism or expert parallelism


class ParallelExperts(nn.Module):
    """Each rank runs its own experts on the tokens of its whole expert-parallel group."""

    gate_up_proj: DTensor
    down_proj: DTensor

    def __init__(self, experts: nn.Module, mesh: DeviceMesh) -> None:
        super().__init__()
        self.mesh = mesh
        for name, stack in experts.named_parameters():
            self.register_parameter(name, nn.Parameter(distribute_tensor(stack, mesh, [Shard(0)])))

    def _gathered(self, tensor: torch.Tensor) -> torch.Tensor:
        shards = DTensor.from_local(tensor, self.mesh, [Shard(0)])
        return shards.full_tensor(grad_placements=[Partial()])

    def _local(self, stack: DTensor) -> torch.Tensor:
        local = stack.to_local()
        if local.requires_grad:  # its gradient sums the group's losses, where a mean is wanted
            local.register_hook(lambda gradient: gradient / self.mesh.size())
        return local

    def forward(self, x: torch.Tensor, choices: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        x, choices, gates = map(self._gathered, (x, choices, gates))
        gate_up, down = self._local(self.gate_up_proj), self._local(self.down_proj)
        first = self.mesh.get_local_rank() * -(-len(self.down_proj) // self.mesh.size())
        y = torch.zeros_like(x)
        for expert in range(len(down)):
            tokens, ranks = torch.where(choices == first + expert)
            gate, up = (x[tokens] @ gate_up[expert].T).chunk(2, dim=-1)
            output = (nn.functional.silu(gate) * up) @ down[expert].T
            y = y.index_add(0, tokens, output * gates[tokens, ranks, None])
        sums = DTensor.from_local(y, self.mesh, [Partial()])
        return sums.redistribute(placements=[Shard(0)]).to_local().clone()  # FSDP2 wants no view


def data_rank(layout: str) -> tuple[int, int]:
    """This rank's share of a batch, and the number of shares. Tensor-parallel ranks have one."""
    sharers = DEGREE if layout == "tp" else 1
    return dist.get_rank() // sharers, dist.get_world_size() // sharers


def parallelize(model: Any, layout: str) -> Any:
    device, ranks = model.device.type, dist.get_world_size()
    if layout == "partial":  # the optimizer averages the gradients
        return model
    if layout == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    inner = 1 if layout == "fsdp" else DEGREE
    if ranks % inner:
        raise SystemExit(f"the {layout} layout needs a multiple of {inner} ranks")
    grid = init_device_mesh(device, (ranks // inner, inner), mesh_dim_names=("outer", "inner"))
    if layout == "ep":
        mesh = init_device_mesh(device, (ranks,))
    else:
        mesh = grid if layout == "hsdp" else grid["outer"]
    for layer in model.model.layers:
        if layout == "tp":
            plan = {f"{name}_proj": ColwiseParallel() for name in "qkv"}
            parallelize_module(layer.self_attn, grid["inner"], plan | {"o_proj": RowwiseParallel()})
        if layout == "ep":
            layer.mlp.experts = ParallelExperts(layer.mlp.experts, grid["inner"])
            fully_shard(layer.mlp.experts, mesh=grid["outer"])
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)
