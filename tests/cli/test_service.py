"""A service on each node's spare cores, and one that is slow. test_two_hosts.py has two nodes."""

import os
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two processors")

TRAINER = "train-moe --steps 3 --print-every 1 --early --delay --delay-after 0"
BESIDE = "launch/hostfile <(echo localhost) --cpu-service"

# Shows the binding of both ranks, once the service has joined the trainer.
BINDING = """
import os, psutil, muonshard
ranks = muonshard.init()
(service,) = [p for p in psutil.Process().parent().children() if p.name() == "muonshard"]
cores = [len(os.sched_getaffinity(p)) for p in (0, service.pid)]
shared = os.sched_getaffinity(0) & os.sched_getaffinity(service.pid)
print(ranks.trainers, ranks.services, min(cores) > 0, len(shared))
"""

REBALANCE = """
import torch, muonshard
muonshard.init()
weights = [torch.nn.Parameter(torch.zeros(36, 128, 256)) for _ in range(2)]
optimizers = [muonshard.Muon([weight], delay=True, delay_after=0) for weight in weights]

def train(steps):
    for _ in range(steps):
        weights[0].grad = weights[1].grad = torch.randn(36, 128, 256)
        for optimizer in optimizers:
            optimizer.step()

for _ in range(10):  # on a busy machine, a try may be too noisy
    train(4)
    if (balance := optimizers[0].rebalance()).moved and 1 in balance.slow:
        break
train(2)
owned = [[stats["owned_matrices"] for stats in each.gather_stats()] for each in optimizers]
print(balance.slow, balance.speeds[0], owned[0][1] < owned[1][1], torch.equal(*weights))
"""


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def test_the_service_and_the_trainer_share_no_core(shell):
    Path("binding.py").write_text(BINDING)
    assert shell.output(f"{BESIDE} python binding.py") == "1 1 True 0\n"


@pytest.mark.parametrize("options", ["--exclusive --gpus-per-node 1", "--gpus-per-task 1 -c 4"])
def test_slurm_adds_a_service_to_the_tasks_and_the_result_stays(slurm, shell, options):
    trainer = f"sh -c 'echo GPU $CUDA_VISIBLE_DEVICES.; exec {TRAINER}'"
    job = slurm.submit(f"--ntasks-per-node 1 {options} launch/slurm --cpu-service {trainer}")
    assert job.outcome() == "COMPLETED", job.printed()
    assert re.search("GPU 0[.,]", job.printed()), job.printed()
    assert re.search(r"1 +service +[1-9]", job.printed())
    assert losses(job.printed()) == losses(shell.output(TRAINER)) != []


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("muonshard serve --beside train-moe", "mpirun or srun"),
        ("muonshard serve --trainer-cores 2", "needs --beside"),
        (f"{BESIDE} --serve-option --trainer-cores=1024 train-moe", "leaves none for a service"),
        (f"{BESIDE} ./missing", "cannot run ./missing"),
        (f"OMP_PROC_BIND=true {BESIDE} train-moe", "unset OMP_PROC_BIND"),
        (f"GOMP_CPU_AFFINITY=0 {BESIDE} train-moe", "GOMP_CPU_AFFINITY"),
        (f"{BESIDE} --services 1 train-moe", "either"),
    ],
)
def test_a_mistake_is_named(shell, command, cause):
    assert cause in shell.error(command)


@pytest.mark.parametrize("setting", ["OMP_PROC_BIND=false", "MUONSHARD_SERVICES=0"])
def test_an_inherited_setting_is_no_obstacle(shell, setting):
    trainer = f"sh -c 'echo $MUONSHARD_SERVICES service; exec {TRAINER}'"
    printed = shell.output(f"{setting} launch/local-mpirun -n 2 muonshard serve --beside {trainer}")
    assert printed.startswith("1 service\n")


def test_a_gpu_trainer_needs_no_setting_for_a_service_on_the_cpu(shell, monkeypatch):
    if not Path("build/emulated/bin/train-moe").exists():
        pytest.skip("this build has no CUDA emulator")
    monkeypatch.setenv("MUONSHARD_STARTUP_TEST", "0")
    on_gpu = shell.output(f"{BESIDE} build/emulated/bin/{TRAINER} --device cuda")
    assert losses(on_gpu) == pytest.approx(losses(shell.output(TRAINER)), rel=1e-4)
    assert len(losses(on_gpu)) == 4


def test_a_service_rank_that_is_slower_than_it_says_is_named_and_relieved(shell):
    Path("rebalance.py").write_text(REBALANCE)
    result = shell.run(
        "launch/local-mpirun -n 1 python rebalance.py "
        ": -n 1 muonshard serve : -n 1 muonshard serve --speed 0.2"
    )
    assert result.stdout == "[1] None True True\n", result.stderr
    assert "slow rank 1: rank 1, a service rank, computes at" in result.stderr
