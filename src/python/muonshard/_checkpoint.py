"""Atomic checkpoints of the optimizer, the model and the caller's own values."""

import ctypes
import io
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from . import _abi as abi
from . import _adamw as adamw
from ._device import is_constant, memory_of
from ._engine import Engine
from ._layout import Holding, declared, local_of, plain_name, suffix_of, unwrapped
from ._library import ArgumentError, Error, array, call, create
from ._options import STRUCTURE, Group
from ._state import Value, read_adamw

StrPath = str | os.PathLike[str]

# In the order of muon_element.
ELEMENTS = (
    *(torch.float32, torch.bfloat16, torch.float16, torch.float64),
    *(torch.int64, torch.int32, torch.int16, torch.int8),
    *(torch.uint64, torch.uint32, torch.uint16, torch.uint8),
    *(torch.bool, torch.float8_e4m3fn, torch.float8_e5m2),
)


@contextmanager
def _opened(path: StrPath) -> Iterator[int | None]:
    handle = create("checkpoint_open", os.fsencode(path))
    try:
        yield handle
    finally:
        call("checkpoint_close", handle)


def latest_checkpoint(directory: StrPath) -> Path | None:
    """The newest save in a directory of `Muon.save_checkpoint`, or None if there is none yet."""
    with _opened(directory) as handle:
        return Path(os.fsdecode(call("checkpoint_describe", handle).path)) if handle else None


def _adamw_values(engine: Engine, state: adamw.State) -> dict[str, Value]:
    return {
        f"adamw/{slot.name}/{key}": value
        for slot in engine.passive
        for key, value in read_adamw(state, slot).items()
    }


def _model_values(engine: Engine, model: torch.nn.Module) -> tuple[dict[str, Value], set[str]]:
    """The model's tensors, tied ones once, and the names of those that are not parameters."""
    layouts = {id(slot.param): slot.layout for slot in engine.slots}
    values, buffers, seen = {}, set(), set()
    for key, tensor in unwrapped(model).state_dict(keep_vars=True).items():
        if not isinstance(tensor, torch.Tensor):
            raise ArgumentError(f"the model's {key} is not a tensor; leave it out of state_dict()")
        if id(tensor) in seen or tensor.numel() == 0:
            continue
        seen.add(id(tensor))
        name = plain_name(key)
        layout = layouts.get(id(tensor)) or declared(engine.settings.layouts, name, tensor)
        label = f"model/{name}{suffix_of(layout)}"
        values[label] = Value(Holding.of(name, tensor, layout), local_of(tensor).detach())
        if not isinstance(tensor, torch.nn.Parameter) and values[label].holding.mesh is None:
            buffers.add(label)
    return values, buffers


def _arrays(engine: Engine, values: dict[str, Value]) -> Any:
    arrays = []
    for name, (holding, local) in values.items():
        if local.dtype not in ELEMENTS or len(holding.shape) > abi.MAX_DIMS:
            raise ArgumentError(f"a checkpoint cannot hold {name}: {local.dtype}, {holding.shape}")
        if local.device not in (engine.device, torch.device("cpu")):
            raise ArgumentError(f"{name} is on {local.device}, not on {engine.device} or the CPU")
        if is_constant(local):
            raise ArgumentError(f"{name} is one expanded element, which could not be loaded")
        kind, shape = ELEMENTS.index(local.dtype), holding.shape
        for region in holding.regions:
            memory = memory_of(region.of_local(local))
            item = abi.Array(
                name.encode(), kind, len(shape), shape, not shape, region.box(), memory
            )
            item.host = local.device.type == "cpu"
            arrays.append(item)
    return array(abi.Array, arrays)


def _options_by_name(engine: Engine, groups: list[Group]) -> dict[str, Group]:
    """What a scheduler may have changed. Groups belong to a rank, so parameters are the keys."""
    kept = [
        {key: value for key, value in group.items() if key not in ("params", "param_names")}
        for group in groups
    ]
    return {slot.name: kept[slot.group] for slot in engine.slots}


def _encode(contents: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    torch.save(contents, buffer)
    try:
        _decode(buffer.getvalue())
    except pickle.UnpicklingError as error:
        raise ArgumentError(
            f"extra and the groups must be readable by torch.load(weights_only=True): {error}"
        ) from error
    return buffer.getvalue()


def _decode(blob: bytes) -> Any:
    return torch.load(io.BytesIO(blob), map_location="cpu", weights_only=True)


def save(
    engine: Engine,
    groups: list[Group],
    state: adamw.State,
    directory: StrPath,
    model: torch.nn.Module | None,
    extra: Any,
    keep: int | None,
) -> None:
    """Collective."""
    world = engine.world
    with world.together():
        if keep is not None and not 1 <= keep < 2**31:
            raise ArgumentError(f"keep is {keep}; it must be at least 1, or None to keep all")
        args = abi.SaveArgs(os.fsencode(directory), keep=keep or 0, stream=engine.stream)
        values, buffers = ({}, set()) if model is None else _model_values(engine, model)
        values |= _adamw_values(engine, state)
        options = _options_by_name(engine, groups)
        _encode(options)
    # Buffers such as BatchNorm's differ between replicas. As under DDP, the lowest rank's count.
    for name in buffers - world.claim(buffers):
        del values[name]
    for theirs in world.gather(options):
        options.update({name: theirs[name] for name in sorted(theirs.keys() - options.keys())})
    with world.together():
        arrays = _arrays(engine, values)
        args.arrays, args.array_count = arrays, len(arrays)
        if world.rank == 0:
            blob = _encode({"options": options, "extra": extra})
            args.blob, args.blob_bytes = blob, len(blob)
    call("checkpoint_save", engine.handle, args)


def _read_blob(path: StrPath) -> tuple[bytes, Any]:
    """The path of the one save that `path` means, and its contents."""
    with _opened(path) as handle:
        if not handle:
            raise Error(f"{os.fspath(path)} holds no checkpoint", "file")
        info = call("checkpoint_describe", handle)
        blob = ctypes.create_string_buffer(info.blob_bytes)
        call("checkpoint_read", handle, None, 0, blob, info.blob_bytes)
        # A save from C has no blob, or one of its own kind.
        ours = blob.raw.startswith(b"PK\3\4")
        return info.path, _decode(blob.raw) if ours else {"options": {}, "extra": blob.raw or None}


def load(
    engine: Engine,
    groups: list[Group],
    state: adamw.State,
    path: StrPath,
    model: torch.nn.Module | None,
    change_methods: bool,
) -> Any:
    """Collective. Returns the saved `extra`."""
    with engine.world.together():
        save_path, contents = _read_blob(path)
        values = {} if model is None else _model_values(engine, model)[0]
        arrays = _arrays(engine, values | _adamw_values(engine, state))
    args = abi.LoadArgs(save_path, arrays, len(arrays), None, 0, change_methods, engine.stream)
    call("checkpoint_load", engine.handle, args)
    torch.autograd.graph.increment_version([value.local for value in values.values()])
    for slot in engine.slots:
        saved = contents["options"].get(slot.name, {})
        groups[slot.group].update(item for item in saved.items() if item[0] not in STRUCTURE)
    return contents["extra"]
