"""Which part of a whole tensor this rank holds: read from a DTensor, or declared."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard

from ._binding import abi
from ._binding.library import ArgumentError
from ._binding.memory import PLAIN, unwrap

Shape = tuple[int, ...]
Value = TypeVar("Value")


@dataclass(frozen=True)
class Replicated:
    """For `Muon`'s `layouts`: every rank with a tensor of this name holds the same tensor.

    Plain tensors are taken for replicas anyway. With `gradients="partial"`, experts must be
    declared, as this or as something else.
    """


@dataclass(frozen=True)
class Local:
    """For `Muon`'s `layouts`: this tensor is not the one that other ranks hold under its name.

    Use it where each rank or pipeline stage numbers its experts or layers from 0. A checkpoint
    loads only under the same scopes.

    Args:
        scope: Ranks that give the same value, such as a pipeline stage's index, hold the same
            tensor. None means the rank.

    >>> layouts = {"*.experts.*": muonshard.Local()}
    """

    scope: int | str | None = None


@dataclass(frozen=True)
class Sharded:
    """For `Muon`'s `layouts`: this plain tensor is one rank's chunk of a larger one.

    The chunks are those that DTensor's `Shard(dim)` would cut. A checkpoint loads under any other
    sharding.

    Args:
        group: The ranks that hold the chunks, in order. Other such groups hold replicas. None means
            all ranks.
        dim: The axis that is cut.
        size: The whole length of that axis. It is needed if the chunks are uneven.
        stride: The whole is this many equal parts, such as gate and up, and the rank has its chunk
            of each.
        scope: As in `Local`: tells apart tensors of one name that different groups hold.
    """

    group: dist.ProcessGroup | None = None
    dim: int = 0
    size: int | None = None
    stride: int = 1
    scope: int | str | None = None


Layout = Replicated | Local | Sharded
Layouts = Mapping[str | torch.Tensor, Layout]

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def plain_name(name: str) -> str:
    """The name without what torch.compile and activation checkpointing add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    while True:
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            model = model.module
        elif hasattr(model, "_orig_mod"):
            model = model.get_submodule("_orig_mod")
        else:
            return model


def selects(key: str | torch.Tensor, name: str, tensor: torch.Tensor) -> bool:
    """Whether a tensor, or a pattern such as "*.experts.*", stands for this tensor."""
    return fnmatchcase(name, key) if isinstance(key, str) else key is tensor


class Selector(dict[str | torch.Tensor, Value]):
    """A map with such keys, in which tensors and plain names are found without a search."""

    @cached_property
    def _places(self) -> dict[str | torch.Tensor, int]:
        return {key: place for place, key in enumerate(self)}

    @cached_property
    def _patterns(self) -> list[str]:
        return [key for key in self if isinstance(key, str) and not set(key).isdisjoint("*?[")]

    def keys_for(self, names: Sequence[str], tensor: torch.Tensor) -> list[str | torch.Tensor]:
        """The keys that stand for a tensor with these names, in the map's order."""
        # A model's extra state may be any object.
        own: list[str | torch.Tensor] = [*names, tensor] if torch.is_tensor(tensor) else [*names]
        found = {key for key in own if key in self._places}
        found.update(key for key in self._patterns for name in names if selects(key, name, tensor))
        return sorted(found, key=self._places.__getitem__)

    def check_used(self, what: str, used: set[str | torch.Tensor], advice: str = "") -> None:
        for key in self:
            if key not in used:
                label = f"a tensor of {list(key.shape)}" if torch.is_tensor(key) else repr(key)
                raise ArgumentError(f"{what} has {label}, which matches no parameter{advice}")


def declared(layouts: Layouts, name: str, tensor: torch.Tensor) -> Layout | None:
    """The last declaration that selects the tensor."""
    if not layouts:
        return None
    selector = layouts if isinstance(layouts, Selector) else Selector(layouts)
    keys = selector.keys_for([name], tensor)
    return layouts[keys[-1]] if keys else None


