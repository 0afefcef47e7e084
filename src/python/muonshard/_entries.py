"""`optimizer.state`: one dict for each parameter, which we call its entry.

AdamW's moments, and a momentum that is on its holders, are tensors there, laid out like the
parameter. So is NorMuon's second moment, in a shape of its own. Between steps they are the user's
to read, change, move or delete. So each step looks at them again, and keeps no reference to them.
State that lives on a matrix's owner has a placeholder. Any other key is somebody else's, such as a
wrapping optimizer's, and is only saved and loaded.

The keys of a `Local` parameter end in its scope, so that torch.distributed.checkpoint keeps them
apart from other ranks'.
"""

import math
import re
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple, NoReturn

import torch

from ._binding import abi
from ._binding.library import ArgumentError
from ._binding.memory import check_readable, has_address, is_aligned
from ._layout import Holding, Shape, is_distributed, local_of
from ._slot import Slot

State = MutableMapping[Any, Any]

MOMENTUM, SECOND_MOMENT = "momentum_buffer", "second_moment"
_OURS = {
    "muon": re.compile(
        rf"({MOMENTUM}|{SECOND_MOMENT}|step|seed|delayed|delayed_update|(basis|singular_values)_\d+)"
    ),
    "adamw": re.compile("step|exp_avg|exp_avg_sq"),
}


class Placeholder:
    """Stands for one parameter's state on the owners, until that is replaced.

    It holds no value, so a step refuses any but the parameter's own: see `restore_placeholders`.
    """

    def __repr__(self) -> str:
        return "<on the matrix's owner; state_dict() reads it>"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"this state is on the matrix's owner, so it has no {name!r} here. Assign a tensor to "
            "its key, delete the key, or read it with state_dict()"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        """An assignment to `data`, as if this were a tensor, would otherwise have no effect."""
        self.__getattr__(name)


def without_placeholders(entry: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in entry.items() if not isinstance(value, Placeholder)}


def restore_placeholders(
    state: State, params: Mapping[str, torch.Tensor], own: Mapping[str, object]
) -> ArgumentError | None:
    """Returns an error if a placeholder is not the `own` one, which it puts back if it can."""
    refused = []
    for name, param in params.items():
        entry, mine = state.get(param, {}), own.get(name)
        if keys := [k for k, v in entry.items() if isinstance(v, Placeholder) and v is not mine]:
            refused.append(name)
            if mine:  # in a new dict, since this one may belong to another parameter too
                state[param] = entry | dict.fromkeys(keys, mine)
    if not refused:
        return None
    return ArgumentError(
        f"the state of {refused[0]} was given a placeholder that is a copy, or another parameter's "
        "or optimizer's, and holds no value. Assign tensors from state_dict(), or use "
        "load_state_dict()"
    )


class Entries(defaultdict[Any, Any]):
    """`optimizer.state` itself.

    torch.distributed.checkpoint steps once to get a state if this is false, and otherwise takes the
    state for complete. So before the first plan, entries that a mere look has made do not count.
    """

    planned = False

    def __bool__(self) -> bool:
        return any(self.planned or not isinstance(entry, dict) or entry for entry in self.values())


def foreign(entry: Mapping[Any, Any], algorithm: str, suffix: str) -> dict[Any, Any]:
    """The items of an entry that are not ours."""
    ours = _OURS[algorithm].fullmatch
    return {key: value for key, value in entry.items() if not ours(str(key).removesuffix(suffix))}


def drop_second_moment(entry: Any) -> None:
    for key in list(entry) if isinstance(entry, dict) else ():
        if str(key).partition("@")[0] == SECOND_MOMENT:
            del entry[key]


