"""transformers' Trainer with muonshard.Muon."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from accelerate.utils import is_peft_model
from torch import nn
from torch.distributed.fsdp import StateDictType
from transformers import PreTrainedModel, Trainer, TrainerCallback

from .._binding.library import ArgumentError
from .._optimizer import Muon
from ..models import param_groups
from ._last_step import apply_delayed_update


class _LastUpdate(TrainerCallback):  # type: ignore[misc]
    """A run that stops early has by now saved the waiting update, so it resumes exactly."""

    def on_train_end(self, *_: Any, model: nn.Module, optimizer: Any, **__: Any) -> None:
        apply_delayed_update(_unwrapped(optimizer), model)


def _unwrapped(optimizer: Any) -> Muon:
    while not isinstance(optimizer, Muon):
        optimizer = optimizer.optimizer  # Accelerate's wrapper
    return optimizer


class MuonTrainer(Trainer):  # type: ignore[misc]
    """A `Trainer` that trains with `Muon`, under DDP or FSDP2, with or without service ranks.

    The rate, the decay and AdamW's betas and eps come from the `TrainingArguments`. It mixes with
    other trainers: `class Mine(MuonTrainer, SFTTrainer)`. See docs/frameworks/transformers.md.

    Args:
        arguments, options: Passed on to `Trainer`.
        muon: Further arguments for `Muon`.
        groups: Makes the groups. It is called as `param_groups` is, with the model and `adamw`.
    """

    optimizer: Any

    def __init__(
        self,
        *arguments: Any,
        muon: Mapping[str, Any] | None = None,
        groups: Callable[..., Any] = param_groups,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        if self.optimizer is not None or self.optimizer_cls_and_kwargs is not None:
            raise ArgumentError(
                "MuonTrainer makes the optimizer: pass muon={...} and groups=..., "
                "not optimizers or optimizer_cls_and_kwargs"
            )
        self._muon_options, self._groups_of = dict(muon or {}), groups
        # First, since other callbacks may save or upload the model when training ends.
        self.callback_handler.callbacks.insert(0, _LastUpdate())

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None:
            args = self.args
            adamw = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
            # A keyword of the call would replace that of a functools.partial.
            adamw |= getattr(self._groups_of, "keywords", {}).get("adamw") or {}
            groups = self._groups_of(self.model if model is None else model, adamw=adamw)
            options = {"lr": args.learning_rate, "weight_decay": args.weight_decay}
            self.optimizer = Muon(groups, **options | self._muon_options)
        optimizer: torch.optim.Optimizer = self.optimizer
        return optimizer

    def _maybe_log_save_evaluate(self, *arguments: Any, **options: Any) -> None:
        """A finished run's last evaluation and checkpoint are of the final weights."""
        if self.state.global_step >= self.state.max_steps:
            apply_delayed_update(_unwrapped(self.optimizer), self.model)
        super()._maybe_log_save_evaluate(*arguments, **options)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """Without FSDP only one rank asks for the state, which may be on others."""
        muon = _unwrapped(self.optimizer)
        if not self.is_fsdp_enabled and not muon._state_is_local():
            muon.consolidate_state_dict()
        with self._adapters_sharded():
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        # Trainer loads onto its device, which for several CPU ranks is one that torch.load refuses.
        device = torch.device("cpu") if self.args.device.type == "cpu" else self.args.device
        with self._adapters_sharded(), patch.object(type(self.args), "device", device):
            super()._load_optimizer_and_scheduler(checkpoint)
        # The optimizer's state follows names, but the scheduler's follows the groups' order.
        rates = [group.get("initial_lr") for group in self.optimizer.param_groups]
        if (saved := getattr(self.lr_scheduler, "base_lrs", rates)) != rates:
            raise ArgumentError(
                f"the scheduler in {checkpoint} has the rates {saved}, but the optimizer "
                f"{rates}: resume with the same `groups`, or with param_groups(as_saved=...)"
            )

    def _load_from_checkpoint(self, *arguments: Any, **options: Any) -> None:
        with self._adapters_sharded():
            super()._load_from_checkpoint(*arguments, **options)

    def _load_best_model(self) -> None:
        # Left waiting, the update would land on the best weights.
        apply_delayed_update(_unwrapped(self.optimizer), self.model)
        with self._adapters_sharded():
            super()._load_best_model()

    def _adapters_sharded(self) -> AbstractContextManager[Any]:
        """Makes FSDP2's checkpoints of a PEFT model sharded ones.

        Accelerate does not restore the adapters from a full one, with any optimizer.
        """
        if not (self.is_fsdp_enabled and is_peft_model(self.model)):
            return nullcontext()
        return patch.multiple(
            self.accelerator.state.fsdp_plugin,
            state_dict_type=StateDictType.SHARDED_STATE_DICT,
            state_dict_config=None,
        )

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        """Keeps the model's own names in a checkpoint.

        `save_pretrained` would write fused experts one by one, as the hub's older files have them.
        `Trainer` does not convert them back, and so would resume with untrained experts.
        """
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        with ExitStack() as stack:
            if isinstance(model, PreTrainedModel):
                fused = partial(model.save_pretrained, save_original_format=False)
                stack.enter_context(patch.object(model, "save_pretrained", fused))
            super()._save_checkpoint(*arguments, **options)
