"""launch/hostfile on one host, and the mistakes that need no Slurm."""

from pathlib import Path

import pytest

ALONE = "tasks were launched, but MPI started this one alone"


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_hostfile_may_have_any_line_ends(shell, end):
    lines = ["# rack 1", "localhost  slots=2 # two", "", "localhost"]
    Path("hosts").write_bytes(end.join(lines).encode("utf-8-sig"))
    run = shell.json("launch/hostfile hosts --services 1 muonshard bench --shape 8x8 --json")
    assert [rank["service"] for rank in run["ranks"]] == [False, False, True]


def test_a_hostfile_starts_one_program_and_keeps_its_arguments(shell, show):
    """The mpirun of Debian 13 crashes if it is given two."""
    show("$OMPI_NUM_APP_CTX")
    output = shell.output(
        "launch/hostfile <(echo localhost:2) --services 1 --serve-option --cpu "
        "./show : \"a 'b\" '$HOME;' '' -n"
    )
    assert sorted(output.splitlines()) == ["1<:><a 'b><$HOME;><><-n>", "1<serve><--cpu>"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("env -u SLURM_JOB_ID launch/slurm train-moe", "sbatch"),
        ("launch/hostfile <(echo localhost) --services 1 train-moe", "1 slots"),
        ("launch/hostfile <(echo; echo localhost slots=two) train-moe", "line 2"),
        (r"launch/hostfile <(printf '#\rlocalhost slots=two\r') train-moe", "line 2"),
        ("launch/hostfile <(echo localhost | iconv -t UTF-16) train-moe", "UTF-16"),
        (r"launch/hostfile <(printf 'localhost\302\240slots=2') train-moe", r"\302\240"),
        ("launch/hostfile --services 1 <(echo localhost:2) train-moe", "hostfile comes first"),
        ("launch/hostfile <(echo localhost) --env NO_SUCH train-moe", "not 'NO_SUCH'"),
        (
            "launch/hostfile <(echo localhost:2) --services=1 --serve-option=--start-timeout=1 "
            "sleep 100",
            "the trainers have not joined",
        ),
        ("launch/hostfile <(echo localhost) --cpu-service=0 train-moe", "takes no value"),
        ("launch/slurm --cpu-service=0 train-moe", "takes no value"),
        ("launch/hostfile /dev/null train-moe", "names no host"),
        (
            "launch/hostfile <(echo localhost:2) --services 1 python -c "
            "'import muonshard as m; m.Preemption().requested()'",
            "call muonshard.init() first",
        ),
        # What a task sees under a launcher whose protocol Open MPI does not speak, as MPICH's.
        ("PMI_RANK=0 PMI_SIZE=2 train-moe --steps 1", ALONE),
        # Under the mpirun of Open MPI 4 with the library of 5, and under any launcher of PMIx.
        ("OMPI_COMM_WORLD_SIZE=2 train-moe --steps 1", ALONE),
        ("PMIX_RANK=1 train-moe --steps 1", ALONE),
    ],
)
def test_a_mistake_is_named(shell, command, cause):
    assert cause in shell.error(command)


def test_the_first_rank_does_not_train_alone_under_a_newer_mpirun(shell):
    """These are all that the mpirun of Open MPI 5 says under PMIX_MCA_pmdl=^ompi."""
    if "Open MPI v4" not in shell.output("muonshard info"):
        pytest.skip("needs the library of Open MPI 4")
    assert ALONE in shell.error("PRTE_LAUNCHED=1 PMIX_RANK=0 train-moe --steps 1")


def test_beside_asks_the_launcher_if_the_variables_are_missing(shell):
    hidden = "env -u OMPI_COMM_WORLD_LOCAL_RANK -u OMPI_COMM_WORLD_LOCAL_SIZE PRTE_LAUNCHED=1"
    beside = "muonshard serve --beside muonshard bench --shape 8x8 --json"
    run = shell.json(f"launch/local-mpirun -n 2 {hidden} {beside}")
    assert [rank["service"] for rank in run["ranks"]] == [False, True]
