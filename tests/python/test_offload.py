"""FSDP2's CPU offload keeps shards on the host, under a mesh of GPUs."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Shard

import muonshard
from muonshard._layout import Holding
from support import bare, gradient_a, near, noise, same, update_u


@pytest.fixture(autouse=True)
def one_rank():
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def offloaded(local):
    """What FSDP2 makes of a shard. It takes no GPU to name a mesh of them."""
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")
    return Holding(tuple(local.shape), [], mesh, (Shard(0),)).wrap(local)


def test_a_gradient_is_handed_over_once_it_has_reached_the_host(monkeypatch):
    weight = nn.Parameter(offloaded(torch.zeros(2, 2)))
    optimizer = bare([weight], early=True)
    weight.grad = offloaded(torch.zeros(2, 2))
    optimizer.step()  # the first step hands nothing over
    landing = torch.full((2, 2), torch.nan)
    stream = SimpleNamespace(synchronize=lambda: landing.copy_(gradient_a()))
    with optimizer.hand_over(), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "current_stream", lambda: stream)
        weight.grad = offloaded(landing)
        for hook in weight._post_accumulate_grad_hooks.values():
            hook(weight)
    optimizer.step()
    near(weight._local_tensor, -update_u())


def test_a_hook_gets_its_shards_back_on_the_host(tmp_path):
    class Exported(nn.Linear):
        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination["table"] = offloaded(self.table.clone())

        def _load_from_state_dict(self, state, *_):
            self.table = state["table"]._local_tensor

    model = Exported(2, 2, bias=False)
    model.table = noise(0, 4, 3)
    optimizer = bare(model.named_parameters())
    optimizer.save_checkpoint(tmp_path, model)
    model.table = torch.zeros(4, 3)
    optimizer.load_checkpoint(tmp_path, model)
    torch.testing.assert_close(model.table, noise(0, 4, 3), atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_early_hand_over_changes_nothing_under_real_offload(kind):
    def trained(early):
        torch.manual_seed(0)
        model = nn.Linear(256, 128, bias=False)
        policy = CPUOffloadPolicy(pin_memory=kind == "cuda")
        fully_shard(model, mesh=DeviceMesh(kind, [0]), offload_policy=policy)
        optimizer = muonshard.Muon(model.named_parameters(), early=early)
        for seed in range(3):
            loss = model(noise(seed, 64, 256).to(kind)).square().mean()
            with optimizer.hand_over() if early else torch.enable_grad():
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.weight._local_tensor

    same(trained(early=True), trained(early=False))
