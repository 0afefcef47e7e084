"""Reads and writes the state of this rank's parameters, wherever it lives.

What the holders keep is in `optimizer.state` already. What a matrix's owner keeps must be fetched
or sent, in collective calls. A saved entry has the keys of torch.optim.Muon or torch.optim.AdamW.
Each value is laid out like the parameter, so that torch.distributed.checkpoint can reshard it.
"""

import copy
import struct
from collections.abc import Iterable, Iterator, Mapping
from ctypes import c_char_p, c_double
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map

from . import _adamw as adamw
from . import _delay as delay
from . import _entries as entries
from ._binding import abi
from ._binding.device import memory_of
from ._binding.library import ArgumentError, array, call, field_names
from ._binding.memory import check_readable
from ._engine import Engine
from ._entries import MOMENTUM, SECOND_MOMENT, Placeholder, State, require_finite
from ._layout import Holding, local_of
from ._slot import Slot, shared

_SCALAR = Holding.whole(())
SINGULAR = "singular_values_"
_LARGEST_FP16 = 65504
_PROGRESS = struct.Struct("qq")


class Value(NamedTuple):
    """This rank's part of one value of an entry."""

    holding: Holding
    local: torch.Tensor


Entry = dict[str, Value]


class Field(NamedTuple):
    """A value that a matrix's owner keeps."""

    key: str
    kind: str
    block: int
    holding: Holding


def _fields(engine: Engine, slot: Slot) -> Iterator[Field]:
    """What the library's schema says that the owners keep for a parameter.

    A look-ahead is part of the delayed update; see _delay.py.
    """
    info, name = abi.FieldInfo(), slot.name.encode()
    for field, kind in enumerate(field_names()):
        for block in range(engine.block_count(slot)):
            call("field_describe", engine.handle, name, field, block, info)
            if abi.PLACEMENT[info.placement] == "owners" and kind != "look_ahead":
                key, holding = MOMENTUM if kind == "momentum" else kind, slot.holding
                if info.per_block or kind == SECOND_MOMENT:
                    holding = holding.stacked(slot.name, tuple(info.shape[: info.dims]))
                yield Field(f"{key}_{block}" if info.per_block else key, kind, block, holding)
            if not info.per_block:
                break


def _boxes(slot: Slot, field: Field, views: Iterable[torch.Tensor]) -> list[abi.StateBox]:
    name, kind = slot.name.encode(), field_names().index(field.kind)
    boxes = []
    for region, view in zip(field.holding.regions, views, strict=True):
        like_weight = field.holding is slot.holding
        box, view = (slot.box(region), slot.arranged(view)) if like_weight else (region.box(), view)
        boxes.append(abi.StateBox(name, kind, field.block, False, box, memory_of(view)))
    return boxes


def _transfer(direction: str, engine: Engine, boxes: list[abi.StateBox]) -> None:
    call(f"state_{direction}", engine.handle, array(abi.StateBox, boxes), len(boxes), engine.stream)


def _write(engine: Engine, boxes: list[abi.StateBox]) -> None:
    """Of replicas, only the lowest rank's travels."""
    keyed = {(box.name, box.field, box.block, bytes(box.box)): box for box in boxes}
    claimed = engine.world.claim(keyed)
    _transfer("write", engine, [box for key, box in keyed.items() if key in claimed])


def _scalar(number: int) -> Value:
    return Value(_SCALAR, entries.as_scalar(number))


def _delayed(engine: Engine, slot: Slot) -> int:
    rate = c_double()
    call("delayed_rate_get", engine.handle, slot.name.encode(), rate)
    return delay.mark(engine.blocks(slot)[0].delayed, rate.value)


def _read_owners(engine: Engine) -> dict[Slot, Entry]:
    """Collective."""
    found: dict[Slot, Entry] = {}
    boxes = []
    with engine.world.together():
        for slot in engine.matrices:
            entry = found[slot] = {}
            if engine.settings.delay:
                entry["delayed"] = _scalar(_delayed(engine, slot))
            ahead = [
                Field("look_ahead", "look_ahead", 0, slot.holding)
            ] * engine.settings.looks_ahead
            for field in (*_fields(engine, slot), *ahead):
                shape, regions = field.holding.local_shape(), field.holding.regions
                local = torch.zeros(shape, dtype=torch.float32, device=engine.device)
                entry[field.key] = Value(field.holding, local)
                boxes += _boxes(slot, field, (region.of_local(local) for region in regions))
    _transfer("read", engine, boxes)
    with engine.world.together():
        for slot, entry in found.items():
            if MOMENTUM in entry:
                entry[MOMENTUM] = Value(slot.holding, entry[MOMENTUM].local.to(slot.momentum_dtype))
            if "look_ahead" in entry:
                both = delay.packed(entry["delayed_update"].local, entry.pop("look_ahead").local)
                entry["delayed_update"] = Value(slot.holding, both)
    return found


