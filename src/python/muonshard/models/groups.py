"""muonshard.param_groups: puts a model's parameters into groups by their roles."""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from .._binding.library import ArgumentError
from .._keys import Default, with_algorithm
from .._layout import Selector, plain_name, unwrapped
from .._options import ADAMW, GEOMETRY, Group, block_count, with_lists
from .families import UNDECAYED_ROLES, idle_patterns
from .roles import Survey
from .saved import Save, saved_roles
from .site import Site

_MOST_SIZES = 6
_MOST_DOUBTS = 12


class UnsureWarning(UserWarning):
    """`param_groups` had to guess what some parameters are. The message names them.

    An override or `register_module` settles the matter. To refuse guesses, filter this warning with
    `"error"`.
    """


def _brief(split: int | Sequence[int]) -> str:
    if isinstance(split, int) or len(split) <= _MOST_SIZES:
        return str(split)
    return f"({', '.join(map(str, split[:_MOST_SIZES]))}, ...) of {len(split)}"


class Row(NamedTuple):
    """What one parameter gets. `options` is None if it is frozen. `doubt` is why it is a guess."""

    name: str
    param: torch.Tensor
    role: str
    options: Group | None
    doubt: str = ""

    def treatment(self) -> str:
        if self.options is None:
            return "none"
        group = GEOMETRY | self.options
        if group["algorithm"] == "adamw":
            return "adamw, no decay" if group.get("weight_decay") == 0 else "adamw"
        words = ["muon"]
        if group["cut"] == "flatten":
            words.append("flattened")
        elif isinstance(group["cut"], tuple | list):
            sides = [self.param.shape[axis] for axis in group["cut"]]
            count = self.param.numel() // max(math.prod(sides), 1)
            words.append(f"stack of {count} along axes {tuple(group['cut'])}")
        elif self.param.dim() > 2:
            words.append(f"stack of {math.prod(self.param.shape[:-2])}")
        if block_count(group) > 1:
            manner = "interleaved" if group["interleaved"] else "split"
            words.append(
                f"{manner} {_brief(group['split'])}" + " of inputs" * group["split_inputs"]
            )
        if group["transposed"]:
            words.append("transposed")
        return ", ".join(words)


def _identity(option: tuple[str, object]) -> object:
    """What parameters must have in common to share a group."""
    key, value = option
    return (
        key,
        isinstance(value, Default),
        repr(value) if isinstance(value, list | tuple | dict | set) else value,
    )


class ParamGroups(list[Group]):
    """What `param_groups` returns: a list of groups. Print it to see what each parameter gets."""

    def __init__(self, rows: Sequence[Row]) -> None:
        super().__init__()
        self.rows = list(rows)
        shared: dict[frozenset[object], Group] = {}
        for name, param, _, options, _ in rows:
            if options is None:
                continue
            kind = frozenset(map(_identity, options.items()))
            if kind not in shared:
                shared[kind] = {"params": [], "param_names": [], **options}
                self.append(shared[kind])
            group = shared[kind]
            group["params"].append(param)
            group["param_names"].append(name)

    def __str__(self) -> str:
        lines = [("parameter", "shape", "role", "gets")]
        for row in self.rows:
            role = f"{row.role}, unsure" if row.doubt else row.role
            lines.append((row.name, "x".join(map(str, row.param.shape)), role, row.treatment()))
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _options(algorithm: str, adamw: Group) -> Group:
    common = ADAMW | adamw if algorithm == "adamw" else {"adjust_lr_fn": Default("match_rms_adamw")}
    return {"algorithm": algorithm, **common}


def _row(
    model: nn.Module, survey: Survey, names: list[str], param: torch.Tensor, adamw: Group
) -> Row:
    """A tied weight has several names, and is a matrix only if it is one under each."""
    name = plain_name(names[0])
    if not param.requires_grad:
        return Row(name, param, "frozen", None)
    findings = [survey.find(Site.of(model, alias, param), param) for alias in names]
    found = next((finding for finding in findings if finding.geometry is None), findings[0])
    if found.geometry is not None:
        return Row(name, param, found.role, _options("muon", adamw) | found.geometry, found.doubt)
    decay = {"weight_decay": 0.0} if found.role in UNDECAYED_ROLES else {}
    return Row(name, param, found.role, _options("adamw", adamw) | decay, found.doubt)


