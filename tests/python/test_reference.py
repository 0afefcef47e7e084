"""docs/reference is current and complete, and the docstrings' examples print what they show."""

import inspect
import os
import re
import runpy
import subprocess
import sys

import pytest

import muonshard
from support import ROOT

PYTHON, C = (ROOT / "docs/reference" / name for name in ("python.md", "c.md"))

# In a process of its own, since examples set signal handlers and make a process group.
RUN_EXAMPLES = """
import doctest, pathlib, re, sys, torch, muonshard
results = []
for example in re.findall(r"```pycon\\n(.*?)```", pathlib.Path(sys.argv[1]).read_text(), re.S):
    names = {"torch": torch, "muonshard": muonshard}
    test = doctest.DocTestParser().get_doctest(example, names, "an example", None, 0)
    results.append(doctest.DocTestRunner().run(test))
sys.exit(not results or any(result.failed for result in results))
"""


def public_names():
    for name in muonshard.__all__:
        value = getattr(muonshard, name)
        yield name, value
        ours = (kind for kind in getattr(value, "__mro__", ()) if "muonshard" in kind.__module__)
        for member in {member for kind in ours for member in vars(kind) if member[0] != "_"}:
            if callable(found := getattr(value, member)) or isinstance(found, property):
                yield f"{name}.{member}", found


def test_the_pages_are_current():
    for path, text in runpy.run_path(str(ROOT / "launch/reference.py"))["pages"]().items():
        assert path.read_text() == text, "run launch/reference"


@pytest.mark.parametrize("name", sorted(dict(public_names())))
def test_a_python_name_is_described_with_all_its_arguments(name):
    value = dict(public_names())[name]
    section = re.search(rf"^#+ `{name}`\n(.*?)(?=^#|\Z)", PYTHON.read_text(), re.S | re.M)
    assert section and value.__doc__, "give it a docstring, and a topic in launch/reference.py"
    if "```py\n" in section[1]:
        described = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|.*?\|", section[1], re.M)))
        arguments = inspect.signature(value).parameters.values()
        named = {each.name for each in arguments if each.kind != each.VAR_KEYWORD} - {"self"}
        assert named <= set(described)


def test_every_c_name_is_declared():
    def names(text):
        return set(re.findall(r"\b(?:muon|MUON)_\w+", re.sub(r"/\*.*?\*/", "", text, flags=re.S)))

    headers = "".join(path.read_text() for path in (ROOT / "include/muonshard").glob("*.h"))
    shown = "".join(re.findall(r"```c\n(.*?)```", C.read_text(), re.S))
    assert names(headers) - names(shown) == {"MUON_API"}


def test_the_examples_print_what_they_show(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.path.dirname(muonshard.__path__[0])}
    command = [sys.executable, "-c", RUN_EXAMPLES, PYTHON]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=300)
