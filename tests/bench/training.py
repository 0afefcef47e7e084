"""Trains an example MoE with each method, with the delay and with AdamW, over three seeds.

  python tests/bench/training.py c --plot docs/images/training.svg
  python tests/bench/training.py mixtral

It fails if a method's mean validation loss is more than 0.01 above newton_schulz's.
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
METHODS = ("newton_schulz", "gram_ns", "gram_rational", "streaming_power")
DELAYED = "gram_rational, delayed"
SEEDS = (1, 2, 3)
MOST_ABOVE = 0.01
SMOOTHING_STEPS = 10


def train_c(name, seed, lr, steps):
    """The training loss at each step, and the validation loss at the end."""
    flags = ["--adamw"] if name == "adamw" else ["--method", name.partition(",")[0]]
    flags += ["--delay"] * (name == DELAYED) + ["--seed", seed, "--lr", lr, "--steps", steps]
    command = [ROOT / "build/bin/train-moe", "--print-every", 1, *flags]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    output = subprocess.check_output(list(map(str, command)), text=True, env=one_thread)
    curve = [float(loss) for loss in re.findall(r"step \d+ loss (\S+)", output)]
    return curve, float(re.search(r"validation loss (\S+)", output)[1])


def train_mixtral(name, seed, lr, steps):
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
    groups = muonshard.param_groups(model, {"*": "adamw"} if name == "adamw" else None)
    method = "auto" if name == "adamw" else name.partition(",")[0]
    optimizer = muonshard.Muon(groups, lr, method=method, delay=name == DELAYED, max_grad_norm=1)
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


# The trainer, its steps, Muon's rate and AdamW's. docs/training.md says how they were chosen.
MODELS = {"c": (train_c, 300, 0.005, 0.0025), "mixtral": (train_mixtral, 300, 0.005, 0.00125)}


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
    parser.add_argument("--plot", type=Path, help="where to draw the curves")
    args = parser.parse_args()
    train, steps, muon_lr, adamw_lr = MODELS[args.model]
    results, above = {}, {}
    print(f"| Optimizer | {' | '.join(f'Seed {s}' for s in SEEDS)} | Mean | Above newton_schulz |")
    for name in (*METHODS, DELAYED, "adamw"):
        lr = adamw_lr if name == "adamw" else muon_lr
        results[name] = [train(name, seed, lr, steps) for seed in SEEDS]
        losses = [loss for _, loss in results[name]]
        above[name] = np.mean(losses) - np.mean([loss for _, loss in results[METHODS[0]]])
        cells = " | ".join(f"{loss:.3f}" for loss in (*losses, np.mean(losses)))
        print(f"| {name} | {cells} | {above[name]:+.3f} |", flush=True)
    if args.plot:
        plot(results, args.plot)
    missed = [name for name in METHODS if not above[name] <= MOST_ABOVE]
    print(f"more than {MOST_ABOVE} above newton_schulz: {', '.join(missed) or 'no method'}")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
