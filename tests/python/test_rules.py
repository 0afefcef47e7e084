"""The update rules, the look-ahead and the metrics, as PyTorch users reach them.

tests/ranks/rules.c checks the arithmetic against fp64, in every layout.
"""

import copy
import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import muonshard
from muonshard.integrations._last_step import apply_delayed_update
from support import JORDAN, bare, gradient_a, near, noise, same, step, update_u, zeros

pytestmark = [
    pytest.mark.usefixtures("device"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]


def update_of(gradient):
    return muonshard.orthogonalize(gradient, ns_coefficients=JORDAN).double()


def test_the_rules_combine_as_in_nanochat():
    weight = nn.Parameter(noise(0, 3, 8, 20))
    rules = {"normalize": "long_side", "normalize_beta": 0.9, "cautious": True}
    optimizer = bare([weight], lr=0.1, weight_decay=2, adjust_lr_fn="spectral", **rules)
    expected, moment = weight.detach().double(), 0
    for index in range(3):
        gradient = noise(1 + index, 3, 8, 20)
        step(optimizer, gradient)
        update = update_of(gradient)
        moment = 0.9 * moment + 0.1 * update.square().mean(-2, keepdim=True)
        even = update / (moment.sqrt() + 1e-8)
        even *= (update.norm(dim=(1, 2)) / even.norm(dim=(1, 2)))[:, None, None]
        expected = expected - 0.2 * expected * (even * expected >= 0) - 0.1 * math.sqrt(0.4) * even
    near(weight, expected, 5e-4)
    near(optimizer.state[weight]["second_moment"], moment[:, 0], 1e-4)


@pytest.mark.parametrize("normalize", ["rows", "long_side"])
@pytest.mark.parametrize(
    ("shape", "geometry"),
    [
        ((12, 6), {"split": [8, 2, 2]}),
        ((2, 6, 12), {"split": [2, 1], "interleaved": True, "transposed": True}),
        ((4, 12), {"split": 3, "split_inputs": True}),
        ((4, 2, 3, 3), {"cut": "flatten"}),
        ((5, 2, 3, 7), {"cut": (0, 3)}),
    ],
)
def test_the_second_moment_has_one_shape_wherever_it_lives(normalize, shape, geometry):
    saved = []
    for place in ("holders", "owners"):
        optimizer = bare(
            [{"params": [zeros(*shape)], **geometry}], normalize=normalize, momentum_on=place
        )
        step(optimizer, noise(0, *shape))
        saved.append(optimizer.state_dict()["state"][0]["second_moment"])
    same(*saved)
    assert saved[0].all()


@pytest.mark.parametrize("place", ["holders", "owners"])
@pytest.mark.parametrize("deleted", [True, False])
def test_a_second_moment_that_is_deleted_or_has_other_lines_starts_afresh(place, deleted):
    weights = [zeros(4, 6), zeros(4, 6)]
    used, fresh = (bare([w], normalize="rows", momentum_on=place) for w in weights)
    used.param_groups[0]["normalize"] = "rows" if deleted else "long_side"
    step(used, noise(0, 4, 2) @ noise(1, 2, 6))
    used.param_groups[0]["normalize"] = "rows"
    if deleted:
        del used.state[weights[0]]["second_moment"]
    weights[0].detach().zero_()
    for optimizer in (used, fresh):
        step(optimizer, noise(2, 4, 1) @ noise(3, 1, 6))
    same(*weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_adamw_groups_decay_cautiously_too(dtype):
    weight = nn.Parameter(torch.tensor([1.0, 1, -1, -1], dtype=dtype))
    optimizer = bare(
        [{"params": [weight], "algorithm": "adamw"}], lr=0.25, weight_decay=1, cautious=True
    )
    step(optimizer, torch.tensor([1.0, -1, 1, -1]))
    near(weight, torch.tensor([0.5, 1.25, -1.25, -0.5]), 1e-6 if dtype is torch.float32 else 0.01)


def test_a_bf16_momentum_has_the_same_bits_in_both_places_and_loads_as_fp32(tmp_path):
    weights, saved = [zeros(8, 40) for _ in range(3)], []
    for weight, place in zip(weights, ("holders", "owners"), strict=False):
        optimizer = bare([weight], momentum=0.9, momentum_dtype=torch.bfloat16, momentum_on=place)
        for index in range(3):
            step(optimizer, noise(index, 8, 40))
        saved.append(optimizer.state_dict()["state"][0]["momentum_buffer"])
    assert saved[0].dtype is torch.bfloat16
    same(*saved)
    optimizer.save_checkpoint(tmp_path)
    wide = bare(weights[2:])
    wide.load_checkpoint(tmp_path)
    same(wide.state[weights[2]]["momentum_buffer"], saved[0].float())


def delayed_run(steps, **options):
    model = nn.Linear(6, 4, bias=False)
    model.weight.detach().zero_()
    optimizer = bare(model.named_parameters(), delay=True, **{"delay_after": 1} | options)
    go_on(optimizer, steps)
    return model, optimizer


def go_on(optimizer, steps):
    for index in steps:
        optimizer.param_groups[0]["lr"] = 1 / (1 + index)
        step(optimizer, noise(index, 4, 6))


def through_dcp(path, source, target):
    dcp.save(get_optimizer_state_dict(*source), checkpoint_id=path)
    state = get_optimizer_state_dict(*target)
    dcp.load(state, checkpoint_id=path)
    set_optimizer_state_dict(*target, state)
    target[0].load_state_dict(source[0].state_dict())


def test_a_last_step_without_gradients_ends_where_no_delay_would():
    model, optimizer = delayed_run(range(5))
    step(optimizer, None)
    near(model.weight, -sum(update_of(noise(i, 4, 6)) / (1 + i) for i in range(5)), 3e-3)


def test_a_look_ahead_resumes_by_every_road(tmp_path):
    source = delayed_run(range(3))
    targets = [delayed_run([9, 8]) for _ in range(4)]
    through_dcp(tmp_path / "dcp", source, targets[0])
    source[1].save_checkpoint(tmp_path / "native")
    targets[1][1].load_checkpoint(tmp_path / "native")
    targets[2][1].load_state_dict(source[1].state_dict())
    targets[3][1].state[targets[3][0].weight] = source[1].state_dict()["state"][0]
    targets.append(copy.deepcopy(source))
    for model, _ in targets:
        model.load_state_dict(source[0].state_dict())
    for _, optimizer in (source, *targets):
        go_on(optimizer, range(3, 6))
    for model, _ in targets:
        same(model.weight, source[0].weight)


def test_a_plain_delayed_update_loads_into_a_look_ahead_but_not_the_reverse(tmp_path):
    source, target = delayed_run(range(3), look_ahead=0), delayed_run([], delay_after=50)
    assert source[1].state_dict()["state"][0]["delayed_update"].dtype is torch.float32
    through_dcp(tmp_path / "plain", source, target)
    for _, optimizer in (source, target):
        go_on(optimizer, [3])
    same(target[0].weight, source[0].weight)
    with pytest.raises(muonshard.ArgumentError, match="look_ahead must not be 0"):
        through_dcp(tmp_path / "ahead", target, source)
    target[1].save_checkpoint(tmp_path / "native")
    with pytest.raises(muonshard.Error, match="needs `look_ahead` too"):
        source[1].load_checkpoint(tmp_path / "native")


def test_metrics_have_each_expert_and_block():
    experts, fused = zeros(2, 4, 6), zeros(8, 6)
    groups = [{"params": [("experts", experts)]}, {"params": [("qk", fused)], "split": 2}]
    optimizer = bare(groups, momentum=0.5, nesterov=False, adjust_lr_fn="match_rms_adamw")
    for index in range(2):
        gradients = noise(index, 2, 4, 6), noise(5 + index, 8, 6)
        before = experts.detach().clone()
        step(optimizer, *gradients)
        optimizer.zero_grad()
        figures = optimizer.metrics()
        assert figures["gradient_norm/experts/1"] == pytest.approx(gradients[0][1].norm().item())
        assert figures["gradient_norm/qk/block_1"] == pytest.approx(gradients[1][4:].norm().item())
        momentum = optimizer.state[experts]["momentum_buffer"]
        assert figures["momentum_norm/experts/0"] == pytest.approx(momentum[0].norm().item())
        rms = (experts - before)[1].square().mean().sqrt().item()
        assert figures["update_rms/experts/1"] == pytest.approx(rms, rel=1e-5)
        assert len(figures) == 12


def test_only_the_steps_that_will_be_logged_are_measured():
    optimizer = bare([("w", zeros(4, 6))], momentum_on="owners")
    for index in range(10):
        if index == 8:
            optimizer.state.clear()  # which makes this step try twice
        # A skipped step counts, as it does in the caller's loop.
        step(optimizer, noise(index, 4, 6) * (torch.inf if index == 4 else 1))
        if index % 3 == 0:
            norm = optimizer.metrics(every=3)["gradient_norm/w"]
            assert norm == pytest.approx(noise(index, 4, 6).norm().item())
    step(optimizer, noise(0, 4, 6))
    assert list(optimizer.metrics()) == ["momentum_norm/w"]
    for bad in (-1, 2.5, "10", 2**64):
        with pytest.raises(muonshard.ArgumentError, match="must be a count of steps"):
            optimizer.metrics(every=bad)


def test_the_last_delayed_update_keeps_its_rate_through_a_new_plan():
    weight = zeros(2, 2)
    optimizer = bare([weight], delay=True, delay_after=0)
    step(optimizer, gradient_a())
    optimizer.param_groups[0]["lr"] = 0.0  # as a scheduler leaves it
    optimizer.add_param_group({"params": [zeros(2, 2)]})
    optimizer.state_dict()
    assert apply_delayed_update(optimizer)
    near(weight, -update_u())


@pytest.mark.parametrize("change", [torch.Tensor.float, lambda update: 0.9 * update])
def test_a_saved_look_ahead_that_was_changed_is_refused(change):
    _, optimizer = delayed_run(range(3))
    saved = optimizer.state_dict()
    saved["state"][0]["delayed_update"] = change(saved["state"][0]["delayed_update"])
    with pytest.raises(muonshard.ArgumentError, match="has been cast or changed"):
        optimizer.load_state_dict(saved)


def test_a_plain_delayed_update_may_be_assigned_over_a_look_ahead():
    source, target = delayed_run(range(3), look_ahead=0), delayed_run(range(4))
    target[1].state[target[0].weight] = source[1].state_dict()["state"][0]
    target[0].load_state_dict(source[0].state_dict())
    for _, optimizer in (source, target):
        go_on(optimizer, [7])
    same(target[0].weight, source[0].weight)


def test_loads_restore_the_rules_or_refuse_others(tmp_path):
    def stepped(**rules):
        optimizer = bare([nn.Parameter(noise(0, 4, 6))], **rules)
        step(optimizer, noise(1, 4, 6))
        return optimizer

    source = stepped(normalize="rows")
    source.save_checkpoint(tmp_path)
    target = stepped(normalize="long_side", hyperball=True)
    with pytest.raises(muonshard.Error, match="normalize='rows', but"):
        target.load_checkpoint(tmp_path)
    target.load_checkpoint(tmp_path, change_methods=True)
    assert "update_rms/param.0" not in target.metrics()
    assert not target.state_dict()["state"][0]["second_moment"].any()
    with pytest.warns(RuntimeWarning, match="the load replaces (normalize|hyperball)"):
        target.load_state_dict(source.state_dict())
    plain, cautious = stepped(), stepped(cautious=True)
    with pytest.raises(muonshard.Error, match="cautious=None, but"):
        cautious.load_checkpoint(tmp_path)
    cautious.load_checkpoint(tmp_path, change_methods=True)
    assert [cautious.param_groups[0][key] for key in ("cautious", "normalize")] == [True, "rows"]
    plain.load_checkpoint(tmp_path)
    for optimizer in (target, plain):
        assert optimizer.state_dict()["param_groups"] == source.state_dict()["param_groups"]
        same(optimizer.state_dict()["state"], source.state_dict()["state"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lr": "3e-4"}, "lr is the text"),
        ({"state_cap_bytes": "4GiB"}, "state_cap_bytes is the text"),
        ({"delay": "false"}, "True or False"),
        ({"delay": True, "hyperball": True}, "set look_ahead to 0"),
        ({"normalise": "rows"}, r"^Muon\(\) got an unexpected keyword"),
    ],
)
def test_a_mistake_is_named_when_the_optimizer_is_made(options, cause):
    with pytest.raises((muonshard.ArgumentError, TypeError), match=cause):
        muonshard.Muon([zeros(2, 2)], **options)


def test_a_model_in_place_of_its_parameters_is_named():
    with pytest.raises(TypeError, match=r"pass muonshard.param_groups\(model\)"):
        muonshard.Muon(torch.nn.Linear(2, 2))
