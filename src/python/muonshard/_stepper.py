"""The half of muonshard.Muon that takes parameters and steps. _optimizer.py adds saves and loads.

The first step plans, which builds an Engine. Every step then checks on each rank that the plan
still fits. If all is well, the library's own agreement is the step's only one. If not, the rank
asks for a skip, and all ranks then raise its error, or plan again and retry.
"""

import dataclasses
import os
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol, overload

import torch
import torch.distributed as dist
from torch.amp.grad_scaler import GradScaler
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.optim.optimizer import ParamsT

from . import _adamw as adamw
from . import _join as join
from . import _keys as keys
from . import _metrics as metrics
from . import _options as options
from . import _scaler as scaler
from . import _state as state
from . import _variants as variants
from ._binding import abi, signals
from ._binding.library import ArgumentError, Error, call
from ._binding.memory import has_address
from ._binding.world import World
from ._checkpoints.save import StrPath
from ._engine import Engine
from ._entries import Entries
from ._launch import group_of, world_of
from ._layout import Layouts, Local, Replicated, Sharded, declared, local_of, plain_name, suffix_of
from ._options import Group
from ._replicas import ADVICE
from ._settings import DELAY_AFTER, LOOK_AHEAD, Settings
from ._slot import Slot, gradient_of

_MOST_SKIPS = 10
# Frameworks keep a seed of their own in a group.
_ARGUMENTS = {field.name for field in dataclasses.fields(Settings)} - {"seed"}


class Follower(Protocol):
    """What completes each step, as QKClip does. It runs under Join too, and before any signal."""

    def _follow(self, engine: Engine) -> None:
        """Collective, after a step that was taken."""

    def _forget(self) -> None:
        """After a step that was skipped, and after a load."""


