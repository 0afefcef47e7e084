"""The manual's commands that take long or build the project, for `launch/test manual`."""

import manual
import pytest
import walkthroughs

from conftest import BUILD
from pages import blocks

checkout = manual.checkout

CONFIGURE = "cmake --preset test -DMUONSHARD_CUDA=OFF"

# With no momentum and a scale of 2, the step is W = (1 - lr decay 2^power) W - 2 lr O.
USE_BOTH = """
import torch, muonshard
weight = torch.nn.Parameter(torch.ones(8, 2))
weight.grad = torch.eye(8, 2) * torch.tensor([3, 4])
options = {"lr": 0.1, "weight_decay": 0.5, "momentum": 0, "method": "cubic"}
muonshard.Muon([weight], decay_power=2, **options).step()
torch.testing.assert_close(weight.detach(), 0.8 - 0.2 * torch.eye(8, 2), atol=1e-4, rtol=0)
try:
    muonshard.Muon([weight], decay_power=3).step()
except muonshard.ArgumentError as error:
    print("refused:", error)
"""


@pytest.fixture(scope="module")
def unbuilt(tmp_path_factory, module_shell):
    checkout = manual.copy_checkout(tmp_path_factory.mktemp("unbuilt"))
    manual.run_in(checkout, module_shell, CONFIGURE)
    return checkout


@pytest.mark.parametrize("example", manual.chosen(quick=False))
def test_a_command_runs(example, module_shell, request):
    builds = any(rule.builds for _, rule in manual.steps_of(example))
    checkout = request.getfixturevalue("unbuilt" if builds else "checkout")
    manual.run_example(example, checkout, module_shell)


def test_cmake_finds_the_installed_library(module_shell, tmp_path):
    (tmp_path / "trainer.c").write_text(blocks("docs/c-api.md", "c")[0])
    start = """cmake_minimum_required(VERSION 3.22)
        project(trainer C)
        add_executable(trainer trainer.c)
        """
    (tmp_path / "CMakeLists.txt").write_text(start + "".join(blocks("docs/install.md", "cmake")))
    script = f"""cmake --install {BUILD} --prefix prefix
        cmake -B build -G Ninja -DCMAKE_PREFIX_PATH=$PWD/prefix; ninja -C build; build/trainer"""
    assert "distance 8" in manual.run_in(tmp_path, module_shell, script)


def test_the_walk_throughs_add_a_rule_and_a_method(module_shell, tmp_path):
    checkout = manual.copy_checkout(tmp_path)
    walkthroughs.follow(checkout)
    page = blocks(walkthroughs.PAGE, "sh")
    checks = [block for block in page if block.startswith("ninja -C build && build/bin/test-")]
    (checkout / "both.py").write_text(USE_BOTH)
    script = [CONFIGURE, *(check.strip() + " || exit" for check in checks)]
    script += ["python both.py", "pytest -q tests/python/test_abi.py"]
    script += ["build/bin/train-moe --steps 2 --method cubic"]
    output = manual.run_in(checkout, module_shell, "\n".join(script))
    assert "decay_power is 3" in output
