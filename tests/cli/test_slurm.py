"""Starting jobs on a real Slurm. test_preemption.py interrupts them."""

from pathlib import Path

import pytest

# Rank 0 has no gradient of its own, so its weight moves only if the ranks have met.
REPORT = """
import torch, muonshard
ranks = muonshard.init()
weight = torch.nn.Parameter(torch.zeros(2, 2))
weight.grad = torch.eye(2) * ranks.rank
muonshard.Muon([weight], gradients="partial").step()
print(f"<{ranks.rank} {ranks.local_rank} {ranks.trainers} {weight[0, 0] < 0}>")
"""


def test_tasks_keep_their_arguments_and_gpus(slurm, show):
    show("$CUDA_VISIBLE_DEVICES")
    job = slurm.submit(
        "--ntasks 3 --gpus-per-task 1 launch/slurm --services 1 --serve-option --cpu "
        "./show 'a b' '$HOME;%t' ''"
    )
    assert job.outcome() == "COMPLETED"
    assert sorted(job.printed().splitlines()) == [
        "0<a b><$HOME;%t><>",
        "1<a b><$HOME;%t><>",
        "2<serve><--cpu>",
    ]


def start_unprepared(slurm, options=""):
    """A job whose trainer has no handlers, as any has while it starts."""
    job = slurm.submit(f"--ntasks 1 {options} launch/slurm sh -c 'echo up; exec sleep 1000'")
    job.wait_for(lambda: "up" in job.printed())
    return job


def test_a_trainer_that_dies_of_the_warning_is_not_requeued(slurm):
    job = start_unprepared(slurm)
    slurm.output(f"scancel --batch --signal=USR1 {job.id}")
    assert (job.outcome(), job.field("Restarts")) == ("FAILED", "0")
    assert "a task died of SIGUSR1" in job.printed()


def test_a_trainer_that_fails_to_start_ends_its_service_and_keeps_its_status(slurm):
    job = slurm.submit("--ntasks 2 launch/slurm --services=1 sh -c 'sleep 1; exit 7'")
    assert (job.outcome(), job.field("ExitCode")) == ("FAILED", "7:0"), job.printed()


def test_a_job_that_is_preempted_while_it_starts_is_requeued(slurm, monkeypatch):
    monkeypatch.setenv("SLURM_TIME_FORMAT", "%A")
    job = start_unprepared(slurm, "--partition grace")
    slurm.preempt()
    assert job.state_after("RUNNING", "COMPLETING") == "PENDING", job.printed()


def test_a_warning_for_one_task_of_an_array_leaves_the_others_running(slurm):
    trainer = "bash -c 'trap \"exit 0\" USR1; touch up$SLURM_ARRAY_TASK_ID; sleep 1000 & wait'"
    job = slurm.submit(f"--ntasks 1 --array 1-2 launch/slurm {trainer}")
    job.wait_for(lambda: Path("up1").exists() and Path("up2").exists())
    slurm.output(f"scancel --batch --signal=USR1 {job.id}_2")
    job.wait_for(lambda: "2 PENDING" in slurm.output("squeue --array --format '%K %T'"))
    assert "1 RUNNING" in slurm.output("squeue --array --format '%K %T'")


def test_too_many_services_are_refused(slurm):
    job = slurm.submit("--ntasks 2 launch/slurm --services 2 train-moe")
    assert job.outcome() == "FAILED" and "2 tasks" in job.printed()


@pytest.mark.parametrize("mpi", ["none", "pmi2"])
def test_tasks_that_mpi_cannot_join_do_not_train_alone(slurm, mpi):
    result = slurm.run(f"srun --mpi={mpi} --ntasks 2 train-moe --steps 1")
    assert result.returncode != 0 and "loss" not in result.stdout
    # Open MPI 4 refuses PMI-2 itself. Open MPI 5 starts, and leaves it to us.
    assert "--mpi=pmix" in result.stderr or "PMI support" in result.stderr


@pytest.mark.parametrize(
    ("mpi", "variables"),
    [("none", "RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS"), ("pmi2", "")],
)
def test_python_tasks_without_mpi_meet_at_the_master_address(slurm, mpi, variables):
    Path("report.py").write_text(REPORT)
    task = f"MASTER_ADDR=node MASTER_PORT=29500 {variables} python report.py"
    output = slurm.output(f"srun --mpi={mpi} --ntasks 2 sh -c '{task}'")
    assert sorted(output.splitlines()) == ["<0 0 2 True>", "<1 1 2 True>"]
