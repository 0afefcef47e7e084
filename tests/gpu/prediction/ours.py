"""Runs the real code on workloads, and returns what it launched."""

import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

PARTS = ["X Xᵀ", "Q X", "n×n products", "Cholesky", "Thin", "n×n passes", "In, out"]  # noqa: RUF001
GRAM, LAST, SQUARES, CHOLESKY, THIN, PASSES, IN_OUT = PARTS
THIN_SIDE = 64
PART_OF_KERNEL = {
    **dict.fromkeys(["guess", "momentum", "normalize", "deliver", "judge"], IN_OUT),
    **dict.fromkeys(["measure", "tally", "input", "blend", "copy", "zero"], IN_OUT),
    **dict.fromkeys(["tasks", "lines", "line factors", "updates", "totals"], IN_OUT),
    **dict.fromkeys(["pick", "sample", "audit", "correct"], THIN),
    **dict.fromkeys(["finish", "shift", "reseed", "weigh"], PASSES),
    "leaf": CHOLESKY,
}


@dataclass(frozen=True)
class Workload:
    call: str  # "orthogonalize", "step", or a rule for a step with that
    count: int
    rows: int
    cols: int


@dataclass
class Run:
    lines: list
    seconds: float  # on the wall, which means something only on a GPU
    device: str


def part_of_product(product, workload):
    n, m = sorted([workload.rows, workload.cols])
    if min(product["rows"], product["cols"], product["depth"]) <= THIN_SIDE < n:
        return THIN
    if not product["triangle"] and product["rows"] * product["cols"] >= n * m > n * n:
        return LAST
    if product["depth"] >= m > n:
        return GRAM
    return SQUARES if product["half"] else CHOLESKY


def with_parts(lines, workload):
    """A launch belongs to the latest product, unless its kernel says where it belongs."""
    part = IN_OUT
    for line in lines:
        if line["name"] == "product":
            part = part_of_product(line, workload)
        own = PART_OF_KERNEL.get(line["name"], part)
        yield {**line, "part": part if own == PASSES and part in (CHOLESKY, THIN) else own}


def run(program, workloads, method, settings):
    """`program` is a gpu-workload, and `settings` are added to its environment."""
    words = [f"{w.call}:{method}:{w.count}x{w.rows}x{w.cols}" for w in workloads]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        log.touch()
        environment = {**os.environ, "MUONSHARD_CUDA_LOG": str(log), **settings}
        done = subprocess.run([program, *words], env=environment, stdout=subprocess.PIPE, text=True)
        if done.returncode:
            raise SystemExit(f"predict: {program} failed")
        lines = [json.loads(line) for line in log.read_text().splitlines()]
    runs = []
    for workload, report in zip(workloads, map(json.loads, done.stdout.splitlines()), strict=True):
        own = (line for line in lines if report["start"] < line["host_seconds"] < report["queued"])
        seconds = report["end"] - report["start"]
        runs.append(Run(list(with_parts(own, workload)), seconds, report["device"]))
    return runs
