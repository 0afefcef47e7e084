"""The library's optimizer for a fixed set of parameters, and the tables that a step passes to it.

The library plans once, for the parameters that it is given. Users may add, thaw, cast or move
parameters at any time. So each step compares them with what was planned for: new addresses are
passed on, and any other change makes the caller build a new engine, which plans again.
"""

import copy
import ctypes
import operator
import re
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from . import _entries as entries
from . import _lines as lines
from . import _options as options
from ._binding import abi, signals
from ._binding.device import memory_of, stream_of
from ._binding.library import ArgumentError, Error, array, call
from ._binding.memory import check_apart
from ._binding.world import World
from ._layout import Selector, declared, local_of
from ._options import Group
from ._replicas import check_equal_weights, require_declaration
from ._settings import Settings
from ._slot import Slot, shared

_GRADIENT_WORDS = ctypes.sizeof(abi.Gradient) // 8
_ONE_TENSOR = (
    "have been replaced by one tensor. Accelerate's FSDP2 does that to parameters on the meta "
    'device, which it cannot tell apart: call model.to_empty(device="cpu") first'
)
_LAYER = re.compile(r"((?:[^.]+\.)*?)(\d+)\b")


def is_trained(param: torch.Tensor) -> bool:
    return param.requires_grad or param.grad is not None


def _device_of(slots: Sequence[Slot]) -> torch.device:
    if not slots:
        return torch.empty(0, device="cuda" if torch.cuda.is_initialized() else "cpu").device
    first = slots[0].weight().device
    for slot in slots:
        device = slot.weight().device
        if device != first:
            raise ArgumentError(f"{slot.name} is on {device}, but {slots[0].name} is on {first}")
    return first


def _in_forward_order(slots: list[Slot]) -> list[Slot]:
    """By layer, which groups cut across. Gradients that are handed over leave in reverse order."""
    towers: dict[str, int] = {}

    def depth(slot: Slot) -> tuple[int, int]:
        found = _LAYER.match(slot.name)
        tower, layer = found.groups() if found else (slot.name, 0)
        return towers.setdefault(tower, len(towers)), int(layer)

    return sorted(slots, key=depth)


