"""Reports each check of the ranks_*.py modules as a test. ONLY_CHECK=NAME narrows the launches."""

import functools
import sys

import pytest
import torch

from ranks import checks_of
from support import ROOT, mpirun, run, torchrun

RUNNER = ROOT / "tests/python/ranks.py"
# torchtitan is last, since its stubs of missing packages stay.
TRAINERS = [
    f"frameworks.in_{name}"
    for name in ("trainer", "accelerate", "lightning", "megatron", "torchtitan")
]
# By launch: the trainers, the service ranks and the modules.
LAUNCHES = {
    "torchrun": (
        4,
        0,
        [
            "ranks_cases",
            "ranks_layouts",
            "ranks_qk_clip",
            "ranks_replicas",
            "ranks_signals",
            "ranks_state",
        ],
    ),
    "frameworks": (2, 0, ["ranks_entries", "ranks_frameworks", "ranks_models", "ranks_qk_stages"]),
    "mpirun": (2, 2, ["ranks_service", "ranks_qk_service"]),
    "trainers": (2, 0, [*TRAINERS[:-1], "frameworks.pretrained", TRAINERS[-1]]),
    "served-trainers": (2, 1, TRAINERS),
}
CHECKS = [
    (launch, name)
    for launch, (_, _, modules) in LAUNCHES.items()
    for module in modules
    for name in checks_of(module)
]


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    @functools.cache
    def launched(launch, device):
        trainers, services, modules = LAUNCHES[launch]
        if device == "cuda" and TRAINERS[0] in modules:
            pytest.skip("these checks set their frameworks up for the CPU")
        if device == "cuda" and torch.cuda.device_count() < trainers + services:
            pytest.skip(f"needs {trainers + services} GPUs")
        directory = tmp_path_factory.mktemp(launch)
        arguments = [RUNNER, directory, device, *modules]
        command = (
            mpirun(trainers, services, *arguments) if services else torchrun(trainers, *arguments)
        )
        status, output = run(command)
        passed = [file.read_text().split() for file in directory.glob("passed.*")]
        return (
            status,
            output,
            [n for n in passed[0] if all(n in p for p in passed)] if passed else [],
            directory,
        )

    return launched


@pytest.mark.parametrize(("launch", "name"), CHECKS, ids=map("-".join, CHECKS))
def test_check(outcome, device, launch, name):
    _, output, passed, directory = outcome(launch, device)
    if (skipped := directory / f"skipped.{name}").exists():
        pytest.skip(skipped.read_text())
    if name not in passed:
        print(output, file=sys.stderr)
        pytest.fail(f"the launch ended after {passed[-1:]}", pytrace=False)


@pytest.mark.parametrize("launch", LAUNCHES)
def test_the_launch_ends_cleanly(outcome, device, launch):
    status, output, *_ = outcome(launch, device)
    assert status == 0, output
