"""What rebalance() makes of two ranks, one of which shares its core with a busy loop.

PYTHONPATH=src/python launch/local-mpirun -n 2 python tests/bench/rebalance.py

The best split is found by trying those around it, each through a stated speed.
"""

import os
import statistics
import subprocess
import sys
import time

import torch
import torch.distributed as dist

import muonshard

TARGET = 1.10
SHAPE = (36, 384, 768)
SPEEDS = (0.3, 0.4, 0.5, 0.65)


def optimizer_for(gradient, speed=None):
    weight = torch.nn.Parameter(torch.zeros_like(gradient))
    weight.grad = gradient
    layouts = {weight: muonshard.Sharded(dist.group.WORLD, dim=1)}
    return muonshard.Muon([weight], layouts=layouts, threads=1, speed=speed)


def timed_steps(optimizer, count):
    seconds = []
    for _ in range(count):
        start = time.perf_counter()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    return seconds


def compare(rank, gradient):
    optimizers = {"even": optimizer_for(gradient), "rebalanced": optimizer_for(gradient)}
    timed_steps(optimizers["rebalanced"], 8)
    balance = optimizers["rebalanced"].rebalance()
    timed_steps(optimizers["even"], 8)
    for speed in SPEEDS:
        optimizers[f"stated {speed}"] = optimizer_for(gradient, speed if rank else 1)
    times = {name: [] for name in optimizers}
    for _ in range(3):
        for name, optimizer in optimizers.items():
            times[name] += timed_steps(optimizer, 4)[1:]
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    best = min(medians.values())
    lines = [f"slowed: {balance}", f"{'plan':14}{'matrices':>10}{'step ms':>9}{'over best':>11}"]
    for name, optimizer in optimizers.items():
        split = " + ".join(str(stats["owned_matrices"]) for stats in optimizer.gather_stats())
        lines.append(f"{name:14}{split:>10}{1e3 * medians[name]:9.1f}{medians[name] / best:11.3f}")
    even, rebalanced = (optimizers[n].param_groups[0]["params"][0] for n in ("even", "rebalanced"))
    lines.append(f"the same bits: {torch.equal(even, rebalanced)}")
    lines.append(f"again: {optimizers['rebalanced'].rebalance()}")
    return lines, medians["rebalanced"] <= TARGET * best and torch.equal(even, rebalanced)


def main():
    ranks = muonshard.init("gloo")
    if ranks.trainers != 2:
        sys.exit(f"This needs two ranks:\n{__doc__}")
    rank = ranks.rank
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    torch.set_num_threads(1)
    gradient = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
    gradient = gradient.chunk(2, dim=1)[rank].contiguous()
    undisturbed = optimizer_for(gradient)
    timed_steps(undisturbed, 8)
    before = f"undisturbed: {undisturbed.rebalance()}"
    rival = subprocess.Popen(["sh", "-c", "while kill -0 $PPID; do :; done"]) if rank else None
    try:
        lines, met = compare(rank, gradient)
    finally:
        if rival:
            rival.kill()
    if rank == 0:
        print(before, *lines, f"target ({TARGET}): {'met' if met else 'MISSED'}", sep="\n")
    return 0 if met or rank else 1


if __name__ == "__main__":
    sys.exit(main())
