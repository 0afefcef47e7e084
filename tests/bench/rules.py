"""Measures what each rule adds to a step through Python, in interleaved runs.

PYTHONPATH=src/python python tests/bench/rules.py [--seed N] [--dtype bfloat16] [--device cuda]
"""

import argparse
import random
import sys
from pathlib import Path

import torch

import muonshard

sys.path.append(str(Path(__file__).with_name("peers")))
from timing import race

MOST_SHARE = 0.1
SHAPES = [(4, 768, 2048), (2, 2048, 1024), (32, 128, 512), (64, 96, 96), (8, 2048, 96)]
RULES = {
    "NorMuon, rows": {"normalize": "rows"},
    "NorMuon, long side": {"normalize": "long_side"},
    "Cautious decay": {"cautious": True},
    "Hyperball": {"hyperball": True},
    "bf16 momentum": {"momentum_dtype": torch.bfloat16},
    "Measuring for metrics()": {},
}


def drawn_shapes(seed):
    """Stacks of about two million elements, mostly with short sides from 96 to 192."""
    draw = random.Random(seed)
    for least in (96, 96, 96, 192, 384):
        short = round(least * 2 ** draw.random())
        sides = draw.sample([short, round(short * 16 ** draw.random())], 2)
        yield (max(2, 2 * round(2**20 / (sides[0] * sides[1]))), *sides)


def shares(shape, dtype, device, repeats):
    weight = torch.nn.Parameter(torch.randn(shape, dtype=dtype, device=device))
    weight.grad = torch.randn_like(weight)
    optimizers = {
        name: muonshard.Muon([weight], **rule) for name, rule in (RULES | {"": {}}).items()
    }
    for optimizer in optimizers.values():
        optimizer.step()
    optimizers["Measuring for metrics()"].metrics()
    results = race({name: o.step for name, o in optimizers.items()}, {}, device, repeats)
    return {name: results[name].seconds / results[""].seconds - 1 for name in RULES}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=21)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--seed", type=int, help="draw other shapes")
    args = parser.parse_args()
    shapes = SHAPES if args.seed is None else list(drawn_shapes(args.seed))
    dtype = getattr(torch, args.dtype)
    columns = [shares(shape, dtype, args.device, args.repeats) for shape in shapes]
    print(f"| Rule | {' | '.join('x'.join(map(str, shape)) for shape in shapes)} |")
    for name in RULES:
        print(f"| {name} | {' | '.join(f'{column[name]:+.0%}' for column in columns)} |")
    missed = [name for name in RULES if any(column[name] > MOST_SHARE for column in columns)]
    print(f"adds more than {MOST_SHARE:.0%}: {', '.join(missed) or 'none'}")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