def read_adamw(state: State, slot: Slot) -> Entry:
    """The live tensors."""
    step, *moments = adamw.state_of(state, slot)
    values = [Value(_SCALAR, step), *(Value(slot.holding, moment) for moment in moments)]
    return dict(zip(adamw.KEYS, values, strict=True))


def _copied(slot: Slot, entry: Mapping[str, Any], key: str) -> Value:
    """A value that has been offloaded stays where it is, and so does its copy."""
    form, value = entries.form_of(slot, key), entry.get(key + slot.suffix)
    if value is None:
        return Value(form.holding, form.zeros())
    what = f"the {key} of {slot.name}"
    if isinstance(value, torch.Tensor) and local_of(value).shape == form.shape:
        check_readable(what, local_of(value))
        return Value(form.holding, local_of(value).to(form.dtype, copy=True))
    return Value(form.holding, form.local_part(what, value))


def _held_keys(slot: Slot) -> tuple[str, ...]:
    return (MOMENTUM, SECOND_MOMENT) if slot.lines else (MOMENTUM,)


def read_holders(state: State, slot: Slot, progress: abi.Progress, momentum: bool) -> Entry:
    """Not collective. A copy of what this rank keeps, which later steps leave as it is."""
    entry = state.get(slot.param, {})
    if slot.passive:
        count = float(entry.get("step" + slot.suffix) or 0)
        step = torch.tensor(count, dtype=torch.float32, device=slot.weight().device)
        moments = {key: _copied(slot, entry, key) for key in adamw.KEYS[1:]}
        return {"step": Value(_SCALAR, step), **moments}
    found = {key: _copied(slot, entry, key) for key in _held_keys(slot) if momentum}
    return found | {"step": _scalar(progress.steps), "seed": _scalar(progress.seed)}


def read(engine: Engine, state: State, spectra: bool) -> dict[Slot, Entry]:
    """Collective. A copy of all our state, with the singular values if `spectra`."""
    progress = call("progress_get", engine.handle)
    with engine.world.together():
        found = {s: read_holders(state, s, progress, engine.holders) for s in engine.slots}
    for slot, entry in _read_owners(engine).items():
        found[slot] |= {k: v for k, v in entry.items() if spectra or not k.startswith(SINGULAR)}
    return found


def read_foreign(state: State, slot: Slot) -> tuple[dict[str, Value], dict[Any, Any]]:
    """Others' live items in an entry: tensors laid out like the parameter, and the rest."""
    rest = entries.foreign(state.get(slot.param, {}), slot.algorithm, slot.suffix)
    alike = [
        key
        for key, value in rest.items()
        if isinstance(key, str)
        and isinstance(value, torch.Tensor)
        and (value.shape, local_of(value).shape) == (slot.param.shape, slot.local_shape)
    ]
    return {key: Value(slot.holding, local_of(rest.pop(key)).detach()) for key in alike}, rest


def copy_of(value: Any) -> Any:
    """Of anything that others keep in the state."""
    return tree_map(lambda v: v.detach().clone() if torch.is_tensor(v) else copy.deepcopy(v), value)


def _foreign_for(slot: Slot, key: Any, value: Any) -> Any:
    """A saved item of somebody else's. One of the parameter's shape follows the parameter."""
    if not isinstance(value, torch.Tensor) or not value.dim() or value.shape != slot.holding.shape:
        return copy_of(value)
    form = entries.form_of(slot)._replace(dtype=value.dtype)
    return form.wrap(form.assembled(f"the saved {key} of {slot.name}", value))


def exported(slot: Slot, entry: Entry) -> dict[str, torch.Tensor]:
    return {key + slot.suffix: value.holding.wrap(value.local) for key, value in entry.items()}


def singular_values(engine: Engine, slot: Slot) -> list[torch.Tensor]:
    """Collective. One `[matrices, short side]` tensor for each block."""
    values, boxes = [], []
    for block, info in enumerate(engine.blocks(slot)):
        shape = (info.matrices, min(info.rows, info.cols))
        values.append(torch.zeros(shape, dtype=torch.float32, device=engine.device))
        boxes += _boxes(
            slot, Field("", "singular_values", block, Holding.whole(shape)), values[-1:]
        )
    _transfer("read", engine, boxes)
    return values


