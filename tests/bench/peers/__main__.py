"""Times muonshard beside its peers: python tests/bench/peers [options]

Cells are median milliseconds, then (error / spectral norm), with ! outside the accuracy band.
The exit status is 1 if one of muonshard's results leaves the band.
"""

import argparse
import ctypes
import os
import platform
import re
import sys
from pathlib import Path

import report
import torch
from baselines import HAS_QUACK
from steps import HAS_DION, METHODS, PEER_NAMES
from suites import ONLY_ON, SUITES, Outcome
from workloads import INPUTS, ROOT, Case

INSTALLED = {"dion": HAS_DION, "quack": HAS_QUACK}


def shape(text: str) -> Case:
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){2}", text):
        raise argparse.ArgumentTypeError(f"'{text}' is not COUNTxROWSxCOLS")
    return Case("chosen", *map(int, text.split("x")))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("peers", description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--suites", nargs="+", choices=SUITES, help="default: all that the device can run")
    add("--methods", nargs="+", choices=METHODS, default=["auto"], help="beside the peers")
    add("--peers", nargs="*", choices=PEER_NAMES, help="default: all that are installed")
    add("--inputs", nargs="+", choices=INPUTS, default=["real"])
    add("--quick", action="store_true", help="a few shapes; the step suite unless others are named")
    add("--filter", type=re.compile, metavar="REGEX", help="as --quick, on the shapes that match")
    add("--shape", nargs="+", type=shape, metavar="COUNTxROWSxCOLS", help="as --quick, on these")
    add("--draw", type=int, metavar="SEED", help="as --quick, on shapes drawn at random")
    add("--repeats", type=int, choices=range(1, 100), default=5, metavar="N")
    add("--write", action="store_true", help="update docs/benchmarks.md and its chart")
    options = parser.parse_args()
    possible = [name for name in SUITES if ONLY_ON.get(name, options.device) == options.device]
    subset = options.quick or options.filter or options.shape or options.draw is not None
    options.suites = options.suites or (["step"] if subset else possible)
    if options.peers is None:
        # On the CPU, dion.Muon spends a minute compiling for each few shapes; quack needs a GPU.
        wanted = [peer for peer in PEER_NAMES if peer not in INSTALLED or options.device == "cuda"]
        options.peers = [peer for peer in wanted if INSTALLED.get(peer, True)]
    for peer in options.peers:
        if not INSTALLED.get(peer, True):
            parser.error(f"{peer} is not installed; see docs/benchmarks.md")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    if not set(options.suites) <= {*possible, *(["stage"] if options.shape else [])}:
        parser.error(f"the suites for --device {options.device} are {', '.join(possible)}")
    return options


def hardware(device: str) -> str:
    if device == "cuda":
        choice = os.environ.get("MUONSHARD_HOPPER", "unset")
        return f"{torch.cuda.get_device_name()}, MUONSHARD_HOPPER={choice}"
    text = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", text)
    units = [unit for unit in ("avx512_bf16", "amx_bf16") if unit in text] or ["no bf16 unit"]
    processor = name[1] if name else platform.machine()
    return f"{processor} ({', '.join(units)}), {torch.get_num_threads()} threads"


def section(outcome: Outcome, setting: str) -> str:
    parts = [f"{setting}. {outcome.note}".strip().replace(" ```\n", "\n\n```\n", 1)]
    if outcome.rows:
        parts.append(report.rows_table(outcome.rows, outcome.peers))
    if outcome.targets:
        parts.append(report.targets_table(outcome.targets))
    return "\n\n".join(parts)


def keep_freed_memory() -> None:
    """glibc would hand the peers' temporaries back to the kernel, and they would pay for page
    faults at every step. A trainer avoids that with such settings, or with tcmalloc."""
    trim_threshold, mmap_max = -1, -4  # from malloc.h
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(trim_threshold, 2**31 - 1)
    mallopt(mmap_max, 0)


def main() -> int:
    options = parse_options()
    keep_freed_memory()
    machine = hardware(options.device)
    strays = []
    for name in options.suites:
        outcome = SUITES[name](options)
        text = section(outcome, f"{machine}, PyTorch {torch.__version__}")
        print(f"\n## {name}\n\n{text}", flush=True)
        strays += [
            f"{method} left the band on {row.case}, {row.inputs}: {result.accuracy}"
            for row in outcome.rows
            for method, result in row.results.items()
            if method in METHODS and not result.accuracy.in_band
        ]
        if options.write:
            report.replace_section(ROOT / "docs/benchmarks.md", f"{options.device} {name}", text)
        if options.write and name == "step":
            chart = ROOT / f"docs/images/peers-{options.device}.png"
            report.draw_chart(
                outcome.rows, outcome.peers, f"A whole optimizer step\n{machine}", chart
            )
    for line in strays:
        print(line, file=sys.stderr)
    return 1 if strays else 0


if __name__ == "__main__":
    sys.exit(main())
