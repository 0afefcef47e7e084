"""What the tests share: small inputs, references and launchers."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn
from torch.distributed.tensor import DTensor

import muonshard

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = ROOT / "build/bin/muonshard"
JORDAN = (3.4445, -4.7750, 2.0315)
METHODS = ("gram_ns", "gram_rational", "streaming_power", "newton_schulz")
LAUNCH_SECONDS = 600


def diag(*values):
    return torch.diag(torch.tensor(values, dtype=torch.float32))


def gradient_a():
    return diag(3, 4)


def update_u():
    """What five steps of PyTorch's coefficients make of gradient_a()."""
    return diag(0.7229, 1.1192)


def zeros(*shape, dtype=torch.float32):
    return nn.Parameter(torch.zeros(shape, dtype=dtype))


def noise(seed, *shape):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, device="cpu").to(torch.get_default_device())


def bare(params, **options):
    """An optimizer whose step is W -= orthogonalized gradient."""
    plain = {"lr": 1, "weight_decay": 0, "momentum": 0, "ns_coefficients": JORDAN}
    return muonshard.Muon(params, **plain | options)


def step(optimizer, *gradients):
    """Steps on copies of the gradients, one for each parameter in order."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for param, gradient in zip(params, gradients, strict=True):
        param.grad = None if gradient is None else gradient.to(param.dtype).clone()
    optimizer.step()


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def near(actual, expected, tolerance=0.01):
    torch.testing.assert_close(
        whole(actual).double().cpu(), whole(expected).double().cpu(), atol=tolerance, rtol=0
    )


def same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, check_device=False)


def newton_schulz(x):
    """Five steps of PyTorch's coefficients, in float64."""
    left, sigma, right = torch.linalg.svd(x.double() / x.double().norm(), full_matrices=False)
    for _ in range(5):
        sigma = JORDAN[0] * sigma + JORDAN[1] * sigma**3 + JORDAN[2] * sigma**5
    return left * sigma @ right


def torchrun(ranks, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    return [*launcher, *rendezvous, f"--nproc-per-node={ranks}", *arguments]


def mpirun(trainers, services, *arguments):
    command = [ROOT / "launch/local-mpirun", "-n", trainers, sys.executable, *arguments]
    return command + ([":", "-n", services, PROGRAM, "serve"] if services else [])


@contextlib.contextmanager
def started(command, cwd=ROOT, **variables):
    paths = [ROOT / "src/python", ROOT / "tests/python", ROOT / "launch/examples"]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "MUONSHARD_TIMEOUT_MS": "300000",
    }
    with subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        env=environment | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)


def run(command, seconds=LAUNCH_SECONDS, **options):
    """The exit status, and all that was printed."""
    with started(command, **options) as process:
        output = process.communicate(timeout=seconds)[0]
    return process.returncode, output


def output_of(command, **options):
    status, output = run(command, **options)
    assert status == 0, output
    return output
