"""Two trainers beside two service ranks, under mpirun. `first(2)` is the same pair, embedded."""

import copy
import os

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import muonshard
from layouts import data_rank
from moe import (
    alone,
    assert_same_weights,
    loss_at,
    optimizer_for,
    tiny_moe,
    train,
    train_on_noise,
    trainer,
    weights_of,
)
from ranks import first, scratch
from ranks_signals import alarm
from support import METHODS, bare, noise, same, step, zeros

# NCCL cannot take sends whose order depends on timing. On the CPU, "staged" changes nothing.
EARLY = {"early": True, "transport": "staged"}


def trained(layout, **options):
    model, optimizer = trainer(layout, **options)
    train(model, optimizer, layout, range(3))
    return model, optimizer


def check_init_exports_the_trainers_own_ranks():
    ranks = muonshard.init()
    assert (ranks.trainers, ranks.services, dist.get_world_size()) == (2, 2, 2)
    assert os.environ["RANK"] == os.environ["LOCAL_RANK"] == str(dist.get_rank())
    assert os.environ["WORLD_SIZE"] == "2"
    assert os.environ["MASTER_ADDR"] and int(os.environ["MASTER_PORT"])


def check_the_service_takes_the_state_and_matches_embedded():
    for layout in ("ddp", "fsdp", "partial", "ep"):
        model, optimizer = trained(layout)
        assert_same_weights(model, trained(layout, process_group=first(2))[0])
        owned = [stats["state_bytes"] for stats in optimizer.gather_stats()]
        assert owned[:2] == [0, 0] and min(owned[2:]) > 0


def check_large_matrices_have_the_same_bits_beside_pytorchs_libraries():
    """The service has none of PyTorch's numerical libraries in its process; the trainers do."""
    for method in METHODS:
        results = []
        for group in (None, first(2)):
            results.append(zeros(2, 272, 300))
            step(
                bare(results[-1:], method=method, ns_coefficients=None, process_group=group),
                noise(0, 2, 272, 300),
            )
        torch.testing.assert_close(*results, atol=0 if results[0].is_cpu else 0.01, rtol=0)


def check_mixed_mode_leaves_whole_experts_on_the_trainers():
    model, optimizer = trained("ep", mixed=True)
    assert_same_weights(model, trained("ep")[0])
    owned = [stats["owned_matrices"] for stats in optimizer.gather_stats()]
    assert owned[:2] == [9, 9] and sum(owned[2:]) == 4


def train_early(model, optimizer, layout, steps, poison=None):
    for index in steps:
        with optimizer.hand_over():
            loss = loss_at(model, index, *data_rank(layout))
            if poison is not None:
                poison.register_hook(lambda gradient: gradient * torch.nan)
            loss.backward()
        handed = len(optimizer._engine._handed) if optimizer._engine else None
        optimizer.step()
        optimizer.zero_grad()
    return handed


def check_handing_over_early_changes_no_bit():
    for layout, delay in (("fsdp", False), ("partial", True)):
        model, optimizer = trainer(layout, **EARLY, delay=delay, delay_after=0)
        assert train_early(model, optimizer, layout, range(3)) == 6
        assert_same_weights(
            model, trained(layout, delay=delay, delay_after=0, process_group=first(2))[0]
        )


def check_a_nan_in_the_last_gradient_handed_over_skips_the_step():
    model, optimizer = trainer("partial", **EARLY)
    train_early(model, optimizer, "partial", [0])
    before = weights_of(model), copy.deepcopy(optimizer.state_dict()["state"])
    last = model.model.layers[0].self_attn.q_proj.weight
    train_early(model, optimizer, "partial", [1], last if dist.get_rank() else None)
    assert optimizer.skipped
    same((weights_of(model), optimizer.state_dict()["state"]), before)


def check_a_save_works_after_a_backward_pass_that_was_interrupted_while_handing_over():
    for ranks_that_began in ((0, 1), (1,)):
        model, optimizer = trainer("partial", **EARLY)
        train_early(model, optimizer, "partial", [0])
        if dist.get_rank() in ranks_that_began:
            with optimizer.hand_over():
                loss_at(model, 1, *data_rank("partial")).backward()
        dist.barrier()
        optimizer.save_checkpoint(scratch(f"handed{len(ranks_that_began)}"), model)
        optimizer.zero_grad()
        train_early(model, optimizer, "partial", [1, 2])
        assert_same_weights(model, trained("partial")[0])


def check_signal_handlers_run_during_a_wait_over_mpi():
    optimizer, store = bare([zeros(2, 2)]), dist.group.WORLD.get_group_store()
    step(optimizer, noise(0, 2, 2))
    if dist.get_rank() == 1:
        store.wait(["handled"])
    with alarm(1, lambda *_: store.set("handled", "")):
        step(optimizer, noise(0, 2, 2))


def check_state_moves_between_service_and_embedded_with_a_delayed_update():
    for method in METHODS:
        options = {"method": method, "delay": True, "delay_after": 0}
        reference = tiny_moe()
        train_on_noise(
            reference, optimizer_for(reference, process_group=alone(), **options), range(4)
        )
        model, embedded = trainer("fsdp", process_group=first(2), **options)
        train_on_noise(model, embedded, range(2))
        embedded.save_checkpoint(scratch(method), model)

        model, served = trainer("ddp", 1, **options)
        served.load_checkpoint(scratch(method), model)
        train_on_noise(model, served, [2])
        embedded = optimizer_for(model, process_group=first(2), **options)
        embedded.load_state_dict(served.state_dict())
        train_on_noise(model, embedded, [3])
        assert_same_weights(model, reference)


def check_dataloader_workers_and_mpi4py_work_beside_it():
    from mpi4py import MPI

    assert MPI.COMM_WORLD.size == 4
    model, optimizer = trainer("fsdp")
    generator = torch.Generator(torch.get_default_device())
    for index in DataLoader(range(3), None, num_workers=2, generator=generator):
        train(model, optimizer, "fsdp", [index])
    assert_same_weights(model, trained("fsdp")[0])