class Stepper(torch.optim.Optimizer, Joinable, scaler.Scaled):
    """Parameter groups, the plan that follows them, steps and reports."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[Any] | None = None,
        eps: float = 1e-7,
        ns_steps: int | None = None,
        adjust_lr_fn: str | None = None,
        *,
        method: str = "auto",
        tolerance: float | None = None,
        floor: float | None = None,
        spectral: str = "sign",
        spectral_argument: float | None = None,
        normalize: str | None = None,
        normalize_beta: float | None = None,
        cautious: bool | None = None,
        hyperball: bool | None = None,
        update_rms: float | None = None,
        momentum_on: str = "auto",
        momentum_dtype: torch.dtype = torch.float32,
        gradients: str = "reduced",
        max_grad_norm: float | None = None,
        layouts: Layouts | None = None,
        process_group: dist.ProcessGroup | None = None,
        seed: int = 0,
        bf16_wire: bool = False,
        early: bool = False,
        delay: bool = False,
        look_ahead: float = LOOK_AHEAD,
        delay_after: int = DELAY_AFTER,
        mixed: bool = False,
        policy: str = "balanced",
        profile: StrPath | None = None,
        trace: StrPath | None = None,
        threads: int | None = None,
        workspace_bytes: int | None = None,
        state_cap_bytes: int | None = None,
        speed: float | None = None,
        transport: str = "auto",
        share_gpus: bool = False,
    ) -> None:
        for layout in (layouts or {}).values():
            if not isinstance(layout, Replicated | Local | Sharded):
                raise ArgumentError(
                    f"layouts has {layout!r}; it takes Replicated(), Local() or Sharded(group)"
                )
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise ArgumentError(
                f"process_group is {process_group!r}; it must be a group that this rank is in"
            )
        self._settings = Settings(
            momentum_on=momentum_on,
            gradients=gradients,
            max_grad_norm=max_grad_norm,
            layouts=layouts or {},
            seed=seed,
            threads=threads,
            workspace_bytes=workspace_bytes,
            state_cap_bytes=state_cap_bytes,
            speed=speed,
            transport=transport,
            share_gpus=share_gpus,
            bf16_wire=bf16_wire,
            mixed=mixed,
            early=early,
            delay=delay,
            look_ahead=look_ahead,
            delay_after=delay_after,
            momentum_dtype=momentum_dtype,
            policy=policy,
            profile=None if profile is None else os.fsencode(profile),
            trace=None if trace is None else os.fsencode(trace),
        )
        self._process_group = process_group
        self._start()
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "method": method,
            "tolerance": tolerance,
            "spectral": spectral,
            "spectral_argument": spectral_argument,
            **options.GEOMETRY,
            **options.stated(
                floor=floor,
                normalize=normalize,
                normalize_beta=normalize_beta,
                cautious=cautious,
                hyperball=hyperball,
                update_rms=update_rms,
            ),
        }
        self._built = False
        if not isinstance(params, torch.Tensor):
            params = list(params)  # type: ignore[assignment]
            group = group_of(process_group)
            if not params and group is not None and group.size() > 1:
                params = [{"params": []}]  # a frozen pipeline stage still takes part in steps
        super().__init__(params, options.with_lists(defaults))
        self.state: defaultdict[Any, Any] = Entries(dict)
        keys.check_read(self.param_groups, self.param_groups, self.defaults)
        self._built = True

    __init__.__qualname__ = "Muon"  # for the error about a misspelled keyword

    def _start(self) -> None:
        Joinable.__init__(self)
        self._built = True
        # Held by whatever reads or changes the state, so that no other thread sees half a step.
        self._lock = threading.RLock()
        self.grad_norm: float | None = None
        self.skipped = False
        self._skips = 0
        self._names: set[str] = set()
        self._world: World | None = None
        self._engine: Engine | None = None
        self._stateful: set[torch.Tensor] = set()
        self._consolidated: dict[str, Any] | None = None  # what state_dict() gives until a step
        self._has_work = True  # the first step is more than a request for the state
        self._lacks_spectra = False  # the latest load had no singular values
        self._scaler_missed_a_skip = False
        self._follower: Follower | None = None

    # ---- Parameters ----

    def _named(self, item: Any) -> tuple[str, Any]:
        """Ranks and checkpoints match parameters by name, so each gets one of its own."""
        given, param = item if isinstance(item, tuple) else (f"param.{len(self._names)}", item)
        name = base = plain_name(given)
        count = 1
        while name in self._names:
            count += 1
            name = f"{base}#{count}"
        self._names.add(name)
        return name, param

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group, such as layers that have thawed.

        The next step plans again, and keeps the state of the other groups.

        Args:
            param_group: A dict with `params`, and any of the group options.
        """
        if not isinstance(param_group, dict) or isinstance(param_group["params"], set):
            return super().add_param_group(param_group)  # which explains why it cannot
        with self._lock, signals.deferred():
            self._add_group(
                keys.understood(options.with_lists(param_group), self.defaults, _ARGUMENTS)
            )

    def _add_group(self, param_group: Group) -> None:
        given = param_group["params"]
        items: list[Any] = [given] if isinstance(given, torch.Tensor) else list(given)
        if "param_names" in param_group and not any(isinstance(item, tuple) for item in items):
            items = options.named({**param_group, "params": items})
        # The caller's dict stays as it is, so that it can serve another optimizer.
        group = {**param_group, "params": [self._named(item) for item in items], "param_names": []}
        if group.get("algorithm") == "adamw":
            group = options.ADAMW | group
        known = len(self.param_groups)
        try:
            super().add_param_group(group)
            options.check_group(group)
            options.check_maximize(group, self._settings.early)
            options.check_delay(group, self._settings.looks_ahead)
            if self._built:
                keys.check_read([group], self.param_groups, self.defaults)
        except Exception:
            del self.param_groups[known:]
            self._names = {name for other in self.param_groups for name in other["param_names"]}
            raise
        self._consolidated = None

    def _suffix(self, name: str, param: torch.Tensor) -> str:
        return suffix_of(declared(self._settings.layouts, name, param))

    def _full_names(self) -> list[str]:
        return [
            name + self._suffix(name, param)
            for group in self.param_groups
            for name, param in options.named(group)
        ]

    def _joined(self) -> World:
        with signals.deferred():
            self._world = self._world or world_of(self._process_group)
        return self._world

    def _hand_over_entries(self) -> list[torch.Tensor]:
        """A tensor that has replaced another in its group takes over that one's state.

        Both then share one entry, since the plan still names the old one. Returns the old ones.
        """
        params = [param for group in self.param_groups for param in group["params"]]
        current, slots = set(params), self._engine.slots if self._engine else ()
        gone = {slot.name: slot.param for slot in slots if slot.param not in current}
        successors = zip(self._full_names(), params, strict=True) if gone else ()
        pairs = [(gone[name], param) for name, param in successors if name in gone]
        for old, new in pairs:
            self.state[old] = self.state[new] = self.state.get(new) or self.state.get(old, {})
        return [old for old, _ in pairs]

    def _lend_state(self, engine: Engine) -> None:
        """Makes what is missing of the state that this rank keeps, and shows it to the library."""
        engine.lend_momenta(self.state)
        for slot in engine.passive:
            adamw.state_of(self.state, slot)

    def _rebuild(self, stepping: bool = False) -> Engine:
        """Collective. Plans for the parameters as they are now, and keeps their state."""
        world, old = self._joined(), self._engine
        replaced = self._hand_over_entries()
        if old is not None:
            state.send_edits(old, self.state)
            old.release_second_moments(self.param_groups, self.state)
        self._engine = new = Engine(world, self.param_groups, self._settings, self._stateful, old)
        state.note_owner_keys(new)
        for param in replaced:
            del self.state[param]
        self._stateful = set(new.params)
        # With no entry at all, torch.distributed.checkpoint would step on a frozen stage alone.
        for group in self.param_groups:
            for param in group["params"]:
                self.state.setdefault(param, {})
        if isinstance(self.state, Entries):  # unless the user has replaced it
            self.state.planned = True
        # Ranks that plan for a save take part too, since Ctrl-C may have kept them from the step.
        self._has_work = world.agree(None, stepping and not self._asks_only_for_state())
        state.send_edits(new, self.state, deletions=False)
        return new

    def _catch_up(self, engine: Engine, failure: Exception | None, fits: bool) -> Engine | None:
        """Collective. Raises any rank's failure. Returns None if there was nothing to do."""
        if engine.world.agree(failure, not fits):
            return self._rebuild()
        if engine.state_is_local or not engine.world.agree(
            None, engine.owners_state_was_edited(self.state)
        ):
            return None
        state.send_edits(engine, self.state)
        return engine

    def _current(self) -> Engine:
        """Collective. An engine that knows the parameters and their state as they are now."""
        with self._lock, signals.deferred(), torch.no_grad():
            # The agreement follows even a first plan: there, ranks that leave a step catch up.
            engine, failure, fits = self._engine or self._rebuild(), None, False
            engine.withdraw()
            try:
                fits = engine.follow(self.param_groups) and self._stateful <= set(engine.params)
            except Exception as error:
                failure = error
            return self._catch_up(engine, failure, fits) or engine

    def _slot(self, engine: Engine, param: torch.Tensor) -> Slot:
        for slot in engine.matrices:
            if slot.param is param:
                return slot
        raise ArgumentError("the tensor is not a trained parameter of a Muon group")

    # ---- Steps ----

    def _try_step(self, engine: Engine, loss_scale: float, overflow: bool) -> abi.Verdict | None:
        """Returns None, with no step taken, if the ranks first had to catch up with a change."""
        groups, failure, fits, ready = self.param_groups, None, False, False
        try:
            engine.check_handed(inspected=getattr(self, "grad_scale", None) is not None)
            fits = engine.collect(groups)
            if fits and not engine.owners_state_was_edited(self.state):
                engine.lend_momenta(self.state)
                may_scale = loss_scale != 1 or self._settings.max_grad_norm is not None
                passive = adamw.Step(engine, groups, self.state, may_scale)
                ready = True
        except Exception as error:
            failure = error
        torch.autograd.graph.increment_version(engine.params)
        verdict = engine.begin(loss_scale, skip=overflow or not ready)
        try:
            if not verdict.skipped:
                passive.take(groups, verdict.gradient_scale)
        finally:
            engine.end()
        if verdict.skipped:
            return None if self._catch_up(engine, failure, fits) else verdict
        engine.show_progress()
        return verdict

    def _advice(self) -> str:
        """For ranks that differ in what they say about a parameter, or in their loss scales."""
        if self._scaler_missed_a_skip:
            return scaler.ADVICE
        unnamed = "param.0" in self._names
        return f"{ADVICE}. {options.FLAT_SHARDS}" if unnamed else ADVICE

    def _asks_only_for_state(self) -> bool:
        """Whether all rates and gradients are zero.

        torch.distributed.checkpoint takes such a first step to make the state appear. Counting it
        would change the run.
        """
        params = (param for group in self.param_groups for param in group["params"])
        gradients = (local_of(g) for g in map(gradient_of, params) if g is not None)
        return not (
            any(float(group["lr"]) for group in self.param_groups)
            or any(g.is_sparse or not has_address(g) or g.any() for g in gradients if g.numel())
        )

    def _take_step(self, loss_scale: float, overflow: bool) -> abi.Verdict:
        if self._engine is None:
            engine = self._rebuild(stepping=True)
            if not self._has_work:
                with engine.world.together():
                    self._lend_state(engine)
                return abi.Verdict()
        for _ in range(2):
            assert self._engine is not None
            if verdict := self._try_step(self._engine, loss_scale, overflow):
                return verdict
        raise Error("the parameters changed while the optimizer was planning for them")

    def _report_skip(self) -> None:
        self._skips += 1
        if self._skips >= _MOST_SKIPS:
            raise Error(f"{self._skips} steps in a row were skipped: gradients are not finite")
        warnings.warn("skipped a step: a gradient is not finite", RuntimeWarning, stacklevel=1)

    @overload
    def step(self, closure: None = None, *, grad_scaler: GradScaler | None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    @torch._disable_dynamo
    def step(
        self, closure: Callable[[], float] | None = None, *, grad_scaler: GradScaler | None = None
    ) -> float | None:
        """Collective. Updates the weights, and returns the closure's loss if there is a closure.

        If any gradient on any rank is not finite, all ranks skip the step and change nothing. That
        sets `skipped` and warns, and the tenth skip in a row raises. Under a `GradScaler`, skips
        are silent.

        Args:
            closure: Computes the loss and the gradients, as for any PyTorch optimizer.
            grad_scaler: `GradScaler.step()` passes itself here, so that all ranks lower their
                scales together. A wrapper of `step()` should pass it on.
        """
        loss = None
        with self._lock:
            if closure is not None:
                with torch.enable_grad(), self._without_scaler():
                    loss = closure()
            loss_scale, overflow = self._scaling(grad_scaler)
            if self._join_config.enable:
                Join.notify_join_context(self)
            self._step(join.Inputs(loss_scale, overflow, {}))
            if grad_scaler is not None:
                self._tell_scaler(grad_scaler, self.skipped)
            self._scaler_missed_a_skip = self.skipped and overflow is False and grad_scaler is None
        return loss

    def _inputs(self, own: join.Inputs | None) -> join.Inputs:
        if own and not self._join_config.enable:
            return own
        ranks = self.join_process_group
        return join.shared_inputs(self._joined(), ranks, self.param_groups, self._settings, own)

    def _step(self, own: join.Inputs | None) -> None:
        """A rank that has run out of inputs under `Join` has none of its `own`."""
        with self._lock, signals.deferred(), torch.no_grad():
            loss_scale, overflow, gradients = self._inputs(own)
            if not gradients and not any(group.get("maximize") for group in self.param_groups):
                self._step_and_report(loss_scale, overflow)
                return
            with (
                variants.gradients_replaced(gradients),
                variants.gradients_replaced(variants.negated_gradients(self.param_groups)),
            ):
                self._step_and_report(loss_scale, overflow)

    def _step_and_report(self, loss_scale: float, overflow: bool | None) -> None:
        self._consolidated = None
        try:
            # A mode such as torch.set_default_device() would make each look at a tensor a call.
            with torch._C.DisableTorchFunction():
                verdict = self._take_step(loss_scale, bool(overflow))
        except Error as error:
            if error.status == "mismatch":
                error.args = (f"{error}. {self._advice()}",)
            raise
        self.skipped, self.grad_norm = verdict.skipped, verdict.grad_norm
        if self._follower and verdict.skipped:
            self._follower._forget()
        elif self._follower and self._engine:
            self._follower._follow(self._engine)
        if not verdict.skipped:
            self._skips, self._lacks_spectra = 0, False
        elif overflow is None:
            self._report_skip()

    @contextmanager
    def hand_over(self) -> Iterator[None]:
        """A context manager that sends each gradient to the service as soon as it is final.

        Put it around the last backward pass of a step. It needs `early=True`. Changing a gradient
        between that pass and `step()` is an error.

        >>> model = torch.nn.Linear(32, 64)
        >>> optimizer = muonshard.Muon(muonshard.param_groups(model), early=True)
        >>> with optimizer.hand_over():
        ...     model(torch.randn(8, 32)).sum().backward()
        >>> optimizer.step()
        """
        if not self._settings.early:
            raise ArgumentError("hand_over() needs Muon(..., early=True)")
        with ExitStack() as hooks:
            for hook in self._engine.watch_gradients() if self._engine else ():
                hooks.enter_context(hook)
            yield

    # ---- Uneven inputs: what torch.distributed.algorithms.Join asks for ----

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """For PyTorch's `Join`: a rank that has run out of inputs goes on stepping."""
        return join.Hook(lambda: self._step(None))

    @property
    def join_device(self) -> torch.device:
        """For PyTorch's `Join`: the device of the parameters."""
        devices = (param.device for group in self.param_groups for param in group["params"])
        return next(devices, torch.device("cpu"))

    @property
    def join_process_group(self) -> Any:
        """For PyTorch's `Join`: the ranks that share this optimizer."""
        return group_of(self._process_group)

    # ---- Reports ----

    def stats(self) -> dict[str, Any]:
        """Returns this rank's share of the work and its counters. Call it after the first step.

        Keys:
            owned_matrices, owned_elements: What this rank orthogonalizes.
            threads, rounds, transport: How it does so.
            state_bytes, buffer_bytes, workspace_bytes: The library's memory: state, whole gradients
                and delayed updates, and scratch. Tensors in `optimizer.state` are not counted.
            predicted_seconds: The planner's estimate of one step.
            steps, skipped_steps, orthogonalized, flops: Totals so far.
            redone, dropped: Matrices that needed their method's fallback, and those whose update
                was replaced by zeros.
            sent_bytes, received_bytes: Gradients and updates that have travelled.
            seconds: The host's total time in each phase of the step, as a dict.
        """
        with self._lock:
            if self._engine is None:
                raise Error("there are no statistics before the first step")
            return self._engine.report(call("stats_get", self._engine.handle))

    def gather_stats(self) -> list[dict[str, Any]]:
        """Collective. Returns `stats()` of every trainer, and then of every service rank."""
        with self._lock:
            engine = self._current()
            everyone = (abi.Stats * (engine.world.trainers + engine.world.services))()
            call("stats_gather", engine.handle, everyone)
            return [engine.report(stats) for stats in everyone]

    def metrics(self) -> dict[str, float]:
        """Collective. Returns a flat dict of figures for every matrix, for TensorBoard or W&B.

        Keys:
            gradient_norm/NAME: The norm of the latest step's gradient, before clipping.
            update_rms/NAME: The RMS of the latest step's update, with its scale but without `lr`.
            momentum_norm/NAME: The norm of the momentum.

        NAME is the parameter's name, followed by `/3` for matrix 3 of a stack and by `/block_1` for
        block 1 of a split. Until you first call this, only the first step is measured, so that call
        may have only the momenta.

        >>> model = torch.nn.Linear(32, 64)
        >>> optimizer = muonshard.Muon(muonshard.param_groups(model))
        >>> model(torch.randn(8, 32)).sum().backward()
        >>> optimizer.step()
        >>> sorted(optimizer.metrics())
        ['gradient_norm/weight', 'momentum_norm/weight', 'update_rms/weight']
        """
        with self._lock:
            engine = self._current()
            with engine.world.together():
                engine.lend_momenta(self.state)
            return metrics.gather(engine)

    def methods(self) -> dict[str, list[str]]:
        """Collective. Returns the methods in use: for each parameter's name, one for each block.

        >>> muonshard.Muon(muonshard.param_groups(torch.nn.Linear(32, 64))).methods()
        {'weight': ['gram_rational']}
        """
        with self._lock:
            engine = self._current()
            blocks = {slot.name: engine.blocks(slot) for slot in engine.matrices}
        return {name: [abi.METHOD[info.method] for info in infos] for name, infos in blocks.items()}

    def singular_values(self, param: torch.Tensor) -> list[torch.Tensor]:
        """Collective. Returns the singular values that `streaming_power` tracks.

        They are those of the latest step's input, scaled to a Frobenius norm of 1. There is one
        tensor of `[matrices, short side]` for each block of the split.

        Args:
            param: A parameter whose method is `streaming_power`.
        """
        with self._lock:
            engine = self._current()
            with engine.world.together():
                slot = self._slot(engine, param)
                if self._lacks_spectra:
                    raise Error(
                        "the loaded state has no singular values, as none from "
                        "torch.distributed.checkpoint has; the next step computes them"
                    )
            return state.singular_values(engine, slot)
