"""The state dicts of muonshard.Muon, which torch.distributed.checkpoint uses too.

This file arranges whole state dicts. _state.py reads and writes the entries in them.
"""

import pickle
from typing import Any

import torch

from . import _entries as entries
from . import _lines as lines
from . import _options as options
from . import _state as state
from ._binding import abi
from ._binding.library import ArgumentError, call
from ._checkpoints.matching import match_state_dict, unbound
from ._checkpoints.plain import without_numpy
from ._consolidate import consolidate, own_stage
from ._engine import is_trained
from ._launch import services_beside
from ._layout import Sharded, declared, is_distributed, local_of
from ._options import Group
from ._planned import Planned
from ._slot import Slot

_COLLECTIVE = (
    "Some of the state is on the matrices' owners, so every rank must call state_dict(). To call "
    "it on one rank, first call consolidate_state_dict() on all"
)
# torch.distributed.checkpoint loads only saves that have every key of the entries, and ignores
# other top-level keys. So what version 0.1.0 did not save goes under these two.
_SPECTRA, _PROGRESS = "singular_values", "progress"
# It also fills only the keys that it is given, so a state dict without entries would come back
# without the saved state. It refuses a key that the save lacks, and its error quotes the key.
_NO_STATE = "state is empty before the first step, so load into the result of get_state_dict()"


def _with_spectra_apart(stage: dict[str, Any]) -> dict[str, Any]:
    kept, spectra = dict(stage["state"]), {}
    for index, entry in stage["state"].items():
        keys = entry if isinstance(index, int) else ()
        if found := {key: entry[key] for key in keys if str(key).startswith(state.SINGULAR)}:
            spectra[index] = found
            kept[index] = {key: value for key, value in entry.items() if key not in found}
    return {**stage, "state": kept, _SPECTRA: spectra} if spectra else stage


def _with_spectra_in_entries(stage: dict[str, Any]) -> dict[str, Any]:
    spectra = stage.get(_SPECTRA, {})
    whole = {
        i: {**entry, **spectra[i]} if i in spectra else entry for i, entry in stage["state"].items()
    }
    return {**stage, "state": whole}


