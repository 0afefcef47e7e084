"""muonshard.Muon behaves as a torch.optim.Optimizer should, in one process."""

import copy
import gc
import inspect
import io
import json
import threading
import warnings

import pytest
import torch
from torch import nn

import muonshard
from support import (
    JORDAN,
    METHODS,
    bare,
    gradient_a,
    near,
    newton_schulz,
    noise,
    same,
    step,
    update_u,
    zeros,
)

pytestmark = pytest.mark.usefixtures("device")


def network(seed=0):
    torch.manual_seed(seed)
    layers = [nn.Linear(12, 20), nn.LayerNorm(20), nn.Tanh(), nn.Linear(20, 20), nn.Linear(20, 3)]
    return nn.Sequential(*layers)


def optimizer_for(model, **options):
    return muonshard.Muon(muonshard.param_groups(model), **{"lr": 0.01} | options)


def loss_at(model, index):
    dtype = next(model.parameters()).dtype
    return model(noise(index, 32, 12).to(dtype)).square().mean()


def train(model, optimizer, steps):
    for index in steps:
        loss_at(model, index).backward()
        optimizer.step()
        optimizer.zero_grad()
    return copy.deepcopy(model.state_dict())


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_it_takes_the_arguments_of_pytorch_in_their_order():
    theirs = list(inspect.signature(torch.optim.Muon).parameters)
    assert list(inspect.signature(muonshard.Muon).parameters)[: len(theirs)] == theirs


@pytest.mark.parametrize("adjust_lr_fn", [None, "match_rms_adamw"])
@pytest.mark.parametrize("nesterov", [True, False])
def test_twenty_steps_match_pytorch_to_its_rounding(adjust_lr_fn, nesterov):
    shapes = [(96, 160), (160, 96), (33, 33)]
    options = {"lr": 0.02, "adjust_lr_fn": adjust_lr_fn, "nesterov": nesterov}
    ours, theirs = ([nn.Parameter(0.05 * noise(0, *s)) for s in shapes] for _ in range(2))
    optimizers = [
        muonshard.Muon(ours, ns_coefficients=JORDAN, **options),
        torch.optim.Muon(theirs, **options),
    ]
    for index in range(1, 21):
        for optimizer in optimizers:
            step(optimizer, *(noise(index, *shape) for shape in shapes))
    for mine, other, shape in zip(ours, theirs, shapes, strict=True):
        assert (mine - other).norm() < 0.02 * (other - 0.05 * noise(0, *shape)).norm()


@pytest.mark.parametrize("max_grad_norm", [None, 0.5])
def test_adamw_groups_are_pytorchs_adamw_under_the_same_clipping(max_grad_norm):
    ours, theirs, matrix = nn.Parameter(noise(0, 9, 5)), nn.Parameter(noise(0, 9, 5)), zeros(4, 4)
    groups = [{"params": [ours], "algorithm": "adamw"}, {"params": [matrix]}]
    optimizer = muonshard.Muon(groups, lr=0.1, max_grad_norm=max_grad_norm)
    reference = torch.optim.AdamW([theirs], lr=0.1, betas=(0.9, 0.95), weight_decay=0.1)
    for index in range(1, 6):
        step(optimizer, index * noise(index, 9, 5), noise(index, 4, 4))
        theirs.grad = index * noise(index, 9, 5)
        if max_grad_norm:
            norm = torch.nn.utils.clip_grad_norm_([theirs, matrix], max_grad_norm)
            assert optimizer.grad_norm == pytest.approx(norm.item(), rel=1e-5)
        reference.step()
    near(ours, theirs, 1e-5)
    near(optimizer.state_dict()["state"][0]["exp_avg"], reference.state[theirs]["exp_avg"], 1e-5)


