"""Trains an example MoE in several ways, and compares their validation losses.

  python tests/bench/training.py c methods --plot docs/images/training.svg
  python tests/bench/training.py mixtral delay

It fails if a method's or the default delay's mean loss is more than 0.01 above the first row's.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

ROOT = Path(__file__).resolve().parents[2]
MOST_ABOVE = 0.01
SMOOTHING_STEPS = 10
METHODS = ("newton_schulz", "gram_ns", "gram_rational", "streaming_power")
ADAMW = {"adamw": True}
# By suite: its seeds, the options of each row, and the rows that must keep up with the first.
SUITES = {
    "methods": (
        (1, 2, 3),
        {name: {"method": name} for name in METHODS} | {"adamw": ADAMW},
        METHODS,
    ),
    # The delay's defaults were chosen on seeds 1 to 5.
    "delay": ((6, 7, 8, 9, 10), {"no delay": {}, "delay": {"delay": True}}, ["delay"]),
    "recipes": (
        (1, 2, 3),
        {
            "default": {},
            "floor 3.3e-4": {"floor": 3.3e-4, "tolerance": 0.01},
            "floor 2.3e-5": {"floor": 2.3e-5, "tolerance": 0.01},
            "NorMuon": {"normalize": "rows"},
            "cautious decay": {"cautious": True},
            "hyperball": {"hyperball": True},
            "bf16 momentum": {"momentum_dtype": "bfloat16"},
        },
        [],
    ),
}
RULES = {
    "normalize": "normuon",
    "cautious": "cautious",
    "hyperball": "hyperball",
    "momentum_dtype": "bf16-momentum",
}


def train_c(options, seed, steps):
    """The training loss at each step, and the validation loss at the end."""
    command = [
        ROOT / "build/bin/train-moe",
        "--print-every=1",
        f"--seed={seed}",
        f"--steps={steps}",
    ]
    for key, value in options.items():
        flag = "--" + key.replace("_", "-") + ("" if value is True else f"={value}")
        command.append(f"--rule={RULES[key]}" if key in RULES else flag)
    output = subprocess.check_output(command, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    curve = [float(loss) for loss in re.findall(r"step \d+ loss (\S+)", output)]
    return curve, float(re.search(r"validation loss (\S+)", output)[1])


def train_mixtral(options, seed, steps):
    """Its matrices are 256 x 256 and up, from where the CPU uses bf16 products."""
    sys.path += [str(ROOT / "src/python"), str(ROOT / "launch/examples")]
    import torch

    import muonshard
    from train_moe import batch_at, small_moe

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    # Megabytes of text that every Python has, so that no byte is seen often enough to be learned.
    files = sorted(Path(os.__file__).parent.glob("[a-z]*.py"))
    text = torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, files))), dtype=torch.uint8)
    training, held_out = text.tensor_split([len(text) // 10 * 9])
    model = small_moe(hidden=256, width=256)
    options = options | {"momentum_dtype": getattr(torch, options.get("momentum_dtype", "float32"))}
    groups = muonshard.param_groups(model, {"*": "adamw"} if options.pop("adamw", False) else None)
    optimizer = muonshard.Muon(groups, max_grad_norm=1, **options)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 10, 1 - step / steps)
    )

    def loss_on(tokens):
        return model(tokens, labels=tokens).loss

    curve = []
    for step in range(steps):
        loss = loss_on(batch_at(training, seed * steps + step))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        curve.append(loss.item())
    with torch.no_grad():
        return curve, np.mean([loss_on(batch_at(held_out, index)).item() for index in range(16)])


# The trainer, its steps, and the rates of Muon, AdamW and hyperball. docs/training.md says how they
# were chosen.
MODELS = {
    "c": (train_c, 300, 0.005, 0.0025, 0.01),
    "mixtral": (train_mixtral, 300, 0.005, 0.00125, 0.08),
}


def plot(results, path):
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), width_ratios=(3, 2))
    window = np.ones(SMOOTHING_STEPS) / SMOOTHING_STEPS
    for row, (name, runs) in enumerate(results.items()):
        curve = np.convolve(np.mean([curve for curve, _ in runs], axis=0), window, "valid")
        (line,) = left.plot(np.arange(len(curve)) + SMOOTHING_STEPS, curve, label=name, lw=1.2)
        right.plot([loss for _, loss in runs], [row] * len(runs), "o", color=line.get_color())
    left.set(xlabel="step", ylabel="training loss, mean of seeds", ylim=(None, 3))
    left.legend(frameon=False)
    right.set(xlabel="validation loss of each seed", yticks=range(len(results)))
    right.set_yticklabels(results)
    right.invert_yaxis()
    figure.tight_layout()
    plt.rcParams["svg.fonttype"] = "none"
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--plot", type=Path, help="where to draw the curves")
    parser.add_argument("--steps", type=int, help="fewer, for a trial")
    args = parser.parse_args()
    train, steps, muon_lr, adamw_lr, hyperball_lr = MODELS[args.model]
    steps = args.steps or steps
    seeds, rows, judged = SUITES[args.suite]
    results, above, first = {}, {}, next(iter(rows))
    print(f"| Optimizer | {' | '.join(f'Seed {s}' for s in seeds)} | Mean | Above {first} |")
    for name, options in rows.items():
        lr = adamw_lr if options is ADAMW else hyperball_lr if "hyperball" in options else muon_lr
        results[name] = [train({"lr": lr} | options, seed, steps) for seed in seeds]
        losses = np.array([loss for _, loss in results[name]])
        gaps = losses - [loss for _, loss in results[first]]
        above[name], error = gaps.mean(), gaps.std(ddof=1) / np.sqrt(len(seeds))
        cells = " | ".join(f"{loss:.3f}" for loss in (*losses, losses.mean()))
        print(f"| {name} | {cells} | {above[name]:+.3f} ± {error:.3f} |", flush=True)
    if args.plot:
        plot(results, args.plot)
    behind = [name for name in rows if not above[name] <= MOST_ABOVE]
    print(f"more than {MOST_ABOVE} above {first}: {', '.join(behind) or 'none'}")
    return any(name in behind for name in judged)


if __name__ == "__main__":
    sys.exit(main())
