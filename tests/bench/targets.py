"""Measures the step and the planner against their targets, on two otherwise idle cores.

It exits with status 1 if a target is missed.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = os.environ.get("MUONSHARD", str(ROOT / "build/bin/muonshard"))
GEMM = "tests/bench/targets_gemm.py"
MODELS = "tests/data/models"
KIMI = f"{MODELS}/kimi-k2.json"
EXPERTS = "--shape 16x768x2048"
MIXTURE = "--shape 12x704x1536 --shape 1536x1536 --shape 320x1536 --shape 1536x3000"
ROUNDS = 3
MIB = 1 << 20
misses = []


def report(what, value, least=None, most=None, unit="", detail=""):
    met = (least is None or value >= least) and (most is None or value <= most)
    bounds = [f"{sign} {x:g}" for sign, x in ((">=", least), ("<=", most)) if x is not None]
    verdict = "" if not bounds else "ok" if met else "MISSED"
    line = f"  {what:<58} {value:8.3f} {unit:<3} {', '.join(bounds):<14} {verdict:<6} {detail}"
    print(line.rstrip(), flush=True)
    if not met:
        misses.append(what)


def run(*command):
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=one_thread)
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr}")
    return result


def launch(arguments, trainers, services=0):
    command = ["launch/local-mpirun", "-n", str(trainers), PROGRAM, "bench", *arguments.split()]
    return run(*command, *([":", "-n", str(services), PROGRAM, "serve"] if services else [])).stdout


def bench(arguments, trainers=1, services=0):
    return json.loads(launch(f"--json --steps 3 --warmup 1 {arguments}", trainers, services))


def milliseconds(seconds):
    return f"{1e3 * seconds:.1f} ms"


def gemm():
    """A gram_ns step on 768 x 2048 experts, against the machine's best products"""
    loaded = json.loads(run(PROGRAM, "info", "--json").stdout)["libraries"]
    sources = [[], *([path] for path in loaded if "libdnnl" in path)]
    found = [json.loads(run(sys.executable, GEMM, *source).stdout) for source in sources]
    rates = {name: max(each[name] for each in found) for name in found[0]}
    runs = [bench(f"{EXPERTS} --method gram_ns") for _ in range(ROUNDS)]
    seconds = statistics.median(step["step_seconds"] for step in runs)
    for name, (rate, source) in rates.items():
        report(f"best {name} GEMM on one core, GFLOP/s", rate / 1e9, detail=source)
    half, total = runs[0]["half_flops"], runs[0]["flops"]
    ideal = half / rates["bf16"][0] + (total - half) / rates["fp32"][0]
    detail = f"{total / seconds / 1e9:.0f} GFLOP/s, {half / total:.0%} of them in bf16"
    report("share of that rate, needed FLOPs only", 100 * ideal / seconds, 75, None, "%", detail)


def ranks():
    """Two one-core ranks against one; of each, the least disturbed of interleaved launches"""
    for method in ("gram_ns", "auto"):
        arguments = f"{EXPERTS} --method {method}"
        pairs = [[bench(arguments, n)["step_seconds"] for n in (1, 2)] for _ in range(ROUNDS)]
        one, two = map(min, zip(*pairs, strict=True))
        detail = f"{milliseconds(one)} and {milliseconds(two)}"
        report(f"speedup, {method}", one / two, 1.8, None, "x", detail)


def memory():
    """An owner's peak resident memory, without weights and gradients, under a 64 MiB cap"""
    side, length = 256, 4096
    cases = [
        ("gram_rational", "", 1, 4),
        ("streaming_power", "--method streaming_power", 1, 4 + 4 * (side + 1) / length),
        ("clipped partial gradients", "--fsdp 1 --gradients partial --max-grad-norm 1", 2, 8),
    ]
    tiny = bench("--shape 128x128")["ranks"][0]["resident_bytes"]
    report("code and all, for one 128 x 128 matrix; left out below", tiny / MIB, unit="MiB")
    for name, options, trainers, allowed in cases:
        sizes = []
        for count in (32, 128):
            shape = f"--shape {count}x{side}x{length} --workspace 64MiB --steps 1"
            step = bench(f"{shape} {options}", trainers)
            owner = step["ranks"][0]
            sizes.append((owner["elements"], owner["resident_bytes"] - 8 * step["elements"] - tiny))
        (few, small), (many, large) = sizes
        slope = (large - small) / (many - few)
        report(f"{name}: per further element", round(slope, 1), None, round(allowed + 0.04, 1), "B")
        report(f"{name}: all the rest", (large - allowed * many) / MIB, None, 64, "MiB")


