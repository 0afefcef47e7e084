"""A wheel brings the package, the library and the program, and works outside the checkout."""

import json
import sys
from importlib.metadata import Distribution

import torch
from packaging.requirements import Requirement

import muonshard
from support import ROOT, output_of

PROBE = """
import torch, muonshard
weight = torch.nn.Parameter(torch.zeros(4, 4))
weight.grad = torch.eye(4)
muonshard.Muon([weight]).step()
assert weight[0, 0] < 0
print(muonshard.__file__, open("/proc/self/maps").read())
"""


def test_a_wheel_works_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    # The main build has compiled the CUDA modules, and has the optimizations.
    settings = ["-Ccmake.define.MUONSHARD_CUDA=OFF", "-Ccmake.define.CMAKE_C_FLAGS_RELEASE=-O0"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    output_of([*pip, "wheel", *offline, *settings, "--wheel-dir", tmp_path, ROOT])
    (wheel,) = tmp_path.glob("muonshard-*-py3-none-*.whl")
    site = tmp_path / "site"
    output_of([*pip, "install", *offline, "--target", site, wheel])

    outside = {"cwd": tmp_path, "PYTHONPATH": str(site)}
    loaded = output_of([sys.executable, "-c", PROBE], **outside)
    assert f"{site}/muonshard/__init__.py" in loaded
    assert f"{site}/muonshard/lib/libmuonshard.so" in loaded
    info = json.loads(output_of([site / "bin/muonshard", "info", "--json"], **outside))
    assert info["version"] == muonshard.__version__
    assert f"MUONSHARD_PYTORCH={torch.__version__}" in info["environment"]
    assert "without its cuda module: MUONSHARD_CUDA was off. Install" in info["cuda"]["unavailable"]
    (tmp_path / "config.json").write_text('{"model_type": "qwen2_moe", "num_hidden_layers": 1}')
    plan = [site / "bin/muonshard", "plan", "config.json", "--ranks", 2]
    assert "qwen2_moe: 1 layers, 187 matrices" in output_of(plan, **outside)
    assert (site / "muonshard/lib/muonshard/mpi.so").is_file()

    (metadata,) = site.glob("muonshard-*.dist-info")
    bound = Requirement(Distribution.at(metadata).requires[0]).specifier
    versions = ["2.8.0", "2.8.1a0+nv25.8", "2.9.0a0+145a3a7.nv25.10", "2.9.0", "2.10.0a0+b558c98"]
    # pip takes a pre-release that is installed, and fetches one only if the bound names one.
    assert list(bound.filter(versions, prereleases=True)) == versions[2:]
    assert not bound.prereleases
