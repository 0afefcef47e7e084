"""The options of a parameter group, checked and put in the library's terms."""

import copy
import math
import numbers
import operator
import warnings
from collections.abc import Mapping, Sequence
from ctypes import c_float, c_int64
from typing import Any

import torch

from ._binding import abi
from ._binding.library import ArgumentError, array, choice

Group = dict[str, Any]

# How a parameter is cut. These follow the model, so no load replaces them.
GEOMETRY: Group = {
    "algorithm": "muon",
    "cut": None,
    "split": None,
    "split_inputs": False,
    "interleaved": False,
    "transposed": False,
}
METHOD = (
    *("method", "ns_coefficients", "ns_steps"),
    *("tolerance", "floor", "spectral", "spectral_argument"),
)
RULES = ("normalize", "normalize_beta", "update_rms", "hyperball")
# The second is dion's name. AdamW groups take them too.
CAUTIOUS = ("cautious", "cautious_wd")
# A change to one of these needs a new plan.
STRUCTURE = (*GEOMETRY, *METHOD, "adjust_lr_fn", *RULES, *CAUTIOUS)
ADAMW: Group = {"betas": (0.9, 0.95), "eps": 1e-8}

rates_of = operator.itemgetter("lr", "weight_decay", "momentum", "eps", "nesterov")

AS_SAVED = "param_groups(model, as_saved=...) gives the groups of a save"
FLAT_SHARDS = (
    "Flat shards, as of FSDP1 and DeepSpeed's ZeRO, are not supported, since Muon needs whole "
    "matrices, and nor is ZeroRedundancyOptimizer. Use FSDP2 (fully_shard), or DDP with "
    'momentum_on="owners"'
)

_STEPS = 5
_MAX_STEPS = 99


def structure_of(group: Group) -> tuple[Any, ...]:
    return tuple(map(group.get, STRUCTURE))


def stated(**given: Any) -> Group:
    """Options that a group has only if they were asked for.

    torch.distributed.checkpoint refuses a save that lacks any key of a group, and saves of version
    0.1.0 lack these.
    """
    return {key: value for key, value in given.items() if value is not None}


def named(group: Group) -> list[tuple[str, Any]]:
    names, params = group["param_names"], group["params"]
    if len(names) != len(params):
        raise ArgumentError(
            f"a group has {len(params)} params, but {len(names)} param_names. {FLAT_SHARDS}"
        )
    return list(zip(names, params, strict=True))


def _require(name: str, value: Any, below: float = math.inf) -> None:
    if not 0 <= value < below:
        raise ArgumentError(f"{name} is {value}; it must be in [0, {below})")


def check_rates(group: Group) -> None:
    for name in ("lr", "weight_decay", "eps", "momentum"):
        if isinstance(group[name], str):  # as YAML reads 3e-4
            raise ArgumentError(f"{name} is the text {group[name]!r}; it must be a number")
    for name in ("lr", "weight_decay", "eps"):
        _require(name, float(group[name]))
    _require("momentum", group["momentum"], 1)
    if group["algorithm"] == "adamw":
        first, second = group["betas"]
        _require("betas[0]", first, 1)
        _require("betas[1]", second, 1)


def follow_cycled_momentum(group: Group) -> None:
    """OneCycleLR and CyclicLR cycle `momentum` in all groups. For AdamW that is the first beta."""
    if "max_momentum" in group and group["algorithm"] == "adamw":
        group["betas"] = (group["momentum"], group["betas"][1])


def library_rates(group: Group) -> tuple[Any, ...]:
    """The fields of a muon_group. An AdamW group's are only compared, between ranks."""
    if group["algorithm"] != "adamw":
        return tuple(rates_of(group))
    first, second = group["betas"]
    # The hash of numbers is the same in every process, and this much of it fits the field.
    rest = hash((float(second), float(group["eps"]), is_cautious(group))) % 2**48
    return group["lr"], group["weight_decay"], first, rest, bool(group.get("maximize"))


def is_cautious(group: Group) -> bool:
    return _flag(group, "cautious" if group.get("cautious_wd") is None else "cautious_wd")


def check_maximize(group: Group, early: bool) -> None:
    if early and group.get("maximize") and group["algorithm"] == "muon":
        raise ArgumentError("maximize cannot be used with early=True; negate the loss")


def _positive(options: Mapping[str, Any], name: str, below: float = math.inf) -> float:
    """An option that may be None, which the library takes as 0."""
    value = options.get(name)
    if value is not None and not (isinstance(value, numbers.Real) and 0 < float(value) < below):
        raise ArgumentError(f"{name} is {value!r}; it must be a number in (0, {below}), or None")
    return float(value or 0)


