import os
import re
import signal
from pathlib import Path

import pytest

SBATCH = "sbatch --nodes 1 --ntasks-per-node 3 launch/slurm --services 1"
TRAINER = "train-moe --print-every 1 --checkpoint saved"


def calls():
    return Path("slurm/calls").read_text()


def start_training(shell):
    job = shell.start(f"{SBATCH} {TRAINER} --steps 1000000")
    shell.wait_for(lambda: "step 1 loss" in job.log.read_text(), job)
    return job


def test_a_warned_job_saves_requeues_and_resumes(shell):
    job = start_training(shell)
    job.send_signal(signal.SIGUSR1)
    assert job.wait(60) == 0, job.log.read_text()
    assert calls().count("scontrol requeue 42") == 1
    steps = int(re.search(r"saved after (\d+) steps", job.log.read_text())[1])

    output = shell.output(f"{SBATCH} {TRAINER} --steps {steps + 1}")
    assert f"resumed after {steps} steps" in output and "validation loss" in output
    assert calls().count("scontrol") == 1


def test_a_terminated_job_saves_and_leaves_requeueing_to_slurm(shell):
    job = start_training(shell)
    job.send_signal(signal.SIGTERM)
    shell.output("scancel --signal=TERM 42")
    shell.wait_for(lambda: "waiting for Slurm" in job.log.read_text(), job)
    os.killpg(job.pid, signal.SIGTERM)
    assert job.wait(60) != 0
    assert "saved after" in job.log.read_text() and "scontrol" not in calls()


def test_a_trainer_that_dies_of_the_warning_is_not_requeued(shell):
    job = shell.start("sbatch --ntasks-per-node 1 launch/slurm sh -c 'echo up; exec sleep 100'")
    shell.wait_for(lambda: "up" in job.log.read_text(), job)
    job.send_signal(signal.SIGUSR1)
    assert job.wait(60) != 0
    assert "scontrol" not in calls()


def test_slurm_tasks_keep_their_arguments_and_gpu_masks(shell, monkeypatch):
    Path("show").write_text('#!/bin/bash\necho "$CUDA_VISIBLE_DEVICES$(printf "<%s>" "$@")"\n')
    Path("show").chmod(0o755)
    monkeypatch.setenv("MUONSHARD", "./show")
    output = shell.output(f"{SBATCH} --serve-option --cpu ./show 'a b' '$HOME;%t' ''")
    assert sorted(output.splitlines()) == [
        "GPU-0<a b><$HOME;%t><>",
        "GPU-1<a b><$HOME;%t><>",
        "GPU-2<serve><--cpu>",
    ]


def test_a_hostfile_may_be_saved_on_windows(shell):
    Path("hosts").write_bytes(b"\xef\xbb\xbf# rack 1\r\nlocalhost  slots=2 # two\r\n\r\nlocalhost")
    run = shell.json("launch/hostfile hosts --services 1 muonshard bench --shape 8x8 --json")
    assert [rank["service"] for rank in run["ranks"]] == [False, False, True]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("launch/slurm train-moe", "sbatch"),
        ("sbatch --ntasks-per-node 2 launch/slurm --services 2 train-moe", "2 tasks"),
        ("launch/hostfile <(echo localhost) --services 1 train-moe", "1 slots"),
        ("launch/hostfile <(echo; echo localhost slots=two) train-moe", "line 2"),
        ("launch/hostfile /dev/null train-moe", "names no host"),
    ],
)
def test_a_mistake_is_named(shell, command, cause):
    assert cause in shell.error(command)
