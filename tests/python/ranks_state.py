"""The state leaves one layout and enters another, by each road that users take."""

import io
import os
import random

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import muonshard
from moe import alone, assert_same_weights, optimizer_for, tiny_moe, train_on_noise, trainer
from ranks import first, on, scratch
from saved_runs import RELEASED, Fused, advance, fused_run, gathered
from support import METHODS, bare, noise, same, step, zeros


def uninterrupted(**options):
    model = tiny_moe()
    train_on_noise(model, optimizer_for(model, process_group=alone(), **options), range(4))
    return model


def halfway(layout, **options):
    model, optimizer = trainer(layout, **options)
    train_on_noise(model, optimizer, range(2))
    return model, optimizer


def assert_finishes_like(reference, model, optimizer):
    train_on_noise(model, optimizer, range(2, 4))
    assert_same_weights(model, reference)


def on_fewer_ranks(group, **options):
    mesh = dist.DeviceMesh.from_group(group, torch.get_default_device().type)
    model = fully_shard(tiny_moe(1), mesh=mesh)
    return model, optimizer_for(model, process_group=group, **options)


def state_of(model, optimizer, options=None):
    return dict(
        zip(("model", "optimizer"), get_state_dict(model, optimizer, options=options), strict=True)
    )


def restore(model, optimizer, state):
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


def resume(model, optimizer, path, group=None, options=None):
    state = state_of(model, optimizer, options)
    dcp.load(state, checkpoint_id=path, process_group=group)
    restore(model, optimizer, state)
    return model, optimizer


def check_distributed_checkpoints_change_the_world_size():
    options = {"method": "streaming_power", "delay": True, "delay_after": 0}
    reference, path = uninterrupted(**options), scratch("dcp")
    model, optimizer = halfway("fsdp", **options)
    state = state_of(model, optimizer)
    experts = state["optimizer"]["state"]["model.layers.0.mlp.experts.down_proj"]
    assert max(len(experts[key].to_local()) for key in ("momentum_buffer", "basis_0")) <= 2
    dcp.save(state, checkpoint_id=path)
    assert_finishes_like(reference, model, optimizer)
    assert_finishes_like(reference, *resume(*trainer("hsdp", 1, lr=7, **options), path))
    if group := first(3):
        assert_finishes_like(reference, *resume(*on_fewer_ranks(group, **options), path, group))


def check_normuon_state_is_local_where_ranks_hold_whole_matrices():
    options = {"normalize": "long_side", "hyperball": True}
    reference, path = uninterrupted(**options), scratch("normuon")
    model, optimizer = halfway("ddp", **options)
    if dist.get_rank() == 0:
        assert any("second_moment" in entry for entry in optimizer.state_dict()["state"].values())
    dcp.save(state_of(getattr(model, "module", model), optimizer), checkpoint_id=path)
    assert_finishes_like(reference, model, optimizer)
    for layout in ("fsdp", "ep"):
        assert_finishes_like(reference, *resume(*trainer(layout, 1, **options), path))

    gradient, alone_weight = noise(1, 5, 4, 6), nn.Parameter(noise(0, 5, 4, 6))
    mesh = dist.init_device_mesh(gradient.device.type, (dist.get_world_size(),))
    weight = nn.Parameter(distribute_tensor(alone_weight.detach().clone(), mesh, [Shard(0)]))
    optimizers = bare([weight], **options), bare([alone_weight], process_group=alone(), **options)
    step(optimizers[0], distribute_tensor(gradient, mesh, [Shard(0)]))
    step(optimizers[1], gradient)
    moments = [
        o.state[w]["second_moment"] for o, w in zip(optimizers, (weight, alone_weight), strict=True)
    ]
    same(moments[0].full_tensor(), moments[1])
    assert optimizers[0].metrics() == pytest.approx(optimizers[1].metrics(), rel=1e-9)

    # A matrix that is cut takes all second moments to the owners, where they stay.
    cut = nn.Parameter(distribute_tensor(noise(2, 8, 4), mesh, [Shard(0)]))
    optimizers[0].add_param_group({"params": [cut]})
    for normalize in ("rows", None):
        optimizers[0].param_groups[1]["normalize"] = normalize
        optimizers[0].load_state_dict(optimizers[0].state_dict())
        step(optimizers[0], distribute_tensor(gradient.flip(0), mesh, [Shard(0)]), None)
        step(optimizers[1], gradient.flip(0))
    same(weight.full_tensor(), alone_weight)


