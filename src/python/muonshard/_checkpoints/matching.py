"""Matches saved parameters and their options with an optimizer's groups, by name."""

import re
import warnings
from collections.abc import Iterable
from typing import Any

from .. import _options as options
from .._binding.library import ArgumentError, Error
from .._layout import plain_name
from .._options import AS_SAVED, GEOMETRY, METHOD, RULES, Group
from .plain import equal

_MOST_NAMED = 12
_DEFAULT_NAME = re.compile(r"param\.\d+")
# The values of each option of a method that ask for nothing in particular.
_UNSTATED: dict[str, tuple[Any, ...]] = {"ns_steps": (None, 5), "spectral": ("sign",)}


class Differences:
    """The ways in which a save does not fit, which `strict=False` lets a load pass over."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._found: list[str] = []

    def add(self, difference: str) -> None:
        self._found.append(difference)

    def _listed(self, most: int | None) -> str:
        listed = self._found[:most]
        rest = len(self._found) - len(listed)
        return "; ".join(listed) + (f"; and {rest} more" if rest else "")

    def refuse(self) -> None:
        if self._found:
            raise Error(
                f"{self._path} does not fit, and strict=False would load only the rest: "
                f"{self._listed(_MOST_NAMED)}",
                "mismatch",
            )

    def warn(self) -> None:
        if self._found:
            message = f"loaded only part of {self._path}: {self._listed(None)}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def _conflicts(saved: dict[str, Group], ignored: Iterable[str]) -> dict[str, str]:
    """By option, a description of two of the parameters that were saved with different values."""
    (first, reference), *rest = {id(o): (name, o) for name, o in saved.items()}.values()
    optional = set(options.STRUCTURE)
    return {
        key: f"{first} was saved with {key} {reference.get(key)!r} and {name} with "
        f"{other.get(key)!r}, but they are in one group now ({AS_SAVED})"
        for name, other in rest
        for key in sorted((reference.keys() & other.keys() | optional).difference(ignored), key=str)
        if not equal(reference.get(key), other.get(key))
    }


def _other_choice(path: str, name: str, key: str, group: Group, saved: Group) -> Error:
    return Error(
        f"{path} trained {name} with {key}={saved.get(key)!r}, but this optimizer has "
        f"{key}={group[key]!r}; ask for the saved method, or set change_methods",
        "mismatch",
    )


def _saved_method(path: str, name: str, group: Group, saved: Group) -> Group:
    """The options that make a group use the saved method. It must not have asked for another."""
    asked = {
        key: group[key]
        for key in METHOD
        if not any(equal(group.get(key), value) for value in _UNSTATED.get(key, (None, "auto")))
    }
    if options.is_streaming(saved) and not options.is_streaming(group):
        asked["method"] = group["method"]
    for key, value in asked.items():
        # What auto stood for is known to the library, which compares it.
        if not equal(value, saved.get(key)) and (key, saved.get(key)) != ("method", "auto"):
            raise _other_choice(path, name, key, group, saved)
    return {key: saved[key] for key in METHOD if key in saved} | asked


def group_from_checkpoint(
    path: str, group: Group, saved: dict[str, Group], change_methods: bool, differences: Differences
) -> Group:
    """The group with the options that its parameters were saved with, which `saved` has by name."""
    fitting = {}
    for name, theirs in saved.items():
        keys: tuple[str, ...]
        keys = ("algorithm", "transposed") if group["algorithm"] == "muon" else ("algorithm",)
        # The library sees the axes that a cut names already in their places, so it cannot compare.
        if any(isinstance(cut, tuple | list) for cut in (theirs["cut"], group["cut"])):
            keys += ("cut",)
        if options.block_count(theirs) != options.block_count(group):
            keys += ("split",)
        if key := next((key for key in keys if theirs[key] != group[key]), None):
            differences.add(
                f"{name} was saved with {key}={theirs[key]!r}, not {group[key]!r} ({AS_SAVED})"
            )
        else:
            fitting[name] = theirs
    if not fitting:
        return group
    own = set(GEOMETRY)
    if group["algorithm"] == "adamw":
        own |= {*METHOD, *RULES, "adjust_lr_fn"}
    elif change_methods:
        own |= set(METHOD)
    name, theirs = next(iter(fitting.items()))
    for key in options.other_rules(group, theirs):
        if not change_methods:
            raise _other_choice(path, name, key, group, theirs)
        own.add(key)
    for key, conflict in _conflicts(fitting, own).items():
        differences.add(conflict)
        own.add(key)
    result = options.with_saved(group, theirs, own)
    if own.isdisjoint(METHOD):
        result |= _saved_method(path, name, group, theirs)
    else:
        result |= {key: group[key] for key in METHOD if key in group}
    options.check_group(result)
    return result


def _names(groups: list[Group]) -> list[str] | None:
    """None if the parameters had no names of their own."""
    names = [plain_name(name) for group in groups for name in group.get("param_names") or ()]
    if len(names) != sum(len(group["params"]) for group in groups):
        return None
    if all(map(_DEFAULT_NAME.fullmatch, names)):
        return None
    # DDP puts this before every name.
    wrapped = all(name.startswith("module.") for name in names)
    return [name.removeprefix("module.") if wrapped else name for name in names]


def _sizes(groups: list[Group]) -> list[int]:
    return [len(group["params"]) for group in groups]


def _size_difference(groups: list[Group], saved: list[Group]) -> str:
    return f"the groups have {_sizes(groups)} parameters; those saved had {_sizes(saved)}"


def _by_position(groups: list[Group], stage: dict[str, Any]) -> tuple[list[Group], list[Any]]:
    """Unnamed parameters, or those that torch.distributed.checkpoint has put in this order."""
    saved = stage["param_groups"]
    if _sizes(groups) != _sizes(saved):
        raise ArgumentError(_size_difference(groups, saved))
    everyone = {name for group in groups for name in group["param_names"]}
    for group, theirs in zip(groups, saved, strict=True):
        # It matches state by name, but gives each group the options of just one saved group.
        members = set(theirs.get("param_names") or ())
        for name, key in zip(group["param_names"], theirs["params"], strict=True):
            comparable = isinstance(key, str) and members & everyone
            if comparable and name not in members and stage["state"].get(key):
                raise ArgumentError(f"{name} was saved in another group than it is in now")
    keys = [key for theirs in saved for key in theirs["params"]]
    return list(map(options.restored, groups, saved)), keys


def _by_name(
    groups: list[Group], names: list[str], stage: dict[str, Any], saved_names: list[str]
) -> tuple[list[Group], list[Any]]:
    places = [(group, key) for group in stage["param_groups"] for key in group["params"]]
    found = dict(zip(saved_names, places, strict=True))
    known = set(names)
    unknown = [n for n, (_, key) in found.items() if n not in known and stage["state"].get(key)]
    if unknown:
        raise ArgumentError(
            f"the state dict has state for {', '.join(unknown[:_MOST_NAMED])}, which the optimizer "
            'lacks. To match by position, delete "param_names" from the saved groups'
        )
    params = (param for group in groups for param in group["params"])
    for name, in_its_place, param in zip(names, saved_names, params, strict=False):
        entry = stage["state"].get(found[name][1]) if name in found else None
        momentum = (entry or {}).get("momentum_buffer")
        # A Sharded parameter is smaller than its state, but none is ever larger.
        if name != in_its_place and momentum is not None and momentum.numel() < param.numel():
            raise ArgumentError(
                f"the parameters were saved in another order, and the state under the name {name} "
                f"is {list(momentum.shape)}, not {list(param.shape)}"
            )
    restored, remaining = [], iter(names)
    for group in groups:
        members = [next(remaining) for _ in group["params"]]
        saved = {name: found[name][0] for name in members if name in found}
        own = {"params", "param_names", *GEOMETRY} - {"algorithm"}
        if saved and (conflicts := _conflicts(saved, own)):
            raise ArgumentError("; ".join(conflicts.values()))
        restored.append(options.restored(group, next(iter(saved.values()))) if saved else group)
    return restored, [found[name][1] if name in found else None for name in names]


def unbound(stage: dict[str, Any]) -> dict[str, Any]:
    """What a wrapper keeps in the state under a name of its own, and not under a parameter."""
    listed = (key for group in stage["param_groups"] for key in group["params"])
    if any(isinstance(key, str) for key in listed):
        return {}
    return {key: value for key, value in stage["state"].items() if isinstance(key, str)}


def match_state_dict(
    groups: list[Group], stage: dict[str, Any]
) -> tuple[list[Group], dict[Any, Any]]:
    """The groups with their saved options, and the saved entries by parameter.

    A parameter that the state dict lacks, as one that was frozen then, has no entry.
    """
    saved, state = stage["param_groups"], stage["state"]
    listed = [key for group in saved for key in group["params"]]
    if strays := [key for key in state.keys() - set(listed) - unbound(stage).keys() if state[key]]:
        raise ArgumentError(
            f"no saved group lists the state under {strays}: {_size_difference(groups, saved)}"
        )
    names, saved_names = _names(groups), _names(saved)
    if names and any(isinstance(key, str) for key in listed):
        shuffled = set(listed) == set(names) and (listed, _sizes(saved)) != (names, _sizes(groups))
        saved_names = listed if shuffled else None
    if names and saved_names:
        restored, keys = _by_name(groups, names, stage, saved_names)
    else:
        restored, keys = _by_position(groups, stage)
    params = (param for group in groups for param in group["params"])
    return restored, {p: state[key] for p, key in zip(params, keys, strict=True) if state.get(key)}
