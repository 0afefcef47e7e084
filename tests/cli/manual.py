"""Says how each example of the manual is run. test_docs.py fails if one is left out.

A new command that starts a program of this project needs no entry: `launch/test manual` runs it as
it stands. Give it a Rule if it needs a file, takes long, or is quick enough for every test run.
"""

import functools
import re
import shlex
import shutil
from dataclasses import dataclass

import pytest

from conftest import BUILD
from pages import PAGES, ROOT, blocks, examples

# What launch/reference copies from the source.
DECLARATIONS = {("docs/reference/c.md", "c"), ("docs/reference/python.md", "py")}

# By page and language: the test that reads those blocks, and their number if it expects one.
READERS = {
    ("README.md", "python"): "python/test_docs.py",
    ("docs/c-api.md", "c"): ("ranks/CMakeLists.txt", 2),  # the second in checkpoint/CMakeLists.txt
    ("docs/checkpoints.md", "python"): "python/test_docs.py",
    ("docs/checkpoints.md", "sh"): "python/test_docs.py",
    ("docs/clusters.md", "python"): "python/test_docs.py",
    ("docs/clusters.md", "sh"): "cli/test_docs.py",
    ("docs/contributing.md", "c"): "cli/walkthroughs.py",
    ("docs/frameworks/accelerate.md", "python"): "python/frameworks/in_accelerate.py",
    ("docs/frameworks/lightning.md", "python"): "python/frameworks/in_lightning.py",
    ("docs/frameworks/megatron.md", "python"): "python/frameworks/in_megatron.py",
    ("docs/frameworks/torchtitan.md", "python"): "python/frameworks/in_torchtitan.py",
    ("docs/frameworks/transformers.md", "python"): "python/frameworks/in_trainer.py",
    ("docs/getting-started.md", "python"): ("python/test_docs.py", 2),
    ("docs/install.md", "cmake"): "cli/test_slow_docs.py",
    ("docs/layouts.md", "python"): "python/test_docs.py",
    ("docs/models.md", "python"): "python/test_models.py",
    ("docs/moving.md", "python"): "python/test_docs.py",
    ("docs/planner.md", "sh"): "cli/test_docs.py",
    ("docs/pytorch.md", "python"): "python/test_docs.py",
    ("docs/qk-clip.md", "c"): "python/test_docs.py",
    ("docs/qk-clip.md", "python"): "python/test_qk_clip.py",
    ("docs/recipes.md", "python"): "python/test_recipes.py",
    ("docs/reference/python.md", "pycon"): "python/test_reference.py",
    ("docs/service.md", "python"): "python/test_docs.py",
    ("docs/service.md", "sh"): "cli/test_docs.py",
    ("docs/state.md", "python"): "python/test_docs.py",
}


@dataclass(frozen=True)
class Rule:
    """How to run the commands that start with `pattern`, after their variables."""

    pattern: str
    run: str = "{}"  # a script, with {} for the command
    swap: tuple[str, str] = ("", "")  # fills in a placeholder, or makes the job smaller
    inline: bool = False  # the rule is only for commands in a sentence
    quick: bool = False  # every test run takes it, and not only `launch/test manual`
    builds: bool = False  # it runs in a checkout with a build of its own
    needs: str = ""  # a program without which it is skipped
    skip: str = ""  # why it is never run
    # A benchmark's last words. If it gets that far it may miss its targets, and exit with 1.
    ends: str = ""
    by: str = ""  # it is left to this file of tests/, which has the same command
    fragment: bool = False  # it is only the start of a command, or a message

    def script(self, command):
        # `set -e` would overlook a failure on the left of &&.
        script = self.run.replace("{}", command.replace(*self.swap).replace(" && ", "; "))
        if not self.ends:
            return script
        return f"{script} >log || (($? == 1)); cat log; grep -qE {shlex.quote(self.ends)} log"


EMULATED = BUILD / "emulated"
EMULATOR = str(EMULATED / "bin/muonshard")
ON_EMULATOR = f"OUT=. {{}} --build {EMULATED} --shrink 48"
ON_GPU = "(unset CUDA_VISIBLE_DEVICES; {})"
INSTALLED = (
    "rm -rf site; {} -q --no-deps --no-build-isolation --target site; "
    "PYTHONPATH=site python -c 'import muonshard, torch; muonshard.orthogonalize(torch.eye(4))'"
)
LOCAL = "$PWD/.local"