def check_asynchronous_saves_resume_at_another_expert_degree():
    flat = StateDictOptions(flatten_optimizer_state_dict=True)
    reference, path = uninterrupted(), scratch("async")
    model, optimizer = halfway("ep")
    group = dist.new_group(backend="gloo")
    saving = dcp.async_save(
        state_of(model, optimizer, flat), checkpoint_id=path, process_group=group
    )
    train_on_noise(model, optimizer, [9])
    saving.result()
    for layout, degree in (("ep", 1), ("ep", 4), ("ddp", 1)):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("layouts.DEGREE", degree)
            assert_finishes_like(reference, *resume(*trainer(layout, 1), path, options=flat))


def check_full_state_dicts_broadcast_from_rank_zero():
    state = state_of(*halfway("fsdp"), StateDictOptions(full_state_dict=True, cpu_offload=True))
    model, optimizer = trainer("hsdp", 1)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, state["model"], options=options)
    set_optimizer_state_dict(model, optimizer, state["optimizer"], options=options)
    assert_finishes_like(uninterrupted(), model, optimizer)


def saved_by_rank_zero(optimizer):
    file = io.BytesIO()
    if dist.get_rank() == 0:
        torch.save(optimizer.state_dict(), file)
    contents = [file.getvalue()]
    dist.broadcast_object_list(contents, 0)
    return torch.load(io.BytesIO(contents[0]), weights_only=True)


def check_rank_zero_gets_everything_after_consolidation():
    model, optimizer = halfway("ep")
    optimizer.consolidate_state_dict()
    saved = saved_by_rank_zero(optimizer)
    assert all(type(v) is torch.Tensor for entry in saved["state"].values() for v in entry.values())
    assert state_of(model, optimizer)["optimizer"]["state"]

    resumed, other = halfway("tp")
    other.load_state_dict(trainer("tp")[1].state_dict())
    other.load_state_dict(saved)
    assert_finishes_like(uninterrupted(), resumed, other)
    with pytest.raises(ValueError, match="sharded in another way"):
        other.load_state_dict(halfway("fsdp")[1].state_dict())


def pipeline_stage():
    """Two stages, each on two ranks, that use the same names for different tensors."""
    stage = dist.get_rank() // 2
    model = nn.ParameterDict({"w": zeros(4, 6), "b": zeros(4 + stage)})
    groups = [
        {"params": [("w", model["w"])]},
        {"params": [("b", model["b"])], "algorithm": "adamw"},
    ]
    optimizer = bare(groups, lr=1 + stage, momentum=0.9, layouts={"*": muonshard.Local(stage)})

    def train(index):
        step(optimizer, noise(2 * index + stage, 4, 6), noise(2 * index + stage, 4 + stage))
        return {name: param.detach().clone() for name, param in model.items()}

    return model, optimizer, train


def check_every_road_keeps_the_state_of_declared_pipeline_stages():
    model, optimizer, train = pipeline_stage()
    weights = train(0)
    optimizer.save_checkpoint(scratch("stages"), model)
    optimizer.consolidate_state_dict()
    consolidated = saved_by_rank_zero(optimizer)
    dcp.save(
        {"state": get_state_dict(model, optimizer)[1]["state"]}, checkpoint_id=scratch("local")
    )
    expected = train(1)
    for road in ("checkpoint", "consolidated", "dcp"):
        model, optimizer, train = pipeline_stage()
        if road == "checkpoint":
            optimizer.load_checkpoint(scratch("stages"), model)
        elif road == "consolidated":
            model.load_state_dict(weights)
            optimizer.load_state_dict(consolidated)
        else:
            state = state_of(model, optimizer) | {"model": weights}
            dcp.load({"state": state["optimizer"]["state"]}, checkpoint_id=scratch("local"))
            restore(model, optimizer, state)
        same(train(1), expected)


def check_atomic_checkpoints_load_in_any_layout():
    for method, layout in zip(METHODS, ("tp", "ddp", "hsdp", "fsdp"), strict=True):
        reference, path = uninterrupted(method=method), scratch(method)
        model, optimizer = halfway("ep", method=method)
        optimizer.save_checkpoint(path, model, {"from": dist.get_rank()})
        resumed = [trainer(layout, 1, method=method)]
        resumed += [on_fewer_ranks(group, method=method) for group in filter(None, [first(3)])]
        for model, optimizer in resumed:
            assert optimizer.load_checkpoint(path, model) == {"from": 0}
            assert_finishes_like(reference, model, optimizer)


@on(2)
def check_every_shard_of_what_a_hook_splits_comes_back(group, rank):
    model, optimizer = fused_run(0, group)
    advance(model, optimizer, 0)
    optimizer.save_checkpoint(scratch("hook"), model)
    resumed, other = fused_run(1, group)
    other.load_checkpoint(scratch("hook"), resumed)
    same(gathered(resumed, other), gathered(model, optimizer))


