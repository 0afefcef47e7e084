"""Writes atomic checkpoints of the optimizer, the model and the caller's own values.

The library saves the state of the matrices. AdamW's state and the model's tensors become its
arrays, and everything else goes into its blob. resume.py loads them.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .._binding.checkpoint_abi import Run, SaveArgs
from .._binding.library import ArgumentError, call, create
from .._binding.world import World
from .._engine import Engine
from .._entries import State
from .._options import Group
from .._state import Value, read_adamw, read_foreign
from . import arrays, plain
from .arrays import ELEMENTS as ELEMENTS
from .model_state import ModelState

StrPath = str | os.PathLike[str]

ON_RANK = " on rank "


def copy_label(label: str, rank: int) -> str:
    """The name of one rank's copy of an entry in which ranks differ."""
    return f"{label}{ON_RANK}{rank}"


def adamw_label(name: str, key: str) -> str:
    return f"adamw/{name}/{key}"


def foreign_label(name: str, key: str) -> str:
    """Of what a wrapping optimizer keeps in a parameter's entry."""
    return f"state/{name}/{key}"


def _encoded(path: StrPath) -> bytes:
    encoded = os.fsencode(path)
    if b"\0" in encoded:
        raise ArgumentError(f"the path {os.fspath(path)!r} has a null character")
    return encoded


@contextmanager
def opened(path: StrPath) -> Iterator[int | None]:
    handle = create("checkpoint_open", _encoded(path))
    try:
        yield handle
    finally:
        call("checkpoint_close", handle)


def latest_checkpoint(directory: StrPath) -> Path | None:
    """Returns the path of the newest save, or None if there is none yet.

    Args:
        directory: A directory of `Muon.save_checkpoint`. It need not exist.

    >>> print(muonshard.latest_checkpoint("a-new-run"))
    None
    """
    with opened(directory) as handle:
        return Path(os.fsdecode(call("checkpoint_describe", handle).path)) if handle else None


def _options_by_name(groups: list[Group], names: list[str]) -> dict[str, Group]:
    """What a scheduler may have changed. Groups belong to a rank, so parameters are the keys."""
    options: list[Group] = []
    for group in groups:
        kept = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        options += [plain.without_numpy(kept)] * len(group["params"])
    return dict(zip(names, options, strict=True))


class _Tally:
    """On rank 0, the values that ranks have under some names."""

    def __init__(self) -> None:
        self.first: dict[str, Any] = {}
        self.lowest_rank: dict[str, int] = {}
        self.deviant: dict[str, dict[int, Any]] = defaultdict(dict)  # those unlike the first

    def add(self, rank: int, values: dict[str, Any]) -> None:
        alike: dict[tuple[int, int], bool] = {}  # a group's parameters share one dict
        for name, value in values.items():
            first = self.first.setdefault(name, value)
            self.lowest_rank.setdefault(name, rank)
            if (pair := (id(first), id(value))) not in alike:
                alike[pair] = plain.equal(first, value)
            if not alike[pair]:
                self.deviant[name][rank] = value


def _compare_ranks(world: World, mine: bytes) -> tuple[dict[str, Any], set[str]]:
    """Collective. What rank 0 puts into the blob, and the arrays in which ranks differ."""
    tallies = {key: _Tally() for key in ("options", "frozen", "others", "digests", "foreign")}
    unalike: set[str] = set()
    failure = None
    for rank, encoded in enumerate(world.gather(mine)):
        try:
            theirs = plain.decode(encoded)
            for key, tally in tallies.items():
                tally.add(rank, theirs[key])
            unalike.update(theirs["unalike"])
        except Exception as error:  # the other ranks must still be heard
            failure = error
    world.agree(failure)
    options, frozen, others, digests, foreign = tallies.values()
    contents = {
        "options": options.first,
        "frozen": frozen.first,
        "others": others.first,
        "foreign": foreign.first,
        "rank_foreign": dict(foreign.deviant),
        "trainers": world.trainers,
        "rank_options": dict(frozen.deviant | options.deviant),
        "rank_others": dict(others.deviant),
        "copies": {label: digests.lowest_rank[label] for label in digests.deviant},
        "interchangeable": sorted((digests.deviant.keys() | others.deviant.keys()) - unalike),
    }
    return contents, world.broadcast(set(digests.deviant))


def save(
    engine: Engine,
    run: Run,
    groups: list[Group],
    names: list[str],
    state: State,
    model: ModelState,
    directory: StrPath,
    extra: Any,
    keep: int | None,
) -> None:
    """Collective. `names` lists the groups' parameters."""
    world = engine.world
    with world.together():
        if keep is not None and not 1 <= keep < 2**31:
            raise ArgumentError(f"keep is {keep}; it must be at least 1, or None to keep all")
        args = SaveArgs(_encoded(directory), keep=keep or 0, stream=engine.stream)
        values = {
            adamw_label(slot.name, key): value
            for slot in engine.passive
            for key, value in read_adamw(state, slot).items()
        }
        others, digests, foreign = {}, {}, {}
        for slot in engine.slots:
            alike, rest = read_foreign(state, slot)
            for key, value in alike.items():
                direct = arrays.is_direct(value.local, engine.device)
                local = value.local if direct else arrays.host_copy(value.local)
                label = foreign_label(slot.name, key)
                values[label] = arrays.as_real(label, Value(value.holding, local))
            if alike or rest:
                foreign[slot.name] = {"arrays": list(alike), "plain": plain.without_numpy(rest)}
        for entry in model.entries:
            if entry.holding is None:
                others[entry.label] = plain.without_numpy(entry.value)
                continue
            value = arrays.as_real(entry.label, Value(entry.holding, entry.local()))
            if not arrays.is_direct(value.local, engine.device):
                value = value._replace(local=arrays.host_copy(value.local))
            values[entry.label] = value
            # Replicas of a parameter or of a shard must be equal, which the library tests.
            if world.trainers > 1 and not entry.sharded and not entry.is_parameter:
                digests[entry.label] = arrays.digest(value.local)
        frozen = _options_by_name(groups, names)
        options = {slot.name: frozen.pop(slot.name) for slot in engine.slots}
        unalike = [e.label for e in model.entries if not (e.replicas_are_alike or e.is_parameter)]
        tallied = {
            "options": options,
            "frozen": frozen,
            "others": others,
            "digests": digests,
            "foreign": foreign,
        }
        mine = plain.encode({**tallied, "unalike": unalike})
    contents, differing = _compare_ranks(world, mine)
    with world.together():
        described = arrays.describe(
            (copy_label(label, world.rank) if label in differing else label, value)
            for label, value in values.items()
        )
        args.arrays, args.array_count = described, len(described)
        if world.rank == 0:
            contents["unbound"] = {key: item for key, item in state.items() if isinstance(key, str)}
            blob = plain.encode({**contents, "extra": plain.without_numpy(extra)})
            args.blob, args.blob_bytes = blob, len(blob)
    call("checkpoint_save_run", run, engine.handle, args)
