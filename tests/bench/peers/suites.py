"""Each suite times its contenders, and holds the figures against the project's targets."""

import statistics
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import dataclass, field

import baselines
import stage
import steps
import torch
import two_ranks
from report import Target, cell
from steps import (
    BF16_GRAM,
    BF16_NS,
    DION,
    GRAM,
    HAS_DION,
    PEER_NAMES,
    PEERS,
    QUACK,
    STREAMING,
    TORCH,
)
from timing import Row
from workloads import (
    CPU_CASES,
    CUDA_CASES,
    EIGHT,
    LARGE_FAMILIES,
    ROOT,
    SMALL_CASES,
    SMALL_FAMILIES,
    TEN,
    Case,
    Family,
    drawn_cases,
)

# Past this short side, a CPU that multiplies bf16 takes twice as long in fp32 as the other peers.
LARGEST_FP32_SIDE = 256
# torch.optim.Muon takes 0.2 ms or more for each, and so is far behind on a longer stack.
MOST_SEPARATE_MATRICES = 1000


@dataclass
class Outcome:
    rows: list[Row] = field(default_factory=list)
    peers: tuple[str, ...] = ()
    targets: list[Target] = field(default_factory=list)
    note: str = ""


def with_progress(rows: Iterable[Row]) -> list[Row]:
    finished = []
    for row in rows:
        cells = (f"{name} {cell(result)}" for name, result in row.results.items())
        print(f"{row.case}, {row.inputs}:", "; ".join(cells), file=sys.stderr, flush=True)
        finished.append(row)
    return finished


def chosen_cases(
    options: Namespace,
    cpu_cases: list[Case] = CPU_CASES,
    families: tuple[Family, ...] = LARGE_FAMILIES,
) -> list[Case]:
    cases = cpu_cases if options.device == "cpu" else CUDA_CASES
    if options.shape:
        return options.shape
    if options.draw is not None:
        return drawn_cases(families, options.draw)
    if options.filter:
        if matches := [case for case in cases if options.filter.search(str(case))]:
            return matches
        raise SystemExit(f"--filter matches none of: {', '.join(map(str, cases))}")
    return [case for case in cases if case.quick or not options.quick]


def quick_cases(options: Namespace) -> list[Case]:
    return chosen_cases(Namespace(**{**vars(options), "quick": True}))


def worth_timing(options: Namespace, case: Case, names: list[str]) -> list[str]:
    outrun = options.device == "cpu" and baselines.cpu_has_bf16() and BF16_GRAM in names
    outrun &= min(case.rows, case.cols) > LARGEST_FP32_SIDE
    too_many = case.count > MOST_SEPARATE_MATRICES and BF16_GRAM in names
    left_out = {GRAM: outrun, TORCH: too_many and options.device == "cpu"}
    return [name for name in names if not left_out.get(name)]


def time_steps(
    options: Namespace, cases: list[Case], names: list[str], inputs: list[str]
) -> list[Row]:
    return with_progress(
        steps.measure(
            case, kind, worth_timing(options, case, names), options.device, options.repeats
        )
        for case in cases
        for kind in inputs
    )


def least(rows: list[Row], ours: str, peers: tuple[str, ...]) -> float:
    return min(row.speedup(ours, peers) for row in rows)


def leads(rows: list[Row], ours: str, mean: float, worst: float) -> list[Target]:
    """The targets are for the fastest peer, whether or not it keeps the band."""
    fastest = [row.speedup(ours, PEERS) for row in rows]
    in_band = [row.speedup(ours, peers) for row in rows if (peers := row.in_band(PEERS))]
    targets = []
    for peer, speedups, wanted in [
        ("peer", fastest, (mean, worst)),
        ("peer in the band", in_band, (None, None)),
    ]:
        if speedups:
            claim = f"{ours} over the fastest {peer}"
            targets += [
                Target(f"{claim}, geometric mean", wanted[0], statistics.geometric_mean(speedups)),
                Target(f"{claim}, worst row", wanted[1], min(speedups)),
            ]
    return targets


def beside_peers(
    options: Namespace, cases: list[Case], inputs: list[str], mean: float, worst: float
) -> Outcome:
    names = [*options.methods, *(PEER_NAMES[peer] for peer in options.peers)]
    rows = time_steps(options, cases, names, inputs)
    outcome = Outcome(rows, PEERS)
    if any(GRAM in row.results for row in rows):
        chosen = baselines.fastest_gram(options.device).keywords
        restart = "one restart" if chosen["restart"] else "no restart"
        outcome.note = f"{GRAM} ran in {chosen['dtype']} with {restart}."
    if set(PEERS) & set(names):
        outcome.targets = [t for name in options.methods for t in leads(rows, name, mean, worst)]
    return outcome


