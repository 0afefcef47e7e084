"""Every example of the manual has a test, and the quick commands run here."""

import os
import re
from collections import Counter
from pathlib import Path

import manual
import pytest
import walkthroughs

from pages import PAGES, ROOT, examples

checkout = manual.checkout


def test_every_block_of_code_has_a_test_that_reads_its_page():
    counts = Counter((page, each.language) for page in PAGES for each in examples(page))
    code = {key for key in counts if key[1] not in {"text", "sh", "inline"}}
    untested = code - {*manual.READERS, *manual.DECLARATIONS}
    assert not untested, "run these in a test, and list it in READERS of tests/cli/manual.py"
    for (page, language), reader in manual.READERS.items():
        count = counts[page, language]
        test, expected = reader if isinstance(reader, tuple) else (reader, count)
        assert 0 < count == expected, f"{page} has {count} {language} blocks; see tests/{test}"
        name = rf'{Path(page).name}|run_page\("{Path(page).stem}"'
        assert re.search(name, (ROOT / "tests" / test).read_text()), f"{test} does not read {page}"


def test_every_command_has_a_rule():
    for example in manual.shell_examples():
        for command in example.commands():
            rule = manual.rule_of(example, command)
            assert rule, f"{example}: add `{command}` to RULES of tests/cli/manual.py"
            if rule.by:
                start = re.search(rule.pattern, command)[0]
                assert start in (ROOT / "tests" / rule.by).read_text(), f"{example}: {rule.by}"


def test_the_walk_throughs_fit_the_source(tmp_path):
    """test_slow_docs.py builds the result."""
    checkout = manual.copy_checkout(tmp_path)
    walkthroughs.follow(checkout)
    for path in (checkout / walkthroughs.PYTHON).rglob("*.py"):
        compile(path.read_text(), path, "exec")


@pytest.mark.parametrize("example", manual.chosen(quick=True))
def test_a_command_runs(example, checkout, module_shell):
    manual.run_example(example, checkout, module_shell)


@pytest.mark.parametrize("page", ["planner.md", "service.md", "clusters.md"])
def test_the_commands_of_a_page_run_and_print_what_it_shows(shell, page, request, monkeypatch):
    path = ROOT / "docs" / page
    text = path.read_text()
    blocks = re.findall(r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", text, re.DOTALL)
    assert blocks
    Path("train.py").write_text(manual.train_py(page))
    if "sbatch" in text:
        shell = request.getfixturevalue("slurm")
        monkeypatch.setenv("SBATCH_WAIT", "1")  # sbatch then exits with the job's status
    for commands, shown in blocks:
        printed = shell.output(commands)
        if shown and os.environ.get("UPDATE_DOCS"):
            path.write_text(path.read_text().replace(shown, printed))
        elif shown:
            assert printed == shown, "if costs changed: UPDATE_DOCS=1 tests/cli/run build docs"