def _overridden(row: Row, override: str | Group, adamw: Group) -> Row:
    changes = {"algorithm": override} if isinstance(override, str) else with_algorithm(override)
    if row.options is None:
        return row
    algorithm = changes.get("algorithm", row.options["algorithm"])
    if algorithm not in ("muon", "adamw"):
        raise ArgumentError(f"the override for {row.name} is {algorithm!r}, not muon or adamw")
    base = row.options if algorithm == row.options["algorithm"] else _options(algorithm, adamw)
    doubt = "" if changes.keys() & GEOMETRY.keys() else row.doubt
    return Row(row.name, row.param, f"{row.role}, overridden", base | with_lists(changes), doubt)


def _warn_of_doubts(rows: Sequence[Row]) -> None:
    doubtful = {re.sub(r"(?<![^.])\d+(?![^.])", "*", row.name): row for row in rows if row.doubt}
    lines = [
        f"  {pattern} {list(row.param.shape)} gets {row.treatment()}: {row.doubt}"
        for pattern, row in doubtful.items()
    ]
    if len(lines) > _MOST_DOUBTS:
        lines[_MOST_DOUBTS:] = [
            f"  and {len(lines) - _MOST_DOUBTS} more; print the groups to see all"
        ]
    if lines:
        advice = "Say what they are with overrides or muonshard.register_module."
        message = "\n".join(["param_groups is unsure of these parameters:", *lines, advice])
        warnings.warn(message, UnsureWarning, stacklevel=3)


def param_groups(
    model: nn.Module,
    overrides: Mapping[str | torch.Tensor, str | Group] | None = None,
    heads: bool = False,
    adamw: Mapping[str, object] | None = None,
    as_saved: Save | None = None,
) -> ParamGroups:
    """Sorts a model's parameters into groups for `Muon`, and returns them as `ParamGroups`.

    Hidden matrices and experts go to Muon, and fused ones are split into their parts. Embeddings,
    heads, routers, norms and biases go to AdamW. Where it has to guess, it gives an
    `UnsureWarning`. docs/models.md has the rules.

    Args:
        model: The model, after any sharding or wrapping.
        overrides: Maps a parameter, or a pattern of names such as `"*.kv_b_proj.*"`, to `"muon"`,
            `"adamw"` or a dict of group options. Later entries win.
        heads: With True, each head's queries, keys and values are matrices of their own.
        adamw: Options for the AdamW groups, such as `lr`, `betas` and `eps`.
        as_saved: A checkpoint's path or an optimizer's state dict. Each parameter then gets the
            algorithm and the cut that it had there.

    >>> from torch import nn
    >>> model = nn.Sequential(nn.Embedding(100, 32), nn.Linear(32, 96), nn.Linear(96, 100))
    >>> print(muonshard.param_groups(model, {"1.weight": {"split": 3}}))
    parameter  shape   role                gets
    0.weight   100x32  embedding           adamw
    1.weight   96x32   matrix, overridden  muon, split 3
    1.bias     96      bias                adamw, no decay
    2.weight   100x96  output head         adamw
    2.bias     100     bias                adamw, no decay
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"param_groups takes the model itself, not a {type(model).__name__}")
    shared = dict(adamw or {})
    if strays := shared.keys() & {*GEOMETRY, "use_muon", "params", "param_names"}:
        raise ArgumentError(
            f"adamw has {sorted(strays)}; it takes options such as lr, betas and eps"
        )
    model = unwrapped(model)
    survey = Survey(model, heads)
    names: dict[torch.Tensor, list[str]] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        names.setdefault(param, []).append(name)
    selector = Selector(overrides or {})
    used: set[str | torch.Tensor] = set()
    known = {plain_name(aliases[0]) for aliases in names.values()}
    saved = {} if as_saved is None else saved_roles(as_saved, known)
    rows = []
    for tensor, aliases in names.items():
        row = _row(model, survey, aliases, tensor, shared)
        if row.options is not None and (options := saved.get(row.name)):
            row = Row(
                row.name, tensor, "as saved", _options(options["algorithm"], shared) | options
            )
        rows.append(row)
        for key in selector.keys_for(list(map(plain_name, aliases)), tensor):
            rows[-1] = _overridden(rows[-1], selector[key], shared)
            used.add(key)
    selector.check_used("overrides", used)
    # No error, since a registration also serves variants and pipeline stages that lack a part.
    sites = (Site.of(model, name, tensor) for tensor, aliases in names.items() for name in aliases)
    for idle in idle_patterns(sites):
        warnings.warn(f"register_module's pattern {idle}", UnsureWarning, stacklevel=2)
    _warn_of_doubts(rows)
    return ParamGroups(rows)
