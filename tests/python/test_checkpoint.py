"""Atomic checkpoints in one process. ranks_state.py and ranks_service.py change the layout."""

import argparse
import copy
import re

import numpy as np
import pytest
import torch
from safetensors import safe_open
from torch import nn

import muonshard
from support import METHODS, noise, same

pytestmark = pytest.mark.usefixtures("device")


def trainer(seed, **options):
    torch.manual_seed(seed)
    layers = [nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 16), nn.Linear(16, 2)]
    model = nn.Sequential(*layers).bfloat16()
    model[0].bias.requires_grad_(False)
    return model, muonshard.Muon(muonshard.param_groups(model), lr=0.02, seed=seed, **options)


def train(model, optimizer, steps):
    for index in steps:
        model(noise(index, 16, 8).bfloat16()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        for group in optimizer.param_groups:
            group["lr"] *= 0.9
    return copy.deepcopy(model.state_dict())


@pytest.mark.parametrize("delay", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_resuming_repeats_the_bits(tmp_path, method, delay):
    model, optimizer = trainer(0, method=method, delay=delay, delay_after=0)
    train(model, optimizer, range(3))
    optimizer.save_checkpoint(tmp_path, model, {"step": 3, "rng": torch.arange(4, device="cpu")})
    resumed, other = trainer(1, method=method, delay=delay, delay_after=0)
    extra = other.load_checkpoint(tmp_path, resumed)
    same(extra, {"step": 3, "rng": torch.arange(4)})
    same(train(resumed, other, range(3, 6)), train(model, optimizer, range(3, 6)))


def test_saves_are_numbered_pruned_and_readable_by_safetensors(tmp_path):
    model, optimizer = trainer(0)
    directory = tmp_path / "run 1 é"
    assert muonshard.latest_checkpoint(directory) is None
    with pytest.raises(muonshard.Error, match="holds no checkpoint"):
        optimizer.load_checkpoint(directory)
    for index in range(3):
        optimizer.save_checkpoint(directory, model, index, keep=2)
    saves = sorted(directory.glob("save-*"))
    assert [optimizer.load_checkpoint(save) for save in saves] == [1, 2]
    assert muonshard.latest_checkpoint(directory) == saves[-1]
    (file,) = saves[-1].glob("*.safetensors")
    with safe_open(file, "pt") as tensors:
        (key,) = [key for key in tensors.keys() if "model/2.weight" in key]  # noqa: SIM118
        same(tensors.get_tensor(key), model[2].weight.detach())


def test_a_damaged_save_is_refused_and_changes_nothing(tmp_path):
    model, optimizer = trainer(0)
    optimizer.save_checkpoint(tmp_path, model)
    train(model, optimizer, range(2))
    (file,) = tmp_path.glob("*/*.safetensors")
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)
    with pytest.raises(muonshard.Error, match=file.name):
        optimizer.load_checkpoint(tmp_path, model)
    same(train(model, optimizer, [2]), train(*trainer(0), range(3)))


def test_another_method_is_refused_unless_asked_for(tmp_path):
    model, optimizer = trainer(0, method="gram_ns")
    weights = train(model, optimizer, [0])
    optimizer.save_checkpoint(tmp_path, model)
    resumed, other = trainer(1, method="gram_rational")
    with pytest.raises(muonshard.Error, match="gram_ns"):
        other.load_checkpoint(tmp_path, resumed)
    other.load_checkpoint(tmp_path, resumed, change_methods=True)
    same(resumed.state_dict(), weights)
    assert other.methods()["0.weight"] == ["gram_rational"]


@pytest.mark.parametrize(
    ("extra", "where", "kind"),
    [
        (nn.Identity(), "extra", "Identity"),
        ({"step": 1, "rng": np.random.RandomState(0).get_state()}, "extra['rng'][1]", "ndarray"),
        ({"args": argparse.Namespace(lr=1)}, "extra['args']", "argparse.Namespace"),
        ([0, lambda: 0], "extra[1]", "function"),
        ({range(2): 0}, "a key of extra", "range"),
    ],
)
def test_what_could_not_be_loaded_is_refused_at_the_save(tmp_path, extra, where, kind):
    model, optimizer = trainer(0)
    with pytest.raises(ValueError, match=rf"^cannot save {re.escape(where)}: .*{kind}\. Convert"):
        optimizer.save_checkpoint(tmp_path, model, extra=extra)
    assert muonshard.latest_checkpoint(tmp_path) is None


def test_a_parameter_that_was_frozen_after_some_steps_keeps_its_state(tmp_path):
    model, optimizer = trainer(0)
    train(model, optimizer, [0])
    model[2].requires_grad_(False)
    train(model, optimizer, [1])
    optimizer.save_checkpoint(tmp_path, model)
    resumed, other = trainer(1)
    resumed[2].requires_grad_(False)
    other.load_checkpoint(tmp_path, resumed)
    for each in (model, resumed):
        each[2].requires_grad_()
    same(train(resumed, other, [2]), train(model, optimizer, [2]))


def test_the_extra_state_of_a_module_is_restored(tmp_path):
    class Counting(nn.Linear):
        count = 0

        def get_extra_state(self):
            return torch.tensor(self.count)

        def set_extra_state(self, state):
            self.count = int(state)

    model = Counting(2, 2)
    optimizer = muonshard.Muon(muonshard.param_groups(model))
    model.count = 5
    optimizer.save_checkpoint(tmp_path, model)
    model.count = 6
    optimizer.load_checkpoint(tmp_path, model)
    assert model.count == 5