def _flag(group: Group, name: str) -> bool:
    if group.get(name) not in (None, False, True):
        raise ArgumentError(f"{name} is {group[name]!r}; it must be True or False")
    return bool(group.get(name))


def with_lists(options: Group) -> Group:
    """Arrays, as NumPy and PyTorch make them, in place of sizes or coefficients become lists."""
    keys = (key for key in ("split", "ns_coefficients") if hasattr(options.get(key), "tolist"))
    return {**options, **{key: options[key].tolist() for key in keys}}


def _triples(coefficients: Sequence[Any]) -> list[Sequence[float]]:
    listed = len(coefficients) and isinstance(coefficients[0], Sequence)
    triples = list(coefficients) if listed else [coefficients]
    if any(len(triple) != 3 for triple in triples):
        raise ArgumentError(
            f"ns_coefficients is {coefficients!r}; it must be (a, b, c), or one such for each step"
        )
    return triples


def method_of(options: Mapping[str, Any]) -> abi.MethodOptions:
    method = abi.MethodOptions(
        method=choice("method", options["method"], abi.METHOD),
        tolerance=options["tolerance"] or 0,
        spectral=choice("spectral", options["spectral"], abi.SPECTRAL),
        spectral_argument=options["spectral_argument"] or 0,
    )
    method.floor = _positive(options, "floor")
    steps = options["ns_steps"]
    if steps is not None and steps not in range(1, _MAX_STEPS + 1):
        raise ArgumentError(f"ns_steps is {steps}; it must be from 1 to {_MAX_STEPS}")
    steps = int(steps or 0)
    if options["ns_coefficients"] is None:
        method.steps = steps
        return method
    triples = _triples(with_lists(dict(options))["ns_coefficients"])
    method.steps = steps or (_STEPS if len(triples) == 1 else len(triples))
    method.coefficient_count = len(triples)
    method.coefficients = array(c_float, [value for triple in triples for value in triple])
    return method


def is_streaming(group: Group) -> bool:
    return bool(group["method"] == "streaming_power" or group["spectral"] != "sign")


def keeps_state_on_owners(groups: list[Group], delay: bool) -> bool:
    """Whether there is state besides the momentum, which only a matrix's owner can keep."""
    return delay or any(is_streaming(group) for group in groups if group["algorithm"] == "muon")


def _is_rational(group: Group) -> bool:
    return bool(group["method"] == "gram_rational" or group["tolerance"] or group.get("floor"))


def block_count(group: Group) -> int:
    split = group["split"]
    return len(split) if isinstance(split, Sequence) else split or 1


def _split_of(group: Group) -> abi.Split:
    if group["split"] is None:
        for key in ("interleaved", "split_inputs"):
            if group[key]:
                raise ArgumentError(f"a group has {key}=True, which needs a split")
        return abi.Split()
    sizes = group["split"] if isinstance(group["split"], Sequence) else None
    counts = [group["split"]] if sizes is None else sizes
    if not counts or not all(isinstance(n, int) and 0 < n < 2**31 for n in counts):
        raise ArgumentError(
            f"split is {group['split']!r}; it must be a number of equal blocks, or their sizes"
        )
    return abi.Split(
        blocks=block_count(group),
        axis=bool(group["transposed"]) != bool(group["split_inputs"]),
        sizes=array(c_int64, sizes) if sizes else None,
        interleaved=group["interleaved"],
    )


def _axes(group: Group) -> Sequence[int]:
    """Those that `cut` names, if it does."""
    cut = group["cut"]
    if not isinstance(cut, tuple | list):
        return ()
    if len(cut) != 2 or not all(isinstance(axis, int) for axis in cut):
        raise ArgumentError(f"cut is {cut!r}; it must name the axis of the rows and of the columns")
    return cut


def axis_order(name: str, dims: int, group: Group) -> tuple[int, ...] | None:
    """The order in which the library must see the axes, if that is not the tensor's own.

    The library's matrices lie along the last two axes, and it takes any strides.
    """
    if group["algorithm"] != "muon" or not (axes := _axes(group)):
        return None
    last = tuple(axis % dims for axis in axes if -dims <= axis < dims)
    if len(set(last)) != 2:
        raise ArgumentError(f"{name} has {dims} axes, of which cut={axes!r} does not name two")
    order = (*(axis for axis in range(dims) if axis not in last), *last)
    return None if order == tuple(range(dims)) else order


