"""Steps under torch.amp.GradScaler.

For most optimizers the scaler does not call step() when it finds an overflow. But ranks may hold
different gradients, so one alone may overflow, and the others would wait for it. So we tell the
scaler that step() scales by itself. All ranks then enter it and skip together, and each reports the
skip to its scaler, which keeps their scales equal.

A scaler passes itself to a step() that has a `grad_scaler` argument. If a wrapper hides that
argument, as Accelerate's does, it sets `grad_scale` and `found_inf` on the optimizer instead. A
skip cannot be reported then, which does no harm where all ranks find the same overflows.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler, OptState

ADVICE = (
    "A GradScaler could not be told that another rank overflowed: whatever wraps or overrides "
    "step() must take its grad_scaler argument and pass it on"
)


class _Yes:
    """True. Reading it also silences the notice that a scaler gives before it passes itself.

    That notice is for the authors of optimizers, and both of the scaler's ways work here.
    """

    def __init__(self) -> None:
        self._filter: object = None

    def __get__(self, *_: object) -> bool:
        # Each change to the filters makes Python repeat the warnings that it has shown already.
        if next(iter(warnings.filters), ()) != self._filter:
            warnings.filterwarnings("ignore", "GradScaler is going to stop passing", FutureWarning)
            self._filter = warnings.filters[0]
        return True


class Scaled:
    """The part of an optimizer that a GradScaler talks to."""

    _step_supports_amp_scaling: Any = _Yes()

    @contextmanager
    def _without_scaler(self) -> Iterator[None]:
        """Around a closure, which no scaler allows. Lightning clips there only if this is False."""
        self._step_supports_amp_scaling = False
        try:
            yield
        finally:
            del self._step_supports_amp_scaling

    @property
    def found_inf(self) -> Any:
        """For `GradScaler`, which sets it around a step: whether it found an overflow."""
        return self._found_inf

    @found_inf.setter
    def found_inf(self, found: Any) -> None:
        """Wrappers that others have put on step() miss a skipped one, as with any optimizer.

        That is how Accelerate knows not to advance the scheduler.
        """
        self._found_inf = found
        if found and "step" in vars(self):
            self._wrapped_step = vars(self).pop("step")

    @found_inf.deleter
    def found_inf(self) -> None:
        """For `GradScaler`, which sets it around a step: whether it found an overflow."""
        del self._found_inf
        if "_wrapped_step" in vars(self):
            vars(self)["step"] = vars(self).pop("_wrapped_step")

    def _scaling(self, scaler: GradScaler | None) -> tuple[float, bool | None]:
        """The gradients' factor, and whether an overflow is known. None: there is no scaler."""
        factor = getattr(self, "grad_scale", None)
        scale = 1.0 if factor is None else float(factor)
        if scaler is None:
            found = getattr(self, "_found_inf", None)
            return scale, None if found is None else bool(found)
        record = scaler._per_optimizer_states[id(self)]
        if record["stage"] is OptState.UNSCALED:
            return scale, any(record["found_inf_per_device"].values())
        return scale * scaler.get_scale(), False  # the step itself reads every gradient

    def _tell_scaler(self, scaler: GradScaler, skipped: bool) -> None:
        found = torch.full((), float(skipped), dtype=torch.float32, device="cpu")
        scaler._per_optimizer_states[id(self)]["found_inf_per_device"] = {found.device: found}
