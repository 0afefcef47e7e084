"""A save and a trainer that differ: the load is exact, or refused with nothing changed."""

import copy
import io

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import muonshard
from saved_runs import Fused, advance, gathered
from support import same

pytestmark = pytest.mark.usefixtures("device")


def network(seed=0, bias=True):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 6, bias=bias), nn.Linear(6, 6))


def trainer(model, *matrices, **options):
    """Each of `matrices` is a group's names and its rate. Biases go to AdamW."""
    named = {name: param for name, param in model.named_parameters() if param.requires_grad}
    matrices = matrices or [([name for name in named if "weight" in name], 0.02)]
    groups = [{"params": [(n, named.pop(n)) for n in names], "lr": lr} for names, lr in matrices]
    groups += [{"params": list(named.items()), "algorithm": "adamw"}]
    return model, muonshard.Muon(groups, **options)


def trained(model, *matrices, **options):
    run = trainer(model, *matrices, **options)
    advance(*run, 0)
    return run


@pytest.fixture(params=["native", "state_dict"])
def transfer(request, tmp_path):
    def native(source, target):
        source[1].save_checkpoint(tmp_path, source[0])
        target[1].load_checkpoint(tmp_path, target[0])

    def state_dict(source, target):
        file = io.BytesIO()
        torch.save(source[1].state_dict(), file)
        target[1].load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        target[0].load_state_dict(source[0].state_dict())

    return native if request.param == "native" else state_dict


def assert_go_on_alike(first, second):
    for index in (7, 8):
        advance(*first, index)
        advance(*second, index)
    same(gathered(*first), gathered(*second))


def assert_refused(transfer, source, make_target, message):
    target = make_target()
    with pytest.raises(muonshard.Error, match=message):
        transfer(source, target)
    assert_go_on_alike(target, make_target())


def test_groups_with_two_rates_are_not_merged(transfer):
    source = trained(network(), (["0.weight"], 0.001), (["1.weight"], 0.5))
    assert_refused(transfer, source, lambda: trained(network(1)), "0.weight .* lr .* 1.weight")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_does_not_merge_groups_either(tmp_path):
    def transfer(source, target):
        dcp.save(get_optimizer_state_dict(*source), checkpoint_id=tmp_path, no_dist=True)
        state = get_optimizer_state_dict(*target)
        dcp.load(state, checkpoint_id=tmp_path, no_dist=True)
        set_optimizer_state_dict(*target, state)

    def without_biases(seed, *matrices):
        model = network(seed)
        named = dict(model.named_parameters())
        groups = [{"params": [(n, named[n]) for n in names], "lr": lr} for names, lr in matrices]
        run = model, muonshard.Muon(groups)
        advance(*run, 0)
        return run

    source = without_biases(0, (["0.weight"], 0.001), (["1.weight"], 0.5))
    merged = (["0.weight", "1.weight"], 1)
    assert_refused(transfer, source, lambda: without_biases(1, merged), "1.weight .* another group")


def test_weights_that_changed_groups_keep_their_state_and_rates(transfer):
    source = trained(network(), (["0.weight"], 0.001), (["1.weight"], 0.5))
    target = trainer(network(1), (["1.weight"], 1), (["0.weight"], 1))
    transfer(source, target)
    assert_go_on_alike(source, target)


def test_a_lost_bias_is_named(transfer):
    assert_refused(transfer, trained(network()), lambda: trained(network(1, False)), "0.bias")


def test_a_weight_that_changed_algorithms_is_named(transfer):
    source = trained(network(), (["0.weight"], 0.02))
    assert_refused(transfer, source, lambda: trained(network(1)), "1.weight")


def test_the_rest_loads_if_asked_for(tmp_path):
    source, (model, optimizer) = trained(network()), trainer(network(1, bias=False))
    source[1].save_checkpoint(tmp_path, source[0])
    with pytest.warns(RuntimeWarning, match="model/0.bias, which the model lacks"):
        optimizer.load_checkpoint(tmp_path, model, strict=False)
    expected = {name: value for name, value in gathered(*source).items() if "0.bias" not in name}
    same(gathered(model, optimizer), expected)


@pytest.mark.parametrize(
    "options", [{"adjust_lr_fn": "original"}, {"ns_steps": 7}, {"tolerance": 0.01}]
)
def test_a_rate_comes_back_with_its_scale_and_method(transfer, options):
    source = trained(network(), **options)
    target = trained(network(1), adjust_lr_fn="match_rms_adamw")
    transfer(source, target)
    assert_go_on_alike(source, target)


@pytest.mark.parametrize(
    "options", [{"ns_steps": 6}, {"spectral": "power", "spectral_argument": 0.5}]
)
@pytest.mark.parametrize("transfer", ["native"], indirect=True)
def test_options_for_another_method_are_refused(transfer, options):
    source = trained(network(), adjust_lr_fn="match_rms_adamw")
    assert_refused(transfer, source, lambda: trained(network(1), **options), "change_methods")


def test_the_saved_method_outlasts_a_new_plan(transfer):
    model, optimizer = target = trainer(network(1))
    transfer(trained(network(), method="gram_ns"), target)
    optimizer.add_param_group({"params": [("late", nn.Parameter(torch.ones(2, 2)))]})
    advance(model, optimizer, 1)
    assert optimizer.methods()["0.weight"] == ["gram_ns"]


def test_a_load_drops_the_keys_that_a_wrapper_added_after_the_save(transfer):
    model, optimizer = target = trained(network(1))
    optimizer.state[model[0].weight]["slow"] = torch.ones(1)
    optimizer.state["k"] = 3
    transfer(trained(network()), target)
    assert "slow" not in optimizer.state[model[0].weight] and "k" not in optimizer.state


