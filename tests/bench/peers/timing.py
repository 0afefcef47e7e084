"""Interleaved timing, so that a change in the machine's speed falls on all contenders alike."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from workloads import Accuracy

# A slow contender stops after two turns that took this long together.
ENOUGH_SECONDS = 0.6
# A quicker call is repeated within its turn.
LEAST_TURN_SECONDS = 0.02


@dataclass(frozen=True)
class Result:
    seconds: float  # the median
    spread: float  # the runs' median distance from their median, over that
    accuracy: Accuracy | None


@dataclass(frozen=True)
class Row:
    case: str
    inputs: str
    results: dict[str, Result]

    def speedup(self, ours: str, peers: tuple[str, ...]) -> float:
        """Over the fastest of the peers that ran."""
        fastest = min(self.results[peer].seconds for peer in peers if peer in self.results)
        return fastest / self.results[ours].seconds

    def in_band(self, peers: tuple[str, ...]) -> tuple[str, ...]:
        """Those of the peers that ran and kept the band."""
        judged = {name: result.accuracy for name, result in self.results.items() if name in peers}
        return tuple(name for name, accuracy in judged.items() if accuracy and accuracy.in_band)


def now(device: str) -> float:
    """The time at which all queued work, on all ranks, is finished."""
    if device == "cuda":
        torch.cuda.synchronize()
    if dist.is_initialized():
        dist.barrier()
    return time.perf_counter()


def take_turn(call: Callable[[], object], device: str) -> list[float]:
    times: list[float] = []
    # Ranks could disagree on the time, so they make one call.
    while not times or (sum(times) < LEAST_TURN_SECONDS and not dist.is_initialized()):
        start = now(device)
        call()
        times.append(now(device) - start)
    return times


def race(
    calls: dict[str, Callable[[], object]],
    accuracies: dict[str, Accuracy],
    device: str,
    repeats: int,
) -> dict[str, Result]:
    """Times calls that have run once already. Each round starts with another contender."""
    names = list(calls)
    runs: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(repeats):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            # Ranks could disagree on this, so they take every turn.
            if turn >= 2 and sum(runs[name]) > ENOUGH_SECONDS and not dist.is_initialized():
                continue
            runs[name] += take_turn(calls[name], device)
    results = {}
    for name, times in runs.items():
        median = statistics.median(times)
        spread = statistics.median(abs(seconds - median) for seconds in times) / median
        results[name] = Result(median, spread, accuracies.get(name))
    return results
