"""Measures and predicts optimizer steps over ranks, models and methods.

Writes results.csv, strong.png and weak.png. Each finished run is kept, so the same command resumes
an interrupted sweep. Options after `--` go to `muonshard bench` alone.
"""

import argparse
import csv
import hashlib
import itertools
import json
import math
import os
import shlex
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LAUNCH = Path(__file__).resolve().parent
Row = dict[str, Any]
COLUMNS = (
    "source scaling model method resolved_method ranks services layers pp ep fsdp matrices "
    "elements repeats step_seconds least_seconds most_seconds spread predicted_seconds "
    "gflops_per_second sent_bytes state_bytes threads oversubscribed "
    "device transport version mpi nccl cuda"
)


class SweepError(Exception):
    pass


@dataclass(frozen=True)
class Point:
    scaling: str
    model: Path
    method: str
    ranks: int
    layers: int


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def counts(text: str) -> list[int]:
    return sorted({positive(word) for word in text.split(",")})


def names(text: str) -> list[str]:
    return list(dict.fromkeys(word.strip() for word in text.split(",")))


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="launch/sweep", description=__doc__)
    add = parser.add_argument
    add("models", nargs="+", type=Path, help="config.json files or lists of shapes")
    add("--ranks", type=counts, required=True, help="trainer counts to measure, such as 1,2,4")
    add("--predict", type=counts, default=[], help="further trainer counts, only predicted")
    add("--methods", type=names, default=["auto"], help="such as gram_ns,gram_rational")
    add("--scaling", choices=["strong", "weak", "both"], default="both")
    add("--layers", type=positive, default=1, help="weak scaling adds layers with the ranks")
    add("--repeats", type=positive, default=3, help="launches of each point (3)")
    for degree in ("pp", "ep", "fsdp"):
        add(f"--{degree}", type=positive, help="as for plan, or its largest factor that fits")
    add("--service-ranks", type=positive, default=0, help="beside the trainers of every point")
    add("--gradients", default="reduced", help="reduced or partial")
    add("--dtype", default="fp32")
    add("--bf16-wire", action="store_true")
    add("--mixed", action="store_true")
    add("--threads", type=positive, default=1, help="of each rank (1)")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--hardware", help="for predictions (cpu, or h100 with --device cuda)")
    add("--profile", type=Path, help="for predictions, from `muonshard bench --write-profile`")
    add("--ranks-per-node", type=positive, help="for predictions, and for srun")
    add("--slurm", action="store_true", help="run each point through srun")
    add("--launcher-options", type=shlex.split, default=[], help="for srun or mpirun, after '='")
    add("--out", type=Path, default=Path("sweep"), help="folder of the results (sweep)")
    cut = words.index("--") if "--" in words else len(words)
    options = parser.parse_args(words[:cut])
    options.bench = words[cut + 1 :]
    options.models = list(dict.fromkeys(options.models))
    options.program = os.environ.get("MUONSHARD", str(LAUNCH.parent / "build/bin/muonshard"))
    return options


def run_json(command: list[str]) -> Row:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    # A launcher or a library may print before or after the report.
    start = result.stdout.find('{\n "version"')
    if result.returncode != 0 or start < 0:
        raise SweepError(f"{shlex.join(command)} failed:\n{result.stderr.strip()}")
    report: Row = json.JSONDecoder().raw_decode(result.stdout, start)[0]
    return report


def list_points(options: argparse.Namespace, ranks: list[int]) -> list[Point]:
    scalings = ["strong", "weak"] if options.scaling == "both" else [options.scaling]
    fewest = options.ranks[0]
    points = []
    for scaling, model, method, count in itertools.product(
        scalings, options.models, options.methods, ranks
    ):
        layers, rest = divmod(options.layers * (count if scaling == "weak" else fewest), fewest)
        if rest:
            raise SweepError(f"weak scaling to {count} ranks needs a --layers of {fewest}")
        points.append(Point(scaling, model, method, count, layers))
    return points


