"""What the user says is honoured or refused."""

import time

import numpy as np
import pytest
import torch
from torch import nn

import muonshard
from support import JORDAN, bare, diag, gradient_a, near, noise, same, step, update_u, zeros


@pytest.mark.parametrize(
    ("argument", "override", "scale"),
    [(None, None, 3.2), ("original", None, 1), ("original", "match_rms_adamw", 3.2)],
)
def test_a_given_scale_wins_over_the_default_of_param_groups(argument, override, scale):
    model = nn.ParameterDict({"first": zeros(256, 256), "second": zeros(256, 256)})
    groups = muonshard.param_groups(model, override and {"first": {"adjust_lr_fn": override}})
    optimizer = bare([dict(group) for group in groups], adjust_lr_fn=argument)
    gradient, plain = noise(0, 256, 256), zeros(256, 256)
    step(optimizer, gradient, gradient)
    step(bare([plain]), gradient)
    near(model["first"], scale * plain, 1e-5)
    near(model["second"], (1 if argument else 3.2) * plain, 1e-5)
    assert {type(group["adjust_lr_fn"]) for group in optimizer.param_groups} == {str}


def test_use_muon_chooses_the_algorithm():
    matrix, table = zeros(2, 2), zeros(2, 2)
    groups = [{"params": [matrix], "use_muon": True}, {"params": [table], "use_muon": False}]
    step(bare(groups), gradient_a(), gradient_a())
    near(matrix, -update_u())
    near(table, -diag(1, 1))
    model = nn.ParameterDict({"w": matrix})
    assert muonshard.param_groups(model, {"w": {"use_muon": False}})[0]["algorithm"] == "adamw"


@pytest.mark.parametrize("algorithm", ["muon", "adamw"])
def test_maximize_ascends_and_leaves_the_gradient(algorithm):
    up, down = nn.Parameter(noise(0, 4, 6)), nn.Parameter(noise(0, 4, 6))
    groups = [{"params": [up], "maximize": True}, {"params": [down]}]
    optimizer = muonshard.Muon([group | {"algorithm": algorithm} for group in groups], lr=0.1)
    for seed in (1, 2):
        step(optimizer, noise(seed, 4, 6), -noise(seed, 4, 6))
    same(up, down)
    same(up.grad, noise(2, 4, 6))


@pytest.mark.parametrize("algorithm", ["muon", "adamw"])
def test_cautious_decay_spares_elements_that_the_update_grows(algorithm):
    start = noise(0, 4, 6)
    cautious, idle, free = (nn.Parameter(start.clone()) for _ in range(3))
    groups = [
        {"params": [cautious, idle], "cautious_wd": True, "weight_decay": 0.5},
        {"params": [free], "weight_decay": 0},
    ]
    optimizer = muonshard.Muon([group | {"algorithm": algorithm} for group in groups], lr=0.1)
    step(optimizer, noise(1, 4, 6), None, noise(1, 4, 6))
    near(cautious, free - 0.05 * start * ((start - free) * start >= 0), 1e-6)
    same(idle.detach(), start)


@pytest.mark.parametrize(
    ("group", "cause"),
    [
        ({"splits": 2}, "'splits'.*use 'split'"),
        ({"weight_decy": 0}, "use 'weight_decay'"),
        ({"LR": 0.1}, "use 'lr'"),
        ({"transpose": True}, "use 'transposed'"),
        ({"mu": 0.9}, "use 'momentum'"),
        ({"muon": False}, "use 'use_muon'"),
        ({"max_grad_norm": 1}, "max_grad_norm is an argument of Muon"),
        ({"algorithm": "adamw", "amsgrad": True}, "amsgrad"),
        ({"algorithm": "adamw", "split": 2}, "split=2, which only muon"),
        ({"algorithm": "adamw", "momentum": 0.5}, "momentum=0.5, which only muon"),
        ({"betas": (0.5, 0.9)}, "betas.*only adamw"),
        ({"algorithm": "muon", "use_muon": False}, "use_muon=False, but"),
        ({"interleaved": True}, "needs a split"),
        ({"cautious": "no"}, "True or False"),
        ({"normalize": "columns"}, "normalize is 'columns'"),
        ({"normalise": "rows"}, "use 'normalize'"),
        ({"normalize_beta": 1}, "normalize_beta is 1"),
        ({"algorithm": "adamw", "hyperball": True}, "hyperball=True, which only muon"),
        ({"ns_steps": 2.5}, "ns_steps is 2.5"),
    ],
)
def test_a_key_that_would_have_no_effect_is_refused(group, cause):
    group = group | {"params": [zeros(4, 4, dtype=torch.bfloat16)]}
    with pytest.raises(muonshard.ArgumentError, match=cause):
        muonshard.Muon([group])
    optimizer = muonshard.Muon([zeros(2, 2)])
    with pytest.raises(muonshard.ArgumentError, match=cause):
        optimizer.add_param_group(group)
    assert len(optimizer.param_groups) == 1


def test_the_keys_of_frameworks_pass_and_so_do_options_set_on_all_groups():
    theirs = {"name": "a", "initial_lr": 1, "max_lr": 1, "lr_mult": 1, "wd_mult": 1, "step": 0}
    theirs |= {"lr_scale": 1, "is_expert_parallel": False, "fused": True, "amsgrad": False}
    groups = [{"params": [zeros(2, 2)]}, {"params": [zeros(2)], "algorithm": "adamw"}]
    common = theirs | {"betas": (0.8, 0.9), "method": "gram_ns"}
    optimizer = muonshard.Muon([group | common for group in groups])
    step(optimizer, gradient_a(), torch.ones(2))
    assert all(group.items() >= theirs.items() for group in optimizer.param_groups)


def test_arrays_serve_as_sizes_and_coefficients_and_a_list_may_change_in_place():
    weight, sizes = zeros(4, 2), [2, 2]
    optimizer = bare([{"params": [weight], "split": sizes}], ns_coefficients=np.array([JORDAN] * 5))
    step(optimizer, gradient_a().repeat(2, 1))
    near(weight, -update_u().repeat(2, 1))
    sizes[:] = [1, 1, 2]
    assert len(optimizer.methods()["param.0"]) == 3


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10),
        lambda optimizer: torch.optim.lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, 3),
    ],
)
def test_a_cycled_momentum_is_the_first_beta_of_adamw(schedule):
    vector, expected = zeros(8), zeros(8)
    groups = [{"params": [zeros(2, 2)]}, {"params": [vector], "algorithm": "adamw"}]
    ours = muonshard.Muon(groups)
    theirs = torch.optim.AdamW([expected], betas=(0.9, 0.95), weight_decay=0.1)
    schedulers = [schedule(ours), schedule(theirs)]
    for seed in range(8):
        step(ours, gradient_a(), noise(seed, 8))
        step(theirs, noise(seed, 8))
        for scheduler in schedulers:
            scheduler.step()
    near(vector, expected, 1e-6)


def test_tensors_as_keys_cost_no_more_for_each_parameter_in_a_larger_model():
    def seconds(count):
        model = nn.ParameterList(zeros(2, 2) for _ in range(count))
        start = time.thread_time()
        groups = muonshard.param_groups(model, dict.fromkeys(model, "adamw"))
        muonshard.Muon(groups, layouts=dict.fromkeys(model, muonshard.Local())).step()
        return (time.thread_time() - start) / count

    seconds(10)
    assert seconds(4000) < 4 * seconds(200)