# The first rule that fits is taken.
RULES = [
    Rule("muonshard was built|srun started", fragment=True),
    Rule(r"(pip install|srun --mpi=pmix|sbatch --signal=\S+)$", inline=True, fragment=True),
    # A program, a subcommand or an option that a sentence only names must be in the help.
    Rule("launch/(reference|sweep)$", "{} --help", inline=True),
    Rule(r"(launch/[\w-]+|tests/launch/installs)$", "{} --help", inline=True, quick=True),
    Rule("(build/bin/)?muonshard( plan| bench| serve)?$", "{} --help", inline=True, quick=True),
    Rule(r"muonshard \w+ --[\w-]+$", swap=(" --", " --help | grep -e --"), inline=True, quick=True),
    # The program and the examples.
    Rule("(build/bin/)?muonshard (info|plan)|launch/lint layers|export ", quick=True),
    Rule("muonshard checkpoint", "checkpoint-manual; {}", ("DIR", "run"), quick=True),
    Rule(r".*\./fit", "ln -sf build/bin/test-manual fit; {}", quick=True),
    Rule(".*book.txt", "cp README.md book.txt; {}", ("book.txt", "book.txt --steps 2"), quick=True),
    Rule(".*train_moe.py", "{} | grep 'step 20 loss'"),
    Rule("accelerate launch$", "{} --cpu --num_processes 1 train.py"),
    Rule("scancel --batch --signal=USR1", by="cli/test_slurm.py"),
    # Installing and building.
    Rule(r"launch/wheel|pip install dist/muonshard-\*.whl", by="launch/installs"),
    Rule(r"conda install -c conda-forge|pip install git\+file://", by="launch/installs"),
    Rule("docker ", skip="would use this machine's Docker; tests/launch/installs runs its steps"),
    Rule("MUONSHARD_REQUIRE=cuda", f"export CUDAARCHS=80; {INSTALLED}", needs="nvcc"),
    Rule(r"pip install \.", f"export CMAKE_ARGS=-DMUONSHARD_CUDA=OFF; {INSTALLED}"),
    Rule("cmake --install", swap=("~/.local", LOCAL), builds=True),
    Rule(
        "cc trainer.c",
        f"cmake --install build --prefix {LOCAL}; export PKG_CONFIG_PATH={LOCAL}/lib/pkgconfig; "
        f"{{}}; LD_LIBRARY_PATH={LOCAL}/lib ./a.out",
    ),
    Rule("launch/quickstart", "{} --steps 2", builds=True),
    Rule("source launch/common.sh", quick=True),
    # Tests, of which a few are enough to show that the command works.
    Rule("launch/test$", "{} c -- -R example-alone", builds=True),
    Rule("launch/test c", swap=("checkpoint", "checkpoint-manual"), builds=True),
    Rule("launch/test manual", "{} -- --collect-only", builds=True),
    Rule("ctest", swap=("method", "method-portable"), builds=True),
    Rule("ninja -C build && build/bin/test-", by="cli/test_slow_docs.py"),
    Rule("cmake|ninja", builds=True),
    Rule("MUON_TEST_SEEDS=100", swap=("=100", "=2")),
    Rule("tests/checkpoint/kills", swap=("200", "5")),
    Rule("tests/cli/run .* --all-scenarios", "{} --collect-only"),
    Rule("python -m sweep$", "{} transformers mamba gpt_oss"),
    # What needs a GPU.
    Rule("launch/gpu-check$", f"{ON_EMULATOR} smoke", needs=EMULATOR),
    Rule("launch/gpu-check --build", "OUT=. {} smoke", needs=EMULATOR),
    Rule("launch/gpu-check methods", ON_GPU, needs="nvidia-smi"),
    Rule("launch/gpu-check", ON_EMULATOR, needs=EMULATOR),
    Rule("tests/gpu/predict --measure", ON_GPU, needs="nvidia-smi"),
    Rule("tests/gpu/predict", needs=EMULATOR),
    Rule("build/bin/bench-products", "{} 64", ("build/", "build/emulated/"), needs=EMULATOR),
    Rule("build/emulated/", swap=("cuda/*", "cuda/singular_values*"), needs=EMULATOR),
    # Benchmarks, made small.
    Rule("python tests/bench/peers", "{} --shape 2x64x96 --repeats 1"),
    Rule("python tests/bench/training.py", "{} --steps 12", ends="^more than"),
    Rule("python tests/bench/pure_bf16.py", ends="the target is"),
    Rule("python tests/bench/overhead.py", ends="^targets"),
    Rule("python tests/bench/rules.py", "{} --repeats 1", ends="^adds more"),
    Rule("python tests/bench/oracles.py", ends="^failed"),
    Rule("tests/bench/service.py", "python {} --width 64 --sequences 1 --turns 1", ends="^target"),
    Rule("tests/bench/rebalance.py", "launch/local-mpirun -n 2 python {}", ends="^target"),
    Rule("tests/bench/qk_clip.py", "python {} --tokens 64"),
    Rule("tests/bench/targets$", "{} payload"),
    Rule("tests/bench/targets waits", "{} payload", ends="^payload"),
    Rule("build/bin/bench-checkpoint", "mkdir -p DIR; {} 4 64 192", quick=True),
    Rule("build/bin/bench-agreement", "{} 5 1000", quick=True),
    # Anything else that starts no installer and no program of the system.
    Rule("(launch|tests|build)/|(muonshard|train-moe|python|pytest|torchrun|mpirun|cat|echo) "),
]