def test_rates_from_numpy_are_saved(transfer, tmp_path):
    source, target = trained(network()), trainer(network(1))
    scheduler = torch.optim.lr_scheduler.LambdaLR(source[1], lambda step: np.cos(step + 1))
    transfer(source, target)
    assert_go_on_alike(source, target)
    source[1].save_checkpoint(tmp_path / "more", extra=scheduler.state_dict())
    assert target[1].load_checkpoint(tmp_path / "more")["_last_lr"] == scheduler.get_last_lr()


def test_an_fp32_save_loads_into_a_bf16_model(transfer):
    source, target = trained(network()), trainer(network(1).bfloat16())
    transfer(source, target)
    expected = {k: v if "/" in k else v.bfloat16() for k, v in gathered(*source).items()}
    same(gathered(*target), expected)


@pytest.mark.parametrize("transfer", ["native"], indirect=True)
def test_a_weight_that_fp16_cannot_hold_is_refused(transfer):
    source = trained(network())
    source[0][1].bias.data.fill_(1e6)
    assert_refused(transfer, source, lambda: trained(network(1).half()), "1.bias .* cannot hold")


def test_a_layer_that_was_thawed_since_starts_afresh(transfer):
    frozen = network()
    frozen[0].requires_grad_(False)
    source, target = trained(frozen), trained(network(1))
    transfer(source, target)
    found = gathered(*target)
    same({name: found[name] for name in gathered(*source)}, gathered(*source))
    assert not any(found[name].any() for name in ("0.weight/momentum_buffer", "0.bias/exp_avg"))
    assert found["0.bias/step"] == 0


def test_any_buffer_comes_back(tmp_path):
    def with_buffers(number):
        model, values = network(), torch.arange(4.0) + number
        buffers = {
            "expanded": values.clone().expand(3, 4),
            "scalar": values[0].clone().expand(2, 2),
            "complex": torch.polar(values, values),
            "conjugate": torch.polar(values, values).conj(),
            "deep": values.clone().view(1, 1, 1, 1, 2, 2),
            "sparse": values.to_sparse(),
            "nothing": values[:0].clone(),
        }
        for name, buffer in buffers.items():
            model.register_buffer(name, buffer)
        return trainer(model)

    (source, saver), (model, optimizer) = with_buffers(1), with_buffers(5)
    saver.save_checkpoint(tmp_path, source)
    optimizer.load_checkpoint(tmp_path, model)
    same(model.state_dict(), source.state_dict())
    source.expanded = torch.arange(12.0).view(3, 4)
    saver.save_checkpoint(tmp_path, source)
    with pytest.raises(muonshard.Error, match="expanded view, but its saved values do not repeat"):
        optimizer.load_checkpoint(tmp_path, model)


def test_a_refusal_takes_back_what_hooks_have_loaded(tmp_path):
    def fused(seed, **options):
        torch.manual_seed(seed)
        return trained(nn.Sequential(Fused(6, 6)), **options)

    def transfer(source, target):
        source[1].save_checkpoint(tmp_path, source[0])
        target[1].load_checkpoint(tmp_path, target[0])

    source = fused(0, delay=True, delay_after=0, adjust_lr_fn="match_rms_adamw")
    assert_refused(transfer, source, lambda: fused(1), "delayed update")


def test_an_entry_that_the_model_cannot_take_back_is_named(tmp_path):
    model, optimizer = trained(network())
    model.register_state_dict_post_hook(
        lambda module, entries, *_: entries.update(twice=2 * entries.pop("0.weight"))
    )
    optimizer.save_checkpoint(tmp_path, model)
    with pytest.raises(muonshard.Error, match="lists twice, but cannot load it"):
        optimizer.load_checkpoint(tmp_path, model)


def test_singular_values_come_back(transfer):
    source = trained(network(), method="streaming_power")
    target = trainer(network(1), method="streaming_power")
    transfer(source, target)
    expected = source[1].singular_values(source[0][0].weight)
    assert expected[0].any()
    for model, optimizer in (target, copy.deepcopy(target)):
        optimizer.add_param_group({"params": [("late", nn.Parameter(torch.ones(2, 2)))]})
        same(optimizer.singular_values(model[0].weight), expected)


def test_a_larger_vocabulary_is_refused_by_name_and_the_way_out_keeps_the_other_state(tmp_path):
    def run(rows):
        model = nn.Sequential(nn.Embedding(rows, 6), nn.Linear(6, 6, bias=False), nn.Linear(6, 2))
        return trainer(model, (["1.weight", "2.weight"], 0.02))

    def step(model, optimizer):
        model(torch.arange(4)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    model, optimizer = run(8)
    step(model, optimizer)
    optimizer.save_checkpoint(tmp_path, model)
    larger = run(10)
    with pytest.raises(muonshard.Error, match=r"has 0.weight as \[8, 6\], not \[10, 6\].*resize"):
        larger[1].load_checkpoint(tmp_path, larger[0], strict=False)

    resumed, other = run(8)
    other.load_checkpoint(tmp_path, resumed)
    old = resumed[0].weight
    resumed[0].weight = nn.Parameter(torch.cat([old.detach(), torch.zeros(2, 6)]))
    other.param_groups[1]["params"][0] = resumed[0].weight
    del other.state[old]
    step(model, optimizer)
    step(resumed, other)
    same(resumed[1].weight, model[1].weight)
    assert other.state[resumed[0].weight]["exp_avg"].shape == (10, 6)
