"""Whole jobs: the example script, preemption, and trainers that fail."""

import os
import re
import signal
import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import muonshard
from support import ROOT, mpirun, output_of, run, started, torchrun

EXAMPLE = ROOT / "launch/examples/train_moe.py"
TEXT = ROOT / "include/muonshard/muonshard.h"
CPU_ONLY = {"CUDA_VISIBLE_DEVICES": ""}


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+) loss (\S+)", output)}


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_example_saves_when_every_rank_is_signalled_and_resumes_alone(tmp_path):
    arguments = [EXAMPLE, TEXT, "--checkpoint", tmp_path]
    command = mpirun(2, 1, *arguments, "--layout", "ep", "--steps", 100000)
    with started(command, **CPU_ONLY) as job:
        output = ""
        for line in job.stdout:
            output += line
            if losses(line):
                break
        ranks = psutil.Process(job.pid).children()
        for rank in ranks:
            rank.send_signal(signal.SIGUSR1)
            rank.send_signal(signal.SIGTERM)
        output += job.communicate(timeout=300)[0]
    assert (job.returncode, len(ranks)) == (0, 3), output
    before = losses(output)
    stopped = max(before)
    after = losses(output_of([sys.executable, *arguments, "--steps", stopped + 20], **CPU_ONLY))
    assert min(after) > stopped
    assert after[stopped + 20] < before[1] - 2


@pytest.mark.cuda
def test_the_example_learns_on_a_gpu():
    curve = losses(output_of([sys.executable, EXAMPLE, TEXT, "--steps", 30, "--layout", "fsdp"]))
    assert curve[30] < curve[1] - 2


def test_a_job_ends_cleanly_when_mpi4py_has_started_mpi():
    script = "from mpi4py import MPI; import muonshard; print(muonshard.init())"
    assert "trainers=1, services=1" in output_of(mpirun(1, 1, "-c", script), **CPU_ONLY)


@pytest.mark.parametrize(
    ("fault", "cause", "deadline_ms"),
    [
        ("raise", "the trainer's own fault", "3600000"),
        ("raise beside mpi4py", "the trainer's own fault", "3600000"),
        ("3", "", "3600000"),
        # This looks like a normal end, so the rank waits for the others. They notice sooner only
        # if PyTorch closes its sockets at exit, which depends on its version.
        ("0", "", "30000"),
    ],
)
def test_a_trainer_that_fails_ends_the_job(fault, cause, deadline_ms):
    command = mpirun(2, 1, ROOT / "tests/python/failing_trainer.py", fault)
    status, output = run(command, seconds=240, MUONSHARD_TIMEOUT_MS=deadline_ms, **CPU_ONLY)
    assert status != 0 and cause in output, output
    pids = list(map(int, re.findall(r"pid (\d+)", output)))
    assert len(pids) == 2, output
    deadline = time.monotonic() + 30
    while any(map(is_alive, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.parametrize(
    ("variables", "refused"),
    [
        ("OMPI_NUM_APP_CTX=2 OMPI_COMM_WORLD_SIZE=2 GROUP_WORLD_SIZE=1", True),
        ("OMPI_NUM_APP_CTX=2 OMPI_COMM_WORLD_SIZE=3 GROUP_WORLD_SIZE=2", True),
        ("OMPI_NUM_APP_CTX=2 GROUP_WORLD_SIZE=1", True),  # launch/local-mpirun on Open MPI 5
        ("MUONSHARD_SERVICES=1 GROUP_WORLD_SIZE=1", True),
        ("OMPI_NUM_APP_CTX=2 OMPI_COMM_WORLD_SIZE=2 GROUP_WORLD_SIZE=2", False),
        ("OMPI_NUM_APP_CTX=1 OMPI_COMM_WORLD_SIZE=2 GROUP_WORLD_SIZE=1", False),
        ("OMPI_NUM_APP_CTX=2 GROUP_WORLD_SIZE=1 MUONSHARD_SERVICES=0", False),
    ],
)
def test_torchrun_is_refused_only_beside_a_service(monkeypatch, variables, refused):
    settings = dict(item.split("=") for item in f"TORCHELASTIC_RUN_ID=a {variables}".split())
    monkeypatch.setattr("os.environ", dict(os.environ) | settings)
    monkeypatch.setattr("muonshard._launch._joined", None)
    if refused:
        with pytest.raises(muonshard.Error, match="torchrun cannot reach service ranks"):
            muonshard.init("gloo")
        with pytest.raises(muonshard.Error, match="torchrun cannot reach service ranks"):
            muonshard.Muon([torch.nn.Parameter(torch.eye(2))]).step()  # a script without init()
    else:
        assert muonshard.init("gloo").trainers == 1
        dist.destroy_process_group()


ONLY_RANK_0 = """
import sys, torch, muonshard, torch.distributed as dist
dist.init_process_group("gloo")
calls = []
for name in ("save_checkpoint", "load_checkpoint"):
    # A lost rank breaks the connections, so each call has its own.
    optimizer = muonshard.Muon([torch.nn.Parameter(torch.eye(4))], process_group=dist.new_group())
    optimizer.step()
    calls.append(getattr(optimizer, name))
for call in calls if dist.get_rank() == 0 else ():
    try:
        call(sys.argv[1])
    except muonshard.Error as error:
        print(error)
"""


def test_a_rank_that_saves_or_loads_alone_is_told_that_all_must(tmp_path):
    (tmp_path / "alone.py").write_text(ONLY_RANK_0)
    output = output_of(torchrun(2, tmp_path / "alone.py", tmp_path / "run"), **CPU_ONLY)
    assert set(re.findall(r"Every rank must call (\w+)_checkpoint", output)) == {"save", "load"}


def test_under_mpirun_the_rank_that_exits_says_so(tmp_path):
    script = (
        "import torch, muonshard; ranks = muonshard.init(); "
        "optimizer = muonshard.Muon([torch.nn.Parameter(torch.eye(4))]); "
        f"ranks.rank or optimizer.save_checkpoint({str(tmp_path)!r})"
    )
    status, output = run(mpirun(2, 1, "-c", script), **CPU_ONLY)
    assert status != 0 and "Every rank must make each save" in output, output