class Form(NamedTuple):
    """How this rank keeps one value of an entry."""

    slot: Slot
    holding: Holding
    shape: Shape  # of the local tensor
    dtype: torch.dtype

    def zeros(self) -> torch.Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.slot.weight().device)

    def wrap(self, local: torch.Tensor) -> torch.Tensor:
        """A DTensor if the parameter is one."""
        return self.holding.wrap(local) if self.slot.distributed else local

    def assembled(self, what: str, value: torch.Tensor) -> torch.Tensor:
        """A new local tensor with this rank's part of a value that is whole, or sharded alike."""
        views, local = self.holding.views_of(what, value), self.zeros()
        for region, view in zip(self.holding.regions, views, strict=True):
            region.of_local(local).copy_(view)
        return local

    def local_part(self, what: str, value: Any) -> torch.Tensor:
        """The same for a value that may be that part already.

        It is the value's own memory if the library can use that, and otherwise a copy.
        """
        if not isinstance(value, torch.Tensor):
            raise ArgumentError(f"{what} is a {type(value).__name__}; it must be a tensor")
        local = local_of(value)
        check_readable(what, local)
        if local.shape != self.shape:
            return self.assembled(what, value)
        if is_distributed(value):
            self.holding.views_of(what, value)
        if is_usable(local, self.shape, self.slot.weight().device, self.dtype):
            return local
        return self.zeros().copy_(local)


def form_of(slot: Slot, key: str | None = None) -> Form:
    """That of one of our keys. Any other value is like the parameter."""
    if key == SECOND_MOMENT and slot.lines:
        return Form(slot, slot.lines, slot.lines.local_shape(), torch.float32)
    dtype = slot.momentum_dtype if key == MOMENTUM else torch.float32
    return Form(slot, slot.holding, slot.local_shape, dtype)


def is_usable(
    local: Any, shape: Shape, device: torch.device, dtype: torch.dtype = torch.float32
) -> bool:
    return (
        type(local) is torch.Tensor
        and local.dtype is dtype
        and local.shape == shape
        and local.device == device
        and local.is_contiguous()
        and not local.is_neg()
        and (has_address(local) or not local.numel())
        and is_aligned(local)
    )


def held(entry: dict[str, Any], slot: Slot, key: str) -> torch.Tensor:
    """The local tensor under one of our keys. It is first made, or brought back, if need be."""
    form, key = form_of(slot, key), key + slot.suffix
    value, what = entry.get(key), f"the {key} of {slot.name}"
    local = form.zeros() if value is None else form.local_part(what, value)
    if is_distributed(value) != slot.distributed or local is not local_of(value):
        entry[key] = form.wrap(local)
    return local


def require_finite(what: str, tensors: Iterable[torch.Tensor]) -> None:
    """A step would drop each update that comes from such a state, and so freeze the matrix."""
    if not all(math.isfinite(end) for t in tensors if t.numel() for end in t.detach().aminmax()):
        raise ArgumentError(f"{what} is not finite")


def as_scalar(number: int) -> torch.Tensor:
    """As a signed integer with the same 64 bits."""
    return torch.tensor(_signed(number), device="cpu")


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


class Progress:
    """`step` and `seed` in the entries of Muon's parameters. They show the whole optimizer's.

    All entries share one tensor for each, so a step need not visit them. They must be listed there,
    because a flattened load of torch.distributed.checkpoint passes on only the keys that are.
    """

    def __init__(self) -> None:
        self._tensors: weakref.WeakValueDictionary[str, torch.Tensor] = (
            weakref.WeakValueDictionary()
        )

    def list_in(self, entry: dict[str, Any], suffix: str) -> None:
        for key in ("step", "seed"):
            tensor = self._tensors.get(key)
            if tensor is None or not has_address(tensor):
                tensor = self._tensors[key] = as_scalar(0)
            entry[key + suffix] = tensor

    def show(self, progress: abi.Progress) -> None:
        for key, number in (("step", progress.steps), ("seed", progress.seed)):
            tensor = self._tensors.get(key)
            if tensor is not None and tensor.data_ptr():
                tensor.fill_(_signed(number))
