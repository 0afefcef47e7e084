"""The state leaves one layout and enters another, by each road that users take."""

import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard

import muonshard
from moe import alone, assert_same_weights, optimizer_for, tiny_moe, train_on_noise, trainer
from ranks import first, scratch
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
    options = {"method": "streaming_power", "delay": True}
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


def check_rank_zero_alone_is_told_to_consolidate_and_then_gets_everything():
    model, optimizer = halfway("ep")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(muonshard._optimizer, "_PATIENCE_SECONDS", 0.2)
        if dist.get_rank() == 0:
            with pytest.raises(muonshard.Error, match=r"consolidate_state_dict\(\) on every rank"):
                optimizer.state_dict()
    dist.barrier()
    assert optimizer.state_dict()["state"]
    optimizer.consolidate_state_dict()
    saved = saved_by_rank_zero(optimizer)
    assert all(type(v) is torch.Tensor for entry in saved["state"].values() for v in entry.values())
    assert state_of(model, optimizer)["optimizer"]["state"]

    resumed, other = halfway("tp")
    other.load_state_dict(trainer("tp")[1].state_dict())
    other.load_state_dict(saved)
    assert_finishes_like(uninterrupted(), resumed, other)
    with pytest.raises(ValueError, match="sharded in another way"):
        other.load_state_dict(optimizer_for(trainer("fsdp")[0]).state_dict())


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


def check_buffers_that_differ_between_replicas_are_saved_from_rank_zero():
    norm = nn.BatchNorm1d(3)
    norm.running_mean.fill_(7 + dist.get_rank())
    optimizer = muonshard.Muon(muonshard.param_groups(norm))
    optimizer.save_checkpoint(scratch("buffers"), norm)
    optimizer.load_checkpoint(scratch("buffers"), norm)
    assert norm.running_mean.tolist() == [7] * 3
