"""Where the momentum lives, and what `optimizer.state` and `state_dict()` show, on two ranks."""

import copy
import logging.handlers
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.tensor import DTensor

import muonshard
from moe import assert_same_weights, laid_out_like, optimizer_for, train_on_noise, trainer
from ranks import scratch
from ranks_state import (
    assert_finishes_like,
    halfway,
    resume,
    saved_by_rank_zero,
    state_of,
    uninterrupted,
)
from support import bare, gradient_a, near, noise, same, step, update_u, zeros


def check_under_ddp_rank_zero_alone_saves_the_whole_state():
    model, optimizer = halfway("ddp")
    saved = saved_by_rank_zero(optimizer)
    other = trainer("fsdp", 1, momentum_on="owners")
    for param, source in zip(other[0].parameters(), model.parameters(), strict=True):
        param.detach().copy_(laid_out_like(param, source.detach()))
    other[1].load_state_dict(saved)
    assert_finishes_like(uninterrupted(), *other)


def check_under_ddp_one_rank_copies_the_optimizer_alone_and_copies_go_on_exactly():
    def trained(optimizer, steps):
        for index in steps:  # bf16 rounds by the step's number, which a copy must keep
            step(optimizer, noise(index, 8, 12).bfloat16())
        return optimizer.param_groups[0]["params"]

    optimizer = muonshard.Muon([torch.nn.Parameter(noise(9, 8, 12).bfloat16())], normalize="rows")
    trained(optimizer, (0, 1))
    for rank, duplicate in enumerate((copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o)))):
        if dist.get_rank() == rank:
            twin = duplicate(optimizer)
            same(twin.state_dict()["state"], optimizer.state_dict()["state"])
        dist.barrier()
    optimizer.consolidate_state_dict()
    twins = twin, copy.deepcopy(optimizer)
    expected = trained(optimizer, (2, 3))
    for twin in twins:
        same(trained(twin, (2, 3)), expected)


def check_under_fsdp_the_state_is_sharded_like_the_parameters_and_read_alone():
    model, optimizer = halfway("fsdp")
    for param in model.parameters():
        for value in optimizer.state[param].values():
            if value.dim():
                assert isinstance(value, DTensor) and value.placements == param.placements
                assert value.to_local().shape == param.to_local().shape
    if dist.get_rank() == 1:
        assert len(optimizer.state_dict()["state"]) == len(list(model.parameters()))
    for entry in optimizer.state.values():
        entry.update({key: value.clone() for key, value in entry.items()})
    assert_finishes_like(uninterrupted(), model, optimizer)


def check_a_reset_under_fsdp_gives_a_fresh_optimizers_steps():
    for momentum_on in ("holders", "owners"):
        model, optimizer = halfway("fsdp", momentum_on=momentum_on)
        optimizer.state.clear()
        train_on_noise(model, optimizer, [2])
        reference, _ = halfway("fsdp")
        train_on_noise(reference, optimizer_for(reference), [2])
        assert_same_weights(model, reference)


def check_saves_of_either_placement_load_into_the_other():
    reference = uninterrupted()
    for saving, loading in (("holders", "owners"), ("owners", "holders")):
        model, optimizer = halfway("fsdp", momentum_on=saving)
        optimizer.save_checkpoint(scratch(f"native {saving}"), model)
        dcp.save(state_of(model, optimizer), checkpoint_id=scratch(f"dcp {saving}"))
        other = trainer("ddp", 1, momentum_on=loading)
        other[1].load_checkpoint(scratch(f"native {saving}"), other[0])
        assert_finishes_like(reference, *other)
        other = resume(*trainer("ddp", 1, momentum_on=loading), scratch(f"dcp {saving}"))
        assert_finishes_like(reference, *other)


def check_one_ranks_state_cap_moves_all_momenta_to_their_owners():
    optimizer = bare([zeros(2, 2)], state_cap_bytes=1024 if dist.get_rank() else None)
    step(optimizer, gradient_a())
    assert sum(stats["state_bytes"] for stats in optimizer.gather_stats()) >= 16


def check_a_collective_state_dict_waits_for_a_late_rank_and_says_what_to_do():
    optimizer = bare([zeros(2, 2)], momentum=0.5, momentum_on="owners")
    step(optimizer, gradient_a())
    log, store = logging.handlers.BufferingHandler(10), dist.group.WORLD.get_group_store()
    logging.getLogger("muonshard").addHandler(log)
    if dist.get_rank() == 0:
        optimizer._world.watcher._report_seconds = 0.3
        log.emit = lambda record: store.set("warned", record.getMessage())
    else:
        assert b"for rank 1" in store.get("warned") and b"consolidate_state" in store.get("warned")
    same(optimizer.state_dict()["state"][0]["momentum_buffer"], 0.5 * gradient_a())
    logging.getLogger("muonshard").removeHandler(log)


def check_a_collective_state_dict_that_meets_a_step_says_what_to_do():
    optimizer = bare([zeros(2, 2)], momentum_on="owners")
    step(optimizer, gradient_a())
    if dist.get_rank() == 0:
        with pytest.raises(muonshard.Error, match=r"consolidate_state_dict\(\) on all"):
            optimizer.state_dict()
    else:
        with pytest.raises(muonshard.Error):
            optimizer.step()


def check_a_wholly_frozen_stage_joins_steps_and_saves():
    rank = dist.get_rank()
    for listed in (False, True):
        model = torch.nn.ParameterDict({f"stage{rank}": zeros(2, 2).requires_grad_(rank == 0)})
        (weight,) = model.parameters()
        optimizer = bare(model.named_parameters() if listed else muonshard.param_groups(model))
        optimizer.param_groups[0]["adjust_lr_fn"] = None
        scaler = torch.amp.GradScaler(weight.device.type, init_scale=4.0)
        for factor in (torch.inf, 1):
            scaled = scaler.scale(factor * gradient_a())
            weight.grad = scaled if rank == 0 else None
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2
        optimizer.zero_grad()
        if listed:
            get_optimizer_state_dict(model, optimizer)
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.save_checkpoint(scratch(f"frozen {listed}"), model)
        near(weight, -update_u() * (rank == 0))
    with pytest.raises(ValueError, match="no parameters on any rank"):
        bare([]).step()
