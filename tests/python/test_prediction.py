"""tests/gpu/predict. It counts and prices, and times nothing, so its results repeat exactly."""

import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build"
sys.path.append(str(ROOT / "tests/gpu/prediction"))

import report  # noqa: E402
import sass  # noqa: E402
from ours import Workload  # noqa: E402

pytestmark = pytest.mark.skipif(
    not (BUILD / "emulated/bin/gpu-workload").exists(), reason="built without the CUDA emulator"
)


def predicted_ms(workloads, path, method="auto"):
    return (
        1e3
        * report.price(run.lines for run in report.counted(BUILD, workloads, method, path)).seconds
    )


def test_the_list_gives_the_peers_their_published_times():
    stage = report.SUITES["stage"]
    pytorch, quack = (1e3 * report.price_peer(peer, stage).seconds for peer in ("pytorch", "quack"))
    assert 300 < pytorch < 330
    assert 0.44 < quack / pytorch < 0.52


@pytest.mark.parametrize("path", report.PATHS)
def test_auto_is_predicted_to_beat_quack(path):
    for workloads in report.SUITES.values():
        assert predicted_ms(workloads, path) < 1e3 * report.price_peer("quack", workloads).seconds


@pytest.mark.parametrize("shape", [(8, 768, 2048), (8, 2048, 768), (1, 2048, 2048)])
def test_auto_is_predicted_to_beat_quack_where_launches_bound_it(shape):
    few = [Workload("orthogonalize", *shape)]
    assert predicted_ms(few, "hopper") < 1e3 * report.price_peer("quack", few).seconds


@pytest.mark.parametrize(("steps", "floor"), report.FLOORS.items())
def test_a_low_floor_is_predicted_at_four_times_the_speed_of_its_steps(steps, floor):
    stage = report.SUITES["stage"]
    theirs = 1e3 * report.price_peer("pytorch", stage, steps).seconds
    assert 4 * predicted_ms(stage, "hopper", f"auto@{floor}") <= theirs


@pytest.mark.parametrize("weights", ["", "@bf16"])
def test_any_one_rule_is_predicted_to_add_under_a_tenth_to_a_step(weights):
    def step_ms(call):
        stage = [replace(w, call=call + weights) for w in report.SUITES["stage"]]
        return predicted_ms(stage, "hopper")

    plain = step_ms("step")
    # The metrics repeat a last product that has moved fp32 weights.
    rules = [rule for rule in report.RULES if weights or rule != "metrics"]
    assert [rule for rule in rules if step_ms(rule) >= 1.1 * plain] == []


def test_the_log_accounts_for_the_methods_arithmetic():
    count, n, m = 64, 1024, 4096
    (run,) = report.counted(BUILD, [Workload("orthogonalize", count, n, m)], "gram_ns", "library")
    products = [line for line in run.lines if line.get("kind") == "library"]
    flops = sum(2 * p["count"] * p["rows"] * p["cols"] * p["depth"] for p in products)
    # Triangles of whole blocks cost a quarter more than the formula's halves.
    assert 1 < flops / (count * n * n * (6 * m + 15 * n)) < 1.25


@pytest.mark.parametrize("method", ["gram_ns", "gram_rational"])
def test_cublas_gets_whole_16_bytes_of_an_odd_shape(method):
    (run,) = report.counted(BUILD, [Workload("step", 8, 1001, 2000)], method, "library")
    products = [line for line in run.lines if line.get("kind") == "library"]
    assert products and all(product["aligned"] for product in products)


def test_the_instruction_counts_are_those_of_the_kernels(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    if not shutil.which("nvdisasm"):
        pytest.skip("nvdisasm is not installed")
    stored = json.loads((ROOT / "tests/gpu/prediction/instructions.json").read_text())
    counted = sass.count_all()
    # Releases of the compiler differ a little.
    assert counted.pop("leaf_row") == pytest.approx(stored["leaf_row"], rel=0.15)
    for kernel, ways in counted.items():
        for way, parts in ways.items():
            assert sum(parts.values()) == pytest.approx(sum(stored[kernel][way].values()), rel=0.15)
