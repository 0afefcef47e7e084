"""Measures what each rule adds to a step through Python, in interleaved runs.

PYTHONPATH=src/python python tests/bench/rules.py [--device cuda]
"""

import argparse
import sys
from pathlib import Path

import torch

import muonshard

sys.path.append(str(Path(__file__).with_name("peers")))
from timing import race

MOST_SHARE = 0.1
SHAPES = [(4, 768, 2048), (2, 2048, 1024), (1, 1408, 2048), (32, 128, 512)]
RULES = {
    "NorMuon, rows": {"normalize": "rows"},
    "NorMuon, long side": {"normalize": "long_side"},
    "Cautious decay": {"cautious": True},
    "Hyperball": {"hyperball": True},
    "bf16 momentum": {"momentum_dtype": torch.bfloat16},
    "metrics(), once called": {},
}


def shares(shape, device, repeats):
    weight = torch.nn.Parameter(torch.randn(shape, device=device))
    weight.grad = torch.randn_like(weight)
    optimizers = {
        name: muonshard.Muon([weight], **rule) for name, rule in (RULES | {"": {}}).items()
    }
    for optimizer in optimizers.values():
        optimizer.step()
    optimizers["metrics(), once called"].metrics()
    results = race({name: o.step for name, o in optimizers.items()}, {}, device, repeats)
    return {name: results[name].seconds / results[""].seconds - 1 for name in RULES}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=21)
    args = parser.parse_args()
    columns = [shares(shape, args.device, args.repeats) for shape in SHAPES]
    print(f"| Rule | {' | '.join('x'.join(map(str, shape)) for shape in SHAPES)} |")
    for name in RULES:
        print(f"| {name} | {' | '.join(f'{column[name]:+.0%}' for column in columns)} |")
    missed = [name for name in RULES if any(column[name] > MOST_SHARE for column in columns)]
    print(f"adds more than {MOST_SHARE:.0%}: {', '.join(missed) or 'none'}")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
