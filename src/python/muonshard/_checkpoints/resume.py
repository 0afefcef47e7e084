"""Loads a checkpoint that save.py wrote, exactly or not at all.

Everything is first matched by name, and what cannot be filled in place is read into host memory.
Only then does the library load, which tests its checksums before it writes.
"""

import ctypes
import os
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from .. import _entries as entries
from .._binding.checkpoint_abi import Array, LoadArgs, Run
from .._binding.library import Error, call
from .._engine import Engine
from .._layout import Holding, local_of
from .._options import Group
from .._slot import Slot
from .._state import Value, read_adamw
from . import arrays, plain
from .matching import Differences
from .model_state import PREFIX, Entry, ModelState
from .save import ON_RANK, StrPath, adamw_label, copy_label, foreign_label


@dataclass
class Saved:
    """One open save. The fields from `extra` on are its blob's; see docs/checkpoint-format.md."""

    handle: int
    path: str
    forms: dict[str, tuple[torch.dtype, tuple[int, ...]]]  # of the arrays
    from_python: bool
    extra: Any = None
    options: dict[str, Group] = field(default_factory=dict)
    others: dict[str, Any] = field(default_factory=dict)
    # Version 0.1.0 wrote none of the rest.
    trainers: int | None = None
    frozen: dict[str, Group] = field(default_factory=dict)
    rank_options: dict[str, dict[int, Group]] = field(default_factory=dict)
    rank_others: dict[str, dict[int, Any]] = field(default_factory=dict)
    copies: dict[str, int] = field(default_factory=dict)
    interchangeable: list[str] = field(default_factory=list)
    foreign: dict[str, dict[str, Any]] = field(default_factory=dict)
    rank_foreign: dict[str, dict[int, dict[str, Any]]] = field(default_factory=dict)
    unbound: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, handle: int | None, path: StrPath) -> "Saved":
        if not handle:
            raise Error(f"{os.fspath(path)} holds no checkpoint", "file")
        info, item, forms = call("checkpoint_describe", handle), Array(), {}
        for index in range(info.arrays):
            call("checkpoint_array", handle, index, item)
            forms[item.name.decode()] = arrays.ELEMENTS[item.type], tuple(item.shape[: item.dims])
        blob = ctypes.create_string_buffer(info.blob_bytes)
        call("checkpoint_read", handle, None, 0, blob, info.blob_bytes)
        # A save from C has no blob, or one that is not torch.save's zip archive.
        ours = blob.raw.startswith(b"PK\3\4")
        contents = plain.decode(blob.raw) if ours else {"extra": blob.raw or None}
        return cls(handle, os.fsdecode(info.path), forms, ours, **contents)

    @cached_property
    def scopes(self) -> Counter[str]:
        """For the plain name of a Local parameter, the number of scopes that saved one."""
        return Counter(name.rpartition("@")[0] for name in self.options if "@" in name)

    def has(self, label: str) -> bool:
        return label in self.forms or label in self.others or label in self.copies

    def options_for(self, rank: int, trainers: int) -> dict[str, Group]:
        """Of trained and frozen parameters."""
        own = self.rank_options if trainers == self.trainers else {}
        return self.frozen | self.options | {n: o[rank] for n, o in own.items() if rank in o}


