"""A model's state dict, as a checkpoint sees it.

Most entries are live: they are the parameters and buffers themselves, and a load fills them in
place. The others were made by a hook or by get_extra_state(), and go back through
load_state_dict().
"""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys

from .._binding.device import is_expanded
from .._binding.library import ArgumentError, Error
from .._engine import Engine
from .._layout import (
    Holding,
    Layout,
    Layouts,
    Local,
    Sharded,
    declared,
    is_distributed,
    local_of,
    plain_name,
    suffix_of,
    unwrapped,
)
from .._slot import Slot
from . import arrays

PREFIX = "model/"


@dataclass
class Entry:
    key: str
    value: Any
    live: bool
    label: str  # its name in a save
    suffix: str  # of the label, if the entry is Local
    holding: Holding | None  # None unless it is saved as an array
    neighbour: Slot | None  # a trained parameter nearby, from which it has its suffix
    replicas_are_alike: bool  # the user or DDP says that any rank's copy may stand for the others

    @property
    def sharded(self) -> bool:
        return self.holding is not None and self.holding.mesh is not None

    @property
    def is_parameter(self) -> bool:
        return self.live and isinstance(self.value, nn.Parameter)

    def local(self) -> torch.Tensor:
        return local_of(self.value).detach()


def _tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        yield plain_name(name), tensor


def _enclosing(name: str) -> Iterator[str]:
    """The names of the modules around an entry, from the innermost to the model's own ""."""
    while name:
        name = name.rpartition(".")[0]
        yield name


def _storage(tensor: Any) -> int | None:
    local = local_of(tensor)
    if isinstance(local, torch.Tensor) and arrays.has_memory(local) and arrays.is_storable(local):
        return local.untyped_storage().data_ptr() or None
    return None


def _broadcast_buffers(model: nn.Module) -> set[int]:
    """Those that DDP overwrites with its first rank's in the next forward pass."""
    return {
        id(buffer)
        for ddp in model.modules()
        if isinstance(ddp, nn.parallel.DistributedDataParallel) and ddp.broadcast_buffers
        for name, buffer in ddp.module.named_buffers()
        if name not in ddp.parameters_to_ignore
    }


def _run_post_load_hooks(module: nn.Module) -> None:
    for hook in module._load_state_dict_post_hooks.values():
        hook(module, _IncompatibleKeys([], []))


