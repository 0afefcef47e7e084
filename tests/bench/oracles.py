"""Compares each rule with the project that it is taken from, on the CPU.

    PYTHONPATH=src/python:DION:EMERGING_OPTIMIZERS:NANOCHAT python tests/bench/oracles.py

Install those three and Megatron-Core, or name their checkouts in PYTHONPATH as above. One that is
missing is reported, and fails the run. Emerging-Optimizers needs absl-py.

Both sides take the same ten steps. The figure is the distance between their weights, as a share of
how far the oracle's have moved, at the worst shape. Beside it is the same figure without our rule,
which shows that the comparison can fail.

Only the rules are compared: both sides orthogonalize by the same steps, in at least fp32.
"""

import copy
import importlib.util
import inspect
import logging
import os
import re
import sys
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

os.environ |= {"TORCHDYNAMO_DISABLE": "1", "NANOCHAT_DTYPE": "float32"}

import torch
from torch.overrides import TorchFunctionMode

import muonshard

sys.path.append(str(Path(__file__).parents[1] / "python"))
from sweep import megatron_models

MOST_DISTANCE = 0.002  # our updates are rounded to fp16
SHAPES = [(96, 256), (256, 96), (128, 128)]
STEPS = 10
QUINTIC = [(3.4445, -4.7750, 2.0315)] * 5
RATES = {"lr": 0.02, "weight_decay": 0.5}


def newton_schulz(x, *_, **__):
    tall = x.shape[-2] > x.shape[-1]
    y = (x.mT if tall else x).double()
    y = y / y.norm(dim=(-2, -1), keepdim=True)
    for a, b, c in QUINTIC:
        gram = y @ y.mT
        y = a * y + (b * gram + c * gram @ gram) @ y
    return (y.mT if tall else y).float()