class Resumption:
    """One rank's part of a load."""

    def __init__(self, engine: Engine, saved: Saved, differences: Differences) -> None:
        self._engine = engine
        self._saved = saved
        self._differences = differences
        self._others = dict(saved.others)  # with this rank's own, where ranks differed
        self._direct: dict[str, Value] = {}  # filled by the library
        self._staged: list[tuple[torch.Tensor, torch.Tensor]] = []  # a target and its values
        self._live: list[tuple[Entry, torch.Tensor]] = []  # an entry, and the memory that is filled
        self._handed: dict[str, Any] = {}  # to the model's load_state_dict()
        self._foreign: list[tuple[dict[Any, Any], dict[Any, Any]]] = []  # an entry, and new items
        self._stale: list[
            tuple[dict[Any, Any], Any]
        ] = []  # an entry, and a key that the save replaces
        self.known: set[str] = set()  # the save's entries that this rank's model has

    def _read(self, label: str, holding: Holding, shape: torch.Size) -> torch.Tensor:
        """This rank's part of an array or of a whole tensor in the blob, in host memory."""
        saved = self._saved
        other = None if label in saved.forms else local_of(self._others[label])
        dtype = saved.forms[label][0] if other is None else other.dtype
        host = torch.empty(shape, dtype=dtype, device="cpu")
        if other is None:
            described = arrays.describe([(label, Value(holding, host))])
            call("checkpoint_read", saved.handle, described, len(described), None, 0)
        else:
            for region, view in zip(holding.regions, holding.views_of(label, other), strict=True):
                region.of_local(host).copy_(view)
        return host

    def _take(self, name: str, label: str, value: Value) -> None:
        """Arranges to fill a live tensor. `name` is the user's for it, or for its parameter."""
        holding, local = value = arrays.as_real(label, value)
        if label in self._saved.forms:
            dtype, shape = self._saved.forms[label]
            if shape != holding.shape:
                raise Error(
                    f"{self._saved.path} has {name} as {list(shape)}, not {list(holding.shape)}. "
                    "No load changes a shape, even with strict=False: load into a model of the "
                    "saved shapes, and resize it afterwards",
                    "mismatch",
                )
            if dtype == local.dtype and arrays.is_direct(local, self._engine.device):
                self._direct[label] = value
                return
        host = self._read(label, holding, local.shape)
        self._staged.append((local, arrays.converted(label, host, local)))

    def add_adamw(self, state: entries.State, slot: Slot) -> None:
        """A parameter that was frozen at the save starts afresh."""
        for key, value in read_adamw(state, slot).items():
            label = adamw_label(slot.name, key)
            if label in self._saved.forms:
                self._take(slot.name, label, value)
                continue
            self._staged.append((value.local, torch.zeros((), device="cpu")))
            if not self._saved.from_python:
                self._differences.add(f"it has no {label}")

    def add_foreign(self, state: entries.State, slot: Slot) -> None:
        """What a wrapping optimizer kept in the parameter's entry."""
        saved, world = self._saved, self._engine.world
        if saved.trainers is not None and slot.name in saved.options:
            entry = state[slot.param]
            self._stale += [
                (entry, key) for key in entries.foreign(entry, slot.algorithm, slot.suffix)
            ]
        if slot.name not in saved.foreign:
            return
        own = saved.rank_foreign.get(slot.name, {}) if saved.trainers == world.trainers else {}
        listed = own.get(world.rank, saved.foreign[slot.name])
        items = dict(listed["plain"])
        for key in listed["arrays"]:
            label = foreign_label(slot.name, key)
            dtype, device = saved.forms[label][0], self._engine.device
            local = torch.empty(slot.local_shape, dtype=dtype, device=device)
            self._take(slot.name, label, Value(slot.holding, local))
            items[key] = entries.form_of(slot).wrap(local)
        self._foreign.append((state[slot.param], items))

    def _was_reduced_to_one_rank(self, model: ModelState, entry: Entry, label: str) -> bool:
        """Version 0.1.0 kept only the lowest rank's value of all but the parameters."""
        saved, other = self._saved, self._saved.others.get(label)
        if saved.trainers is not None or not saved.from_python or entry.is_parameter:
            return False
        if sharded := [leaf for leaf in tree_leaves(other) if isinstance(leaf, DTensor)]:
            return any(local_of(leaf).shape != leaf.shape for leaf in sharded)
        if label == entry.label:
            return model.is_cut_from_a_shard(entry)
        slot = entry.neighbour
        return slot is None or saved.scopes[slot.name.removesuffix(slot.suffix)] > 1

    def _rank_to_copy(self, entry: Entry, label: str) -> int:
        """Of an entry in which the saving ranks differed: whose to take. -1 is the lowest's."""
        saved, world = self._saved, self._engine.world
        present = label in saved.rank_others or copy_label(label, world.rank) in saved.forms
        if saved.trainers == world.trainers and present:
            return world.rank
        if not entry.replicas_are_alike and label not in saved.interchangeable:
            self._differences.add(
                f"{label} differed among the {saved.trainers} ranks that saved it; declare it "
                "Replicated() in layouts to give all ranks the lowest's"
            )
        return -1

    def add_entry(self, model: ModelState, entry: Entry) -> None:
        saved = self._saved
        label = entry.label if saved.has(entry.label) else entry.label.removesuffix(entry.suffix)
        self.known.add(label)
        if not saved.has(label):
            if entry.holding is None or all(entry.holding.shape):  # an empty array is not saved
                self._differences.add(f"it has no {entry.label}")
            return
        if self._was_reduced_to_one_rank(model, entry, label):
            self._differences.add(f"it has only one rank's part of {entry.label}")
            return
        if label in saved.copies:
            rank = self._rank_to_copy(entry, label)
            label = copy_label(label, saved.copies[label] if rank < 0 else rank)
        elif label in saved.rank_others:
            rank = self._rank_to_copy(entry, label)
            self._others[label] = saved.rank_others[label].get(rank, saved.others[label])

        if entry.holding and entry.live:
            self._live.append((entry, entry.local()))
            self._take(entry.key, label, Value(entry.holding, entry.local()))
        elif entry.holding and entry.sharded:
            self._handed[entry.key] = self._sharded_like(entry, entry.holding, label)
        elif label in saved.forms:
            shape = torch.Size(saved.forms[label][1])
            self._handed[entry.key] = self._read(label, Holding.whole(shape), shape)
        else:
            self._handed[entry.key] = local_of(self._others[label])

    def _sharded_like(self, entry: Entry, holding: Holding, label: str) -> torch.Tensor:
        """The saved value of an entry that a hook made, laid out as the hook gives it now."""
        like, now = entry.local(), entry.value
        local = torch.empty(like.shape, dtype=like.dtype, device=like.device)
        real = arrays.as_real(label, Value(holding, local))
        host = self._read(label, real.holding, real.local.shape)
        arrays.fill(real.local, arrays.converted(label, host, real.local))
        return Holding.of(label, now).wrap(local) if isinstance(now, DTensor) else local

    def note_unknown(self, names: list[str], with_model: bool) -> None:
        """Collective. Notes what the save has and no rank does. `names` are the parameters'."""
        saved, world = self._saved, self._engine.world
        params = set(saved.options)
        labels = {label.partition(ON_RANK)[0] for label in (*saved.forms, *saved.others)}
        for their_names, their_labels in world.gather((names, self.known)):
            params.difference_update(their_names)
            labels -= their_labels
        if world.rank != 0:
            return
        for label in sorted(labels):
            if with_model and label.startswith(PREFIX):
                self._differences.add(f"it has {label}, which the model lacks")
        for name in sorted(params):
            self._differences.add(f"it has state for {name}, which the optimizer lacks")

    def commit(self, run: Run, model: ModelState, change_methods: bool, partial: bool) -> None:
        """Collective. If it raises, nothing has changed, unless the machine failed."""
        engine = self._engine
        with engine.world.together():
            described = arrays.describe(self._direct.items())
            restore = model.snapshot(list(self._handed))
        path = os.fsencode(self._saved.path)
        args = LoadArgs(path, described, len(described), None, 0, change_methods, engine.stream)
        try:
            # The model's own code may refuse too, so it is tried while there is a way back.
            with engine.world.together():
                model.load(self._handed)
            call("checkpoint_load_run", run, engine.handle, args, partial)
        except BaseException:
            restore()
            raise
        with engine.world.together():
            torch.autograd.graph.increment_version([v.local for v in self._direct.values()])
            for local, values in self._staged:
                arrays.fill(local, values)
            # The trial may have moved a tensor, as PyTorch 2.9's FSDP2 moves every short shard.
            for live, filled in self._live:
                if live.local().data_ptr() != filled.data_ptr():
                    live.local().copy_(filled)
            for entry, key in self._stale:
                entry.pop(key, None)
            for entry, items in self._foreign:
                entry.update(items)
            model.finish(self._handed)
