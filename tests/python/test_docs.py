"""The examples and commands of the guides run in order, and quoted messages are the source's.

tests/cli/manual.py says which test runs each of the other examples.
"""

import os
import re
import signal
import sys
from multiprocessing.process import BaseProcess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from pages import blocks
from support import PROGRAM, ROOT, output_of, same


@pytest.fixture
def run_examples(tmp_path, monkeypatch):
    """Runs a page's Python as a lone process would, and returns its variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", dict(os.environ))
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    # init() would take this process for a rank of whatever launched the tests.
    monkeypatch.setattr(dist, "is_torchelastic_launched", lambda: True)

    def run(page, **names):
        # All guides may use the model and the tokens that this example makes before its optimizer.
        exec(blocks("docs/pytorch.md", "python")[0].partition("\noptimizer =")[0], names)
        for example in blocks(page, "python"):
            exec(example, names)
        return names

    yield run
    if dist.is_initialized():
        dist.destroy_process_group()


def shell(commands, folder):
    """Runs them as on a user's machine, but with any number of ranks, and on loopback."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    script = f'mpirun() {{ "{ROOT}/launch/local-mpirun" "$@"; }}\n{commands}'
    return output_of(
        ["bash", "-ec", script],
        cwd=folder,
        PATH=f"{PROGRAM.parent}{os.pathsep}{path}",
        CUDA_VISIBLE_DEVICES="",
        PET_LOCAL_ADDR="127.0.0.1",
    )


@pytest.mark.parametrize(
    "page", ["README.md", "docs/pytorch.md", "docs/state.md", "docs/service.md", "docs/moving.md"]
)
def test_the_examples_leave_an_optimizer_that_trains(run_examples, page):
    names = run_examples(page)
    model, optimizer, tokens = names["model"], names["optimizer"], names["tokens"]
    weight = model.model.layers[0].self_attn.q_proj.weight
    before = weight.detach().clone()
    optimizer.zero_grad()
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    assert weight.isfinite().all() and not torch.equal(weight, before)


def test_each_layout_steps(run_examples):
    for example in blocks("docs/layouts.md", "python"):
        # Each starts from a model that is not yet sharded or wrapped.
        names = run_examples("README.md")
        exec(example, names)
        names["model"](names["tokens"], labels=names["tokens"]).loss.backward()
        names["optimizer"].step()
        assert not names["optimizer"].skipped and names["optimizer"].grad_norm > 0


def test_the_checkpoint_guide_resumes_and_checks_its_saves(run_examples, tmp_path):
    first, again = (run_examples("docs/checkpoints.md") for _ in range(2))
    assert (first["done"], again["done"]) == (0, 4)
    same(again["model"].state_dict(), first["model"].state_dict())
    (commands,) = blocks("docs/checkpoints.md", "sh")
    assert shell(commands, tmp_path).count("intact") == 2


def test_the_cluster_guide_saves_on_a_signal(run_examples, monkeypatch):
    def loader():
        yield "a batch"
        signal.raise_signal(signal.SIGUSR1)
        yield from ["a batch"] * 3

    # Preemption() changes these for the whole process.
    monkeypatch.setattr(BaseProcess, "start", BaseProcess.start)
    monkeypatch.setattr("muonshard._preemption._signalled", False)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)}
    names = run_examples("docs/checkpoints.md") | {"loader": loader()}
    try:
        for example in blocks("docs/clusters.md", "python"):
            exec(example, names)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    assert names["optimizer"].load_checkpoint("saved", names["model"]) == {"step": 2}
    assert names["balance"].moved == 0


def test_getting_started_trains_in_one_process(capsys):
    page, names = "docs/getting-started.md", {}
    exec(blocks(page, "python")[0], names)
    printed = [line.split() for line in capsys.readouterr().out.splitlines()]
    (shown,) = blocks(page, "text")
    assert [line.split() for line in shown.splitlines()] == printed
    assert names["loss"] < 1.5


def test_getting_started_trains_on_two_ranks_and_resumes_beside_a_service(tmp_path):
    page = "docs/getting-started.md"
    (tmp_path / "train.py").write_text(blocks(page, "python")[1])
    output = shell("".join(blocks(page, "sh")[:-1]), tmp_path)
    found = re.findall(r"step (\d+): loss (\S+), service ranks: (\d)", output)
    assert [(step, services) for step, _, services in found] == [("20", "0"), ("40", "1")], output
    assert float(found[1][1]) < float(found[0][1])


def test_the_messages_of_the_troubleshooting_page_are_in_the_source():
    files = [path for path in (ROOT / "src").rglob("*") if path.suffix in (".c", ".py")]
    # A long message is written as several literals.
    sources = [re.sub(r"""["']\s*\n\s*f?["']""", "", path.read_text()) for path in files]
    messages = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert messages
    for message in messages:
        pattern = re.compile(".*".join(map(re.escape, message.strip("… ").split("…"))))
        assert any(map(pattern.search, sources)), message


QK_CLIP_PROGRAM = """
#include <muonshard/muonshard.h>
#include <stdio.h>

int main(void) {
  static float weights[2][32][2];
  const int64_t q_piece = 0, k_piece = 1;
  const muon_piece pieces[] = {{{"q", 2, {32, 2}}, .whole = true, .weight.data = weights[0]},
                               {{"k", 2, {8, 2}}, .whole = true, .weight.data = weights[1]}};
  muon_world *world;
  muon_optimizer *optimizer;
  if (muon_world_create_linked(NULL, NULL, &world)) return 1;
  if (muon_optimizer_create(world, NULL, pieces, 2, &optimizer)) return 1;
  weights[0][0][0] = weights[0][31][0] = 1;
  EXAMPLE
  printf("%g %g", weights[0][0][0], weights[0][31][0]);
}
"""


def test_the_c_example_of_qk_clip_scales_the_head_that_is_over(tmp_path):
    (example,) = blocks("docs/qk-clip.md", "c")
    source = QK_CLIP_PROGRAM.replace("EXAMPLE", example.replace("logits[32]", "logits[32] = {400}"))
    (tmp_path / "clip.c").write_text(source)
    library = ROOT / "build/lib"
    flags = [f"-I{ROOT}/include", f"-L{library}", f"-Wl,-rpath,{library}", "-lmuonshard"]
    output_of(["cc", "clip.c", *flags], cwd=tmp_path)
    assert output_of(["./a.out"], cwd=tmp_path) == "0.5 1"