@pytest.mark.parametrize("culprit", ["0.weight", "0.bias"])
def test_a_gradient_that_is_not_finite_skips_both_algorithms(culprit):
    model = network()
    optimizer = optimizer_for(model)
    weights = train(model, optimizer, [0])
    state = copy.deepcopy(optimizer.state_dict()["state"])
    loss_at(model, 1).backward()
    model.get_parameter(culprit).grad.view(-1)[3] = torch.nan
    for _ in range(9):
        with pytest.warns(RuntimeWarning, match="not finite"):
            optimizer.step()
    with pytest.raises(muonshard.Error, match="10 steps in a row"):
        optimizer.step()
    assert optimizer.skipped
    same((model.state_dict(), optimizer.state_dict()["state"]), (weights, state))


@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_unscales_and_skips_quietly(device, unscale_first):
    model, reference = network(), network()
    optimizer = optimizer_for(model, max_grad_norm=0.1)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**20)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for index in [0, *[None] * 12, 1]:
            scaler.scale(
                loss_at(model, index or 0) * (torch.inf if index is None else 1)
            ).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert scaler.get_scale() == 2.0**8
    expected = train(reference, optimizer_for(reference, max_grad_norm=0.1), range(2))
    torch.testing.assert_close(model.state_dict(), expected, atol=2e-5, rtol=0)


def test_closures_accumulation_and_clip_grad_norm():
    model, reference = network(), network()
    optimizer = optimizer_for(model)

    def closure():
        for index in (0, 1):
            loss_at(model, index).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        return 7.0

    with torch.no_grad():
        assert optimizer.step(closure) == 7.0
    (loss_at(reference, 0) + loss_at(reference, 1)).backward()
    other = optimizer_for(reference, max_grad_norm=0.01)
    other.step()
    torch.testing.assert_close(optimizer.state_dict()["state"], other.state_dict()["state"])


def test_one_cycle_changes_rate_and_momentum():
    weight = zeros(2, 2)
    optimizer = bare([weight])
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 25, total_steps=10, max_momentum=0.75)
    step(optimizer, gradient_a())
    near(weight, -update_u())
    near(optimizer.state_dict()["state"][0]["momentum_buffer"], 0.25 * gradient_a(), 1e-6)


@pytest.mark.parametrize(
    "options", [{"method": "streaming_power"}, {"delay": True, "delay_after": 0}]
)
def test_adding_a_group_keeps_the_state_of_the_others(options):
    model, reference = network().bfloat16(), network().bfloat16()
    optimizer, late = optimizer_for(model, seed=5, **options), zeros(2, 2)
    train(model, optimizer, range(2))
    optimizer.add_param_group({"params": late, "weight_decay": 0})
    for index in (2, 3):
        late.grad = gradient_a()
        weights = train(model, optimizer, [index])
    same(weights, train(reference, optimizer_for(reference, seed=5, **options), range(4)))
    assert late[0, 0] < 0


def test_frozen_weights_cost_nothing_until_they_thaw():
    frozen, trained = zeros(2, 2).requires_grad_(False), zeros(3, 3)
    optimizer = bare([frozen, trained], weight_decay=0.1)
    step(optimizer, None, torch.eye(3))
    assert optimizer.stats()["owned_elements"] == 9
    assert list(optimizer.state_dict()["state"]) == [1]
    frozen.requires_grad_()
    step(optimizer, gradient_a(), None)
    near(frozen, -update_u())


def test_strided_weights_and_gradients_give_the_same_bits():
    def run(memory_format):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(4, 6, 3), nn.Conv2d(6, 12, 3, groups=6))
        model.to(memory_format=memory_format)
        gaps = torch.zeros(6, 2)
        if memory_format == torch.channels_last:
            model[0].bias.data = gaps[:, 0].copy_(model[0].bias.detach())
        optimizer = optimizer_for(model)
        for index in range(3):
            for param in model.parameters():
                param.grad = noise(index, *param.shape)
                if index == 1 and memory_format == torch.channels_last:
                    param.grad = param.grad.transpose(0, -1).contiguous().transpose(0, -1)
            optimizer.step()
        assert not gaps[:, 1].any()
        return model.state_dict()

    same(run(torch.channels_last), run(torch.contiguous_format))