def template_of(group: Group) -> abi.Parameter:
    """What the group's parameters have in common. It owns the arrays that it points to."""
    choice("algorithm", group["algorithm"], ("muon", "adamw"))
    if group["algorithm"] == "adamw":
        return abi.Parameter(cut=abi.CUT.index("passive"))
    return abi.Parameter(
        cut=choice("cut", "stack" if _axes(group) else group["cut"] or "default", abi.CUT[:-1]),
        split=_split_of(group),
        transposed=group["transposed"],
        scale=choice("adjust_lr_fn", group["adjust_lr_fn"] or "original", abi.SCALE),
        method=method_of(group),
        normalize=choice("normalize", group.get("normalize") or "none", abi.NORMALIZE),
        normalize_beta=_positive(group, "normalize_beta", 1),
        update_rms=_positive(group, "update_rms"),
        cautious=is_cautious(group),
        hyperball=_flag(group, "hyperball"),
    )


def check_shape(name: str, param: torch.Tensor, group: Group) -> None:
    # FSDP1 marks its flat parameters and the views of them, and DeepSpeed what it has partitioned.
    if any(hasattr(param, mark) for mark in ("_is_flat_param", "_fsdp_flattened", "ds_id")):
        raise ArgumentError(f"{name} is a flat shard. {FLAT_SHARDS}")
    shape = param.shape
    if len(shape) > abi.MAX_DIMS:
        raise ArgumentError(f"{name} has {len(shape)} dimensions; the limit is {abi.MAX_DIMS}")
    if group["algorithm"] == "adamw":
        return
    if len(shape) < 2:
        raise ArgumentError(
            f"{name} has shape {list(shape)}, and Muon needs matrices. Pass "
            'muonshard.param_groups(model), or put it in a group with algorithm="adamw"'
        )
    axis_order(name, len(shape), group)
    if len(shape) > 3 and group["cut"] is None:
        raise ArgumentError(
            f'{name} has shape {list(shape)}. Give its group cut="flatten" for one matrix, as for '
            'a convolution, or cut="stack" for a stack of matrices, or the two axes of those'
        )


def check_delay(group: Group, looks_ahead: bool) -> None:
    """The library refuses this too, but only at the first step."""
    if looks_ahead and group["algorithm"] == "muon" and group.get("hyperball"):
        raise ArgumentError(
            "hyperball cannot be used with the delay's look-ahead; set look_ahead to 0"
        )


def check_group(group: Group) -> None:
    """Refuses what can be refused without the other ranks."""
    template_of(group)
    check_rates(group)
    names: dict[int, str] = {}
    for name, param in named(group):
        check_shape(name, param, group)
        if names.setdefault(id(param), name) != name:
            raise ArgumentError(f"{names[id(param)]} and {name} are one tensor; list it once")


def other_rules(group: Group, saved: Group) -> list[str]:
    """The rules that the group states, and that the saved one has otherwise."""

    def value(of: Group, key: str) -> Any:
        if key in CAUTIOUS:
            return is_cautious(of)
        return None if of.get(key) in (False, "none") else of.get(key)

    keys = (*RULES, *CAUTIOUS) if group["algorithm"] == "muon" else CAUTIOUS
    return [k for k in keys if group.get(k) is not None and value(group, k) != value(saved, k)]


def with_saved(group: Group, saved: Group, own: set[str]) -> Group:
    """The group with the saved options, but for its `own`. Our saves lack what was not set."""
    unset = {"floor", *RULES, *CAUTIOUS} - own if "method" in saved else set()
    kept = {key: value for key, value in group.items() if key not in unset}
    return kept | {key: copy.deepcopy(saved[key]) for key in saved if key not in own}


def restored(group: Group, saved: Group) -> Group:
    """The group with the options of a saved one, which may be torch.optim.Muon's."""
    if saved.get("algorithm", group["algorithm"]) != group["algorithm"]:
        raise ArgumentError(
            f"the {group['algorithm']} group of {', '.join(group['param_names'][:3])} was saved as "
            f"{saved['algorithm']}; {AS_SAVED}"
        )
    own = {*GEOMETRY, "params", "param_names"}
    if "method" not in saved and (is_streaming(group) or _is_rational(group)):
        own |= {"ns_coefficients", "ns_steps"}
    result = with_saved(group, saved, own)
    lost = other_rules(group, result) + ["floor"] * (
        group.get("floor") not in (None, result.get("floor"))
    )
    for key in lost:
        warnings.warn(
            f"the load replaces {key}={group[key]!r} by the saved {result.get(key)!r}; to change "
            "it, set it in param_groups after the load",
            RuntimeWarning,
            stacklevel=1,
        )
    check_group(result)
    return result
