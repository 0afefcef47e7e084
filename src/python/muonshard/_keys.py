"""The keys that a user gives a group. Each is honoured or refused, or else is a framework's own."""

import difflib
from collections.abc import Collection
from functools import lru_cache

from ._binding.library import ArgumentError
from ._options import CAUTIOUS, GEOMETRY, METHOD, RULES, Group

# What only one of the two algorithms reads.
_ONLY = {
    "muon": (
        *GEOMETRY.keys() - {"algorithm"},
        *METHOD,
        *RULES,
        *("adjust_lr_fn", "momentum", "nesterov"),
    ),
    "adamw": ("betas",),
}
_OURS = (
    *("algorithm", "lr", "weight_decay", "eps", "use_muon", "maximize", *CAUTIOUS),
    *_ONLY["muon"],
    *_ONLY["adamw"],
)
# Other Muons' names for our options.
_RENAMED = {
    "lr": ("learning_rate", "adamw_lr", "muon_lr"),
    "weight_decay": ("wd", "adamw_wd", "adamw_weight_decay"),
    "momentum": ("mu", "momentum_beta", "muon_beta"),
    "nesterov": ("use_nesterov",),
    "betas": ("beta1", "beta2", "adam_betas", "adamw_betas"),
    "eps": ("epsilon", "adam_eps", "adamw_eps"),
    "ns_steps": ("backend_steps", "num_ns_steps"),
    "ns_coefficients": ("coefficient_type", "ns_coeffs"),
    "adjust_lr_fn": ("adjust_lr", "scale_mode", "rms_scale"),
    "split": ("split_sizes", "split_qkv", "num_heads"),
    "cut": ("flatten",),
    "use_muon": ("muon", "is_muon"),
    "cautious": ("cautious_weight_decay",),
    "normalize": ("normuon", "use_normuon"),
    "normalize_beta": ("muon_beta2", "normuon_beta"),
}
_OURS_FOR = {theirs: ours for ours, names in _RENAMED.items() for theirs in names}
# Options of other optimizers that we lack, each with the value that asks for nothing.
_LACKING = {
    "amsgrad": False,
    "capturable": False,
    "differentiable": False,
    "dampening": 0,
    "decoupled_weight_decay": True,
    "extra_scale_factor": 1,
}


class Default(str):
    """An option that `param_groups` chose and the user did not, so an argument of `Muon` wins."""


@lru_cache(maxsize=256)
def _meant(key: str) -> str | None:
    """The key of ours that another is a near miss of."""
    if key in _OURS or key in _OURS_FOR:
        return _OURS_FOR.get(key)
    # Frameworks derive their keys from the usual ones: max_momentum, weight_decay_mult.
    if any(key.startswith(f"{ours}_") or key.endswith(f"_{ours}") for ours in _OURS):
        return None
    return next(iter(difflib.get_close_matches(key.lower(), _OURS, 1, 0.8)), None)


def _check_key(key: str, value: object, arguments: Collection[str]) -> None:
    if key in arguments:
        raise ArgumentError(f"{key} is an argument of Muon, which no group can set for itself")
    if key in _LACKING and value is not None and value != _LACKING[key]:
        raise ArgumentError(f"a group has {key}={value!r}, which muonshard does not offer")
    if meant := _meant(key):
        raise ArgumentError(f"a group has the key {key!r}, which is not read; use {meant!r}")


def with_algorithm(group: Group) -> Group:
    """Reads `use_muon`, by which the first Muon and its descendants choose the algorithm."""
    if group.get("use_muon") is None:
        return group
    algorithm = "muon" if group["use_muon"] else "adamw"
    if group.get("algorithm", algorithm) != algorithm:
        raise ArgumentError(
            f"a group has use_muon={group['use_muon']!r}, but algorithm={group['algorithm']!r}"
        )
    return {**group, "algorithm": algorithm}


def understood(group: Group, defaults: Group, arguments: Collection[str]) -> Group:
    """The group in our terms. `arguments` are those of `Muon` that hold for all groups."""
    result = dict(with_algorithm(group))
    for key, value in group.items():
        if isinstance(key, str):
            _check_key(key, value, arguments)
        if isinstance(value, Default):
            result[key] = defaults[key] or str(value)
    return result


def check_read(new: list[Group], groups: list[Group], defaults: Group) -> None:
    """Refuses an option that only the other algorithm reads.

    One that was set on groups of both kinds alike has had its effect, and passes.
    """
    for algorithm, keys in _ONLY.items():
        for key in keys:
            unread = [
                group
                for group in new
                if group["algorithm"] != algorithm
                and repr(group.get(key)) != repr(defaults.get(key))
            ]
            read = unread and {repr(g.get(key)) for g in groups if g["algorithm"] == algorithm}
            for group in unread:
                if repr(group[key]) not in read:
                    raise ArgumentError(
                        f"a {group['algorithm']} group has {key}={group[key]!r}, which only "
                        f"{algorithm} groups read"
                    )
