"""Replicas of a weight stay equal, or the step fails on all ranks."""

import copy
import gc
import importlib.util

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

import muonshard
from ranks import on
from ranks_cases import chunk, mesh_of, spread
from support import bare, near, noise, same, step, whole, zeros
from wrappers import Traceable


def mixed(matrix, vector, **options):
    groups = [{"params": [("w", matrix)]}, {"params": [("v", vector)], "algorithm": "adamw"}]
    return muonshard.Muon(groups, **{"lr": 0.1} | options)


def expect_equal_replicas(*weights, group=None):
    for weight in weights:
        firsts = weight.detach().float().clone()
        dist.broadcast(firsts, 0, group)
        same(weight.detach().float(), firsts)


def check_gradients_that_differ_in_the_last_bit_step_and_replicas_stay_equal():
    rank = dist.get_rank()
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        weights = zeros(8, 6, dtype=dtype), zeros(33, dtype=dtype)
        optimizer = mixed(*weights)
        for seed in range(3):
            gradients = [noise(seed, *weight.shape).to(dtype) for weight in weights]
            towards = [1e4 * noise(10 + rank, *g.shape).sign().to(dtype) for g in gradients]
            step(optimizer, *map(torch.nextafter, gradients, towards))
        assert all(weight.any() for weight in weights)
        expect_equal_replicas(*weights, optimizer.state[weights[1]]["exp_avg"])
        for odd in (1.25 if rank == 2 else 1, -1 if rank % 2 else 1, 2 if rank // 2 else 1):
            with pytest.raises(muonshard.Error, match=r"'v': its replicas have different.* DDP"):
                step(optimizer, gradients[0], odd * gradients[1])


@on(2)
def check_adamw_options_that_differ_between_replicas_are_refused(group, rank):
    for change in (
        {"lr": 0.2},
        {"weight_decay": 0.2},
        {"betas": (0.8, 0.95)},
        {"betas": (0.9, 0.99)},
        {"eps": 1e-6},
    ):
        vector = zeros(4)
        optimizer = mixed(zeros(2, 2), vector, process_group=group)
        optimizer.param_groups[1].update(change if rank else {})
        with pytest.raises(muonshard.Error, match="'v': its holders pass different hyper"):
            step(optimizer, torch.ones(2, 2), torch.ones(4))
        assert not vector.any()


@on(2)
def check_16_bit_adamw_weights_round_alike_as_replicas_and_as_shards(group, rank):
    table = torch.ones(6, 64, dtype=torch.bfloat16)
    replica, shard = nn.Parameter(table.clone()), nn.Parameter(chunk(table, group, 1))
    for weight, layouts in ((replica, {}), (shard, {shard: muonshard.Sharded(group, 1)})):
        optimizer = mixed(zeros(2, 2), weight, lr=1e-3, layouts=layouts, process_group=group)
        for _ in range(5):
            step(optimizer, None, torch.ones_like(weight))
    assert (replica < 1).any()
    expect_equal_replicas(replica, group=group)
    same(shard.detach(), chunk(replica.detach(), group, 1))


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 16))


def check_ranks_with_uneven_inputs_join():
    rank, lengths = dist.get_rank(), [1, 4, 0, 3]

    def train(model, optimizer, batches):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for batch in batches:
            optimizer.zero_grad()
            (model(batch).square().sum() / 4).backward()
            optimizer.step()
            scheduler.step()

    model, expected = DistributedDataParallel(small_model()), small_model()
    optimizer = muonshard.Muon(muonshard.param_groups(model), lr=0.01)
    with Join([model, optimizer]):
        train(model, optimizer, [noise(4 * n + rank, 9, 16) for n in range(lengths[rank])])
    alone = dist.new_subgroups(1)[0]
    reference = muonshard.Muon(muonshard.param_groups(expected), lr=0.01, process_group=alone)
    batches = [
        torch.cat([noise(4 * n + r, 9, 16) for r in range(4) if n < lengths[r]]) for n in range(4)
    ]
    train(expected, reference, batches)
    for weight, other in zip(model.parameters(), expected.parameters(), strict=True):
        near(weight, other, 1e-4)
    moments = [e["exp_avg"] for e in optimizer.state_dict()["state"].values() if "exp_avg" in e]
    expect_equal_replicas(*model.parameters(), *moments)


def check_the_float8_weights_of_torchao_step_under_fsdp():
    from torchao import float8

    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    plain = small_model()
    wrapped = float8.convert_to_float8_training(copy.deepcopy(plain), config=config)
    for model in map(fully_shard, (plain, wrapped)):
        for seed, param in enumerate(model.parameters()):
            local = chunk(noise(seed, *param.shape), dist.group.WORLD)
            param.grad = type(param).from_local(local, param.device_mesh, param.placements)
        bare(muonshard.param_groups(model)).step()
    for ours, other in zip(wrapped.parameters(), plain.parameters(), strict=True):
        local = whole(other.to_local())
        same(torch.empty_like(local).copy_(ours.detach().to_local()), local)


if not importlib.util.find_spec("torchao"):
    del check_the_float8_weights_of_torchao_step_under_fsdp


def check_a_wrapped_shard_steps_as_a_plain_one():
    mesh, shards = mesh_of(4), [torch.zeros(2, 6), torch.zeros(2, 6)]
    for local in (shards[0], Traceable(shards[1])):
        weight = nn.Parameter(DTensor.from_local(local, mesh, [Shard(0)]))
        step(bare([weight]), spread(noise(0, 8, 6), mesh, Shard(0)))
    assert shards[0].any()
    same(*shards)


def check_a_destroyed_process_group_takes_its_optimizers_memory_along():
    process, sizes, threads = psutil.Process(), [], []
    for _ in range(6):
        group = dist.new_group()
        weight = nn.Parameter(torch.zeros(2**20, 8, device="cpu"))  # 32 MiB of momentum
        layouts = {weight: muonshard.Local()}
        step(bare([weight], layouts=layouts, process_group=group), torch.ones_like(weight))
        dist.barrier()
        dist.destroy_process_group(group)
        del weight, layouts, group
        gc.collect()
        sizes.append(process.memory_info().rss)
        threads.append(process.num_threads())
    assert sizes[-1] - sizes[1] < 2**26, sizes
    assert threads[-1] - threads[1] < 4, threads