@on(2)
def check_what_a_hook_cuts_from_a_declared_shard_comes_back(group, rank):
    def run(seed):
        torch.manual_seed(seed + rank)
        model = Fused(6, 4)
        layouts = {"*": muonshard.Sharded(group)} if seed % 4 else {}
        layouts |= dict.fromkeys(model.parameters(), muonshard.Sharded(group))
        groups = muonshard.param_groups(model)
        return model, muonshard.Muon(groups, process_group=group, layouts=layouts)

    for seed in (0, 2):  # without and with a pattern that covers the halves
        saved, resumed = run(seed), run(seed + 4)
        advance(*saved, 0)
        saved[1].save_checkpoint(scratch(f"declared hook {seed}"), saved[0])
        resumed[1].load_checkpoint(scratch(f"declared hook {seed}"), resumed[0])
        same(gathered(*resumed), gathered(*saved))


def check_a_released_save_that_lost_shards_is_refused_by_name_and_the_rest_loads():
    if torch.__version__ < "2.13":
        pytest.skip("that save holds a DTensor as PyTorch 2.13 pickles it")
    for group in filter(None, [first(1), first(2), first(3)]):
        model, optimizer = fused_run(1, group)
        before = gathered(model, optimizer)
        with pytest.raises(muonshard.Error, match=r"part of model/0\.left; .* model/0\.right"):
            optimizer.load_checkpoint(RELEASED / "sharded-hook", model)
        same(gathered(model, optimizer), before)
        with pytest.warns(RuntimeWarning, match=r"model/0\.left"):
            optimizer.load_checkpoint(RELEASED / "sharded-hook", model, strict=False)
        expected = torch.load(RELEASED / "sharded-hook.pt") | {"0.weight": before["0.weight"]}
        same(gathered(model, optimizer), expected)


class Counting(nn.BatchNorm1d):
    count = 0

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


def norm_with(number, group=None, layouts=lambda norm: {}):
    norm = Counting(3)
    norm.running_mean.fill_(number)
    norm.count = number
    groups = muonshard.param_groups(norm)
    return norm, muonshard.Muon(groups, process_group=group, layouts=layouts(norm))


def saved_norm(name, *arguments, **options):
    norm, optimizer = norm_with(*arguments, **options)
    optimizer.save_checkpoint(scratch(name), norm)
    dist.barrier()


def loaded_norm(name, **options):
    norm, optimizer = norm_with(-1, **options)
    optimizer.load_checkpoint(scratch(name), norm)
    return norm.running_mean[0].item(), norm.count