def test_an_expanded_gradient_is_read_as_its_values():
    weight = zeros(4, 6)
    weight.grad = torch.ones(()).expand(4, 6)
    bare([weight]).step()
    near(weight, -newton_schulz(torch.ones(4, 6)))


def test_it_follows_weights_that_move_or_change_type():
    weight, bias = zeros(2, 2), zeros(2)
    optimizer = bare([{"params": [weight]}, {"params": [bias], "algorithm": "adamw"}], momentum=0.5)
    step(optimizer, gradient_a(), torch.ones(2))
    old = weight.data
    weight.data = torch.zeros(2, 2).T
    step(optimizer, gradient_a(), torch.ones(2))
    near(old, -update_u())
    near(weight, -update_u())
    weight.grad = bias.grad = None
    weight.data, bias.data = weight.data.bfloat16(), bias.data.bfloat16()
    step(optimizer, gradient_a(), torch.ones(2))
    near(weight, -2 * update_u(), 0.03)
    near(bias, torch.full((2,), -3.0), 0.05)
    near(optimizer.state_dict()["state"][0]["momentum_buffer"], 0.875 * gradient_a(), 1e-6)


def test_bf16_weights_take_updates_below_their_resolution():
    weight = nn.Parameter(torch.ones(64, 64, dtype=torch.bfloat16))
    optimizer = bare([weight], lr=1e-4)
    for _ in range(100):
        step(optimizer, torch.eye(64))
    expected = 100 * 1e-4 * newton_schulz(torch.eye(64))[0, 0].item()
    assert (1 - weight.float().diagonal()).mean().item() == pytest.approx(expected, rel=0.25)


def test_scalars_and_empty_tensors_are_accepted():
    scalar, empty = zeros(), zeros(0, 4)
    optimizer = bare([{"params": [scalar], "algorithm": "adamw"}, {"params": [empty]}])
    step(optimizer, torch.ones(()), torch.ones(0, 4))
    assert scalar.item() == pytest.approx(-1)
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert optimizer.state_dict()["state"][0]["exp_avg"].item() == pytest.approx(0.1)


def test_autograd_notices_that_a_step_changed_a_saved_weight():
    weight = zeros(2, 2)
    loss = weight.square().sum()
    step(bare([weight]), gradient_a())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_compiled_training_step_gives_the_same_weights():
    model, reference = network(), network()
    compiled = torch.compile(model, backend="eager")
    optimizer = optimizer_for(compiled)
    assert optimizer.param_groups[0]["param_names"][0] == "0.weight"
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    train(compiled, optimizer, range(2))
    same(model.state_dict(), train(reference, optimizer_for(reference), range(2)))


def test_weights_may_be_on_the_meta_device_until_the_first_step():
    with torch.device("meta"):
        weight = zeros(2, 2)
    optimizer = bare([("w", weight)])
    with pytest.raises(ValueError, match="w is still on the meta device"):
        optimizer.step()
    torch.utils.swap_tensors(weight, zeros(2, 2))
    step(optimizer, gradient_a())
    near(weight, -update_u())