def plan_of(arguments):
    return json.loads(run(PROGRAM, "plan", "--json", *arguments.split()).stdout)


def plan_cost(arguments):
    seconds, peaks = [], []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        result = run("time", "-f", "%M", PROGRAM, "plan", KIMI, "--json", *arguments.split())
        seconds.append(time.perf_counter() - start)
        peaks.append(int(result.stderr) * 1024 / 1e6)
    return statistics.median(seconds), max(peaks)


def planner():
    """Kimi K2, by the whole `muonshard plan` command"""
    plan = plan_of(f"{KIMI} --ranks 1024")
    others = ", ".join(f"{name} {p['imbalance']:.2f}" for name, p in plan["policies"].items())
    report("1,024 ranks: slowest over the bound", plan["imbalance"], None, 1.02, "x", others)
    for layout in ("", "--pp 16 --ep 64", "--ep 128"):
        name = f"4,096 ranks {layout}".strip()
        seconds, peak = plan_cost(f"--ranks 4096 {layout}")
        report(f"{name}: time", seconds, None, 1, "s")
        report(f"{name}: memory", peak, None, 200, "MB")
        if layout != "--ep 128":
            slower, larger = plan_cost(f"--ranks 4096 {layout} --layers 610")
            report(f"{name}: time for 10 x the layers", slower / seconds, None, 12, "x")
            report(f"{name}: memory for 10 x the layers", larger / peak, None, 12, "x")


def waits():
    """Simulated step time over the bound without waits, for H100s on 512 to 4,096 ranks"""
    layouts = [
        ("--pp 16 --ep 16", (512, 1024, 2048, 4096)),
        ("--pp 16 --ep 64", (1024, 2048, 4096)),
        ("--pp 8 --ep 64", (512, 1024, 2048, 4096)),
        ("--pp 16 --ep 64 --fsdp 64", (2048, 4096)),
        ("--ep 64", (512, 4096)),
    ]
    for model in ("kimi-k2", "deepseek-v3"):
        for layout, counts in layouts:
            plans = [plan_of(f"{MODELS}/{model}.json --ranks {n} {layout}") for n in counts]
            ratios = [p["predicted_seconds"] / p["seconds_without_waits"] for p in plans]
            detail = ", ".join(
                f"{p['trainers']}: {milliseconds(p['predicted_seconds'])} {ratio:.3f}"
                for p, ratio in zip(plans, ratios, strict=True)
            )
            report(f"{model} {layout}, the worst", max(ratios), None, 1.05, "x", detail)


def compare(name, arguments, trainers, services, launches=ROUNDS):
    steps = [bench(arguments, trainers, services) for _ in range(launches)]
    predicted = steps[0]["predicted_seconds"]
    measured = statistics.median(step["step_seconds"] for step in steps)
    ranks = f"--ranks {trainers} --service-ranks {services}"
    bound = plan_of(f"{re.sub(r'--steps [0-9]+', '', arguments)} {ranks}")["seconds_without_waits"]
    detail = f"{milliseconds(predicted)} against {milliseconds(measured)}"
    detail += f"; {milliseconds(bound)} without waits"
    report(name, 100 * (predicted / measured - 1), -15, 15, "%", detail)


