"""muonshard.QKClip: hands the library the attention layers' rows and logits after each step.

models/attention.py finds the layers, _logits.py keeps their largest logits, and muon_qk_clip() does
the rest: the maximum over ranks, the factors and the scaling.
"""

import ctypes
import math
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from . import _logits
from ._binding.device import dtype_of, memory_of
from ._binding.library import ArgumentError, array, call
from ._binding.qk_clip_abi import QK, QkClipArgs, QkLayer, QkReport, QkRows
from ._engine import Engine, is_trained
from ._launch import group_of
from ._layout import Holding, declared, local_of, unwrapped
from ._options import Group, named
from ._slot import Slot
from ._stepper import Stepper
from .models.attention import Descriptions, QKLayer, QKRows, find_layers
from .models.families import TRANSPOSED, is_a
from .models.site import bare

_Members = dict[torch.Tensor, tuple[str, Group]]


@dataclass
class _Target:
    """Some rows of one parameter."""

    part: str
    param: torch.Tensor
    dim: int
    rows: QKRows
    name: str | None  # in the optimizer, where another tensor may take this one's place


@dataclass
class _Layer:
    name: str
    module: nn.Module
    heads: int
    kv_heads: int
    targets: list[_Target]
    maxima: _logits.Maxima


def _parameters(name: str, source: nn.Module | torch.Tensor) -> list[torch.Tensor]:
    if isinstance(source, torch.Tensor):
        return [source]
    own = dict(bare(source).named_parameters(recurse=False))
    if "weight" not in own:
        raise ArgumentError(
            f"QKClip cannot clip {name}: its {type(source).__name__} has no plain weight"
        )
    return [own[leaf] for leaf in ("weight", "bias") if leaf in own]


def _targets(name: str, layer: QKLayer, members: _Members) -> Iterator[_Target]:
    for part in QK:
        given = getattr(layer, part)
        for source in given if isinstance(given, list | tuple) else [given] * (given is not None):
            rows = source if isinstance(source, QKRows) else QKRows(source)
            for param in _parameters(name, rows.source):
                known, group = members.get(param, (None, {}))
                transposed = group.get("transposed") or is_a(type(rows.source), TRANSPOSED)
                dim = int(bool(transposed)) if rows.dim is None else rows.dim
                dim = 0 if param.dim() == 1 else dim + param.dim() * (dim < 0)
                yield _Target(part, param, dim, rows, known)


def _fully_sharded(model: nn.Module) -> set[nn.Module]:
    """The modules under FSDP2. Those under its `replicate()` are of its class too."""
    roots = (m for m in model.modules() if isinstance(m, FSDPModule))
    return {m for root in roots if type(root).__name__.startswith("FSDP") for m in root.modules()}


def _own_heads(holding: Holding, dim: int, heads: int, fsdp: bool) -> tuple[int, int]:
    """Tensor parallelism cuts the queries' outputs along an axis of the mesh after FSDP2's."""
    cuts = [(axis, p.dim) for axis, p in enumerate(holding.placements) if hasattr(p, "dim")]
    axes = [axis for axis, cut in cuts[fsdp:] if cut == dim]
    if not axes or holding.mesh is None or heads % holding.mesh.size(axes[-1]):
        return 0, heads
    count = heads // holding.mesh.size(axes[-1])
    return count * (holding.mesh.get_coordinate() or [0] * holding.mesh.ndim)[axes[-1]], count


def _adapters(layer: _Layer) -> Iterator[torch.Tensor]:
    """The parameters that wrappers or submodules add to the layer's projections."""
    sources = {bare(t.rows.source) for t in layer.targets if isinstance(t.rows.source, nn.Module)}
    for module in layer.module.modules():
        if bare(module) in sources:
            yield from set(module.parameters()) - set(bare(module).parameters(recurse=False))


def _library_rows(target: _Target, slot: Slot) -> Iterator[QkRows]:
    rows, axis = target.rows, slot.order.index(target.dim) if slot.order else target.dim
    for piece, view in slot.views(slot.weight()):
        where = axis, rows.start, rows.size or 0, rows.period or 0
        weight = dtype_of(slot.name, slot.dtype), memory_of(view)
        yield QkRows(piece, QK.index(target.part), *where, *weight)


