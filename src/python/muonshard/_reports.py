"""What muonshard.Muon tells about its work and its matrices, and rebalancing by those times."""

from typing import Any

import torch

from . import _metrics as metrics
from . import _state as state
from ._binding import abi
from ._binding.library import ArgumentError, Error, call
from ._engine import Engine
from ._planned import Planned
from ._rebalance import Balance, rebalance
from ._slot import Slot


class Reports(Planned):
    """An optimizer that reports."""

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

    def rebalance(self) -> Balance:
        """Collective. Moves matrices away from slow ranks, and returns a `Balance`.

        It goes by the times of the latest 16 steps, and needs at least 3. Nothing moves unless that
        shortens the arithmetic by a tenth, and all state moves with its matrix. The first trainer
        warns about slow ranks. Call it between steps, every few hundred steps.
        """
        with self._between_steps():
            engine = self._current()
            with engine.world.together():
                self._lend_state(engine)
            return rebalance(engine)

    def metrics(self, every: int = 1) -> dict[str, float]:
        """Collective. Returns a flat dict of figures for every matrix, for TensorBoard or W&B.

        Keys:
            gradient_norm/NAME: The norm of the latest step's gradient, before clipping.
            update_rms/NAME: The RMS of the latest step's update, with its scale but without `lr`.
            momentum_norm/NAME: The norm of the momentum.

        NAME is the parameter's name, followed by `/3` for matrix 3 of a stack and by `/block_1` for
        block 1 of a split. If the latest step was not measured, there are only the momenta. Until
        you first call this, only the first step is measured.

        Args:
            every: In how many steps you will call again. Measuring takes time, so the steps before
                that one are not measured. 0 measures none.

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
                if type(every) is not int or not 0 <= every < 2**63:
                    raise ArgumentError(f"every is {every!r}; it must be a count of steps")
                engine.lend_momenta(self.state)
            return metrics.gather(engine, every)

    def methods(self) -> dict[str, list[str]]:
        """Collective. Returns the methods in use: for each parameter's name, one for each block.

        >>> muonshard.Muon(muonshard.param_groups(torch.nn.Linear(32, 64))).methods()
        {'weight': ['gram_rational']}
        """
        with self._lock:
            engine = self._current()
            blocks = {slot.name: engine.blocks(slot) for slot in engine.matrices}
        return {name: [abi.METHOD[info.method] for info in infos] for name, infos in blocks.items()}

    def _slot(self, engine: Engine, param: torch.Tensor) -> Slot:
        for slot in engine.matrices:
            if slot.param is param:
                return slot
        raise ArgumentError("the tensor is not a trained parameter of a Muon group")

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