def step_suite(options: Namespace) -> Outcome:
    outcome = beside_peers(options, chosen_cases(options), options.inputs, 3.5, 2.5)
    if options.device == "cuda" and outcome.targets:
        outcome.targets = [
            Target(f"{case}, {name}, over the fastest peer", 2, least(own, name, PEERS))
            for case in CUDA_CASES
            if case.quick and (own := [row for row in outcome.rows if row.case == str(case)])
            for name in options.methods
        ]
    return outcome


def low_rank_suite(options: Namespace) -> Outcome:
    cases = chosen_cases(options, [case for case in CPU_CASES if min(case.rows, case.cols) < 1024])
    return beside_peers(options, cases, ["rank-20"], 2.5, 2)


def small_suite(options: Namespace) -> Outcome:
    cases = chosen_cases(options, SMALL_CASES, SMALL_FAMILIES)
    return beside_peers(options, cases, options.inputs, 2, 1.5)


def floors_suite(options: Namespace) -> Outcome:
    names = ["auto", BF16_NS, BF16_GRAM]
    rows = with_progress(
        steps.measure(case, kind, names, options.device, options.repeats, schedule)
        for schedule in (EIGHT, TEN)
        for case in quick_cases(options)
        for kind in options.inputs
    )
    return Outcome(rows, PEERS, leads(rows, "auto", 2.5, 2))


def streaming_suite(options: Namespace) -> Outcome:
    if options.device == "cuda":
        peer, wanted, cases = STREAMING, 2, options.shape or [Case("Kimi-K2 up", 16, 2048, 7168)]
    else:
        peer, wanted, cases = "gram_ns", 1, quick_cases(options)
    rows = time_steps(options, cases, ["streaming_power", peer], options.inputs)
    speedup = least(rows, "streaming_power", (peer,))
    return Outcome(
        rows, (peer,), [Target(f"streaming_power over {peer}, worst shape", wanted, speedup)]
    )


def ranks_suite(options: Namespace) -> Outcome:
    if options.device == "cuda" and torch.cuda.device_count() < two_ranks.RANKS:
        return Outcome(note="Not run: two ranks need two GPUs.")
    rows = with_progress(two_ranks.measure(options.device, options.inputs, options.repeats))
    if not HAS_DION:
        return Outcome(rows, note="dion is not installed, so there is nothing to compare with.")
    return Outcome(
        rows,
        (DION,),
        [Target(f"Two ranks over {DION}, worst row", 2, least(rows, "auto", (DION,)))],
    )


def stage_suite(options: Namespace) -> Outcome:
    goals = {"auto": (4, 79), "gram_rational": (4, 79), "gram_ns": (2, 158)}
    grams = [name for name in (GRAM, QUACK) if name in map(PEER_NAMES.get, options.peers)]
    peers = (stage.BASELINE, *grams)
    cases = options.shape or stage.STAGE
    rows = with_progress(
        stage.measure(cases, kind, [*goals, *peers], options.device, options.repeats)
        for kind in options.inputs
    )
    outcome = Outcome(rows, peers)
    if options.shape:
        return outcome
    for name, (speedup, milliseconds) in goals.items():
        slowest = 1e3 * max(row.results[name].seconds for row in rows)
        outcome.targets += [
            Target(f"Kimi K2 stage, {name}, over PyTorch", speedup, least(rows, name, peers[:1])),
            Target(f"Kimi K2 stage, {name}", milliseconds, slowest, "ms"),
        ]
    return outcome


def products_suite(_: Namespace) -> Outcome:
    """The symmetric product has no Python entry point. The program's last word is its speedup."""
    text = subprocess.check_output([ROOT / "build/bin/bench-products"], text=True).rstrip()
    claim = "Symmetric product 64x2048x7168 over cuBLAS's full product"
    return Outcome(targets=[Target(claim, 1.7, float(text.split()[-1]))], note=f"```\n{text}\n```")


SUITES = {
    "step": step_suite,
    "low-rank": low_rank_suite,
    "small": small_suite,
    "floors": floors_suite,
    "streaming": streaming_suite,
    "ranks": ranks_suite,
    "stage": stage_suite,
    "products": products_suite,
}
ONLY_ON = {"stage": "cuda", "products": "cuda", "low-rank": "cpu", "small": "cpu", "floors": "cpu"}
