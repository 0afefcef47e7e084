"""AdamW groups, on PyTorch's fused kernel. Each rank updates the part that it holds.

The arithmetic and the moments are fp32, whatever the weight's type. A 16-bit weight is updated as
an fp32 copy, which the library rounds back stochastically. The user's gradients are never written.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._utils import _unflatten_dense_tensors

from . import _entries as entries
from ._binding import abi
from ._binding.device import DTYPES, memory_of
from ._binding.library import array, call
from ._binding.memory import check_readable
from ._engine import Engine
from ._layout import Region
from ._options import Group, is_cautious
from ._slot import Slot

KEYS = ("step", "exp_avg", "exp_avg_sq")
_ONE = torch.ones((), dtype=torch.float32, device="cpu")

# Copies are made for about this many elements at a time: what a CPU's cache holds, or enough to
# hide a GPU's launches.
_BATCH_ELEMENTS = {"cpu": 2**20, "cuda": 2**25}


def state_of(state: entries.State, slot: Slot) -> list[torch.Tensor]:
    """The local tensors of KEYS. They are first made, or brought back to the weight, if need be."""
    entry, suffix = state.setdefault(slot.param, {}), slot.suffix
    step: Any = entry.get("step" + suffix)
    average: Any = entry.get("exp_avg" + suffix)
    square: Any = entry.get("exp_avg_sq" + suffix)
    if slot.distributed:
        average, square = (getattr(moment, "_local_tensor", None) for moment in (average, square))
    plain = type(step) is type(average) is type(square) is torch.Tensor
    if plain and _memory(step, average, square) == slot.adamw_memory:
        return [step, average, square]
    device = slot.weight().device
    if not entries.is_usable(step, (), device):
        if isinstance(step, torch.Tensor):
            check_readable(f"the step of {slot.name}", step)
        count = 0.0 if step is None else float(step)
        step = entry["step" + suffix] = torch.tensor(count, dtype=torch.float32, device=device)
    tensors = [step, *(entries.held(entry, slot, key) for key in KEYS[1:])]
    slot.adamw_memory = _memory(*tensors)
    return tensors


def _memory(step: torch.Tensor, average: torch.Tensor, square: torch.Tensor) -> tuple[Any, ...]:
    """Enough to tell, quickly, that tensors are those that were checked before."""
    return (
        (step.data_ptr(), step.dtype),
        (average.data_ptr(), average.nbytes, average.stride()),
        (square.data_ptr(), square.nbytes, square.stride()),
    )


def _is_dense_fp32(tensor: torch.Tensor) -> bool:
    """The kernel walks raw fp32 memory."""
    return tensor.dtype is torch.float32 and tensor.is_contiguous()


@dataclass(slots=True)
class _Part:
    """Rows of a parameter's local tensors. The `regions` start within those rows."""

    slot: Slot
    regions: list[Region]
    weight: torch.Tensor
    gradient: torch.Tensor
    step: torch.Tensor
    average: torch.Tensor
    square: torch.Tensor
    size: int  # in elements
    in_place: bool  # the kernel can update the weight itself
    last: bool = True  # of its parameter

    def cut(self, elements: int) -> Iterator["_Part"]:
        if self.size <= elements or len(self.regions) > 1:
            yield self
            return
        offset, _, start = self.regions[0]
        length = len(self.weight)
        count = max(elements * length // self.size, 1)
        for first in range(0, length, count):
            rows = slice(first, first + count)
            weight = self.weight[rows]
            region = Region((offset[0] + first, *offset[1:]), tuple(weight.shape), start)
            tensors = self.gradient[rows], self.step, self.average[rows], self.square[rows]
            last = rows.stop >= length
            yield _Part(self.slot, [region], weight, *tensors, weight.numel(), self.in_place, last)


def _batches(parts: list[_Part], elements: int) -> Iterator[list[_Part]]:
    """Parts whose copies take about this many elements. No two are of one parameter."""
    batch: list[_Part] = []
    copied = 0
    for whole in parts:
        for part in whole.cut(elements) if whole.size > elements else (whole,):
            if batch and (copied + part.size > elements or not batch[-1].last):
                yield batch
                batch, copied = [], 0
            batch.append(part)
            copied += part.size
    if batch:
        yield batch


def _copies(tensors: list[torch.Tensor], scratch: torch.Tensor) -> list[torch.Tensor]:
    """Dense fp32 copies, one after the other from the start of `scratch`."""
    if not tensors:
        return []
    copies = list(_unflatten_dense_tensors(scratch, tensors))
    torch._foreach_copy_(copies, tensors)
    return copies


def _run_kernel(
    group: Group, parts: list[_Part], values: list[torch.Tensor], gradients: list[torch.Tensor]
) -> None:
    steps = [part.step for part in parts]
    if steps[0].is_cpu:
        torch._foreach_add_(steps, _ONE, alpha=1)  # a number would be made a tensor for each
    else:
        torch._foreach_add_(steps, 1)
    torch._fused_adamw_(
        values,
        gradients,
        [part.average for part in parts],
        [part.square for part in parts],
        [],
        steps,
        amsgrad=False,
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        lr=float(group["lr"]),
        weight_decay=0.0 if is_cautious(group) else float(group["weight_decay"]),
        eps=float(group["eps"]),
        maximize=False,
    )


def _decay_cautiously(
    group: Group, part: _Part, value: torch.Tensor, scratch: torch.Tensor
) -> None:
    """Where the update, which has the sign of the average, shrinks the old weight too."""
    shrunk = scratch.copy_(part.weight).mul_(part.average).ge_(0).mul_(part.weight)
    value.sub_(shrunk, alpha=float(group["lr"]) * float(group["weight_decay"]))


def _round(
    engine: Engine, updated: list[tuple[_Part, torch.Tensor]], scratch: torch.Tensor
) -> None:
    steps = torch.stack([part.step for part, _ in updated], out=scratch[: len(updated)]).tolist()
    items = [
        abi.Rounding(
            part.slot.first_piece,
            region.box() if region.extent else abi.Box((0,), (1,)),
            int(step),
            DTYPES.index(part.weight.dtype),
            memory_of(region.of_local(values)),
            memory_of(region.of_local(part.weight)),
        )
        for (part, values), step in zip(updated, steps, strict=True)
        for region in part.regions
    ]
    call("weights_round", engine.handle, array(abi.Rounding, items), len(items), engine.stream)


class Step:
    """One step of all AdamW groups.

    It is made before the ranks agree to step, and takes all its memory then. So running out of
    memory leaves no step half taken.
    """

    def __init__(
        self, engine: Engine, groups: list[Group], state: entries.State, may_scale: bool
    ) -> None:
        """With `may_scale`, the gradients may turn out to need clipping or unscaling."""
        self._engine = engine
        self._elements = _BATCH_ELEMENTS[engine.device.type]
        self._idle: list[tuple[Slot, torch.Tensor]] = []  # with nothing to update on this rank
        # By group, and by whether the kernel can read both the weight and the gradient as they are.
        self._parts: dict[tuple[int, bool], list[_Part]] = defaultdict(list)
        cautious = list(map(is_cautious, groups))
        for slot in engine.passive:
            step, average, square = state_of(state, slot)
            regions, gradient = slot.holding.regions, engine.passive_gradient(slot)
            if gradient is None or not regions:
                self._idle.append((slot, step))
                continue
            weight = slot.weight()
            dense = _is_dense_fp32(weight) and not cautious[slot.group]
            part = _Part(
                slot, regions, weight, gradient, step, average, square, weight.numel(), dense
            )
            self._parts[slot.group, dense and _is_dense_fp32(gradient)].append(part)
        copied = [
            p
            for (_, direct), parts in self._parts.items()
            if may_scale or not direct
            for p in parts
        ]
        if copied:
            sizes = [part.size for part in copied]
            large = (part for part in copied if part.size > self._elements)
            room = max(
                [
                    min(sum(sizes), self._elements),
                    *(next(p.cut(self._elements)).size for p in large),
                ]
            )
            self._values, self._gradients = torch.empty(
                2, room, dtype=torch.float32, device=engine.device
            )

    def take(self, groups: list[Group], gradient_scale: float) -> None:
        """Between the engine's begin() and end()."""
        is_active = self._engine.is_active
        for slot, step in self._idle:
            if is_active(slot):
                step.add_(_ONE)
        for (index, direct), members in self._parts.items():
            parts = [part for part in members if is_active(part.slot)]
            if parts and direct and gradient_scale == 1:
                weights, gradients = [p.weight for p in parts], [p.gradient for p in parts]
                _run_kernel(groups[index], parts, weights, gradients)
                continue
            for batch in _batches(parts, self._elements):
                self._take_on_copies(groups[index], batch, gradient_scale)

    def _take_on_copies(self, group: Group, parts: list[_Part], gradient_scale: float) -> None:
        gradients = _copies([part.gradient for part in parts], self._gradients)
        if gradient_scale != 1:
            self._gradients[: sum(part.size for part in parts)].mul_(gradient_scale)
        copied = [part for part in parts if not part.in_place]
        copies = _copies([part.weight for part in copied], self._values)
        remaining = iter(copies)
        values = [part.weight if part.in_place else next(remaining) for part in parts]
        _run_kernel(group, parts, values, gradients)
        if is_cautious(group):
            for part, value, scratch in zip(parts, values, gradients, strict=True):
                _decay_cautiously(group, part, value, scratch)
        narrow = []
        for part, value in zip(copied, copies, strict=True):
            if part.weight.dtype is torch.float32:
                part.weight.copy_(value)
            else:
                narrow.append((part, value))
        if narrow:
            _round(self._engine, narrow, self._gradients)
        if not parts[-1].last:
            parts[-1].step.sub_(1)  # the kernel will advance it again, for the next rows
