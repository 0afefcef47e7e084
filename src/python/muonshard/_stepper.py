"""The steps of muonshard.Muon.

Every step checks on each rank that the plan still fits. If all is well, the library's own agreement
is the step's only one. If not, the rank asks for a skip, and all ranks then raise its error, or
plan again and retry.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, overload

import torch
from torch.amp.grad_scaler import GradScaler
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from . import _adamw as adamw
from . import _join as join
from . import _options as options
from . import _scaler as scaler
from . import _variants as variants
from ._binding import abi, signals
from ._binding.library import ArgumentError, Error
from ._engine import Engine
from ._launch import group_of
from ._planned import Planned
from ._replicas import ADVICE

_MOST_SKIPS = 10


class Stepper(Planned, Joinable, scaler.Scaled):
    """An optimizer that steps, under a GradScaler and under Join too."""

    def _start(self) -> None:
        super()._start()
        Joinable.__init__(self)
        self.grad_norm: float | None = None
        self.skipped = False
        self._skips = 0
        self._scaler_missed_a_skip = False

    def _try_step(self, engine: Engine, loss_scale: float, overflow: bool) -> abi.Verdict | None:
        """Returns None, with no step taken, if the ranks first had to catch up with a change."""
        groups, failure, fits, ready, passive = self.param_groups, None, False, False, None
        try:
            engine.check_handed(inspected=getattr(self, "grad_scale", None) is not None)
            fits = engine.collect(groups)
            if fits and not engine.owners_state_was_edited(self.state):
                engine.lend_momenta(self.state)
                if engine.passive:
                    may_scale = loss_scale != 1 or self._settings.max_grad_norm is not None
                    passive = adamw.Step(engine, groups, self.state, may_scale)
                ready = True
        except Exception as error:
            failure = error
        torch.autograd.graph.increment_version(engine.params)
        verdict = engine.begin(loss_scale, skip=overflow or not ready)
        try:
            if passive and not verdict.skipped:
                passive.take(groups, verdict.gradient_scale)
        finally:
            engine.end()
        if verdict.skipped:
            return None if self._catch_up(engine, failure, fits) else verdict
        engine.show_progress()
        if self._settings.delay:
            self._latest_lrs = engine.latest_lrs()
        return verdict

    def _advice(self) -> str:
        """For ranks that differ in what they say about a parameter, or in their loss scales."""
        if self._scaler_missed_a_skip:
            return scaler.ADVICE
        unnamed = "param.0" in self._names
        return f"{ADVICE}. {options.FLAT_SHARDS}" if unnamed else ADVICE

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
                self._step_under_join(join.Inputs(loss_scale, overflow, {}))
            else:
                self._step(loss_scale, overflow)
            if grad_scaler is not None:
                self._tell_scaler(grad_scaler, self.skipped)
            self._scaler_missed_a_skip = self.skipped and overflow is False and grad_scaler is None
        return loss

    def _step(self, loss_scale: float, overflow: bool | None) -> None:
        with signals.deferred(), torch.set_grad_enabled(False):
            if negated := variants.negated_gradients(self.param_groups):
                with variants.gradients_replaced(negated):
                    self._step_and_report(loss_scale, overflow)
            else:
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

    def _step_under_join(self, own: join.Inputs | None) -> None:
        """A rank that has run out of inputs has none of its `own`."""
        with self._lock, signals.deferred(), torch.no_grad():
            loss_scale, overflow, gradients = join.shared_inputs(
                self._joined(), self.join_process_group, self.param_groups, self._settings, own
            )
            with variants.gradients_replaced(gradients):
                self._step(loss_scale, overflow)

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """For PyTorch's `Join`: a rank that has run out of inputs goes on stepping."""
        return join.Hook(lambda: self._step_under_join(None))

    @property
    def join_device(self) -> torch.device:
        """For PyTorch's `Join`: the device of the parameters."""
        devices = (param.device for group in self.param_groups for param in group["params"])
        return next(devices, torch.device("cpu"))

    @property
    def join_process_group(self) -> Any:
        """For PyTorch's `Join`: the ranks that share this optimizer."""
        return group_of(self._process_group)
