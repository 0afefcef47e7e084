"""save_checkpoint() and load_checkpoint() as muonshard.Muon has them."""

from contextlib import ExitStack
from typing import Any

import torch

from .._binding import abi
from .._binding.checkpoint_abi import Run
from .._binding.world import World
from .._engine import Engine
from .._options import Group
from .._planned import Planned
from . import save as checkpoint
from .matching import Differences, group_from_checkpoint
from .model_state import ModelState
from .resume import Resumption, Saved
from .save import StrPath


class Checkpoints(Planned):
    """An optimizer that writes and reads the library's saves."""

    def _start(self) -> None:
        super()._start()
        self._run = Run()

    def save_checkpoint(
        self,
        directory: StrPath,
        model: torch.nn.Module | None = None,
        extra: Any = None,
        *,
        keep: int | None = None,
    ) -> None:
        """Collective. Adds one save to a directory. The save appears whole or not at all.

        It loads on any number of ranks, in any layout, with or without service ranks. A directory
        takes the saves of one run, so load its newest save before you save there again.

        Args:
            directory: Created if it is missing. Every rank must see it at the same path.
            model: If given, its state dict is saved too.
            extra: Anything that `torch.load(weights_only=True)` can read. Rank 0's is saved.
            keep: Afterwards, deletes all but this many of the run's saves. None deletes nothing.

        >>> model = torch.nn.Linear(32, 64)
        >>> optimizer = muonshard.Muon(muonshard.param_groups(model))
        >>> optimizer.save_checkpoint("saves", model, extra={"step": 0}, keep=2)
        >>> optimizer.load_checkpoint("saves", model)
        {'step': 0}
        """
        with self._between_steps():
            with World.advising("Every rank must call save_checkpoint(), not only rank 0"):
                engine, groups = self._current(), self.param_groups
            with engine.world.together():
                self._lend_state(engine)
                parts = ModelState(engine, self._settings.layouts, model)
            names = self._full_names()
            checkpoint.save(
                engine, self._run, groups, names, self.state, parts, directory, extra, keep
            )

    def _match_checkpoint(
        self, saved: Saved, change_methods: bool, differences: Differences
    ) -> tuple[list[Group], set[torch.Tensor]]:
        """The groups with their saved options, and the parameters that have state in the save."""
        world, groups = self._joined(), []
        stateful: set[torch.Tensor] = set()
        known, names = saved.options_for(world.rank, world.trainers), iter(self._full_names())
        for group in self.param_groups:
            members = {next(names): param for param in group["params"]}
            trained = [name for name in members if name in saved.options]
            stateful.update(members[name] for name in trained)
            theirs = {name: known[name] for name in trained or members if name in known}
            # The options of parameters that were frozen had no effect, so they need not fit.
            noted = differences if trained else Differences(saved.path)
            groups.append(
                group_from_checkpoint(
                    saved.path, group, theirs, change_methods or not trained, noted
                )
            )
            for name, param in members.items():
                scoped = "@" in name and saved.scopes[name.rpartition("@")[0]]
                if scoped and param.requires_grad and name not in known:
                    differences.add(f"it has state for other scopes, but none for {name}")
        return groups, stateful

    def _keep_adopted_methods(self, engine: Engine, before: dict[str, list[int]]) -> None:
        """Where `auto` has become one other method for a whole group, the group says so.

        The library keeps each matrix's method through later plans, but a state dict has groups.
        """
        for index, group in enumerate(self.param_groups):
            now = {
                slot.name: [info.method for info in engine.blocks(slot)]
                for slot in engine.matrices
                if slot.group == index
            }
            methods = {method for blocks in now.values() for method in blocks}
            if len(methods) == 1 and any(now[name] != before[name] for name in now):
                group["method"] = abi.METHOD[methods.pop()]

    def _resume(
        self, saved: Saved, model: torch.nn.Module | None, change_methods: bool, strict: bool
    ) -> None:
        world, differences = self._joined(), Differences(saved.path)
        with world.together():
            groups, stateful = self._match_checkpoint(saved, change_methods, differences)
        with self._loading(groups, stateful) as engine:
            resumption = Resumption(engine, saved, differences)
            with world.together():
                self._lend_state(engine)
                parts = ModelState(engine, self._settings.layouts, model)
                for slot in engine.passive:
                    resumption.add_adamw(self.state, slot)
                for slot in engine.slots:
                    resumption.add_foreign(self.state, slot)
                for entry in parts.entries:
                    resumption.add_entry(parts, entry)
            resumption.note_unknown(self._full_names(), with_model=model is not None)
            with world.together():
                if strict:
                    differences.refuse()
            methods = {s.name: [info.method for info in engine.blocks(s)] for s in engine.matrices}
            # A save from C lists its parameters only for the library.
            resumption.commit(self._run, parts, change_methods, saved.from_python or not strict)
        if saved.trainers is not None:  # 0.1.0 and C save no keys of a wrapper's
            for key in [key for key in self.state if isinstance(key, str)]:
                del self.state[key]
        self.state.update(saved.unbound)
        self._keep_adopted_methods(engine, methods)
        differences.warn()

    def load_checkpoint(
        self,
        path: StrPath,
        model: torch.nn.Module | None = None,
        *,
        change_methods: bool = False,
        strict: bool = True,
    ) -> Any:
        """Collective. Restores what `save_checkpoint` saved, and returns its `extra`.

        Args:
            path: One save, or a directory of saves, which means its newest.
            model: If given, its weights and buffers are restored too. Without it no weight changes,
                even if the save holds them.
            change_methods: With True, the run goes on with this optimizer's methods where the save
                has others.
            strict: With True, a save that does not fit is refused, the error names what differs,
                and nothing changes. With False, what fits is loaded and a warning names the rest,
                but a tensor whose shape has changed is still refused.
        """
        with self._between_steps(), ExitStack() as stack:
            with (
                World.advising("Every rank must call load_checkpoint(), not only rank 0"),
                self._joined().together(),
            ):
                saved = Saved.read(stack.enter_context(checkpoint.opened(path)), path)
            self._resume(saved, model, change_methods, strict)
        return saved.extra
