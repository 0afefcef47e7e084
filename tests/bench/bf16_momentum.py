"""Measures what a bf16 momentum does to the accuracy of an update.

Each real momentum of tests/data is the gradient of 100 steps, so that the rounding has built up.

PYTHONPATH=src/python python tests/bench/bf16_momentum.py
"""

import sys
from pathlib import Path

import torch

import muonshard

sys.path.append(str(Path(__file__).with_name("peers")))
from workloads import Judge, real_momenta

STEPS = 100


def accuracy(gradient, floor, dtype):
    weight = torch.nn.Parameter(torch.zeros_like(gradient))
    weight.grad = gradient
    options = {"weight_decay": 0, "adjust_lr_fn": "none", "floor": floor, "momentum_dtype": dtype}
    optimizer = muonshard.Muon([weight], lr=1, **options)
    for _ in range(STEPS):
        weight.detach().zero_()
        optimizer.step()
    return Judge(gradient[None], floor)(-weight.detach()[None])


def main():
    print("| Floor | Error, fp32 | Error, bf16 | Largest spectral norm, bf16 |")
    for floor in (1.25e-3, 3.3e-4, 2.3e-5):
        wide, narrow = (
            [accuracy(momentum.float(), floor, dtype) for momentum in real_momenta()]
            for dtype in (torch.float32, torch.bfloat16)
        )
        errors = ([result.error for result in results] for results in (wide, narrow))
        ranges = " | ".join(f"{min(each):.3f} to {max(each):.3f}" for each in errors)
        print(f"| {floor:g} | {ranges} | {max(result.norm for result in narrow):.2f} |")


if __name__ == "__main__":
    main()