def rule_of(example, command):
    for rule in RULES:
        fits = re.match(rf"(\w+=\S+ +)*({rule.pattern})", command)
        if fits and (example.language == "inline" or not rule.inline):
            return rule
    return None


@functools.cache
def shell_examples():
    """Those that no test of READERS runs."""
    return [
        example
        for page in PAGES
        for example in examples(page)
        if example.language in ("sh", "inline") and (page, example.language) not in READERS
    ]


def steps_of(example):
    """The commands that are run here, each with its rule."""
    pairs = [(command, rule_of(example, command)) for command in example.commands()]
    return [(command, rule) for command, rule in pairs if rule and not (rule.by or rule.fragment)]


def train_py(page):
    """The script that a page means by train.py."""
    if "frameworks/" not in page:
        return blocks("docs/getting-started.md", "python")[1]
    given = "from frameworks.common import *\nmodel, rows = tiny_model(), tokens(16)\n"
    return given + "".join(blocks(page, "python"))


def chosen(quick):
    """Examples as pytest's parameters. One that repeats another is left out."""
    distinct = {}
    for example in shell_examples():
        steps = steps_of(example)
        if steps and all(rule.quick for _, rule in steps) == quick:
            given = "train.py" in example.text and train_py(example.page)
            distinct.setdefault((*steps, given), example)
    return [pytest.param(example, id=str(example)) for example in distinct.values()]


def copy_checkout(folder):
    """Some commands write to docs/, and the walk-throughs to the source."""
    ignored = shutil.ignore_patterns("build", "dist", ".git", ".*_cache", "__pycache__")
    return shutil.copytree(ROOT, folder / "checkout", ignore=ignored)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy that shares the build under test."""
    copy = copy_checkout(tmp_path_factory.mktemp("built"))
    (copy / "build").symlink_to(BUILD)
    return copy


def run_in(checkout, shell, script):
    """Returns all that it printed. There is time for a build."""
    settings = f"cd {checkout}; export PYTHONPATH=$PWD/src/python:$PWD/tests/python"
    # See launch/local-mpirun. torchrun would otherwise look this host's name up.
    settings += " PMIX_MCA_pmdl=^ompi PET_LOCAL_ADDR=127.0.0.1 GLOO_SOCKET_IFNAME=lo"
    job = shell.start(f"bash -xeo pipefail -c {shlex.quote(f'{settings}; {script}')} </dev/null")
    assert job.wait(3600) == 0, job.log.read_text()[-6000:]
    return job.log.read_text()


def run_example(example, checkout, shell):
    if "train.py" in example.text:
        (checkout / "train.py").write_text(train_py(example.page))
    if "trainer.c" in example.text:
        (checkout / "trainer.c").write_text(blocks("docs/c-api.md", "c")[0])
    for saves in ("saves", "run"):
        shutil.rmtree(checkout / saves, ignore_errors=True)
    scripts, skipped = [], []
    for command, rule in steps_of(example):
        if rule.skip:
            skipped.append(f"`{command}` {rule.skip}")
        elif rule.needs and not shutil.which(rule.needs):
            skipped.append(f"`{command}` needs {rule.needs}")
        else:
            scripts.append(rule.script(command))
    if scripts:
        run_in(checkout, shell, "\n".join(scripts))
    if skipped:
        pytest.skip("; ".join(skipped))