class _Writes:
    """Checks values for the owners, and keeps them until they are sent."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._boxes: list[abi.StateBox] = []
        self._staged: list[torch.Tensor] = []
        self._rates: dict[bytes, float] = {}

    def add_rate(self, slot: Slot, mark: Any) -> None:
        """Before the slot's delayed update is added."""
        rate = delay.rate_of(mark)
        if rate and not self._engine.settings.looks_ahead:
            raise ArgumentError(
                f"the state of {slot.name} has a look-ahead, so look_ahead must not be 0"
            )
        if not rate <= 1e15:
            raise ArgumentError(f"the state of {slot.name} has a damaged value under 'delayed'")
        if int(mark):
            self._rates[slot.name.encode()] = rate

    def add(self, what: str, slot: Slot, field: Field, value: torch.Tensor | None) -> None:
        """None stands for zeros, which are a fresh state."""
        if value is None:
            value = torch.zeros((), dtype=torch.float64).expand(field.holding.shape)
        views = [view.detach() for view in field.holding.views_of(what, value)]
        if field.kind == "delayed_update" and self._engine.settings.looks_ahead:
            packed = self._rates.get(slot.name.encode())
            aheads = [delay.ahead_of(what, v) if packed else torch.zeros_like(v) for v in views]
            self._stage(what, slot, field._replace(kind="look_ahead"), aheads)
        self._stage(what, slot, field, views)

    def _stage(self, what: str, slot: Slot, field: Field, views: list[torch.Tensor]) -> None:
        views = [view.to(self._engine.device, torch.float32).contiguous() for view in views]
        require_finite(what, views)
        # The library would refuse it too, but only after the step count has changed.
        if field.kind in ("delayed_update", "look_ahead") and any(
            v.norm() > _LARGEST_FP16 for v in views
        ):
            raise ArgumentError(f"{what} is too large")
        self._staged += views
        self._boxes += _boxes(slot, field, views)

    def send(self) -> None:
        """Collective."""
        if self._engine.settings.looks_ahead:
            names, rates = (
                array(c_char_p, list(self._rates)),
                array(c_double, list(self._rates.values())),
            )
            call("delayed_rates_set", self._engine.handle, names, rates, len(self._rates))
        _write(self._engine, self._boxes)


def placeholders_of(engine: Engine | None) -> dict[str, object]:
    return {slot.name: slot.placeholder for slot in engine.matrices} if engine else {}


def note_owner_keys(engine: Engine, old: Engine | None) -> None:
    """Tells each slot which keys of its entry a step must watch, and for which placeholder."""
    placeholders = placeholders_of(old)
    for slot in engine.matrices:
        keys = [field.key for field in _fields(engine, slot) if field.kind != "singular_values"]
        keys += ["delayed"] * engine.settings.delay
        slot.owner_keys = shared(tuple(key + slot.suffix for key in keys))
        if keys:
            slot.placeholder = placeholders.get(slot.name) or Placeholder()


def _list_owners_state(engine: Engine, state: State) -> None:
    """Puts a placeholder into `state` for each value that is on an owner, and for no other."""
    for slot in engine.matrices:
        entry = state.setdefault(slot.param, {})
        if any(entry.get(key) is not slot.placeholder for key in slot.owner_keys):
            slot.placeholder = Placeholder()  # the old one stood for a state that is gone
        for key in [key for key, value in entry.items() if isinstance(value, Placeholder)]:
            del entry[key]
        entry.update(dict.fromkeys(slot.owner_keys, slot.placeholder))
        engine.progress.list_in(entry, slot.suffix)


def send_edits(engine: Engine, state: State, deletions: bool = True) -> None:
    """Collective. Gives the owners what the user has assigned, and resets what was deleted."""
    writes = _Writes(engine)
    with engine.world.together():
        for slot in (slot for slot in engine.matrices if slot.owner_keys):
            entry = state.get(slot.param, {})
            if torch.is_tensor(mark := entry.get("delayed" + slot.suffix)):
                writes.add_rate(slot, mark)
            for field in _fields(engine, slot):
                what, value = f"the {field.key} of {slot.name}", entry.get(field.key + slot.suffix)
                if field.kind == "delayed_update" and not entry.get("delayed" + slot.suffix, True):
                    value = None
                if isinstance(value, Placeholder) or field.kind == "singular_values":
                    continue
                if value is None:
                    pending = field.kind != "delayed_update" or engine.blocks(slot)[0].delayed
                    if not (deletions and pending):
                        continue
                else:
                    dtype = getattr(value, "dtype", torch.float32)
                    shape = (
                        slot.local_shape
                        if field.holding is slot.holding
                        else field.holding.local_shape()
                    )
                    form = entries.Form(slot, field.holding, shape, dtype)
                    value = field.holding.wrap(form.local_part(what, value))
                writes.add(what, slot, field, value)
    writes.send()
    _list_owners_state(engine, state)