class Engine:
    """Holds the tables that a step passes to the library, and notices when they are outdated."""

    def __init__(
        self,
        world: World,
        groups: list[Group],
        settings: Settings,
        stateful: set[torch.Tensor],
        old: "Engine | None",
    ) -> None:
        """Collective. Frozen parameters are left out, unless they are `stateful`.

        It takes over the library's optimizer from an `old` engine, with the state that owners keep.
        """
        self.world = world
        self.settings = settings
        self.slots: list[Slot] = []
        self._frozen: list[torch.Tensor] = []
        with world.together():
            # A copy, since a list of sizes or coefficients can be changed in place.
            self._plan = [
                (copy.deepcopy(options.structure_of(group)), list(group["params"]))
                for group in groups
            ]
            self._choose_slots(groups, stateful)
            self.slots = _in_forward_order(self.slots)
            self.device = _device_of(self.slots)
            self._check_apart()
            config = settings.config(self.device)
        self._agree_on_placement(groups, old)
        with world.together():
            pieces = self._describe(groups)
        if settings.partial and world.trainers > 1:
            check_equal_weights(world, self.slots)
        self._serial: int
        self.handle: int | None
        self._serial, self.handle = self._create(config, pieces, old)
        self.drop: weakref.finalize[..., Engine] = weakref.finalize(self, world.drop, self._serial)

        self.passive = [slot for slot in self.slots if slot.passive]
        self.matrices = [slot for slot in self.slots if not slot.passive]
        self.params = [slot.param for slot in self.slots]
        self._block_counts = {s.name: options.block_count(groups[s.group]) for s in self.matrices}
        self._momenta_moved = False
        self.progress = entries.Progress()
        self._rates: list[Any] = [None] * len(groups)
        self._groups = (abi.Group * len(groups))()
        self._gradients = (abi.Gradient * max(len(pieces), 1))()
        self._words = memoryview(self._gradients).cast("B").cast("Q")
        self._active = (ctypes.c_bool * len(pieces))()
        self._arguments = abi.StepArgs(self._groups, len(groups), self._gradients)
        self._arguments.active = self._active
        self._stand_ins: dict[Slot, torch.Tensor] = {}
        self._handed: dict[Slot, tuple[torch.Tensor, int]] = {}

    def _create(
        self, config: abi.Config, pieces: Any, old: "Engine | None"
    ) -> tuple[int, int | None]:
        if old is None:
            return self.world.create_optimizer(config, pieces)
        self.world.replan(old._serial, config, pieces, self.stream)
        old.drop.detach()
        return old._serial, old.handle

    def _agree_on_placement(self, groups: list[Group], old: "Engine | None") -> None:
        """One rank's state cap, or one stage's method, decides for all."""
        world, settings = self.world, self.settings
        mine = (
            settings.wants_owners(world.services),
            settings.momentum_on == "holders",
            options.keeps_state_on_owners(groups, settings.delay),
            # Second moments that have gone to the owners stay there.
            lines.any_cut(groups, settings.layouts) or bool(old and old._cut),
            any(group["params"] for group in groups),
        )
        owners, holders, others, cut, any_params = map(
            any, zip(*world.allgather(bytes(mine)), strict=True)
        )
        if owners and holders:
            raise ArgumentError("ranks differ in momentum_on")
        if not any_params:
            raise ArgumentError("the optimizer has no parameters on any rank")
        self.holders = not owners
        self._cut: bool = cut
        self.state_is_local = self.holders and not others and not cut
        for slot in self.slots if self.holders and not (settings.delay or cut) else ():
            slot.lines = lines.holding_of(slot, groups[slot.group])

    def _choose_slots(self, groups: list[Group], stateful: set[torch.Tensor]) -> None:
        layouts = Selector(self.settings.layouts)
        names: dict[int, str] = {}
        for index, group in enumerate(groups):
            for name, param in options.named(group):
                if names.setdefault(id(param), name) != name:
                    raise ArgumentError(f"{names[id(param)]} and {name} {_ONE_TENSOR}")
                if not is_trained(param) and param not in stateful:
                    self._frozen.append(param)
                    continue
                options.check_shape(name, param, group)
                passive = group["algorithm"] == "adamw"
                order = options.axis_order(name, param.dim(), group)
                slot = Slot(
                    name,
                    param,
                    index,
                    passive,
                    declared(layouts, name, param),
                    self.settings.momentum_dtype,
                    order,
                )
                if self.settings.partial and self.world.trainers > 1:
                    require_declaration(slot, group)
                if all(slot.holding.shape):
                    self.slots.append(slot)
        named = [pair for group in groups for pair in options.named(group)] if layouts else []
        used = {key for name, param in named for key in layouts.keys_for([name], param)}
        # The other tensors of a model concern only its checkpoints.
        used |= {key for key in layouts if torch.is_tensor(key) and not key.requires_grad}
        layouts.check_used("layouts", used, "; to declare a buffer, pass the tensor as the key")

    def _check_apart(self) -> None:
        check_apart((slot.name, slot.weight()) for slot in self.slots)
        self._moved = False

    def _describe(self, groups: list[Group]) -> Any:
        templates = [options.template_of(group) for group in groups]
        pieces: list[abi.Piece] = []
        for slot in self.slots:
            slot.first_piece = len(pieces)
            pieces += slot.pieces(templates[slot.group], self.settings.partial, self.holders)
        return array(abi.Piece, pieces)

    @property
    def stream(self) -> int | None:
        return stream_of(self.device)

    # ---- Noticing changes. Each of these returns False if a new engine is needed. ----

    def _same_plan(self, groups: list[Group]) -> bool:
        if len(groups) != len(self._plan) or any(map(is_trained, self._frozen)):
            return False
        for group, (structure, params) in zip(groups, self._plan, strict=True):
            now = group["params"]
            if (
                options.structure_of(group) != structure
                or len(now) != len(params)
                or not all(map(operator.is_, now, params))
            ):
                return False
        return True

    def _follow_weight(self, slot: Slot) -> bool:
        weight = slot.weight()
        if (weight.shape, weight.dtype, weight.device) != (
            slot.local_shape,
            slot.dtype,
            self.device,
        ):
            return False
        if slot.note_weight():
            self._moved = True
            for piece, view in () if slot.passive else slot.views(weight):
                call("piece_move", self.handle, piece, memory_of(view))
        return True

    def follow(self, groups: list[Group]) -> bool:
        """Catches up with weights that have moved."""
        return self._same_plan(groups) and all(map(self._follow_weight, self.slots))

    def _place_gradient(self, slot: Slot, gradient: torch.Tensor) -> None:
        slot.holding.check(f"the gradient of {slot.name}", gradient)
        places = []
        for piece, view in slot.views(gradient):
            self._gradients[piece] = abi.Gradient(memory_of(view))
            places.append(
                (
                    (piece - slot.first_piece) * _GRADIENT_WORDS,
                    view.data_ptr() - gradient.data_ptr(),
                )
            )
        slot.gradient_strides, slot.gradient_bytes = (
            shared(gradient.stride()),
            shared(gradient.nbytes),
        )
        slot.places = shared(tuple(places))

    def _point_to_unusual(self, slot: Slot) -> bool:
        gradient = slot.gradient()
        if gradient is None and slot.passive and self.settings.partial:
            gradient = torch.empty(slot.local_shape, dtype=slot.gradient_dtype, device=self.device)
            self._place_gradient(slot, gradient)
            self._stand_ins[slot] = gradient
            for piece, _ in slot.views(gradient):
                self._gradients[piece].absent = True
            slot.gradient_strides = None
        elif gradient is None:
            for word, _ in slot.places:
                self._words[slot.first_piece * _GRADIENT_WORDS + word] = 0
        elif gradient.dtype is not slot.gradient_dtype:
            return False
        else:
            self._place_gradient(slot, gradient)
        return True

    def _point_to_tensors(self) -> bool:
        """Runs over every parameter at every step. It visits each once, as caches are cold."""
        words, plain = self._words, torch.Tensor
        for slot in self.slots:
            weight: Any = slot.param
            gradient = weight.grad
            if gradient is None:
                gradient = getattr(weight, "main_grad", None)
            if slot.distributed:
                weight = weight._local_tensor
                if gradient is not None:
                    spec = gradient._spec
                    if spec is slot.gradient_spec or spec.placements == slot.placements:
                        slot.gradient_spec, gradient = spec, gradient._local_tensor
                    else:
                        gradient = None
            if (
                weight.data_ptr() != slot.address
                or weight.stride() != slot.strides
                or weight.nbytes != slot.bytes
            ) and not self._follow_weight(slot):
                return False
            if (
                type(gradient) is plain
                and gradient.stride() == slot.gradient_strides
                and gradient.dtype is slot.gradient_dtype
                and gradient.nbytes == slot.gradient_bytes
                and not gradient.is_neg()
                and (address := gradient.data_ptr())
            ):
                first = slot.first_piece * _GRADIENT_WORDS
                for word, offset in slot.places:
                    words[first + word] = address + offset
            elif not self._point_to_unusual(slot):
                return False
        return True

    def lend_momenta(self, state: entries.State) -> None:
        """Points the library to the momenta in `state`. It too runs at every step."""
        find, plain = state.get, torch.Tensor
        for slot in self.matrices if self.holders else ():
            entry = find(slot.param)
            momentum = entry.get(slot.momentum_key) if entry else None
            if slot.distributed:
                momentum = getattr(momentum, "_local_tensor", None)
            if not (
                type(momentum) is plain
                and momentum.data_ptr() == slot.momentum_address
                and momentum.nbytes == slot.momentum_bytes
                and momentum.stride() == slot.momentum_strides
            ):
                self._lend(slot, state.setdefault(slot.param, {}))
                self._momenta_moved = True
            if slot.lines:
                self._lend_second_moment(slot, state[slot.param])
        if self._momenta_moved:
            momenta = [
                (f"{slot.name}'s momentum", local_of(state[slot.param][slot.momentum_key]))
                for slot in self.matrices
            ]
            check_apart([*momenta, *((slot.name, slot.weight()) for slot in self.slots)])
            self._momenta_moved = False

    def _lend(self, slot: Slot, entry: dict[str, Any]) -> None:
        given = entry.get(slot.momentum_key) is not None
        local = entries.held(entry, slot, entries.MOMENTUM)
        entries.require_finite(f"the {entries.MOMENTUM} of {slot.name}", [local] * given)
        self.progress.list_in(entry, slot.suffix)
        for piece, view in slot.views(local):
            call("momentum_move", self.handle, piece, memory_of(view))
        slot.momentum_address = local.data_ptr()
        slot.momentum_bytes, slot.momentum_strides = shared(local.nbytes), shared(local.stride())

    def _lend_second_moment(self, slot: Slot, entry: dict[str, Any]) -> None:
        assert slot.lines
        local = entries.held(entry, slot, entries.SECOND_MOMENT)
        if local.data_ptr() != slot.lines_address:
            entries.require_finite(f"the {entries.SECOND_MOMENT} of {slot.name}", [local])
            for piece, region in enumerate(slot.lines.regions, slot.first_piece):
                call("second_moment_move", self.handle, piece, region.of_local(local).data_ptr())
            slot.lines_address = local.data_ptr()

    def release_second_moments(self, groups: list[Group], state: entries.State) -> None:
        """Before planning again. Those whose lines the groups have changed start afresh."""
        for slot in self.matrices:
            for piece, _ in enumerate(slot.lines.regions if slot.lines else (), slot.first_piece):
                call("second_moment_move", self.handle, piece, None)
            slot.lines_address = None
        for group, (structure, params) in zip(groups, self._plan, strict=False):
            before = dict(zip(options.STRUCTURE, structure, strict=True))
            if any(group.get(key) != before[key] for key in (*options.GEOMETRY, "normalize")):
                for param in params:
                    entries.drop_second_moment(state.get(param))

    def owners_state_was_edited(self, state: entries.State) -> bool:
        """Whether the user has deleted or replaced a placeholder."""
        find = state.get
        for slot in () if self.state_is_local else self.matrices:
            entry = find(slot.param)
            for key in slot.owner_keys:
                if not entry or entry.get(key) is not slot.placeholder:
                    return True
        return False

    def show_progress(self) -> None:
        self.progress.show(call("progress_get", self.handle))

    def latest_lrs(self) -> list[float]:
        """Each group's rate in the latest step."""
        return [group.lr for group in self._groups]

    def collect(self, groups: list[Group]) -> bool:
        """Reads the rates, weights and gradients of the next step."""
        self._stand_ins.clear()
        if not self._same_plan(groups):
            return False
        for index, group in enumerate(groups):
            options.follow_cycled_momentum(group)
            options.check_maximize(group, self.settings.early)
            rates = options.library_rates(group)
            if rates != self._rates[index]:
                options.check_rates(group)
                self._groups[index] = abi.Group(*map(float, rates))
                # A scheduler changes a tensor in place, so only numbers are worth remembering.
                self._rates[index] = None if any(map(torch.is_tensor, rates)) else rates
        if not self._point_to_tensors():
            return False
        if self._moved:
            self._check_apart()
        return True

    # ---- Steps ----

    def watch_gradients(self) -> list[RemovableHandle]:
        """Hooks that hand over each gradient as the backward pass finishes it."""
        slots = [slot for slot in self.matrices if slot.param.requires_grad]
        if self.world.trainers > 1 and not self.settings.partial:
            # DDP runs hooks before its all-reduce, and FSDP2 after its reduce-scatter.
            if slots and not any(slot.distributed for slot in slots):
                raise ArgumentError(
                    "under DDP, gradients are final only after the backward pass; to hand them "
                    'over early, use gradients="partial" in place of DDP'
                )
            slots = [slot for slot in slots if slot.distributed]
        return [
            slot.param.register_post_accumulate_grad_hook(partial(self._hand_over, slot))
            for slot in slots
        ]

    def _hand_over(self, slot: Slot, param: Any) -> None:
        gradient = param.grad
        if gradient is None or slot in self._handed or gradient.dtype is not slot.gradient_dtype:
            return
        if slot.distributed and gradient.placements != slot.holding.placements:
            return
        if slot.distributed and gradient.device.type != gradient.device_mesh.device_type:
            # With CPU offload, the FSDP2 of PyTorch 2.9 calls hooks while this stream still copies.
            torch.get_device_module(gradient.device_mesh.device_type).current_stream().synchronize()
        local = slot.gradient()
        assert local is not None
        slot.holding.check(f"the gradient of {slot.name}", local)
        gradient = param.grad  # which may have been replaced by a dense copy
        with signals.deferred():
            self._handed[slot] = (local, gradient._version + local._version)
            for piece, view in slot.views(local):
                self._open_step("gradient_ready", piece, memory_of(view), self.stream)

    def _open_step(self, function: str, *arguments: Any, leaving: bool = False) -> None:
        """Makes a call in which ranks agree to step. If it fails, nothing has changed."""
        try:
            call(function, self.handle, *arguments)
        except BaseException as error:
            self._handed.clear()
            if isinstance(error, Error) and error.status == "mismatch":
                try:
                    signals.run_due()
                except BaseException:
                    leaving = True
                    raise
                finally:
                    self.world.settle_mismatch(leaving)
            raise

    def withdraw(self) -> None:
        """Collective. Skips the step that handed-over gradients opened, as a save must."""
        if not self._handed or not self.world.services:
            return
        try:
            self._open_step(
                "step_begin", abi.StepArgs(skip=True, stream=self.stream), None, leaving=True
            )
        except Error as error:
            if error.status != "mismatch":  # as when some rank has handed over nothing yet
                raise
        else:
            self.end()

    def check_handed(self, inspected: bool) -> None:
        """A GradScaler that has `inspected` the gradients wrote them back unchanged."""
        for slot, (local, version) in self._handed.items():
            now = slot.param.grad
            if (
                now is None
                or local_of(now) is not local
                or (not inspected and now._version + local._version != version)
            ):
                raise Error(
                    f"the gradient of {slot.name} changed after it was handed over. Hand over "
                    "only in the last backward pass of a step, and clip with max_grad_norm"
                )

    def begin(self, loss_scale: float, skip: bool) -> abi.Verdict:
        """Collective. With `skip`, the tables may be outdated, and the library reads none."""
        args = self._arguments
        args.loss_scale, args.skip, args.stream = loss_scale, skip, self.stream
        verdict = abi.Verdict()
        self._open_step("step_begin", args, verdict)
        return verdict

    def is_active(self, slot: Slot) -> bool:
        """Whether some rank had a gradient for it in the latest step."""
        return bool(self._active[slot.first_piece])

    def passive_gradient(self, slot: Slot) -> torch.Tensor | None:
        """After collect(). With partial gradients it holds the average once the step has begun."""
        return self._stand_ins[slot] if slot in self._stand_ins else slot.local_gradient()

    def end(self) -> None:
        try:
            call("step_end", self.handle)
        finally:
            self._stand_ins.clear()
            self._handed.clear()

    def block_count(self, slot: Slot) -> int:
        return self._block_counts[slot.name]

    def blocks(self, slot: Slot) -> list[abi.BlockInfo]:
        """Describes each block of a parameter's split."""
        infos = [abi.BlockInfo() for _ in range(self.block_count(slot))]
        for block, info in enumerate(infos):
            call("block_describe", self.handle, slot.name.encode(), block, info)
        return infos

    def report(self, stats: abi.Stats) -> dict[str, Any]:
        report = {field[0]: getattr(stats, field[0]) for field in stats._fields_}
        phases = (call("phase_name", phase).decode() for phase in range(abi.PHASE_COUNT))
        report["seconds"] = dict(zip(phases, stats.seconds, strict=True))
        report["transport"] = call("transport_name", self.handle).decode()
        return report