class StateDicts(Planned):
    """An optimizer that gives and takes state dicts."""

    def _packed_groups(self) -> list[Group]:
        packed, start = [], 0
        for group in self.param_groups:
            indices = list(range(start, start + len(group["params"])))
            own = {"params": indices, "param_names": list(group["param_names"])}
            packed.append(without_numpy(group | own))
            start += len(indices)
        return packed

    def _members(self) -> list[tuple[int, str, torch.Tensor]]:
        """Each parameter with its group's index and its name, in the order of a state dict."""
        groups = enumerate(self.param_groups)
        return [(index, *pair) for index, group in groups for pair in options.named(group)]

    def _is_sharded(self, name: str, param: torch.Tensor) -> bool:
        return is_distributed(param) or isinstance(
            declared(self._settings.layouts, name, param), Sharded
        )

    def _is_fresh(self) -> bool:
        """Whether the model may still be sharded or replaced, so that no state should be made."""
        if self._engine is not None:
            return False
        members = [(name, param) for _, name, param in self._members()]
        if any(local_of(param).is_meta for _, param in members):
            return True
        # torch.distributed.checkpoint steps to get a state unless there is one, or a gradient.
        return not self.state and not any(
            param.grad is not None or self._is_sharded(name, param) for name, param in members
        )

    def _is_initial(self, entry: dict[Any, Any], suffix: str) -> bool:
        """Whether a saved entry is what this optimizer would start with anyway."""
        seed = entries.as_scalar(self._settings.seed)
        return all(
            value == seed
            if key == "seed" + suffix
            else torch.is_tensor(value) and not local_of(value).any()
            for key, value in entry.items()
        )

    def _state_is_local(self) -> bool:
        settings = self._settings
        groups = self.param_groups
        if options.keeps_state_on_owners(groups, settings.delay) or lines.any_cut(
            groups, settings.layouts
        ):
            return False
        if self._engine is not None:
            return self._engine.state_is_local
        return not settings.wants_owners(services_beside(self._process_group))

    def _progress(self) -> abi.Progress:
        if self._engine is None:
            return self._copied_progress or abi.Progress(0, self._settings.seed)
        progress: abi.Progress = call("progress_get", self._engine.handle)
        return progress

    def _read_local(self) -> dict[Slot, state.Entry]:
        """Not collective, so it goes by the groups as they are and not by the plan."""
        progress, found = self._progress(), {}
        self._hand_over_entries()
        for index, name, param in self._members():
            if (is_trained(param) or param in self._stateful) and (
                param.numel() or self._is_sharded(name, param)
            ):
                layout = declared(self._settings.layouts, name, param)
                group = self.param_groups[index]
                passive = group["algorithm"] == "adamw"
                slot = Slot(name, param, index, passive, layout, self._settings.momentum_dtype)
                slot.lines = lines.holding_of(slot, group)
                found[slot] = state.read_holders(self.state, slot, progress, momentum=True)
        return found

    def _read_all(self) -> dict[Slot, state.Entry]:
        """Collective."""
        engine = self._current()
        spectra = self._progress().steps > 0 and not self._lacks_spectra
        return state.read(engine, self.state, spectra)

    def _stage(self, found: dict[Slot, state.Entry], tensors: bool = True) -> dict[str, Any]:
        """This rank's state dict. Without `tensors`, it lacks those that consolidate() gathers."""
        slots = {slot.param: slot for slot in found}
        saved = {key: state.copy_of(v) for key, v in self.state.items() if isinstance(key, str)}
        by_index: dict[Any, Any] = {}
        for index, (group, name, param) in enumerate(self._members()):
            if slot := slots.get(param):
                alike, rest = state.read_foreign(self.state, slot)
                entry = state.exported(slot, found[slot]) if tensors else {}
                if tensors:
                    entry |= {
                        key: value.holding.wrap(value.local.clone()) for key, value in alike.items()
                    }
            else:
                algorithm, entry = self.param_groups[group]["algorithm"], {}
                rest = entries.foreign(
                    self.state.get(param, {}), algorithm, self._suffix(name, param)
                )
            if entry or rest:
                by_index[index] = entry | state.copy_of(rest)
        stage = {"state": by_index | saved, "param_groups": self._packed_groups()}
        if self._engine is not None and all(slot.passive for slot in found):
            progress = self._progress()
            stage[_PROGRESS] = {
                "step": progress.steps,
                "seed": int(entries.as_scalar(progress.seed)),
            }
        return stage

    def _collect_state(self) -> dict[str, Any]:
        with self._between_steps():
            if self._consolidated is not None:
                whole = self._consolidated
                copies = {
                    i: dict(e) if isinstance(i, int) else e for i, e in whole["state"].items()
                }
                return {**whole, "state": copies, "param_groups": self._packed_groups()}
            if self._is_fresh():
                return self._stage({}) | {_NO_STATE: True}
            if self._state_is_local():
                return self._stage(self._read_local())
            with self._joined().advising(_COLLECTIVE):
                return _with_spectra_apart(self._stage(self._read_all()))

    @torch._disable_dynamo
    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of this rank's state, with each value laid out like its parameter.

        Before the first step the state is empty, unless the model is sharded.

        The call is collective if some state is on the owners. That is so with the momentum on the
        owners, `delay`, `streaming_power`, or `normalize` on a matrix that is cut between ranks.
        After `consolidate_state_dict()` it is never collective.
        """
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        result = self._collect_state()
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            result = post_hook(self, result) or result
        return result

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Collective. Gathers the whole state on one rank, so that this rank alone can save it.

        Until the next step or load, `state_dict()` gives whole tensors on that rank, and on the
        other ranks their own parts.

        Args:
            to: The rank that gets the state.
        """
        with self._between_steps():
            engine = self._current()
            world = engine.world
            if set(world.allgather(b"%20d" % to)) - {b"%20d" % to}:
                raise ArgumentError("ranks differ in the `to` of consolidate_state_dict()")
            if not 0 <= to < world.trainers:
                raise ArgumentError(f"to is {to}, but there are {world.trainers} trainers")
            found = self._read_all()
            with world.together():
                tensors = {
                    slot.name: {key + slot.suffix: value for key, value in entry.items()}
                    | state.read_foreign(self.state, slot)[0]
                    for slot, entry in found.items()
                }
                rest = self._stage(found, tensors=False)
                pickle.dumps(rest)
                # The others keep theirs, since the root would not join them in reading it again.
                own = None if world.rank == to or engine.state_is_local else self._stage(found)
            whole = consolidate(world, tensors, self._full_names(), rest, to) or own
            if whole is not None and "stages" in whole:
                whole["stages"] = [_with_spectra_apart(stage) for stage in whole["stages"]]
            self._consolidated = whole and _with_spectra_apart(whole)

    def _load(self, state_dict: dict[str, Any]) -> None:
        world = self._joined()
        with world.together():
            stage = own_stage(state_dict, self._full_names())
            if stage is None:
                raise ArgumentError("the state dict has no stage with this rank's parameters")
            groups, saved = match_state_dict(self.param_groups, _with_spectra_in_entries(stage))
            others: dict[Any, Any] = unbound(stage)
            stateful, news = (
                set(),
                bool(self._engine or self._copied_progress) or _PROGRESS in stage,
            )
            for group, name, param in self._members():
                entry, suffix = saved.get(param, {}), self._suffix(name, param)
                rest = entries.foreign(entry, self.param_groups[group]["algorithm"], suffix)
                others[param] = rest
                if len(rest) < len(entry) or entries.MOMENTUM in rest:
                    stateful.add(param)
                    news = news or bool(rest) or not self._is_initial(entry, suffix)
        # Wrappers load a fresh optimizer's state before the model is sharded. That must not plan.
        if world.agree(None, news):
            self._load_entries(groups, saved, stateful, stage.get(_PROGRESS), others)
        else:
            self._set_groups(groups)
            self.state.clear()
            self.state.update(
                {
                    key: state.copy_of(entry)
                    for key, entry in others.items()
                    if isinstance(key, str) or entry
                }
            )
            self._world = None  # there may be more ranks by the first step

    def _load_entries(
        self,
        groups: list[Group],
        saved: dict[torch.Tensor, Any],
        stateful: set[torch.Tensor],
        progress: dict[str, int] | None,
        others: dict[Any, Any],
    ) -> None:
        """Collective. `others` is the new state of whatever the plan leaves out."""
        with self._loading(groups, stateful) as engine:
            loader = state.Loader(engine, progress)
            with engine.world.together():
                for slot in engine.slots:
                    loader.add(slot, saved.get(slot.param, {}))
                    others.pop(slot.param, None)
                others = {key: state.copy_of(entry) for key, entry in others.items()}
            self.state.clear()
            self.state.update(others)
            loader.commit(self.state)
        self._lacks_spectra = loader.lacks_spectra

    @torch._disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Collective. Restores the state and the groups' options.

        Args:
            state_dict: A sharded or whole state, from this class or from `torch.optim.Muon`.
        """
        state_dict = state_dict.copy()
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = pre_hook(self, state_dict) or state_dict
        with self._between_steps():
            self._load(state_dict)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)
