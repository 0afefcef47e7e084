"""A whole optimizer step on one rank, with fp32 weights and gradients."""

import contextlib
import dataclasses
import functools
import gc
import importlib.util
import sys
from collections.abc import Callable, Iterator

import baselines
import torch
from timing import Row, race
from torch import Tensor
from workloads import FIVE, Accuracy, Case, Judge, Schedule, make_input

import muonshard

LR = 0.02
TORCH, GRAM, DION, ADAMW = "torch.optim.Muon", "PyTorch Gram NS", "dion.Muon", "fused AdamW"
STREAMING, QUACK = "PyTorch streaming", "quack Gram NS"
BF16_NS, BF16_GRAM = "bf16 NS", "bf16 Gram NS"
PEERS = (TORCH, BF16_NS, BF16_GRAM, GRAM, DION, QUACK)
PEER_NAMES = {
    "torch": TORCH,
    "bf16": BF16_NS,
    "bf16-gram": BF16_GRAM,
    "gram": GRAM,
    "dion": DION,
    "quack": QUACK,
    "adamw": ADAMW,
}
METHODS = ("auto", "gram_rational", "gram_ns", "newton_schulz", "streaming_power")
HAS_DION = importlib.util.find_spec("dion") is not None


def parameter(weight: Tensor, gradient: Tensor) -> torch.nn.Parameter:
    view = torch.nn.Parameter(weight)
    view.grad = gradient
    return view


def scale(shape: torch.Size) -> float:
    return max(1, shape[-2] / shape[-1]) ** 0.5


def dion_muon(parameters: list[torch.nn.Parameter], **options: object) -> torch.optim.Optimizer:
    """With the rates, decay and Nesterov momentum that are torch.optim.Muon's and our defaults."""
    import dion

    groups = [
        {
            "params": [p for p in parameters if scale(p.shape) == factor],
            "lr": LR * factor,
            "weight_decay": 0.1 / factor,
        }
        for factor in sorted({scale(p.shape) for p in parameters})
    ]
    return dion.Muon(groups, mu=0.95, nesterov=True, adjust_lr=None, **options)


def gram_method(name: str, device: str) -> baselines.Method:
    return baselines.quack_gram() if name == QUACK else baselines.fastest_gram(device)


@contextlib.contextmanager
def left_out_on_error(name: str) -> Iterator[None]:
    """quack compiles for the GPU at hand and may refuse it, which must not end the run."""
    try:
        yield
    except Exception as error:
        if name != QUACK:
            raise
        print(f"{name} is left out: {error!r}", file=sys.stderr)


def make_step(
    name: str, weight: Tensor, gradient: Tensor, schedule: Schedule
) -> Callable[[], object]:
    """Each contender gets the form that suits it best: one stack, or its matrices apart."""
    device = weight.device.type
    if name in METHODS:
        stack = parameter(weight, gradient)
        return muonshard.Muon([stack], lr=LR, method=name, **schedule.options).step
    if name == ADAMW:
        return torch.optim.AdamW([parameter(weight, gradient)], lr=LR, fused=True).step
    if name in (GRAM, QUACK, BF16_NS, BF16_GRAM):
        plain = {BF16_NS: baselines.newton_schulz, BF16_GRAM: baselines.gram_newton_schulz}
        method = functools.partial(plain.get(name) or gram_method(name, device), schedule=schedule)
        update = functools.partial(baselines.muon_update, method)
        return baselines.batched_step(baselines.compiled(update, device), weight, gradient, LR)
    if name == STREAMING:
        update = functools.partial(baselines.muon_update, baselines.StreamingPower())
        return baselines.batched_step(update, weight, gradient, LR)
    if name == DION:
        return dion_muon([parameter(weight, gradient)], use_triton=device == "cuda").step
    matrices = [parameter(w, g) for w, g in zip(weight, gradient, strict=True)]
    return torch.optim.Muon(matrices, lr=LR).step


def judged_at_low_floor(accuracies: dict[str, Accuracy]) -> dict[str, Accuracy]:
    """There the band is a norm of 1.05, and an error of 0.02 or that of the steps in bf16."""
    limit = max(0.02, accuracies[BF16_NS].error)
    return {
        name: dataclasses.replace(a, in_band=a.error <= limit and a.norm <= 1.05)
        for name, a in accuracies.items()
    }


def measure(
    case: Case, inputs: str, names: list[str], device: str, repeats: int, schedule: Schedule = FIVE
) -> Row:
    if device == "cuda" or DION in names:
        torch.compiler.reset()  # or the limit on recompilations would stop the later shapes
        gc.collect()
        torch.cuda.empty_cache()
    gradient = make_input(case, inputs, device)
    weight, judge = torch.empty_like(gradient), Judge(gradient, schedule.floor)
    calls, accuracies = {}, {}
    for name in names:
        with left_out_on_error(name):
            step = make_step(name, weight, gradient, schedule)
            weight.zero_()
            step()
            calls[name] = step
        if name in calls and name != ADAMW:
            updates = weight[: len(judge.references)] / (-LR * scale(weight.shape))
            accuracies[name] = judge(updates, lagging="streaming" in name)
    if schedule is not FIVE:
        accuracies, inputs = judged_at_low_floor(accuracies), f"{inputs}, {schedule.name}"
    return Row(str(case), inputs, race(calls, accuracies, device, repeats))