class ModelState:
    """The entries of a model's state dict. Tied tensors count once."""

    def __init__(self, engine: Engine, layouts: Layouts, model: nn.Module | None) -> None:
        given = model is not None
        if given and not hasattr(model, "state_dict"):
            raise ArgumentError(
                f"model is a {type(model).__name__}; pass your own values as extra="
            )
        model = nn.Module() if model is None else model
        self._module = unwrapped(model)
        self._dict = self._module.state_dict(keep_vars=True)
        self._slots = {id(slot.param): slot for slot in engine.slots}
        self._layouts = layouts
        self._broadcast = _broadcast_buffers(model)
        tensors = list(_tensors(self._module))
        listed = set(map(id, self._dict.values()))
        # What the state dict shows only through a hook, if at all.
        self._hidden = [(name, tensor) for name, tensor in tensors if id(tensor) not in listed]
        self._trained_in: dict[str, dict[str, Slot]] = defaultdict(dict)
        for name, tensor in tensors:
            if slot := self._slots.get(id(tensor)):
                for module in _enclosing(name):
                    self._trained_in[module].setdefault(slot.suffix, slot)

        known = {id(tensor) for _, tensor in tensors} | self._slots.keys()
        for key in layouts if given else ():
            if torch.is_tensor(key) and not isinstance(key, nn.Parameter) and id(key) not in known:
                raise ArgumentError(
                    f"layouts has a tensor of {list(key.shape)} that is not the model's; declare "
                    "buffers after the model has been moved or cast"
                )

        self.entries: list[Entry] = []
        live, seen = {id(tensor) for _, tensor in tensors}, set()
        for key, value in self._dict.items():
            if id(value) not in live or id(value) not in seen:
                seen.add(id(value))
                self.entries.append(self._entry(key, value, id(value) in live))

    def _layout(self, name: str, value: Any) -> Layout | None:
        slot = self._slots.get(id(value))
        return slot.layout if slot else declared(self._layouts, name, value)

    def _entry(self, key: str, value: Any, live: bool) -> Entry:
        name = plain_name(key)
        layout, holding, neighbour = self._layout(name, value), None, None
        if isinstance(value, torch.Tensor):
            sharded = is_distributed(value) or (isinstance(layout, Sharded) and value.dim() > 0)
            plain = not value.is_conj() if live else not value.is_complex() and value.numel() > 0
            if sharded or (plain and arrays.is_storable(value)):
                holding = Holding.of(name, value, layout if sharded else None)
        if layout is None and id(value) not in self._slots:
            # In a module whose parameters are all Local to one scope, so is everything else.
            nearest = next(filter(None, map(self._trained_in.get, _enclosing(name))), {})
            neighbour = next(iter(nearest.values())) if len(nearest) == 1 else None
        suffix = neighbour.suffix if neighbour else suffix_of(layout)
        alike = id(value) in self._broadcast or not (layout is None or isinstance(layout, Sharded))
        return Entry(key, value, live, PREFIX + name + suffix, suffix, holding, neighbour, alike)

    def is_cut_from_a_shard(self, entry: Entry) -> bool:
        """Whether a hook made this plain tensor from one rank's part of a sharded one."""
        if entry.live or entry.holding is None or entry.sharded or entry.suffix:
            return False
        modules = set(islice(_enclosing(plain_name(entry.key)), 2))
        return any(
            _storage(tensor) == _storage(entry.value)
            if is_distributed(tensor)
            else isinstance(self._layout(name, tensor), Sharded | Local)
            for name, tensor in self._hidden
            if not modules.isdisjoint(islice(_enclosing(name), 2))
        )

    def snapshot(self, keys: list[str]) -> Callable[[], None]:
        """A function that undoes load() of these keys."""
        before = {key: self._dict[key] for key in keys}
        before = {
            key: value.detach().clone() if torch.is_tensor(value) else copy.deepcopy(value)
            for key, value in before.items()
        }
        hidden = [local_of(tensor).detach() for _, tensor in self._hidden if keys]
        kept = [
            (local, arrays.host_copy(local))
            for local in hidden
            if arrays.is_storable(local) and not local.is_meta
        ]

        def restore() -> None:
            try:
                self.load(before)
            finally:  # a hook may round, so its round trip is not enough
                for local, values in kept:
                    arrays.fill(local, arrays.converted("", values, local))

        return restore

    def finish(self, values: dict[str, Any]) -> None:
        """As load(), once the live entries are filled, for hooks that compute from the weights."""
        if values:
            self.load(values)
        else:
            self._module.apply(_run_post_load_hooks)

    def load(self, values: dict[str, Any]) -> None:
        """Takes some of the entries that cannot be filled in place."""
        if not values:
            return
        # Hooks may need the other keys too. Those are copied onto themselves.
        whole: Any = OrderedDict(
            (entry.key, entry.value)
            for entry in self.entries
            if entry.live and entry.holding and not is_expanded(entry.local())
        )
        whole.update(values)
        whole._metadata = getattr(self._dict, "_metadata", None)
        refused = self._module.load_state_dict(whole, strict=False).unexpected_keys
        storages = {_storage(tensor) for _, tensor in self._hidden} - {None}
        for key in values.keys() & refused:
            # With no hook for loading, a view still leads back to the tensor that it was cut from.
            if _storage(self._dict[key]) not in storages:
                raise Error(f"the model lists {key}, but cannot load it", "mismatch")
            local_of(self._dict[key]).detach().copy_(local_of(values[key]))