def scenario(options: argparse.Namespace, point: Point) -> list[str]:
    """The arguments that `plan` and `bench` share."""
    stages = math.gcd(options.pp or 1, point.ranks)
    stage = point.ranks // stages
    settings = {
        "layers": point.layers,
        "method": point.method,
        "pp": stages,
        "ep": math.gcd(options.ep or 1, stage),
        "fsdp": math.gcd(options.fsdp or stage, stage),
        "gradients": options.gradients,
        "dtype": options.dtype,
        "threads": options.threads,
        "profile": options.profile and options.profile.resolve(),
    }
    words = [f"--{name}={value}" for name, value in settings.items() if value]
    words += ["--bf16-wire"] * options.bf16_wire + ["--mixed"] * options.mixed
    return [str(point.model.resolve()), "--json", *words]


def plan_command(options: argparse.Namespace, point: Point) -> list[str]:
    command = [options.program, "plan", *scenario(options, point), f"--ranks={point.ranks}"]
    command.append(f"--service-ranks={options.service_ranks}")
    if options.ranks_per_node:
        command.append(f"--ranks-per-node={options.ranks_per_node}")
    if not options.profile:
        usual = "cpu" if options.device == "cpu" else "h100"
        command.append(f"--hardware={options.hardware or usual}")
    return command


def bench_command(options: argparse.Namespace, point: Point) -> list[str]:
    bench = [options.program, "bench", *scenario(options, point), f"--device={options.device}"]
    bench += options.bench
    serve = [options.program, "serve", f"--threads={options.threads}"]
    services = options.service_ranks
    if not options.slurm:
        command = [str(LAUNCH / "local-mpirun"), *options.launcher_options]
        command += ["-n", str(point.ranks), *bench]
        return command + ([":", "-n", str(services), *serve] if services else [])
    tasks = point.ranks + services
    command = ["srun", f"--mpi={os.environ.get('SLURM_MPI_TYPE', 'pmix')}", "--kill-on-bad-exit=1"]
    command += [f"--ntasks={tasks}", f"--cpus-per-task={options.threads}"]
    if options.ranks_per_node:
        command.append(f"--nodes={math.ceil(tasks / options.ranks_per_node)}")
        command.append(f"--ntasks-per-node={min(tasks, options.ranks_per_node)}")
    role = f"((SLURM_PROCID < {point.ranks})) || exec {shlex.join(serve)}; exec {shlex.join(bench)}"
    return [*command, *options.launcher_options, "bash", "-c", role]


def record_path(options: argparse.Namespace, point: Point, repeat: int) -> Path:
    """Names a run by all that decides its result, so that a changed sweep reuses nothing stale."""
    digest = hashlib.sha256(json.dumps([bench_command(options, point), options.info]).encode())
    for path in filter(None, (point.model, options.profile)):
        digest.update(path.read_bytes())
    return Path(options.out / "runs" / f"{digest.hexdigest()[:20]}.{repeat}.json")


def label(options: argparse.Namespace, model: Path) -> str:
    """The shortest usual name that tells the models apart."""

    def short(path: Path) -> str:
        return path.resolve().parent.name if path.name == "config.json" else path.stem

    unique = [short(other) for other in options.models].count(short(model)) == 1
    return short(model) if unique else str(model)


def measure(options: argparse.Namespace, points: list[Point]) -> int:
    """Runs what is not recorded yet, and returns the number of runs that failed."""
    # Repeats come last, so that a slow spell of the machine does not hit all those of one point.
    runs = {record_path(options, p, r): p for r in range(options.repeats) for p in points}
    pending = {path: point for path, point in runs.items() if not path.exists()}
    print(f"{len(runs) - len(pending)} of {len(runs)} runs are already done", file=sys.stderr)
    failures, start = 0, time.monotonic()
    for done, (path, point) in enumerate(pending.items(), 1):
        what = f"{label(options, point.model)}, {point.method}, {point.layers} layers"
        print(f"[{done}/{len(pending)}] {what} on {point.ranks} ranks: ", end="", file=sys.stderr)
        sys.stderr.flush()
        try:
            report = run_json(bench_command(options, point))
        except SweepError as error:
            print(error, file=sys.stderr)
            failures += 1
            continue
        path.with_suffix(".part").write_text(json.dumps(report))
        path.with_suffix(".part").replace(path)
        left = (time.monotonic() - start) / done * (len(pending) - done)
        print(f"{1e3 * report['step_seconds']:.2f} ms; about {left:.0f} s left", file=sys.stderr)
    return failures


