"""Whole jobs: the example script, preemption, and trainers that fail."""

import re
import signal
import sys
import time

import psutil
import pytest

from support import ROOT, mpirun, output_of, run, started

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
