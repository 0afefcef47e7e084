"""Each test runs in an empty folder that has build/, launch/ and tests/, as the checkout does."""

import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("MUONSHARD_BUILD", ROOT / "build"))
PATIENCE = 120


class Shell:
    def __init__(self):
        self.jobs = []

    def start(self, command):
        """Runs in the background, with all output in job.log."""
        log = Path(f"job{len(self.jobs)}.log")
        with log.open("w") as file:
            job = subprocess.Popen(
                ["bash", "-c", f"exec {command}"], stdout=file, stderr=file, start_new_session=True
            )
        job.log = log
        self.jobs.append(job)
        return job

    def run(self, command):
        return subprocess.run(
            ["timeout", str(PATIENCE), "bash", "-ec", command],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )

    def output(self, command):
        result = self.run(command)
        assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
        return result.stdout

    def json(self, command):
        return json.loads(self.output(command))

    def error(self, command):
        result = self.run(command)
        assert result.returncode not in (0, 124), f"{command}\n{result.stdout}"
        return result.stderr

    def wait_for(self, condition, job=None):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            running = job is None or job.poll() is None
            assert running and time.monotonic() < deadline, job and job.log.read_text()
            time.sleep(0.02)


@pytest.fixture
def shell(tmp_path, monkeypatch):
    for name, target in {
        "build": BUILD,
        "launch": ROOT / "launch",
        "tests": ROOT / "tests",
    }.items():
        (tmp_path / name).symlink_to(target)
    (tmp_path / "slurm").mkdir()
    monkeypatch.chdir(tmp_path)
    settings = {
        "PATH": f"{BUILD / 'bin'}:{ROOT / 'tests/cli/slurm'}:{os.environ['PATH']}",
        "MUONSHARD": str(BUILD / "bin/muonshard"),
        "MOCK_SLURM": str(tmp_path / "slurm"),
        "OMP_NUM_THREADS": "1",
        # What launch/local-mpirun passes, for commands that call mpirun as a user would.
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,vader",
        "OMPI_MCA_oob_tcp_if_include": "lo",
        "PMIX_MCA_pmdl": "^ompi",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    runner = Shell()
    yield runner
    for job in runner.jobs:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGTERM)
        job.wait(PATIENCE)
