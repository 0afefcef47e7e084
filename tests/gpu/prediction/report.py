"""The workloads, and the tables that tests/gpu/predict prints."""

import argparse
import json
import subprocess
from collections import Counter
from dataclasses import replace
from pathlib import Path

import ours
import peers
import prices
from ours import Workload

ROOT = Path(__file__).resolve().parents[3]
SUITES = {
    # One pipeline stage of Kimi K2, in bf16.
    "stage": [
        Workload("orthogonalize", 216, 2048, 7168),
        Workload("orthogonalize", 1, 7168, 18432),
    ],
    # The experts of one projection of Qwen3-30B, in fp32.
    "step": [Workload("step", 128, 768, 2048)],
}
PATHS = {"hopper": "1", "library": "0"}
METHODS = ["auto", "gram_ns", "gram_rational"]
# The floors of Qwen's eight Newton-Schulz steps, and of DeepSeek-V4's ten.
FLOORS = {8: 3.3e-4, 10: 2.3e-5}
RULES = ["normuon_rows", "normuon", "cautious", "hyperball", "bf16_momentum", "metrics"]
COUNTS = [1, 8, 64]
SHORT_SECONDS = 0.01  # up to which a GPU keeps its higher rate
CAPTION = "Predicted for an H100, in ms. Nothing here was measured."


def price(sequences):
    """Of calls that follow one another."""
    lines = [line for sequence in sequences for line in sequence]
    burst = prices.predict(lines, prices.BURST_RATE)
    return burst if burst.seconds < SHORT_SECONDS else prices.predict(lines, prices.SUSTAINED_RATE)


def price_peer(peer, workloads, steps=peers.STEPS):
    return price(peers.launches(peer, w.call, w.count, w.rows, w.cols, steps) for w in workloads)


def counted(build, workloads, method, path):
    settings = {"MUON_EMULATOR_DRY": "1", "MUONSHARD_HOPPER": PATHS[path]}
    settings["MUONSHARD_STARTUP_TEST"] = "0"
    return ours.run(build / "emulated/bin/gpu-workload", workloads, method, settings)


def total_by(key, launches, value="seconds", unit=1e3):
    totals = Counter()
    for launch in launches:
        totals[launch[key]] += unit * launch[value]
    return totals


def print_table(rows):
    cells = [[f"{c:.3g}" if isinstance(c, float) else str(c) for c in row] for row in rows]
    widths = [max(len(row[i]) for row in cells) for i in range(len(cells[0]))]
    for first, *rest in cells:
        print(first.ljust(widths[0]), *map(str.rjust, rest, widths[1:]), sep="  ")
    print()


def breakdown(build):
    """The totals by key, and the table's rows."""
    totals, rows = {}, [["Work", "Total", *ours.PARTS, "Launches"]]

    def add(key, title, prediction, parts):
        totals[f"{key}_ms"] = total = 1e3 * prediction.seconds
        cells = [parts.get(part, "") for part in ours.PARTS]
        rows.append([title, total, *cells, len(prediction.launches)])

    def add_ours(suite, key, method, call=None):
        workloads = [replace(w, call=call or w.call) for w in SUITES[suite]]
        for path in PATHS:
            prediction = price(run.lines for run in counted(build, workloads, method, path))
            parts = total_by("part", prediction.launches)
            add(f"{key}_{path}", f"{suite}, {call or method}, {path}", prediction, parts)

    for suite, workloads in SUITES.items():
        for method in METHODS:
            add_ours(suite, suite if method == "auto" else f"{suite}_{method}", method)
        for peer, name in peers.PEERS.items():
            add(f"{suite}_{peer}", f"{suite}, {name}", price_peer(peer, workloads), {})
    for steps, floor in FLOORS.items():
        add_ours("stage", f"stage_{steps}_steps", f"auto@{floor}")
        title = f"stage, {peers.PEERS['pytorch']}, {steps} steps"
        add(
            f"stage_{steps}_steps_pytorch", title, price_peer("pytorch", SUITES["stage"], steps), {}
        )
    for call in (rule + weights for weights in ("@bf16", "") for rule in ("step", *RULES)):
        add_ours("stage", f"stage_{call}".replace("@", "_on_"), "auto", call)
    return totals, rows


def model_shapes(build):
    """Of the matrices of the models in tests/data, as the planner cuts them."""
    shapes = set()
    for config in sorted((ROOT / "tests/data/models").glob("*.json")):
        lines = subprocess.check_output(
            [build / "bin/gpu-workload", "--shapes", config]
        ).splitlines()
        shapes |= {tuple(map(int, line.split())) for line in lines}
    return sorted(shapes, key=sorted)


