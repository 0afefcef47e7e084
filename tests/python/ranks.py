"""Runs the check_* functions of some modules on every rank, since a launch costs more than they do.

  torchrun --nproc-per-node 4 ranks.py DIRECTORY DEVICE MODULE...

Each rank appends the names of the checks that it passed to DIRECTORY/passed.RANK. One that
calls pytest.skip() counts too, and leaves its reason in DIRECTORY/skipped.NAME.
"""

import functools
import importlib
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import muonshard


def checks_of(module):
    members = vars(importlib.import_module(module))
    return {
        f"{module}.{name}": check for name, check in members.items() if name.startswith("check_")
    }


def scratch(name):
    """A path that is the same on all ranks."""
    return Path(sys.argv[1]) / name


@functools.cache
def first(count):
    """Collective. A group of the first ranks, or None on the others. It has no service ranks."""
    group = dist.new_group(list(range(count)))
    return group if dist.get_rank() < count else None


def on(count):
    """Runs a check on the first ranks, and passes it their group and this one's rank."""

    def decorate(check):
        @functools.wraps(check)
        def restricted():
            if first(count) is not None:
                check(first(count), dist.get_rank())

        return restricted

    return decorate


def main(directory, device, *modules):
    ranks = muonshard.init("gloo" if device == "cpu" else None)
    if device == "cuda":
        torch.set_default_device(ranks.device)
    only = os.environ.get("ONLY_CHECK", "")
    for module in modules:
        for name, check in checks_of(module).items():
            if only in name:
                try:
                    check()
                except pytest.skip.Exception as skip:
                    Path(directory, f"skipped.{name}").write_text(str(skip))
                dist.barrier()
                with Path(directory, f"passed.{ranks.rank}").open("a") as file:
                    print(name, file=file)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
