"""One trained parameter on this rank: its slot in the tables that a step passes to the library.

The library takes a parameter as pieces, which are boxes of the whole tensor with their addresses. A
slot remembers those addresses, so that a step has only to compare them.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import TypeVar

import torch
from torch.distributed.tensor import DTensor

from ._binding import abi
from ._binding.device import dtype_of, memory_of
from ._binding.library import ArgumentError
from ._binding.memory import check_readable, check_wrapper, is_aligned, is_irregular
from ._layout import Holding, Layout, Region, Shape, is_distributed, local_of, suffix_of

Value = TypeVar("Value")


@lru_cache(maxsize=1024)
def shared(value: Value) -> Value:
    """One object for equal values, so that a step's comparisons find it in the cache."""
    return value


def gradient_attribute(param: torch.Tensor) -> str:
    """Megatron-Core adds gradients up in `main_grad`, and leaves `grad` empty."""
    has_main = param.grad is None and getattr(param, "main_grad", None) is not None
    return "main_grad" if has_main else "grad"


def gradient_of(param: torch.Tensor) -> torch.Tensor | None:
    gradient = param.grad
    return getattr(param, "main_grad", None) if gradient is None else gradient


class Slot:
    """A parameter's pieces, and what its weight and gradient looked like when last seen."""

    __slots__ = (
        "adamw_memory",
        "address",
        "bytes",
        "distributed",
        "dtype",
        "first_piece",
        "gradient_bytes",
        "gradient_dtype",
        "gradient_spec",
        "gradient_strides",
        "group",
        "holding",
        "layout",
        "lines",
        "lines_address",
        "local_shape",
        "momentum_address",
        "momentum_bytes",
        "momentum_dtype",
        "momentum_key",
        "momentum_strides",
        "name",
        "order",
        "owner_keys",
        "param",
        "passive",
        "placeholder",
        "placements",
        "places",
        "strides",
        "suffix",
    )

    def __init__(
        self,
        name: str,
        param: torch.Tensor,
        group: int,
        passive: bool,
        layout: Layout | None,
        momentum_dtype: torch.dtype = torch.float32,
        order: Shape | None = None,
    ) -> None:
        self.order = order  # of the axes as the library sees them, if that is another
        self.suffix = suffix_of(layout)
        self.name = name + self.suffix
        self.param = param
        self.group = group
        self.passive = passive
        self.layout = layout
        check_readable(name, local_of(param))
        check_wrapper(name, getattr(param, "_local_tensor", param))
        self.holding = Holding.of(name, param, layout)
        self.placements = self.holding.placements
        self.distributed = is_distributed(param)
        self.dtype = param.dtype
        expected = getattr(param, "grad_dtype", None) or param.dtype
        gradient = gradient_of(param)
        self.gradient_dtype = expected if gradient is None else gradient.dtype
        self.local_shape = self.weight().shape
        self.address, self.bytes = 0, shared(self.weight().numel() * self.dtype.itemsize)
        self.strides: tuple[int, ...] = ()
        self.note_weight()
        self.gradient_bytes = 0
        self.first_piece = 0
        self.gradient_spec: object = None  # of the latest DTensor that was placed as the weight is
        self.momentum_key = shared("momentum_buffer" + self.suffix)
        self.momentum_address: int | None = None  # of the tensor that the library has borrowed
        self.momentum_bytes = 0
        self.momentum_dtype = momentum_dtype
        self.lines: Holding | None = None  # of NorMuon's second moment, if the holders keep one
        self.lines_address: int | None = None
        self.adamw_memory: tuple[object, ...] = ()  # of its state, when that was last checked
        self.momentum_strides: tuple[int, ...] = ()
        self.owner_keys: tuple[str, ...] = ()  # of the state that is on the owner
        self.placeholder: object = None  # what the parameter's entry has under those keys
        self.gradient_strides: tuple[int, ...] | None = None
        # For each piece, in the gradient table: the distance in words from the first piece's
        # pointer, and the pointer's distance in bytes from the start of the gradient.
        self.places: tuple[tuple[int, int], ...] = ()

    @property
    def algorithm(self) -> str:
        return "adamw" if self.passive else "muon"

    def weight(self) -> torch.Tensor:
        return local_of(self.param)

    def note_weight(self) -> bool:
        """Returns whether the weight has moved."""
        weight = self.weight()
        if (weight.data_ptr(), weight.stride()) == (self.address, self.strides):
            return False
        check_readable(self.name, weight)
        if is_irregular(weight):
            raise ArgumentError(
                f"{self.name} is an expanded, overlapping or negated view, so it cannot be updated"
            )
        if not is_aligned(weight):
            weight.data = weight.detach().clone()
        self.address, self.strides = weight.data_ptr(), shared(weight.stride())
        return True

    def gradient(self) -> torch.Tensor | None:
        """This rank's part of the gradient, first brought to a form that the library can read."""
        gradient, attribute = gradient_of(self.param), gradient_attribute(self.param)
        if gradient is None:
            return None
        if isinstance(gradient, DTensor):
            # Sequence parallelism leaves the gradients of replicated weights as partial sums.
            if gradient.placements != self.placements:
                gradient = gradient.redistribute(placements=self.placements)
                setattr(self.param, attribute, gradient)
            if hasattr(gradient._local_tensor, "trigger_wait"):
                gradient._local_tensor = gradient._local_tensor.trigger_wait()
        what, local = f"the gradient of {self.name}", local_of(gradient)
        check_readable(what, local)
        check_wrapper(what, getattr(gradient, "_local_tensor", gradient))
        if is_irregular(local):
            gradient = gradient.clone(memory_format=torch.contiguous_format)
            setattr(self.param, attribute, gradient)
        return local_of(gradient)

    def local_gradient(self) -> torch.Tensor | None:
        """The same without the checks, for a step that has made them."""
        gradient = gradient_of(self.param)
        return None if gradient is None else local_of(gradient)

    def views(self, local: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
        """Each nonempty piece's index, with its part of a tensor shaped like the local weight."""
        for piece, region in enumerate(self.holding.regions, self.first_piece):
            yield piece, self.arranged(region.of_local(local))

    def arranged(self, view: torch.Tensor) -> torch.Tensor:
        """A part of a tensor that is shaped like the weight, as the library must see it."""
        return view.permute(self.order) if self.order else view

    def box(self, region: Region) -> abi.Box:
        return (region.permuted(self.order) if self.order else region).box()

    def pieces(self, template: abi.Parameter, partial: bool, holders: bool) -> list[abi.Piece]:
        """One piece at least, since an empty one still learns whether the parameter is active."""
        shape = self.holding.shape or (1,)
        shape = tuple(shape[axis] for axis in self.order) if self.order else shape
        nothing = (0,) * len(shape)
        pieces = []
        for region in self.holding.regions or [Region(nothing, nothing, nothing)]:
            piece = abi.Piece(
                template, whole=not region.extent, box=self.box(region), group=self.group
            )
            parameter = piece.parameter
            parameter.name = self.name.encode()
            parameter.dims, parameter.shape = len(shape), shape
            parameter.weight_type = dtype_of(self.name, self.dtype)
            parameter.gradient_type = dtype_of(f"the gradient of {self.name}", self.gradient_dtype)
            parameter.partial = partial
            parameter.momentum_type = dtype_of(self.name, self.momentum_dtype)
            piece.holds_second_moment = self.lines is not None
            piece.holds_momentum = holders and not self.passive
            if self.holding.regions:
                piece.weight = memory_of(self.arranged(region.of_local(self.weight())))
            pieces.append(piece)
        return pieces