class WithoutBf16(TorchFunctionMode):
    """dion casts its input to bf16, which would hide smaller differences."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.Tensor.to and (options or {}).get("dtype") is torch.bfloat16:
            return arguments[0].clone()
        return function(*arguments, **options or {})


def movement(make, shape):
    """The gradients' rows and columns differ in size, as a real layer's do."""
    noise = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    start = 0.1 * noise(shape)
    sizes = (0.7 * (noise(shape[-2], 1) + noise(shape[-1]))).exp()
    weight = torch.nn.Parameter(start.clone())
    optimizer = make([weight])
    for _ in range(STEPS):
        weight.grad = sizes * noise(shape)
        optimizer.step()
    return weight.detach() - start


def distance(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()


def compare(oracle, rule, shapes=SHAPES, **shared):
    """The worst distance with `rule` and without it. `shared` has our other options."""
    usual = RATES | {"method": "newton_schulz", "ns_coefficients": QUINTIC} | shared
    distances = []
    for shape in shapes:
        with WithoutBf16():
            theirs = movement(oracle, shape)
        ours = (movement(partial(muonshard.Muon, **usual | o), shape) for o in (rule, {}))
        distances.append([distance(each, theirs) for each in ours])
    return [max(column) for column in zip(*distances, strict=True)]


def dion():
    from dion import Muon, NorMuon

    usual = RATES | {"nesterov": True, "newton_schulz_func": newton_schulz}
    for theirs, ours in {"spectral_norm": "spectral", "rms_norm": "match_rms_adamw"}.items():
        yield (
            f"{ours} scale",
            compare(partial(Muon, adjust_lr=theirs, **usual), {"adjust_lr_fn": ours}),
        )
    yield "no scale", compare(partial(Muon, adjust_lr=None, **usual), {"adjust_lr_fn": "none"})
    spectral = partial(compare, adjust_lr_fn="spectral")
    rows, cautious = {"normalize": "rows"}, {"cautious": True}
    yield "NorMuon", spectral(partial(NorMuon, **usual), rows, [*SHAPES, (4, 128, 48)])
    yield "cautious decay", spectral(partial(Muon, cautious_wd=True, **usual), cautious)
    yield "both", spectral(partial(NorMuon, cautious_wd=True, **usual), rows | cautious)


def emerging_optimizers():
    from emerging_optimizers.orthogonalized_optimizers import muon_utils
    from emerging_optimizers.orthogonalized_optimizers.adaptive_muon import AdaptiveMuon
    from emerging_optimizers.orthogonalized_optimizers.muon import Muon
    from emerging_optimizers.orthogonalized_optimizers.muon_hyperball import MuonHyperball

    usual = RATES | {"momentum": 0.95, "nesterov": True}

    def on_ball(weights):
        radius = weights[0].norm().item()
        return MuonHyperball(weights, hyperball_radius=radius, **usual | {"weight_decay": 0})

    scaled = partial(Muon, scale_mode="spectral", extra_scale_factor=0.18, **usual)
    normuon = partial(AdaptiveMuon, moment2_method="normuon", scale_mode="shape_scaling", **usual)
    with mock.patch.object(muon_utils, "newton_schulz", newton_schulz):
        yield "update_rms", compare(scaled, {"adjust_lr_fn": "match_rms_adamw", "update_rms": 0.18})
        yield "NorMuon, long side", compare(normuon, {"normalize": "long_side"})
        yield "hyperball", compare(on_ball, {"hyperball": True})


def nanochat():
    """The recipe of docs/recipes.md, also against theirs without the two steps that it lacks."""
    from nanochat import optim

    def without(*divisors):
        source = inspect.getsource(optim)
        for name in divisors:
            source, found = re.subn(rf"^.*/ {name}\b.*$", "", source, flags=re.M)
            assert found == 1, f"nanochat no longer divides by {name} in one place"
        names = {}
        exec(source, names)
        group = RATES | {"kind": "muon", "momentum": 0.95, "ns_steps": 5, "beta2": 0.9}
        return lambda weights: names["MuonAdamW"]([group | {"params": weights}])

    # It divides by 1.01 times the norm, which the first step's coefficients can take up.
    (a, b, c), *rest = optim.polar_express_coeffs
    steps = [(a / 1.01, b / 1.01**3, c / 1.01**5), *rest]
    rules = {"normalize": "long_side", "normalize_beta": 0.9, "cautious": True}

    def against(oracle):
        decays = {s: RATES["weight_decay"] * max(1, s[0] / s[1]) ** 0.5 for s in SHAPES}
        each = (
            compare(oracle, rules, [s], ns_coefficients=steps, weight_decay=d)
            for s, d in decays.items()
        )
        return [max(column) for column in zip(*each, strict=True)]

    yield "without MuonEq and Muon+", against(without("row_norm", "current_norm"))
    yield "without MuonEq (differs)", against(without("row_norm"))
    yield "as it is (differs)", against(without())


def weights(module):
    return torch.cat([p.detach().flatten() for p in module.parameters() if p.dim() > 1])


def megatron():
    """One clip of the weights, given the same largest logits. Megatron-Core leaves biases alone."""
    logits = torch.tensor([50.0, 400, 170, 125])
    for name, title in {"gpt": "multi-head", "llama": "grouped", "latent": "latent"}.items():
        with megatron_models.on_cpu():
            model = megatron_models.build(name)
            attention = model.decoder.layers[0].self_attention

            before, start = copy.deepcopy(model.state_dict()), weights(attention)
            with mock.patch.object(attention.config, "qk_clip", True):
                attention.core_attention.current_max_attn_logits = logits
                attention.clip_qk()
            theirs = weights(attention) - start
            model.load_state_dict(before)
            optimizer = muonshard.Muon(muonshard.param_groups(model), lr=0)
            clip = muonshard.QKClip(model, optimizer)
            for layer in model.decoder.layers:
                muonshard.QKClip.record(layer.self_attention, logits)
            for param in model.parameters():
                param.grad = torch.ones_like(param)
            optimizer.step()
            clip.remove()
            yield (
                f"QK-clip, {title}",
                [distance(weights(attention) - start, theirs), distance(0, theirs)],
            )


def main():
    # Megatron-Core names all that it lacks without a GPU.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    failed = []
    print("| Oracle | Compared | Distance | Without our rule |")
    for oracle in (dion, emerging_optimizers, nanochat, megatron):
        name = oracle.__name__
        if not importlib.util.find_spec(name):
            failed.append(f"{name} is not installed")
            continue
        for title, (with_rule, without) in oracle():
            print(f"| {name} | {title} | {with_rule:.1e} | {without:.2f} |", flush=True)
            if not (title.endswith("(differs)") or with_rule <= MOST_DISTANCE < without / 10):
                failed.append(f"{name}, {title}")
    print(f"failed: {'; '.join(failed) or 'none'}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
