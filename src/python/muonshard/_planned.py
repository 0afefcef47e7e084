"""The base of muonshard.Muon: its parameter groups, and the engine that follows them.

Nothing is planned until a step, a save or a load needs an Engine. Users may add, thaw or replace
parameters at any time, so every collective call first checks that the plan still fits, and all
ranks plan again if it does not on any. Steps, reports and saves build on this, in their own files.
"""

import copy
import dataclasses
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
import torch.distributed as dist

from . import _adamw as adamw
from . import _entries as entries
from . import _keys as keys
from . import _options as options
from . import _state as state
from ._binding import abi, signals
from ._binding.library import call
from ._binding.memory import has_address
from ._binding.world import World
from ._checkpoints.plain import equal
from ._engine import Engine
from ._entries import Entries
from ._launch import world_of
from ._layout import declared, local_of, plain_name, suffix_of
from ._options import Group
from ._settings import Settings
from ._slot import gradient_of

# Frameworks keep a seed of their own in a group.
_ARGUMENTS = {field.name for field in dataclasses.fields(Settings)} - {"seed"}


class Follower(Protocol):
    """What completes each step, as QKClip does. It runs under Join too, and before any signal."""

    def _follow(self, engine: Engine) -> None:
        """Collective, after a step that was taken."""

    def _forget(self) -> None:
        """After a step that was skipped, and after a load."""


class Planned(torch.optim.Optimizer):
    """An optimizer whose ranks plan together."""

    _settings: Settings
    _process_group: dist.ProcessGroup | None
    state: defaultdict[Any, Any]

    def _start(self) -> None:
        """Sets all that a pickle leaves out."""
        self._built = True
        # Held by whatever reads or changes the state, so that no other thread sees half a step.
        self._lock = threading.RLock()
        self._names: set[str] = set()
        self._world: World | None = None
        self._engine: Engine | None = None
        self._stateful: set[torch.Tensor] = set()
        self._consolidated: dict[str, Any] | None = None  # what state_dict() gives until a step
        self._has_work = True  # the first step is more than a request for the state
        self._lacks_spectra = False  # the latest load had no singular values
        self._latest_lrs: list[float] = []  # with the delay, of the latest step since a load
        self._follower: Follower | None = None
        self._copied_progress: abi.Progress | None = None  # a copy's, until its first plan

    @contextmanager
    def _between_steps(self) -> Iterator[None]:
        """Holds off other threads' steps, and signals whose handlers could raise or save."""
        # State that was made in inference mode could not be updated by a later step.
        with self._lock, signals.deferred(), torch.inference_mode(False), torch.no_grad():
            yield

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

    # ---- Planning ----

    def _joined(self) -> World:
        with signals.deferred():
            self._world = self._world or world_of(self._process_group)
        return self._world

    def _restore_placeholders(self) -> Exception | None:
        params = (param for group in self.param_groups for param in group["params"])
        named = dict(zip(self._full_names(), params, strict=True))
        return entries.restore_placeholders(self.state, named, state.placeholders_of(self._engine))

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

    def _rebuild(self, stepping: bool = False) -> Engine:
        """Collective. Plans for the parameters as they are now, and keeps their state."""
        world, old = self._joined(), self._engine
        refusal = self._restore_placeholders()
        replaced = self._hand_over_entries()
        if old is not None:
            state.send_edits(old, self.state)
            old.release_second_moments(self.param_groups, self.state)
        self._engine = new = Engine(world, self.param_groups, self._settings, self._stateful, old)
        state.note_owner_keys(new, old)
        if self._copied_progress:
            call("progress_set", new.handle, self._copied_progress)
            self._copied_progress = None
        for param in replaced:
            del self.state[param]
        self._stateful = set(new.params)
        for param in set(old.params if old else ()) - self._stateful:
            if param in self.state:  # what its owners kept is gone
                self.state[param] = entries.without_placeholders(self.state[param])
        # With no entry at all, torch.distributed.checkpoint would step on a frozen stage alone.
        for group in self.param_groups:
            for param in group["params"]:
                self.state.setdefault(param, {})
        if isinstance(self.state, Entries):  # unless the user has replaced it
            self.state.planned = True
        # Ranks that plan for a save take part too, since Ctrl-C may have kept them from the step.
        self._has_work = world.agree(refusal, stepping and not self._asks_only_for_state())
        state.send_edits(new, self.state, deletions=False)
        return new

    def _catch_up(self, engine: Engine, failure: Exception | None, fits: bool) -> Engine | None:
        """Collective. Raises any rank's failure. Returns None if there was nothing to do."""
        if engine.world.agree(failure, not fits):
            return self._rebuild()
        if engine.state_is_local:
            return None
        edited = engine.owners_state_was_edited(self.state)
        if not engine.world.agree(self._restore_placeholders() if edited else None, edited):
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

    # ---- Loads, which bring options of their own ----

    def _set_groups(self, groups: list[Group]) -> None:
        """In place, since callers may hold the dicts."""
        for group, values in zip(self.param_groups, [dict(g) for g in groups], strict=True):
            group.clear()
            group.update(values)

    @contextmanager
    def _loading(self, groups: list[Group], stateful: set[torch.Tensor]) -> Iterator[Engine]:
        """Collective. An engine for the saved options. If the block raises, all is as before.

        A load replaces all state, so a new plan need not carry any over, and the old one stays
        whole until the load has succeeded.
        """
        world, old = self._joined(), self._engine
        self._restore_placeholders()  # no error, since the load replaces what they stand for
        groups_before = [dict(group) for group in self.param_groups]
        structures = ([options.structure_of(g) for g in gs] for gs in (groups, self.param_groups))
        if world.agree(None, not equal(*structures) or not stateful <= self._stateful):
            self._engine = None
        elif old is not None:
            old = self._current()
        before = self._stateful, self._copied_progress
        state_before = {key: copy.copy(entry) for key, entry in self.state.items()}
        for key, entry in self.state.items() if self._engine is None else ():
            if isinstance(entry, dict):
                self.state[key] = entries.without_placeholders(entry)  # they are the old engine's
            entries.drop_second_moment(self.state[key])  # the saved options may give it other lines
        self._set_groups(groups)
        self._stateful = self._stateful | stateful
        try:
            engine = self._current()
            yield engine
        except BaseException:
            unused, self._engine = self._engine, old
            self._set_groups(groups_before)
            self._stateful, self._copied_progress = before
            self.state.clear()
            self.state.update(state_before)
            if unused is not None and unused is not old:
                unused.drop()
            raise
        self._consolidated, self._lacks_spectra, self._latest_lrs = None, False, []
        if self._follower:
            self._follower._forget()
        engine.show_progress()
        if old is not None and old is not self._engine:
            old.drop()
            world.destroy_dropped()