def suffix_of(layout: Layout | None) -> str:
    """What sets a local tensor's name, and the keys of its state, apart from other ranks'."""
    if isinstance(layout, Sharded) and layout.scope is not None:
        return f"@{layout.scope}"
    if not isinstance(layout, Local):
        return ""
    rank = dist.get_rank() if dist.is_initialized() else 0
    return f"@{rank if layout.scope is None else layout.scope}"


def is_distributed(tensor: object) -> bool:
    return isinstance(tensor, DTensor)


def local_of(tensor: Any) -> torch.Tensor:
    """The plain tensor that holds this rank's values."""
    if type(tensor) in PLAIN:
        return tensor  # type: ignore[no-any-return]
    return unwrap(tensor._local_tensor if isinstance(tensor, DTensor) else tensor)


class Region(NamedTuple):
    """A box at `offset` in the whole tensor, which lies at `start` in the local one."""

    offset: Shape
    extent: Shape
    start: Shape

    def box(self) -> abi.Box:
        return abi.Box(self.offset, self.extent)

    def permuted(self, order: Shape) -> "Region":
        return Region(*(tuple(sides[axis] for axis in order) for sides in self))

    def of_local(self, local: torch.Tensor) -> torch.Tensor:
        return _window(local, self.start, self.extent)

    def of_whole(self, whole: torch.Tensor) -> torch.Tensor:
        return _window(whole, self.offset, self.extent)


def _window(tensor: torch.Tensor, start: Shape, extent: Shape) -> torch.Tensor:
    if tensor.shape == extent:
        return tensor
    return tensor[tuple(slice(s, s + n) for s, n in zip(start, extent, strict=True))]


