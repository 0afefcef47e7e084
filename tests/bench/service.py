"""A Mixtral's training step with one core for the trainer and one for a service, beside the others.

PYTHONPATH=src/python python tests/bench/service.py

The batch is sized so that Muon is about a third of the embedded step on one core. One process runs
all loops on one model, by turns, so that they meet the same disturbances.
"""

import argparse
import contextlib
import os
import statistics
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TARGET = 1.10
LENGTH = 32
PHASES = ("measure", "agree", "gather", "orthogonalize", "scatter", "apply")
BARE = "no Muon step, 1 core"
SERVED = "service with delay, 1 + 1 cores"
EARLY = "the same, with early hand-over"
EMBEDDED = "embedded, 1 core"
BOTH = "embedded, 2 cores"


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=768, help="an expert's is twice that")
    parser.add_argument("--experts", type=int, default=4)
    parser.add_argument("--sequences", type=int, help=f"of {LENGTH} tokens in a batch")
    parser.add_argument("--turns", type=int, default=3, help="of three timed steps each")
    parser.add_argument("--cores", type=int, nargs=2, help=argparse.SUPPRESS)
    return parser.parse_args()


class Trainer:
    def __init__(self, arguments):
        import torch
        from transformers import MixtralConfig, MixtralForCausalLM

        import muonshard

        muonshard.init("gloo")
        torch.manual_seed(0)
        config = MixtralConfig(
            vocab_size=256,
            hidden_size=arguments.width,
            intermediate_size=2 * arguments.width,
            num_hidden_layers=1,
            num_attention_heads=8,
            num_key_value_heads=8,
            num_local_experts=arguments.experts,
            use_cache=False,
        )
        self.torch, self.model = torch, MixtralForCausalLM(config)
        self.own_core, self.both_cores = os.sched_getaffinity(0), set(arguments.cores)
        self.sequences, self.totals = arguments.sequences, dict.fromkeys(PHASES, 0)
        groups, alone = muonshard.param_groups(self.model), torch.distributed.new_group([0])
        rest = [row.param for row in groups.rows if row.options["algorithm"] == "adamw"]
        self.optimizers = {
            BARE: torch.optim.AdamW(rest, lr=1e-4, fused=True),
            SERVED: muonshard.Muon(groups, lr=1e-4, delay=True, delay_after=0),
            EARLY: muonshard.Muon(groups, lr=1e-4, delay=True, delay_after=0, early=True),
            EMBEDDED: muonshard.Muon(groups, lr=1e-4, process_group=alone, threads=1),
            BOTH: muonshard.Muon(groups, lr=1e-4, process_group=alone, threads=2),
        }

    def use(self, cores):
        self.torch.set_num_threads(len(cores))
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)

    def step(self, loop):
        """The seconds of a whole step, and those that the library spent in each phase of it."""
        optimizer, start = self.optimizers[loop], time.perf_counter()
        tokens = self.torch.randint(256, (self.sequences, LENGTH))
        with optimizer.hand_over() if loop == EARLY else contextlib.nullcontext():
            self.model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        self.model.zero_grad()
        whole = time.perf_counter() - start
        totals = dict.fromkeys(PHASES, 0) if loop == BARE else optimizer.stats()["seconds"]
        before, self.totals = self.totals, totals
        return [whole, *(totals[phase] - before[phase] for phase in PHASES)]

    def turn(self, loop, steps):
        """The first step is not timed: the service has then had a rest, or is still at work."""
        self.use(self.both_cores if loop == BOTH else self.own_core)
        return [self.step(loop) for _ in range(1 + steps)][1:]

    def size_batch(self):
        self.sequences = 16
        for _ in range(2):
            whole, *phases = min(self.turn(EMBEDDED, 2))
            muon = sum(phases)
            self.sequences = max(1, round(self.sequences * 2 * muon / (whole - muon)))


def measure(arguments):
    trainer = Trainer(arguments)
    if trainer.sequences is None:
        trainer.size_batch()
    times = {loop: [] for loop in trainer.optimizers}
    for turn in range(arguments.turns):
        for loop, steps in times.items():
            # The embedded loops are there for comparison, and take every third turn.
            if loop not in (EMBEDDED, BOTH) or turn % 3 == 0:
                steps += trainer.turn(loop, 3)
    medians = {k: [*map(statistics.median, zip(*v, strict=True))] for k, v in times.items()}
    size = sum(param.numel() for param in trainer.model.parameters())
    print(f"{size / 1e6:.1f}M parameters, {trainer.sequences * LENGTH} tokens a step")
    print(f"{'loop':34}{'step ms':>9}{'ratio':>7}  the trainer's ms in the library")
    for loop, (whole, *phases) in medians.items():
        parts = ", ".join(f"{n} {1e3 * s:.1f}" for n, s in zip(PHASES, phases, strict=True) if s)
        print(f"{loop:34}{1e3 * whole:9.1f}{whole / medians[BARE][0]:7.3f}  {parts}")
    print(f"Muon is {1 - medians[BARE][0] / medians[EMBEDDED][0]:.0%} of the embedded step")
    met = medians[SERVED][0] <= TARGET * medians[BARE][0]
    print(f"target ({TARGET}): {'met' if met else 'MISSED'}")
    return 0 if met else 1


def launch():
    cores = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, cores)
    mpirun = [ROOT / "launch/local-mpirun", "-n", "2", ROOT / "build/bin/muonshard", "serve"]
    trainer = [sys.executable, *sys.argv, "--cores", *map(str, cores)]
    os.execv(mpirun[0], [*mpirun, "--beside", *trainer])


if __name__ == "__main__":
    options = parse()
    sys.exit(measure(options) if options.cores else launch())