def check_the_buffers_of_a_local_stage_are_its_own():
    def stage(index):
        return lambda norm: dict.fromkeys(norm.parameters(), muonshard.Local(index))

    rank = dist.get_rank()
    saved_norm("stage norms", rank // 2, layouts=stage(rank // 2))
    assert loaded_norm("stage norms", layouts=stage(rank // 2)) == (rank // 2, rank // 2)
    if group := first(2):
        assert loaded_norm("stage norms", group=group, layouts=stage(rank)) == (rank, rank)


def check_a_buffer_can_be_declared():
    def declare(scope):
        local = muonshard.Local(scope)
        return lambda norm: {norm.running_mean: local, norm.running_var: local}

    rank = dist.get_rank()
    norm, optimizer = norm_with(0, layouts=declare(rank % 2))
    norm.running_mean.fill_(rank % 2)
    optimizer.save_checkpoint(scratch("declared"), norm)
    if group := first(2):
        assert loaded_norm("declared", group=group, layouts=declare(1 - rank)) == (1 - rank, 0)


def check_entries_that_differ_by_rank_are_never_merged_silently():
    rank = dist.get_rank()
    saved_norm("buffers", 7 + rank)
    assert loaded_norm("buffers") == (7 + rank, 7 + rank)
    if group := first(2):
        with pytest.raises(muonshard.Error, match=r"running_mean differed .*_extra_state differed"):
            loaded_norm("buffers", group=group)
        replicas = {"*": muonshard.Replicated()}
        assert loaded_norm("buffers", group=group, layouts=lambda _: replicas) == (7, 7)


def check_buffers_that_ddp_broadcasts_load_on_any_number_of_ranks():
    model = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(3))
    model.module.running_mean.fill_(7 + dist.get_rank())
    muonshard.Muon(muonshard.param_groups(model)).save_checkpoint(scratch("ddp norm"), model)
    norm = nn.BatchNorm1d(3)
    optimizer = muonshard.Muon(muonshard.param_groups(norm), process_group=alone())
    optimizer.load_checkpoint(scratch("ddp norm"), norm)
    assert norm.running_mean.tolist() == [7] * 3


def random_run(seed, weights, layout, group):
    """`seed` draws the model and the options, which the other arguments leave as they are."""
    chance = random.Random(seed)
    torch.manual_seed(weights)
    side = chance.choice([2, 6, 10])
    layers = []
    for _ in range(chance.randint(2, 5)):
        layer = chance.choice([nn.Linear, Fused])(side, chance.choice([1, 3, 7]) + 1)
        layer = chance.choice([layer, layer, nn.BatchNorm1d(side), nn.Embedding(5, side)])
        if chance.random() < 0.3:
            layer.register_buffer("phases", torch.randn(3, dtype=torch.complex64))
        layers.append(layer.requires_grad_(chance.random() < 0.75))
    layers += [nn.Linear(side, side), nn.Linear(side, side)]
    if chance.random() < 0.5:
        layers[-1].weight = layers[-2].weight
    model = nn.Sequential(*layers)
    dtype = chance.choice([torch.float32, torch.bfloat16, torch.float16])
    for param in model.parameters():
        param.data = param.data.to(dtype)
    if layout == "fsdp":
        fully_shard(model, mesh=dist.DeviceMesh.from_group(group, torch.get_default_device().type))
    named = list(model.named_parameters())
    if chance.random() < 0.5:
        named = [pair for pair in named if pair[1].requires_grad]
    groups = [
        {"params": [p for p in named if p[1].dim() == 2], "method": chance.choice(METHODS)},
        {"params": [p for p in named if p[1].dim() == 1], "algorithm": "adamw"},
    ]
    options = {
        "delay": chance.random() < 0.3,
        "delay_after": chance.randint(0, 2),
        "normalize": chance.choice([None, "rows", "long_side"]),
        "cautious": chance.random() < 0.3,
        "momentum_dtype": chance.choice([torch.float32, torch.bfloat16]),
        "lr": 0.01 * (1 + weights),
        "seed": weights,
    }
    options["momentum_on"] = random.Random(f"{seed} {weights}").choice(["holders", "owners"])
    return model, muonshard.Muon(groups, process_group=group, **options)


def save_by(road, path, group, model, optimizer):
    if road == "native":
        optimizer.save_checkpoint(path, model)
    elif road == "distributed":
        state = get_optimizer_state_dict(model, optimizer)
        dcp.save(state, checkpoint_id=path, process_group=group)
    else:
        optimizer.consolidate_state_dict()
        if group.rank() == 0:
            torch.save(optimizer.state_dict(), path)


def load_by(road, path, group, model, optimizer, weights):
    if road == "native":
        optimizer.load_checkpoint(path, model)
        return
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        value = weights[name]
        if isinstance(tensor, DTensor):
            value = distribute_tensor(value, tensor.device_mesh, tensor.placements)
        tensor.detach().copy_(value)
    if road == "distributed":
        state = get_optimizer_state_dict(model, optimizer)
        dcp.load(state, checkpoint_id=path, process_group=group)
        set_optimizer_state_dict(model, optimizer, state)
    else:
        optimizer.load_state_dict(torch.load(path))


def resume_at_random(seed):
    chance, path = random.Random(f"layouts {seed}"), scratch(f"random {seed}")
    road = chance.choice(["native", "native", "state_dict", "distributed"])
    before, after = ((chance.choice(["fsdp", "plain"]), chance.randint(1, 4)) for _ in range(2))
    after = chance.choice([before, after, after])
    groups = {size: first(size) for size in range(1, 5)}
    steps, unbroken = chance.randint(0, 3), [None]
    if group := groups[before[1]]:
        run = random_run(seed, 0, before[0], group)
        for index in range(steps):
            advance(*run, index)
        at_save = gathered(*run)
        save_by(road, path, group, *run)
        advance(*run, steps)
        unbroken = [(at_save, gathered(*run))]
    dist.broadcast_object_list(unbroken, 0)
    at_save, at_next = unbroken[0]
    if not (group := groups[after[1]]):
        return
    run = random_run(seed, 1, after[0], group)
    if chance.random() < 0.5:
        advance(*run, 9)
    load_by(road, path, group, *run, at_save)
    same(gathered(*run), at_save)
    advance(*run, steps)
    found = gathered(*run)
    if before != after:  # AdamW's kernel rounds a vector's tail in another way
        for name in [name for name, value in found.items() if value.dim() == 1]:
            torch.testing.assert_close(found.pop(name), at_next.pop(name), check_device=False)
    same(found, at_next)


def check_random_models_resume_like_the_unbroken_run():
    for seed in range(int(os.environ.get("RESUME_SEEDS", 24))):
        try:
            resume_at_random(seed)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