class Loader:
    """Checks and stages saved entries. Nothing changes until commit()."""

    def __init__(self, engine: Engine, progress: Mapping[str, Any] | None) -> None:
        """`progress` stands in for the `step` and `seed` of a rank that has no matrices."""
        self._engine = engine
        self._writes = _Writes(engine)
        self._entries: dict[torch.Tensor, dict[Any, Any]] = {}
        self._progress = (int(progress["step"]), int(progress["seed"])) if progress else (-1, 0)
        self.lacks_spectra = False

    def add(self, slot: Slot, saved: Mapping[Any, Any]) -> None:
        """An entry with none of our keys, as of a parameter never stepped, means fresh state."""
        others = entries.foreign(saved, slot.algorithm, slot.suffix)
        entry = {key.removesuffix(slot.suffix): v for key, v in saved.items() if key not in others}
        for key in adamw.KEYS if slot.passive else (MOMENTUM,):
            if (entry or MOMENTUM in others) and entry.get(key) is None:
                listed = ", ".join(map(str, saved))
                raise ArgumentError(f"the saved state of {slot.name} has no {key}; it has {listed}")
        ours = self._adamw(slot, entry) if slot.passive else self._matrices(slot, entry)
        self._entries[slot.param] = {
            **{key + slot.suffix: value for key, value in ours.items()},
            **{key: _foreign_for(slot, key, value) for key, value in others.items()},
        }

    def _held(self, slot: Slot, entry: dict[str, Any], key: str) -> torch.Tensor:
        form, value = entries.form_of(slot, key), entry.get(key)
        what = f"the saved {key} of {slot.name}"
        return form.wrap(form.zeros() if value is None else form.assembled(what, value))

    def _adamw(self, slot: Slot, entry: dict[str, Any]) -> dict[str, torch.Tensor]:
        count = float(entry.get("step", 0))
        step = torch.tensor(count, dtype=torch.float32, device=self._engine.device)
        return {"step": step, **{key: self._held(slot, entry, key) for key in adamw.KEYS[1:]}}

    def _matrices(self, slot: Slot, entry: dict[str, Any]) -> dict[str, torch.Tensor]:
        engine, delayed = self._engine, bool(entry.get("delayed", False))
        if delayed and not engine.settings.delay:
            raise ArgumentError(
                f"the saved state of {slot.name} has a delayed update: pass delay=True"
            )
        if delayed and entry.get("delayed_update") is None:
            raise ArgumentError(f"the saved state of {slot.name} has no delayed_update")
        self._writes.add_rate(slot, entry.get("delayed", 0))
        if "seed" in entry:
            self._progress = (int(entry["step"]), int(entry["seed"]))
        for field in _fields(engine, slot):
            value = entry.get(field.key)
            if field.kind == "singular_values" and value is None and self._progress[0] > 0:
                self.lacks_spectra = True
            if delayed or field.kind != "delayed_update":
                self._writes.add(f"the saved {field.key} of {slot.name}", slot, field, value)
        held = {key: self._held(slot, entry, key) for key in _held_keys(slot) if engine.holders}
        for key, value in held.items():
            require_finite(f"the saved {key} of {slot.name}", [local_of(value)])
        return held

    def commit(self, state: State) -> None:
        """Collective. Replaces the entries of the engine's parameters."""
        engine = self._engine
        # A pipeline stage may have no matrices, and a state of torch.optim.Muon has no progress.
        steps, seed = max(
            map(_PROGRESS.unpack, engine.world.allgather(_PROGRESS.pack(*self._progress)))
        )
        progress = (
            abi.Progress(steps, seed) if steps >= 0 else abi.Progress(0, engine.settings.seed)
        )
        call("progress_set", engine.handle, progress)
        self._writes.send()
        state.update(self._entries)
        _list_owners_state(engine, state)