def _chunk(runs: list[range], count: int, index: int) -> list[range]:
    """Chunk `index` of the concatenated runs, cut as torch.chunk does."""
    size = -(-sum(map(len, runs)) // count)
    begin, kept = index * size, []
    for run in runs:
        kept.append(run[max(begin, 0) : max(begin + size, 0)])
        begin -= len(run)
    return [run for run in kept if run]


def _cut(runs: list[range], cuts: list[tuple[int, int, int]]) -> list[range]:
    """Applies one dimension's cuts, each (mesh size, coordinate, split factor), in mesh order."""
    if not cuts:
        return runs
    (count, index, factor), later = cuts[0], cuts[1:]
    # FSDP marks its cut as strided to say that the later mesh dimensions cut first.
    if factor > 1 and factor == math.prod(cut[0] for cut in later):
        return _chunk(_cut(runs, later), count, index)
    parts = [_chunk(_chunk(runs, factor, part), count, index) for part in range(factor)]
    return _cut([run for part in parts for run in part], later)


def _regions(name: str, shape: Shape, mesh: DeviceMesh, placements: Sequence[Any]) -> list[Region]:
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return []
    cuts: list[list[tuple[int, int, int]]] = [[] for _ in shape]
    for count, index, placement in zip(mesh.shape, coordinate, placements, strict=True):
        if hasattr(placement, "dim"):
            cuts[placement.dim].append((count, index, getattr(placement, "split_factor", 1)))
        elif not placement.is_replicate():
            raise ArgumentError(
                f"{name} is placed as {placement}; it must be sharded or replicated"
            )
    axes = []
    for size, dimension_cuts in zip(shape, cuts, strict=True):
        runs = _cut([range(size)], dimension_cuts)
        starts = itertools.accumulate(map(len, runs), initial=0)
        axes.append([(run.start, len(run), at) for run, at in zip(runs, starts, strict=False)])
    return [_region(sides) for sides in itertools.product(*axes)]


def _region(sides: Sequence[tuple[int, int, int]]) -> Region:
    return Region(*(tuple(side[field] for side in sides) for field in range(3)))


@dataclass(frozen=True)
class Holding:
    """This rank's part of a whole tensor. `regions` is empty if it holds nothing."""

    shape: Shape
    regions: list[Region]
    mesh: DeviceMesh | None = None
    placements: tuple[Any, ...] = ()

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Holding":
        origin = (0,) * len(shape)
        return cls(tuple(shape), [Region(origin, tuple(shape), origin)] if all(shape) else [])

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor, layout: Layout | None = None) -> "Holding":
        shape = tuple(tensor.shape)
        if isinstance(layout, Sharded):
            if is_distributed(tensor):
                raise ArgumentError(f"{name} is a DTensor, so declare it Local, not Sharded")
            group = layout.group or dist.group.WORLD
            if group is None:
                return cls.whole(shape)
            if not -len(shape) <= layout.dim < len(shape):
                raise ArgumentError(f"{name} has no dimension {layout.dim} to be sharded along")
            if not isinstance(group, dist.ProcessGroup):
                raise ArgumentError(f"{name} is Sharded over a group that this rank is not in")
            dim = layout.dim % len(shape)
            shape = (*shape[:dim], layout.size or shape[dim] * group.size(), *shape[dim + 1 :])
            if layout.stride < 1 or shape[dim] % layout.stride:
                raise ArgumentError(f"{name} has no {layout.stride} equal parts along {dim}")
            cut = (
                _StridedShard(dim, split_factor=layout.stride) if layout.stride > 1 else Shard(dim)
            )
            mesh, placements = DeviceMesh.from_group(group, tensor.device.type), (cut,)
        elif isinstance(tensor, DTensor):
            mesh, placements = tensor.device_mesh, tensor.placements  # type: ignore[assignment]
        else:
            return cls.whole(shape)
        holding = cls(shape, _regions(name, shape, mesh, placements), mesh, placements)
        holding.check(name, local_of(tensor))
        return holding

    def local_shape(self) -> Shape:
        if not self.regions:
            return (0, *self.shape[1:])
        last = self.regions[-1]
        return tuple(map(sum, zip(last.start, last.extent, strict=True)))

    def check(self, name: str, local: torch.Tensor) -> None:
        if local.shape != self.local_shape() and (self.regions or local.numel()):
            raise ArgumentError(
                f"{name} is {list(local.shape)} on this rank, but its part of {list(self.shape)} "
                f"would be {list(self.local_shape())}"
            )

    def stacked(self, name: str, shape: Shape) -> "Holding":
        """Another tensor, spread along its first dimension over the ranks that share this one."""
        if self.mesh is None:
            return Holding.whole(shape)
        placements = tuple(Replicate() if p.is_replicate() else Shard(0) for p in self.placements)
        regions = _regions(name, shape, self.mesh, placements)
        return replace(self, shape=shape, regions=regions, placements=placements)

    def wrap(self, local: torch.Tensor) -> torch.Tensor:
        """The local tensor as torch.distributed.checkpoint must see it."""
        if self.mesh is None:
            return local
        # DTensor.from_local() would move a shard that FSDP2 has offloaded to the mesh's device.
        whole = torch.empty(self.shape, device="meta")
        meta = TensorMeta(whole.shape, whole.stride(), local.dtype)
        spec = DTensorSpec(self.mesh, tuple(self.placements), tensor_meta=meta)
        return DTensor(local, spec, requires_grad=False)

    def views_of(self, name: str, value: torch.Tensor) -> list[torch.Tensor]:
        """The regions of a tensor that is either whole or sharded as this holding is."""
        if value.shape != self.shape:
            raise ArgumentError(f"{name} is {list(value.shape)}; it must be {list(self.shape)}")
        if not is_distributed(value):
            return [region.of_whole(value) for region in self.regions]
        if Holding.of(name, value).regions != self.regions:
            raise ArgumentError(
                f"{name} is sharded in another way than the parameter. To change layouts, go "
                "through torch.distributed.checkpoint, consolidate_state_dict() or "
                "save_checkpoint()"
            )
        return [region.of_local(local_of(value)) for region in self.regions]
