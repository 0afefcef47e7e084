import os
import re
from pathlib import Path

import pytest

DOCS = Path(__file__).resolve().parents[2] / "docs"


@pytest.mark.parametrize("page", ["planner.md", "service.md", "clusters.md"])
def test_the_commands_of_a_page_run_and_print_what_it_shows(shell, page, request, monkeypatch):
    text = (DOCS / page).read_text()
    blocks = re.findall(r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", text, re.DOTALL)
    assert blocks
    if "sbatch" in text:
        shell = request.getfixturevalue("slurm")
        monkeypatch.setenv("SBATCH_WAIT", "1")  # sbatch then exits with the job's status
    for commands, shown in blocks:
        printed = shell.output(commands)
        if shown and os.environ.get("UPDATE_DOCS"):
            (DOCS / page).write_text((DOCS / page).read_text().replace(shown, printed))
        elif shown:
            assert printed == shown, "if costs changed: UPDATE_DOCS=1 tests/cli/run build docs"
