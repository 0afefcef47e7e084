"""orthogonalize() alone on one Kimi K2 pipeline stage, bf16 in and out, on a GPU."""

import functools
import gc
from collections.abc import Callable

import baselines
import torch
from timing import Row, race
from workloads import Case, Judge, make_input

import muonshard

BASELINE = "compiled PyTorch NS"
STAGE = [Case("experts", 216, 2048, 7168), Case("dense", 1, 7168, 18432)]


def measure(inputs: str, methods: list[str], repeats: int) -> Row:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    stacks = [make_input(case, inputs, "cuda", torch.bfloat16) for case in STAGE]
    judges = [Judge(stack) for stack in stacks]
    functions = {name: functools.partial(muonshard.orthogonalize, method=name) for name in methods}
    functions[BASELINE] = baselines.compiled(baselines.newton_schulz, "cuda")

    def run(function: Callable) -> list[torch.Tensor]:
        return [function(stack) for stack in stacks]

    calls = {name: functools.partial(run, function) for name, function in functions.items()}
    accuracies = {
        name: max(
            (judge(updates) for judge, updates in zip(judges, call(), strict=True)),
            key=lambda accuracy: (not accuracy.in_band, accuracy.error),
        )
        for name, call in calls.items()
    }
    return Row("Kimi-K2 stage", inputs, race(calls, accuracies, "cuda", repeats))