class QKClip:
    """Keeps attention logits under a threshold, as Kimi K2's MuonClip does.

    Make it on every rank, after the optimizer, whose `step()` then includes the clip. There is no
    state to save. Let S be the largest logit since the last step, on any rank, of the heads that
    share a key. Their weights are scaled like this:

        gamma = min(1, threshold / S)
        queries *= gamma ** alpha
        key *= gamma ** (1 - alpha)

    The attention layers of transformers give their logits by themselves. Others call
    `QKClip.record` or `QKClip.measure`. See docs/qk-clip.md.

    Args:
        model: The model, after any sharding.
        optimizer: A `Muon`, or a framework's wrapper of one.
        threshold: The largest logit to allow. `math.inf` only watches.
        alpha: The queries' share of the factor, in [0, 1].
        layers: Maps a module, or a pattern of names, to a `QKLayer`, to a function of the module
            that returns one, or to None, which leaves the layer out.
        recompute: With False, the logits of transformers' layers are not computed again. Use that
            if your kernel calls `record`.

    Attributes:
        max_logit: The largest logit on any rank, before the latest clip.
        clipped_heads: The number of heads that the latest step scaled.

    >>> class Attention(torch.nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.q, self.k = torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)
    >>> attention = Attention()
    >>> optimizer = muonshard.Muon(muonshard.param_groups(attention))
    >>> layer = muonshard.QKLayer(2, attention.q, attention.k)
    >>> clip = muonshard.QKClip(attention, optimizer, threshold=100, layers={attention: layer})
    >>> muonshard.QKClip.record(attention, torch.tensor([50.0, 400.0]))  # in the forward pass
    >>> optimizer.step()
    >>> clip.max_logit, clip.clipped_heads
    (400.0, 1)
    """

    record = staticmethod(_logits.record)
    measure = staticmethod(_logits.measure)

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        threshold: float = 100.0,
        *,
        alpha: float = 0.5,
        layers: Descriptions | None = None,
        recompute: bool = True,
    ) -> None:
        while hasattr(optimizer, "optimizer"):  # the wrappers of Accelerate and Lightning
            optimizer = optimizer.optimizer
        if not isinstance(model, nn.Module) or not isinstance(optimizer, Stepper):
            kinds = f"{type(model).__name__} and a {type(optimizer).__name__}"
            raise TypeError(f"QKClip takes a model and a muonshard.Muon, not a {kinds}")
        if optimizer._follower is not None:
            raise ArgumentError(
                "the optimizer has a QKClip already. For several models, pass an nn.ModuleList"
            )
        if not (threshold > 0 and 0 <= alpha <= 1):
            raise ArgumentError(
                f"threshold is {threshold} and alpha {alpha}; they must be positive and in [0, 1]"
            )
        self.threshold, self.alpha = threshold, alpha
        self.max_logit, self.clipped_heads = -math.inf, 0
        self._optimizer = optimizer
        model, members = unwrapped(model), self._members()
        self._recompute, sharded = recompute, _fully_sharded(model)
        self._layers = [
            self._layer_of(name or type(module).__name__, module, layer, members, module in sharded)
            for name, (module, layer) in find_layers(
                model, layers or {}, optimizer.param_groups
            ).items()
        ]
        self._check_layers(model, members)
        self._logits = torch.full(
            [sum(layer.heads for layer in self._layers)],
            -math.inf,
            dtype=torch.float32,
            device="cpu",
        )
        self._table: Any = None
        self._table_is_for: object = None
        self._is_first_step = True
        for layer in self._layers:
            setattr(layer.module, _logits.ATTRIBUTE, layer.maxima)
        if recompute:
            _logits.watch_transformers()
        optimizer._follower = self

    def __getstate__(self) -> dict[str, Any]:
        """The table points into this model's weights, so a copy makes its own."""
        follows = self._optimizer._follower is self
        return vars(self) | {"_table": None, "_table_is_for": None, "follows": follows}

    def __setstate__(self, values: dict[str, Any]) -> None:
        follows = values.pop("follows")
        vars(self).update(values)
        if self._recompute:
            _logits.watch_transformers()
        # A copied optimizer has no clip yet. After a shallow copy, the original stays attached.
        if follows and self._optimizer._follower is None:
            self._optimizer._follower = self

    @property
    def max_logits(self) -> dict[str, torch.Tensor]:
        """For each of this rank's layers, each head's largest logit before the latest clip.

        The values are over all ranks. A head that gave no finite logit has minus infinity.
        """
        logits = self._logits.masked_fill(self._logits == _logits.LOWEST, -math.inf)
        parts = logits.split([layer.heads for layer in self._layers])
        return {layer.name: part for layer, part in zip(self._layers, parts, strict=True)}

    def remove(self) -> None:
        """Ends the clipping and the recording. Call it on all ranks between the same two steps."""
        if self._optimizer._follower is self:
            self._optimizer._follower = None
        for layer in self._layers:
            if getattr(layer.module, _logits.ATTRIBUTE, None) is layer.maxima:
                delattr(layer.module, _logits.ATTRIBUTE)

    # ---- The layers ----

    def _members(self) -> _Members:
        groups = self._optimizer.param_groups
        return {param: (name, group) for group in groups for name, param in named(group)}

    def _layer_of(
        self, name: str, module: nn.Module, layer: QKLayer, members: _Members, fsdp: bool
    ) -> _Layer:
        targets = list(_targets(name, layer, members))
        heads, kv_heads = layer.heads, layer.kv_heads or layer.heads
        if not targets or not 0 < kv_heads <= heads or heads % kv_heads:
            raise ArgumentError(
                f"{name} has {len(targets)} weights, {heads} heads and {kv_heads} key heads; it "
                "needs a weight, and heads that are a multiple of the key heads"
            )
        first = targets[0]
        layout = declared(self._optimizer._settings.layouts, first.name or name, first.param)
        holding = Holding.of(name, first.param, layout)
        device = local_of(first.param).device
        if holding.mesh is not None or device.type == "meta":
            device = torch.device(holding.mesh.device_type if holding.mesh else "cpu")
        largest = torch.full([heads], -math.inf, dtype=torch.float32, device=device)
        maxima = _logits.Maxima(
            largest, _own_heads(holding, first.dim, heads, fsdp), self._recompute
        )
        return _Layer(name, module, heads, kv_heads, targets, maxima)

    def _check_layers(self, model: nn.Module, members: _Members) -> None:
        """Refuses now, and not at the first step, what this rank alone can tell."""
        owners: dict[tuple[int, int], str] = {}
        for layer in self._layers:
            for target in layer.targets:
                place, user = (id(target.param), target.rows.start), f"{layer.name}'s {target.part}"
                if owners.setdefault(place, user) != user:
                    raise ArgumentError(
                        f"QKClip would scale {target.name} twice: as {owners[place]} and as {user}"
                    )
            self._is_clipped(layer, members)
        ranks = group_of(self._optimizer._process_group)
        if not any(self._is_clipped(layer, members) for layer in self._layers) and (
            ranks is None or ranks.size() == 1
        ):
            raise ArgumentError(
                f"QKClip finds no attention in {type(model).__name__} whose queries and keys are "
                "trained. If there is some, describe it in layers="
            )

    @staticmethod
    def _is_clipped(layer: _Layer, members: _Members) -> bool:
        """Frozen weights stay as they are. Scaling only some would give the wrong logits."""
        params = [target.param for target in layer.targets]
        if any(map(is_trained, _adapters(layer))):
            problem = "its queries or keys have an adapter"
        elif not any(map(is_trained, params)):
            return False
        elif not all(map(is_trained, params)):
            problem = "some of its query and key weights are frozen"
        elif not all(param in members for param in params):
            problem = "the optimizer lacks one of its query and key weights or biases"
        else:
            return True
        raise ArgumentError(f"QKClip cannot clip {layer.name}: {problem}")

    def _describe(self, engine: Engine) -> Any:
        members = self._members()
        params = {name: param for param, (name, _) in members.items()}
        slots = {slot.param: slot for slot in engine.slots}
        table, address = [], self._logits.data_ptr()
        for layer in self._layers:
            for target in layer.targets:
                target.param = params.get(target.name or "", target.param)
            rows = []
            if self._is_clipped(layer, members):
                rows = [row for t in layer.targets for row in _library_rows(t, slots[t.param])]
            # Ranks agree on the names of parameters, which pipeline stages keep apart by scopes.
            first = layer.targets[0]
            name = members[first.param][0] if first.param in members else layer.name
            name += self._optimizer._suffix(name, first.param) + f"[{first.rows.start}:]"
            logits = ctypes.cast(address, ctypes.POINTER(ctypes.c_float))
            sizes = layer.heads, layer.kv_heads
            table.append(QkLayer(name.encode(), *sizes, logits, array(QkRows, rows), len(rows)))
            address += layer.heads * self._logits.itemsize
        return array(QkLayer, table)

    # ---- What the optimizer calls ----

    def _forget(self) -> None:
        if self._layers:
            torch._foreach_clamp_max_([layer.maxima.largest for layer in self._layers], -math.inf)

    def _arguments(self, engine: Engine) -> QkClipArgs:
        params = [target.param for layer in self._layers for target in layer.targets]
        now = weakref.ref(engine), [(local_of(p).data_ptr(), is_trained(p)) for p in params]
        if now != self._table_is_for:
            self._table, self._table_is_for = self._describe(engine), now
        if found := [layer.maxima.largest for layer in self._layers]:
            self._logits.copy_(torch.cat([largest.to(found[0].device) for largest in found]))
        return QkClipArgs(self._table, len(self._table), self.threshold, self.alpha, engine.stream)

    def _follow(self, engine: Engine) -> None:
        arguments, failure, report = None, None, QkReport()
        try:
            arguments = self._arguments(engine)
        except Exception as error:
            failure = error
        self._forget()
        try:
            call("qk_clip", engine.handle, arguments, report)
        except ArgumentError:
            engine.world.agree(failure)  # which has the cause, if a rank passed no arguments
            raise
        self.max_logit = report.max_logit if report.max_logit > _logits.LOWEST else -math.inf
        self.clipped_heads = report.clipped_heads
        if not report.heads:
            raise ArgumentError("QKClip finds no attention on any rank; describe it in layers=")
        if self._is_first_step and call("progress_get", engine.handle).steps:
            self._is_first_step = False
            self._warn_of_silence()

    def _warn_of_silence(self) -> None:
        """It is no error, since a step may leave a layer out."""
        parts = self._logits.split([layer.heads for layer in self._layers])
        silent = [
            layer.name
            for layer, part in zip(self._layers, parts, strict=True)
            if part.isinf().any()
        ]
        if silent:
            warnings.warn(
                f"QKClip got no logits from some heads of {silent[0]}"
                + f" and {len(silent) - 1} more layers" * (len(silent) > 1)
                + ", and cannot clip without them. Call QKClip.record or QKClip.measure in the "
                "layer's forward pass",
                RuntimeWarning,
                stacklevel=1,
            )