@pytest.mark.parametrize("delay", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_resuming_from_a_state_dict_repeats_the_bits(method, delay):
    model, resumed = network().bfloat16(), network(1).bfloat16()
    optimizer = optimizer_for(model, method=method, delay=delay, delay_after=0, seed=2**64 - 3)
    resumed.load_state_dict(train(model, optimizer, range(3)))
    other = optimizer_for(resumed, lr=5, delay=delay, delay_after=0)
    other.load_state_dict(through_a_file(optimizer.state_dict()))
    same(train(resumed, other, range(3, 6)), train(model, optimizer, range(3, 6)))


def test_a_copy_of_the_optimizer_has_its_state():
    model = network()
    optimizer = optimizer_for(model)
    train(model, optimizer, range(2))
    twin = copy.deepcopy((model, optimizer))
    same(train(*twin, [2]), train(model, optimizer, [2]))


@pytest.mark.parametrize("method", ["auto", "gram_rational"])
def test_it_loads_the_state_of_pytorchs_muon(method):
    theirs = [zeros(8, 12), zeros(5, 5)]
    reference = torch.optim.Muon(theirs, lr=0.3, momentum=0.9)
    step(reference, noise(0, 8, 12), None)
    ours = copy.deepcopy(theirs)
    optimizer = muonshard.Muon(ours, method=method)
    optimizer.load_state_dict(through_a_file(reference.state_dict()))
    for each in (optimizer, reference):
        step(each, noise(1, 8, 12), noise(2, 5, 5))
    for index, entry in reference.state_dict()["state"].items():
        near(
            optimizer.state_dict()["state"][index]["momentum_buffer"],
            entry["momentum_buffer"],
            1e-6,
        )
    near(ours[0], theirs[0], 0.01 if method == "auto" else 0.1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s["state"][1].update(momentum_buffer=torch.ones(3, 3)), "3.weight is .3, 3."),
        (lambda s: s["state"][1]["momentum_buffer"].fill_(torch.inf), "3.weight is not finite"),
        (lambda s: s["state"][2].pop("exp_avg"), "0.bias has no exp_avg"),
        (lambda s: s["state"][0].update(delayed=torch.tensor(1)), "delay=True"),
        (lambda s: s["param_groups"].pop(), "those saved had"),
        (lambda s: s["param_groups"][0].update(algorithm="adamw"), "saved as adamw"),
        (lambda s: s["param_groups"][0]["param_names"].reverse(), "another order"),
    ],
)
@pytest.mark.parametrize("momentum_on", ["holders", "owners"])
def test_a_state_dict_that_does_not_fit_changes_nothing(damage, message, momentum_on):
    model, reference = network(), network()
    optimizer = optimizer_for(model, momentum_on=momentum_on)
    train(model, optimizer, [0])
    saved = optimizer.state_dict()
    saved["state"][0]["momentum_buffer"] += 1
    saved["param_groups"][0]["lr"] = 1
    damage(saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    same(train(model, optimizer, [1]), train(reference, optimizer_for(reference), range(2)))


@pytest.mark.parametrize(
    "options",
    [
        {"lr": -1},
        {"lr": float("nan")},
        {"momentum": 1},
        {"weight_decay": -1},
        {"method": "svd"},
        {"adjust_lr_fn": "unit"},
        {"ns_steps": 100},
        {"ns_coefficients": (1, 2)},
        {"gradients": "local"},
        {"momentum_on": "service"},
        {"max_grad_norm": 0},
        {"policy": "fair"},
        {"layouts": {"*": "local"}},
        {"threads": 2**32 + 1},
    ],
)
def test_a_bad_argument_is_named_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        muonshard.Muon([zeros(2, 2)], **options)


def test_a_bad_step_names_its_cause_and_changes_nothing():
    weight, table = zeros(2, 2), nn.Embedding(3, 2, sparse=True)
    groups = [
        {"params": [("w", weight)]},
        {"params": [("table", table.weight)], "algorithm": "adamw"},
    ]
    optimizer = bare(groups)
    weight.grad = gradient_a()
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(ValueError, match="gradient of table is sparse"):
        optimizer.step()
    table.zero_grad()
    optimizer.param_groups[1]["betas"] = (0.9, 1.5)
    with pytest.raises(ValueError, match=r"betas\[1\] is 1.5"):
        optimizer.step()
    optimizer.param_groups[1]["betas"] = (0.9, 0.9)
    optimizer.step()
    near(weight, -update_u())
    with pytest.raises(ValueError, match=r"double is torch\.float64"):
        bare([("double", zeros(2, 2, dtype=torch.float64))]).step()
    with pytest.raises(ValueError, match="matches no parameter"):
        bare([weight], layouts={"*.expert.*": muonshard.Local()}).step()


def test_the_delay_applies_each_update_one_step_late():
    weight = zeros(2, 2)
    optimizer = bare([weight], delay=True, look_ahead=0, delay_after=0)
    step(optimizer, gradient_a())
    assert not weight.any()
    step(optimizer, -gradient_a())
    near(weight, -update_u())


def test_a_gradient_may_not_change_once_it_is_handed_over():
    model = network()
    optimizer = optimizer_for(model, early=True)
    weights = train(model, optimizer, [0])
    with optimizer.hand_over():
        loss_at(model, 1).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    with pytest.raises(muonshard.Error, match="changed after it was handed over"):
        optimizer.step()
    same(model.state_dict(), weights)


def test_pieces_follow_the_layers_and_not_the_groups():
    names = [f"layers.{layer}.{kind}" for layer in (0, 2, 10) for kind in ("attention", "w13")]
    groups = [{"params": [(name, zeros(2, 2)) for name in names[kind::2]]} for kind in (0, 1)]
    assert list(bare(groups).methods()) == names


def test_reports_describe_the_work(tmp_path):
    weight = zeros(3, 8, 6)
    groups = [{"params": [("w", weight)], "split": (2, 6)}]
    optimizer = muonshard.Muon(groups, momentum=0, method="streaming_power", trace=tmp_path / "t")
    step(optimizer, noise(0, 3, 8, 6))
    assert optimizer.methods() == {"w": ["streaming_power"] * 2}
    (stats,) = optimizer.gather_stats()
    assert (stats["steps"], stats["orthogonalized"], stats["sent_bytes"]) == (1, 6, 0)
    assert stats["seconds"]["orthogonalize"] > 0
    top = weight.grad[:, :2]
    expected = torch.linalg.svdvals(top / top.norm(dim=(1, 2), keepdim=True))
    near(optimizer.singular_values(weight)[0].sort(descending=True).values, expected, 0.05)
    del optimizer
    gc.collect()
    events = json.loads((tmp_path / "t.0.json").read_text())
    assert "orthogonalize" in str(events)


def test_dropped_optimizers_are_destroyed(monkeypatch):
    calls = []
    call = muonshard._binding.world.call
    monkeypatch.setattr(muonshard._binding.world, "call", lambda *a: calls.append(a[0]) or call(*a))
    gc.collect()
    calls.clear()
    optimizer = bare([zeros(2, 2)])
    step(optimizer, gradient_a())
    saved = optimizer.state_dict()
    saved["param_groups"][0]["method"] = "newton_schulz"
    optimizer.load_state_dict(saved)
    assert calls.count("optimizer_destroy") == 1
    del optimizer
    gc.collect()
    assert calls.count("world_release") == 1


def test_orthogonalize_takes_any_batch_type_and_strides():
    x = noise(0, 2, 3, 24, 10)
    expected = torch.stack([newton_schulz(m) for m in x.flatten(0, 1)]).view(x.shape)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        result = muonshard.orthogonalize(x.to(dtype), ns_coefficients=JORDAN)
        assert result.dtype == dtype
        near(result, expected, 0.02)
    near(muonshard.orthogonalize(x.mT, "newton_schulz", [JORDAN] * 5), expected.mT)
    ones = torch.ones(()).expand(4, 6)
    near(muonshard.orthogonalize(ones, ns_coefficients=JORDAN), newton_schulz(ones))
    assert muonshard.orthogonalize(x[:0]).shape == (0, 3, 24, 10)
    with pytest.raises(ValueError, match="rows, cols"):
        muonshard.orthogonalize(torch.ones(4))


def test_orthogonalize_runs_in_several_threads_at_once():
    x, results = noise(0, 4, 80, 120), []
    threads = [
        threading.Thread(target=lambda: results.append(muonshard.orthogonalize(x)))
        for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    same(results, [muonshard.orthogonalize(x)] * 3)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_current_gpu_stays_current():
    weight = nn.Parameter(torch.zeros(2, 2, device="cuda:1"))
    step(bare([weight]), gradient_a().to(weight.device))
    near(weight, -update_u())
    assert torch.cuda.current_device() == 0