def shape_table(build):
    """For each shape and count, `orthogonalize` on bf16."""
    shapes = model_shapes(build)
    workloads = [Workload("orthogonalize", count, *shape) for shape in shapes for count in COUNTS]
    table = [vars(w) | {"quack_ms": 1e3 * price_peer("quack", [w]).seconds} for w in workloads]
    for method, path in [*((method, "hopper") for method in METHODS), ("auto", "library")]:
        key = f"{path if method == 'auto' else method}_ms"
        for row, run in zip(table, counted(build, workloads, method, path), strict=True):
            row[key] = 1e3 * price([run.lines]).seconds
    return table


def print_shapes(table):
    keys = ["hopper_ms", "gram_ns_ms", "gram_rational_ms", "library_ms", "quack_ms"]
    rows = [["Matrices", "auto", "gram_ns", "gram_rational", "auto, library", "quack", "Lead"]]
    for row in table:
        name = "{count} x {rows} x {cols}".format(**row)
        rows.append([name, *(row[key] for key in keys), row["quack_ms"] / row["hopper_ms"]])
    print_table(rows)


def print_kernels(title, launches, measured):
    """By part and kernel. Only a log from a GPU has measured times."""
    named = [launch | {"key": f"{launch['part']}: {launch['name']}"} for launch in launches]
    counts = Counter(launch["key"] for launch in named)
    columns = [total_by("key", named), total_by("key", named, "bytes", 1e-9)]
    columns += [total_by("key", named, "gpu_ms", 1)] if measured else []
    header = [title, "Launches", "Predicted ms", "GB", "Measured ms"][: len(columns) + 2]
    print_table(
        [header, *([key, counts[key], *(c[key] for c in columns)] for key in sorted(counts))]
    )


def profile(build, suites, measure):
    """Each kernel's prediction, and with `measure` its time on this host's GPU."""
    results = {}
    for suite, workloads in suites.items():
        for method in METHODS[1:]:
            for path, hopper in PATHS.items():
                title = f"{suite}, {method}, {path}"
                if not measure:
                    runs = counted(build, workloads, method, path)
                    print_kernels(title, price(run.lines for run in runs).launches, False)
                    continue
                program, settings = build / "bin/gpu-workload", {"MUONSHARD_HOPPER": hopper}
                runs = ours.run(program, workloads, method, settings)
                if path == "hopper" and "Hopper kernels" not in runs[0].device:
                    continue
                prediction = price(run.lines for run in runs)
                print_kernels(title, prediction.launches, True)
                # The log's own events slow a run down, so the total comes from one without them.
                plain = ours.run(program, workloads, method, settings | {"MUONSHARD_CUDA_LOG": ""})
                results[title] = [1e3 * prediction.seconds, 1e3 * sum(r.seconds for r in plain)]
    if measure:
        header = ["Work", "Predicted ms, H100", f"Measured ms, {runs[0].device}"]
        print_table([header, *([title, *times] for title, times in results.items())])


def shrunk(workloads, divisor):
    def side(extent):
        return max(8, extent // divisor // 8 * 8)

    return [
        Workload(w.call, -(-w.count // divisor**2), side(w.rows), side(w.cols)) for w in workloads
    ]


def main(description):
    parser = argparse.ArgumentParser(description=description)
    choice = parser.add_mutually_exclusive_group().add_argument
    choice("--json", action="store_true", help="print the totals and the shapes as JSON")
    choice("--kernels", action="store_true", help="print each kernel's share")
    choice("--measure", action="store_true", help="run on the GPU, beside each kernel's prediction")
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="default: build")
    parser.add_argument(
        "--shrink", type=int, default=1, metavar="N", help="rehearse --measure small"
    )
    args = parser.parse_args()
    program = args.build / ("bin" if args.measure else "emulated/bin") / "gpu-workload"
    if not program.exists():
        parser.error(f"there is no {program}; with CUDA: cmake --preset test && ninja -C build")
    if args.shrink < 1:
        parser.error("--shrink must be at least 1")
    if args.shrink > 1 and not args.measure:
        parser.error("--shrink needs --measure")
    if not (args.json or args.measure):
        print(CAPTION, end="\n\n")
    if args.kernels or args.measure:
        suites = {suite: shrunk(workloads, args.shrink) for suite, workloads in SUITES.items()}
        return profile(args.build, suites, args.measure)
    totals, rows = breakdown(args.build)
    if args.json:
        return print(json.dumps({"note": CAPTION, **totals, "shapes": shape_table(args.build)}))
    print_table(rows)
    print_shapes(shape_table(args.build))