def common_row(options: argparse.Namespace, point: Point, report: Row) -> Row:
    copied = ("services", "layers", "matrices", "elements", "version")
    return {
        "scaling": point.scaling,
        "model": label(options, point.model),
        "method": point.method,
        "resolved_method": report["method"],
        "ranks": point.ranks,
        "threads": options.threads,
        "sent_bytes": sum(rank["sent_bytes"] for rank in report["ranks"]),
        "state_bytes": max(rank["state_bytes"] for rank in report["ranks"]),
        **{key: report[key] for key in copied},
        **{key: report["layout"][key] for key in ("pp", "ep", "fsdp")},
    }


def predicted_row(options: argparse.Namespace, point: Point) -> Row:
    report = run_json(plan_command(options, point))
    return common_row(options, point, report) | {
        "source": "predicted",
        "predicted_seconds": report["predicted_seconds"],
        "device": report["hardware"],
    }


def measured_row(options: argparse.Namespace, point: Point) -> Row | None:
    paths = [record_path(options, point, repeat) for repeat in range(options.repeats)]
    reports = [json.loads(path.read_text()) for path in paths if path.exists()]
    if not reports:
        return None
    times = [report["step_seconds"] for report in reports]
    busy = (point.ranks + options.service_ranks) * options.threads
    return common_row(options, point, reports[0]) | {
        "source": "measured",
        "repeats": len(times),
        "step_seconds": statistics.median(times),
        "least_seconds": min(times),
        "most_seconds": max(times),
        "spread": (max(times) - min(times)) / statistics.median(times),
        "gflops_per_second": statistics.median(r["gflops_per_second"] for r in reports),
        "oversubscribed": not options.slurm and busy > len(os.sched_getaffinity(0)),
        "device": reports[0]["device"],
        "transport": reports[0]["transport"],
        "mpi": options.info["mpi"].get("version"),
        "nccl": options.info["nccl"].get("version"),
        "cuda": options.info["cuda"].get("versions"),
    }


def cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6g}"
    # A spreadsheet would run such text as a formula.
    risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if risky else value


def write_results(out: Path, rows: list[Row]) -> None:
    with (out / "results.csv").open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.DictWriter(file, COLUMNS.split())
        writer.writeheader()
        writer.writerows({key: cell(value) for key, value in row.items()} for row in rows)
    print(out / "results.csv")
    # Imported late, so that a node without matplotlib still measures and keeps the table.
    from sweep_plots import draw

    for scaling in ("strong", "weak"):
        path = out / f"{scaling}.png"
        path.unlink(missing_ok=True)
        if chosen := [row for row in rows if row["scaling"] == scaling]:
            draw(chosen, path)
            print(path)


def sweep(options: argparse.Namespace) -> None:
    options.info = run_json([options.program, "info", "--json"])
    # Planning every point first finds a bad model or layout before any time is spent.
    everywhere = list_points(options, sorted({*options.ranks, *options.predict}))
    predicted = [predicted_row(options, point) for point in everywhere]
    points = list_points(options, options.ranks)
    (options.out / "runs").mkdir(parents=True, exist_ok=True)
    failures = measure(options, points)
    measured = [row for point in points if (row := measured_row(options, point))]
    write_results(options.out, measured + predicted)
    if failures:
        raise SweepError(f"{failures} runs failed; the same command tries them again")


if __name__ == "__main__":
    try:
        sweep(parse_arguments(sys.argv[1:]))
    except (SweepError, OSError, ImportError) as error:
        sys.exit(f"launch/sweep: {error}")
    except KeyboardInterrupt:
        sys.exit("\nlaunch/sweep: interrupted; the same command resumes")
