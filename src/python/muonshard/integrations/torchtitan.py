"""muonshard.Muon for torchtitan: `config.optim.optimizer = MuonContainer.Config()`.

torchtitan's own container makes an optimizer for each pattern and model part, and shows it only
the tensors. But `param_groups` reads the modules, and a step is one collective call of all ranks.
So this container has one optimizer for all of a rank's parts.
"""

from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torchtitan.components.optim.optimizer import OptimizersContainer
from torchtitan.components.optim.utils import get_flat_optim_state_dict, init_optim_state

from .._binding.library import ArgumentError, call
from .._layout import Selector, plain_name
from .._optimizer import Muon
from .._options import Group
from ..models import param_groups
from ._last_step import apply_delayed_update


def _overrides_for(part: nn.Module, overrides: dict[Any, Any]) -> dict[Any, Any]:
    """Those that match in a pipeline stage. The others are for other stages."""
    selector, named = Selector(overrides), part.named_parameters(remove_duplicate=False)
    used = {key for name, param in named for key in selector.keys_for([plain_name(name)], param)}
    return {key: value for key, value in overrides.items() if key in used}


class MuonContainer(OptimizersContainer):  # type: ignore[misc]
    """Muon for the matrices and AdamW for the rest, in place of `OptimizersContainer`.

    Set `config.optim.optimizer = MuonContainer.Config()`, and torchtitan makes the container. See
    docs/frameworks/torchtitan.md.

    Fields of `MuonContainer.Config`:
        lr, weight_decay: For all groups; 8e-4 and 0.1 by default.
        muon: Further arguments for `muonshard.Muon`.
        overrides, heads, adamw: Passed to `muonshard.param_groups`.
        steps: The run's length, as in `config.training.steps`. With `delay` it is needed, so that
            the last step also applies the update that waits.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(OptimizersContainer.Config):  # type: ignore[misc]
        lr: float = 8e-4
        weight_decay: float = 0.1
        muon: dict[str, Any] = field(default_factory=dict)
        """Further arguments for `muonshard.Muon`."""
        overrides: dict[str, Any] = field(default_factory=dict)
        heads: bool = False
        adamw: dict[str, Any] = field(default_factory=dict)
        """This and the two before it go to `muonshard.param_groups`."""
        steps: int | None = None
        """The run's length, which is needed with `delay`."""

    def __init__(
        self,
        config: Config,
        *,
        model_parts: list[nn.Module],
        parallelism_context: Any = None,
        enable_accelerator_graph: bool = False,
    ) -> None:
        if config.optimizers:
            raise ArgumentError("MuonContainer takes no optimizers; choose AdamW with overrides")
        if enable_accelerator_graph:
            raise ArgumentError("Muon cannot be captured: turn optim.enable_accelerator_graph off")
        if config.muon.get("delay") and config.steps is None:
            raise ArgumentError(
                "with delay, give MuonContainer.Config steps=config.training.steps, so that the "
                "last update is applied; torchtitan does not tell an optimizer when the run ends"
            )
        self._steps = config.steps
        staged = len(model_parts) > 1 or (parallelism_context and parallelism_context.pp_enabled)
        groups: list[Group] = []
        for part in model_parts:
            overrides: Any = _overrides_for(part, config.overrides) if staged else config.overrides
            groups += param_groups(part, overrides, config.heads, config.adamw)
        options: dict[str, Any] = {"lr": config.lr, "weight_decay": config.weight_decay}
        self.muon = Muon(groups, **options | config.muon)
        self.optimizers, self.model_parts = [self.muon], model_parts
        self._post_init([param for group in groups for param in group["params"]])

    def step(self, closure: None = None) -> None:
        """Collective. torchtitan's last checkpoint and validation follow the last one."""
        self.muon.step(closure)
        engine = self.muon._engine
        if not engine or not self._steps:
            return
        # The library's count is part of a checkpoint, so it goes on after a resume.
        progress = call("progress_get", engine.handle)
        if progress.steps >= self._steps and apply_delayed_update(self.muon, *self.model_parts):
            # That was no step of torchtitan's, and the run may be extended from its checkpoint.
            engine = self.muon._current()
            call("progress_set", engine.handle, progress)
            engine.show_progress()

    def state_dict(self) -> dict[str, Any]:
        """Collective. With torchtitan's keys: `state.NAME.KEY` and `param_groups.NAME.KEY`."""
        # Later on, torchtitan's dummy step would be a real one.
        if not self.muon.state:
            init_optim_state(self.muon)
        flat: dict[str, Any] = get_flat_optim_state_dict(self.muon)
        return flat

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Collective. Unlike torchtitan's, it needs no live state to tell it the keys."""
        saved: dict[str, dict[str, Any]] = {}
        for path, value in state_dict.items():
            owner, _, key = path.rpartition(".")
            saved.setdefault(owner, {})[key] = value
        groups = []
        for group in self.muon.param_groups:
            names = list(group["param_names"])
            options = saved[f"param_groups.{names[0]}"] if names else group
            groups.append(options | {"params": names, "param_names": names})
        names = [name for group in groups for name in group["params"]]
        state = {name: saved[f"state.{name}"] for name in names if f"state.{name}" in saved}
        self.muon.load_state_dict({"state": state, "param_groups": groups})
