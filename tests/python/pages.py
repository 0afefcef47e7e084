"""Reads the examples out of the manual, for the tests that run them."""

import os
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))]

FENCED = re.compile(r"(?ms)^ *```(\w*)[^\n]*\n(.*?)^ *```$")
# Inline code that starts with one of these, and goes on, is a command.
PROGRAMS = """accelerate apt apt-get bash cc cmake conda ctest docker export gcc git make micromamba
module mpirun muonshard ninja pip pytest python python3 ruff sbatch scancel source srun sudo
torchrun train-moe""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Example:
    page: str
    line: int
    language: str  # a fenced block's, or "inline"
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    def commands(self):
        """The shell commands, each with its continued lines or its here-document."""
        if self.language == "inline":
            return [re.sub(r" \[.*\]", "", self.text)]  # without a synopsis's optional parts
        found = re.finditer(r"(?m)^.*<<'?(\w+)'?\n(?s:.*?)^\1$|^.+", self.text.replace("\\\n", ""))
        bare = (each[0] if each[1] else re.sub(r"(^|\s+)#.*", "", each[0]) for each in found)
        return list(filter(None, bare))


def is_command(code):
    program, *arguments = re.sub(r"^(\w+=\S+ +)+", "", code).split()
    if program in PROGRAMS:
        return bool(arguments)
    if re.match(r"\./|build/(\w+/)?bin/.|tests/bench/\w+\.py", program):
        return True
    return (ROOT / program).is_file() and os.access(ROOT / program, os.X_OK)


def prose_of(text):
    """The fenced blocks become empty lines."""
    return FENCED.sub(lambda block: "\n" * block[0].count("\n"), text)


def examples(page):
    """Every fenced block and inline command."""
    text = (ROOT / page).read_text()
    for block in FENCED.finditer(text):
        line = text.count("\n", 0, block.start()) + 1
        yield Example(page, line, block[1], textwrap.dedent(block[2]))
    prose = prose_of(text)
    for span in re.finditer(r"`([^`]+)`", prose):
        if (code := " ".join(span[1].split())) and is_command(code):
            yield Example(page, prose.count("\n", 0, span.start()) + 1, "inline", code)


def blocks(page, language):
    found = [example.text for example in examples(page) if example.language == language]
    assert found, f"{page} has no {language} block"
    return found
