"""muonshard.Muon: the stepper, and the calls that read, save and load its state.

There are three roads for the state: `state_dict()`, which torch.distributed.checkpoint takes too;
`consolidate_state_dict()`, which first brings it to one rank; and the library's own checkpoints.
"""

import copy
import pickle
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from . import _entries as entries
from . import _lines as lines
from . import _options as options
from . import _state as state
from ._binding import abi, signals
from ._binding.checkpoint_abi import Run
from ._binding.library import ArgumentError, call
from ._checkpoints import save as checkpoint
from ._checkpoints.matching import Differences, group_from_checkpoint, match_state_dict, unbound
from ._checkpoints.model_state import ModelState
from ._checkpoints.plain import equal, without_numpy
from ._checkpoints.resume import Resumption, Saved
from ._checkpoints.save import StrPath
from ._consolidate import consolidate, own_stage
from ._engine import Engine, is_trained
from ._launch import services_beside
from ._layout import Sharded, declared, is_distributed, local_of
from ._options import Group
from ._rebalance import Balance, rebalance
from ._slot import Slot
from ._stepper import Stepper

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


class Muon(Stepper):
    """A `torch.optim.Optimizer` that runs Muon on matrices and AdamW on everything else.

    For a weight matrix W with gradient g, one step is:

        m = momentum * m + (1 - momentum) * g
        x = (1 - momentum) * g + momentum * m        (x = m without `nesterov`)
        W = (1 - lr * weight_decay) * W - lr * scale * orthogonalize(x)

    Each matrix is orthogonalized by one rank, its owner. Every rank makes the optimizer and calls
    `step()`. Nothing is planned or allocated before the first step, save or load, so the weights
    may be on the meta device until then.

    >>> from torch import nn
    >>> model = nn.Sequential(nn.Embedding(100, 32), nn.Linear(32, 32), nn.Linear(32, 100))
    >>> optimizer = muonshard.Muon(muonshard.param_groups(model), lr=3e-3, max_grad_norm=1.0)
    >>> model(torch.arange(8)).square().mean().backward()
    >>> optimizer.step()
    >>> optimizer.methods()  # the embedding, the head and the biases went to AdamW
    {'1.weight': ['gram_rational']}

    Args:
        params: Tensors, `(name, tensor)` pairs or groups, all on one device. `param_groups(model)`
            makes the groups for you. Ranks and checkpoints match parameters by name.

    Arguments that a group may also set for itself:
        lr: The learning rate.
        weight_decay: Decoupled weight decay, as in AdamW.
        momentum: The decay of the momentum, in [0, 1).
        nesterov: Whether to orthogonalize the Nesterov blend of gradient and momentum.
        eps: A floor under the norm of x. It applies only while a matrix's gradient is exactly
            zero, and lets the update of an idle expert fade.
        adjust_lr_fn: Chooses `scale`: `"original"`, `"match_rms_adamw"`, `"spectral"` or `"none"`.
            None means `"match_rms_adamw"` for the groups of `param_groups`, and `"original"` for
            others. docs/recipes.md has the formulas.
        update_rms: The RMS that `"match_rms_adamw"` aims at. None means 0.2.
        method: How to orthogonalize: `"gram_rational"`, `"gram_ns"`, `"streaming_power"` or
            `"newton_schulz"`. Under `"auto"`, an option that belongs to one method selects it.
            See docs/methods.md.
        ns_coefficients: Newton-Schulz coefficients: one `(a, b, c)`, or one for each step. None
            means Polar Express. `torch.optim.Muon` uses `(3.4445, -4.7750, 2.0315)`.
        ns_steps: The number of Newton-Schulz steps, up to 99. None means one for each triple of a
            list, and otherwise five.
        floor, tolerance: For `gram_rational`: singular values of at least `floor` times the
            Frobenius norm end within `tolerance` of 1. `floor=3.3e-4` stands in for eight Polar
            Express steps. See docs/methods.md#floor-and-tolerance.
        spectral, spectral_argument: For `streaming_power`: what becomes of a singular value s.
            `"sign"` gives 1, `"clip"` gives `min(s / argument, 1)` and `"power"` gives
            `s ** argument`.
        normalize: NorMuon. `"rows"` evens out the sizes of the update's rows, and `"long_side"`
            those of its rows or columns, whichever are more.
        normalize_beta: The decay of NorMuon's running mean. None means 0.95.
        cautious: Decays only the elements that the update shrinks too. It applies to AdamW groups
            as well.
        hyperball: Keeps each matrix at its Frobenius norm, and uses no decay and no `scale`.

    Options that only a group can set:
        algorithm: `"muon"`, the default, or `"adamw"`.
        betas: For AdamW; `(0.9, 0.95)` by default. An AdamW group also has its own default `eps`,
            1e-8.
        split: Cuts a fused matrix along its outputs into blocks that are orthogonalized
            separately. Give a number of equal blocks, or a list of sizes.
        interleaved: With True, the sizes in `split` are runs that repeat along the axis. A number
            of blocks then means runs of 1.
        split_inputs: With True, `split` cuts along the inputs.
        transposed: True if the matrices are stored as `[inputs, outputs]`.
        cut: Says where the matrices are in a tensor. By default two dimensions are a matrix and
            three are a stack of matrices. With more, give `"flatten"` for one matrix, `"stack"`, or
            the axes of the rows and of the columns: `(1, 3)` for `[E, H, 2, D]`. A checkpoint
            stores that momentum with those two axes last.
        maximize: With True, the step ascends, using negated copies of the gradients. Muon groups
            refuse it together with `early`.
        use_muon, cautious_wd: Other Muons' ways to say `algorithm` and `cautious`.

    Arguments for gradients and state:
        max_grad_norm: Clips gradients by their norm over all groups, meshes and pipeline stages.
            `math.inf` only measures the norm.
        gradients: `"reduced"` if DDP or FSDP2 has averaged the gradients. With `"partial"` the
            step averages them, so do not use DDP.
        layouts: Declares plain tensors that differ between ranks. It maps a tensor, or a pattern of
            names, to `Sharded`, `Local` or `Replicated`. DTensors need no declaration.
        process_group: The ranks that share this optimizer. None means all trainers, and only then
            are service ranks used.
        momentum_on: `"holders"` keeps the momentum in `optimizer.state`, laid out like the weight.
            `"owners"` keeps one copy, on the matrix's owner. `"auto"` means holders, unless there
            are service ranks, partial gradients or a state cap.
        momentum_dtype: With `torch.bfloat16`, the momentum is rounded stochastically and takes half
            the memory.
        bf16_wire: Sends the fp32 gradients of matrices as bf16.
        seed: Seeds all stochastic rounding: of 16-bit weights, bf16 momentum and `bf16_wire`.

    Arguments for service ranks (see docs/how-it-works.md#three-modes):
        early: Inside `hand_over()`, sends each gradient as soon as it is final. It needs FSDP2,
            partial gradients or a single trainer. Several CUDA trainers also need
            `transport="staged"` or a service on the CPU.
        delay: Applies each Muon update one step late, so that the service works during the next
            forward and backward pass. This changes the algorithm; see docs/training.md#the-delay.
        delay_after: With `delay`, this many steps at the start are not delayed.
        look_ahead: With `delay`, the weights run ahead by this many times their latest update, to
            stand in for the one that they lack. It is in [0, 4].
        mixed: Keeps a matrix that is whole on one trainer there, and gives the service the rest.

    Arguments for planning and resources:
        policy: How matrices get their owners. See docs/planner.md#policies.
        profile: A file of costs that `muonshard bench` has measured, for the planner.
        speed: This rank's speed relative to the other owners. None means 1.
        state_cap_bytes: The most state that this rank may keep as an owner.
        workspace_bytes: A cap on scratch memory. None means 4 GiB on a GPU. On the CPU it means
            room for one matrix per thread, from 256 MiB to 4 GiB.
        threads: Threads for arithmetic on the CPU. None means as many as PyTorch uses.
        transport: `"staged"` moves GPU data through host memory in place of NCCL.
        share_gpus: Allows several ranks on one GPU. They need `transport="staged"`.
        trace: A path prefix. Rank R writes a timeline for Perfetto to `PREFIX.R.json`.

    Attributes:
        grad_norm: The latest step's global gradient norm, before clipping. With partial gradients
            it is NaN unless `max_grad_norm` is set.
        skipped: Whether the latest step was skipped, because a gradient was not finite.

    Keys that a framework keeps in a group, such as `name` or `lr_mult`, are left alone. These keys
    are refused, so that no setting is silently ignored:

    - a near miss of an option (`splits`), or another Muon's name for one (`mu`);
    - an argument that holds for all groups (`max_grad_norm`), or one not offered (`amsgrad`);
    - an option that only the other algorithm reads (`betas` on Muon; `momentum` or `split` on
      AdamW), unless a group that reads it has the same value.
    """

    def _start(self) -> None:
        super()._start()
        self._run = Run()

    @contextmanager
    def _between_steps(self) -> Iterator[None]:
        """Holds off other threads' steps, and signals whose handlers could raise or save."""
        # State that was made in inference mode could not be updated by a later step.
        with self._lock, signals.deferred(), torch.inference_mode(False), torch.no_grad():
            yield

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
            return abi.Progress(0, self._settings.seed)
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
        groups_before = [dict(group) for group in self.param_groups]
        structures = ([options.structure_of(g) for g in gs] for gs in (groups, self.param_groups))
        if world.agree(None, not equal(*structures) or not stateful <= self._stateful):
            self._engine = None
        elif old is not None:
            old = self._current()
        before = self._stateful, {k: copy.copy(entry) for k, entry in self.state.items()}
        for entry in self.state.values() if self._engine is None else ():
            entries.drop_second_moment(entry)  # the saved options may give it other lines
        self._set_groups(groups)
        self._stateful = self._stateful | stateful
        try:
            engine = self._current()
            yield engine
        except BaseException:
            unused, self._engine = self._engine, old
            self._set_groups(groups_before)
            self._stateful = before[0]
            self.state.clear()
            self.state.update(before[1])
            if unused is not None and unused is not old:
                unused.drop()
            raise
        self._consolidated, self._lacks_spectra = None, False
        if self._follower:
            self._follower._forget()
        engine.show_progress()
        if old is not None and old is not self._engine:
            old.drop()
            world.destroy_dropped()

    def _load(self, state_dict: dict[str, Any]) -> None:
        world = self._joined()
        with world.together():
            stage = own_stage(state_dict, self._full_names())
            if stage is None:
                raise ArgumentError("the state dict has no stage with this rank's parameters")
            groups, saved = match_state_dict(self.param_groups, _with_spectra_in_entries(stage))
            others: dict[Any, Any] = unbound(stage)
            stateful, news = set(), self._engine is not None or _PROGRESS in stage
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
            model: If given, its weights and buffers are restored too.
            change_methods: With True, the run goes on with this optimizer's methods where the save
                has others.
            strict: With True, a save that does not fit is refused, the error names what differs,
                and nothing changes. With False, what fits is loaded and a warning names the rest.
        """
        with self._between_steps(), ExitStack() as stack:
            with self._joined().together():
                saved = Saved.read(stack.enter_context(checkpoint.opened(path)), path)
            self._resume(saved, model, change_methods, strict)
        return saved.extra

    def __getstate__(self) -> dict[str, Any]:
        kept = ("defaults", "param_groups", "_settings", "_process_group")
        saved = None if self._is_fresh() and not self.state else self._collect_state()
        return {name: getattr(self, name) for name in kept} | {"saved": saved}

    def __setstate__(self, values: dict[str, Any]) -> None:
        values = dict(values)
        saved = values.pop("saved")
        self._start()
        super().__setstate__({**values, "state": entries.Entries(dict)})
        self._names = {name for group in self.param_groups for name in group["param_names"]}
        if saved is not None:
            self.load_state_dict(saved)