def prediction():
    """Predicted over measured step time, minus 1, on shapes that the profile did not time"""
    cases = [
        ("Qwen3 experts, 1 rank", EXPERTS, 1),
        ("Qwen3 experts, EP 2", f"{EXPERTS} --ep 2", 2),
        ("2,000 x 64 x 192, EP 2", "--shape 2000x64x192 --steps 9", 2),
        ("mixed shapes, gram_ns", f"{MIXTURE} --method gram_ns", 2),
        ("a layer of OLMoE, EP 2", f"{MODELS}/olmoe-1b-7b.json --layers 1 --ep 2 --steps 1", 2),
    ]
    with tempfile.TemporaryDirectory() as folder:
        # Cores that compute at once slow each other, so each number of them has its profile.
        one, two = f"{folder}/1.json", f"{folder}/2.json"
        launch(f"--write-profile {two} --method gram_ns --largest-side 1024", 2)
        launch(f"--write-profile {two} --profile {two} --largest-side 2048", 2)
        launch(f"--write-profile {one} --profile {two} --largest-side 1024", 1)
        for name, arguments, trainers in cases:
            launches = 1 if "--layers" in arguments else ROUNDS
            compare(name, f"{arguments} --profile {folder}/{trainers}.json", trainers, 0, launches)


def simulation():
    """The same where two ranks exchange most matrices, and wait for each other"""
    partial = "--fsdp 1 --gradients partial"
    uneven = "--shape 2048x2048 --shape 200x256x1024 --workspace 384MiB --steps 2"
    thin = "--shape 64x32768 --dtype bf16 --momentum-on holders --steps 21"
    cases = [
        ("Qwen3 experts, partial DDP", f"{EXPERTS} {partial}", 2, 0),
        ("Qwen3 experts, service", EXPERTS, 1, 1),
        ("200 x 300 x 200, DDP", "--shape 200x300x200 --fsdp 1 --steps 9", 2, 0),
        ("mixed shapes, FSDP 2", MIXTURE, 2, 0),
        ("mixed shapes, round robin", f"{MIXTURE} --policy round_robin --dtype bf16", 2, 0),
        ("one large among many small, partial DDP", f"{uneven} {partial}", 2, 0),
        ("one thin matrix on a service, so both sides wait", thin, 1, 1),
    ]
    with tempfile.TemporaryDirectory() as folder:
        # A service computes while its trainer waits, so it has the profile of one core.
        launch(f"--write-profile {folder}/2.json --largest-side 1024", 2)
        launch(f"--write-profile {folder}/1.json --profile {folder}/2.json --largest-side 1024", 1)
        for name, arguments, trainers, services in cases:
            compare(name, f"{arguments} --profile {folder}/{trainers}.json", trainers, services)


def delay():
    """A trainer's time inside the calls with the delay, as a share of that without it"""
    plain = bench(EXPERTS, 1, 1)["step_seconds"]
    for options in ("--delay", "--delay --early"):
        step = bench(f"{EXPERTS} {options} --pass-ms {2e3 * plain} --warmup 2", 1, 1)
        phases = step["ranks"][0]["phase_seconds"]
        inside, transfers = step["step_seconds"], phases["gather"] + phases["scatter"]
        share = 100 * (sum(phases.values()) - transfers) / plain
        report(f"{options}: transfers aside", share, None, 10, "%")
        detail = f"{milliseconds(inside)} against {milliseconds(plain)}"
        report(f"{options}: with transfers", 100 * inside / plain, unit="%", detail=detail)


def payload():
    """Bytes sent with partial gradients on the bf16 wire, over those of a ring fp32 all-reduce"""
    for trainers in (2, 4):
        step = bench("--shape 8x256x512 --fsdp 1 --gradients partial --bf16-wire", trainers)
        ring = 2 * (trainers - 1) * 4 * step["elements"]
        report(f"{trainers} ranks", step["sent_bytes"] / ring, None, 0.5, "x")


def main():
    functions = (gemm, ranks, memory, planner, waits, prediction, simulation, delay, payload)
    parts = {f.__name__: f for f in functions}
    parser = argparse.ArgumentParser(prog="tests/bench/targets", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)} (all)")
    chosen = parser.parse_args().parts or parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"unknown part {unknown.pop()}")
    print(json.loads(run(PROGRAM, "info", "--json").stdout)["cpu"]["name"])
    for name in chosen:
        print(f"{name}: {parts[name].__doc__}", flush=True)
        parts[name]()
    sys.exit(f"{len(misses)} targets missed" if misses else 0)


main()
