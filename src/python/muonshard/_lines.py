"""NorMuon's second moment: a running mean for each line of each matrix of a parameter.

It is one tensor, `[matrices in the stack, lines of all blocks]`. Ranks that hold whole matrices
keep their part beside the momentum. If any rank has part of a matrix, the owners keep them all.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from . import _options as options
from ._layout import Holding, Layouts, Region, Shape, declared
from ._options import Group
from ._slot import Slot


def _is_normalized(group: Group) -> bool:
    return group["algorithm"] == "muon" and group.get("normalize") not in (None, False, "none")


def _shape(shape: Shape, group: Group) -> Shape:
    """As the library's schema has it, which cannot be asked before there is a plan."""
    flat = group["cut"] == "flatten"
    stack, rows, cols = (
        (1, shape[0], math.prod(shape[1:])) if flat else (math.prod(shape[:-2]), *shape[-2:])
    )
    outputs, inputs = (cols, rows) if group["transposed"] else (rows, cols)
    split = group["split"]
    sizes = split if isinstance(split, Sequence) else [1] * (split or 1)
    blocks = [
        (outputs, inputs * size // sum(sizes))
        if group["split_inputs"]
        else (outputs * size // sum(sizes), inputs)
        for size in sizes
    ]
    return stack, sum(block[0] if group["normalize"] == "rows" else max(block) for block in blocks)


def _has_whole_matrices(name: str, holding: Holding, group: Group) -> bool:
    """It goes by the placements, so all ranks that share the parameter answer alike."""
    is_stack = (
        len(holding.shape) == 3
        and group["cut"] != "flatten"
        and not options.axis_order(name, 3, group)
    )
    return all(p.is_replicate() or (is_stack and p.dim == 0) for p in holding.placements)


def any_cut(groups: list[Group], layouts: Layouts) -> bool:
    """Whether this rank shares a normalized matrix with another, part by part."""
    members: list[tuple[Group, str, torch.Tensor]] = [
        (g, *pair) for g in filter(_is_normalized, groups) for pair in options.named(g)
    ]
    return not all(
        _has_whole_matrices(name, Holding.of(name, param, declared(layouts, name, param)), group)
        for group, name, param in members
    )


def holding_of(slot: Slot, group: Group) -> Holding | None:
    """The part that goes with a rank's whole matrices. None without `normalize`."""
    if not _is_normalized(group):
        return None
    whole, order = slot.holding, options.axis_order(slot.name, len(slot.holding.shape), group)
    shape = _shape(tuple(whole.shape[axis] for axis in order) if order else whole.shape, group)
    if all(region.extent == whole.shape for region in whole.regions):
        regions = Holding.whole(shape).regions if whole.regions else []
    else:
        regions = [
            Region((r.offset[0], 0), (r.extent[0], shape[1]), (r.start[0], 0))
            for r in whole.regions
        ]
    return replace(whole, shape=shape, regions=regions)
