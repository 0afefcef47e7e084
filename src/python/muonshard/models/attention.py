"""Finds a model's attention layers, and in their projections the rows that QK-clip scales.

A projection is known by the rule that cuts it (families.py), since that rule stands for an order of
its outputs. What cannot be told for certain is refused: a wrong guess would spoil weights.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import nn

from .._binding.library import ArgumentError
from .._layout import plain_name
from .._options import Group
from . import cuts, families
from .cuts import Projection, Unsure
from .megatron import whole_shape
from .roles import storage
from .site import Site, bare


@dataclass(frozen=True)
class QKRows:
    """Says where each head's rows lie in a fused projection, for a `QKLayer`.

    Key head g has the `size` outputs from `start + g * period` on. All three count in the whole
    tensor, however it is sharded.

    Args:
        source: A layer, which stands for its weight and its bias, or one parameter.
        start: The first output of the first head.
        size: The outputs for each key head. None means an equal share of all outputs.
        period: The distance from one head to the next. None means `size`.
        dim: The weight's axis of outputs. None means 0, or 1 if the weight is transposed.

    >>> qkv = torch.nn.Linear(64, 4 * 48)  # each of 4 heads has 16 rows of q, then of k, then of v
    >>> query, key = (muonshard.QKRows(qkv, start, size=16, period=48) for start in (0, 16))
    >>> layer = muonshard.QKLayer(heads=4, query=query, key=key)
    """

    source: nn.Module | torch.Tensor
    start: int = 0
    size: int | None = None
    period: int | None = None
    dim: int | None = None


Source = nn.Module | torch.Tensor | QKRows


@dataclass(frozen=True)
class QKLayer:
    """Describes an attention layer that `QKClip` does not recognize by itself.

    Args:
        heads: The number of query heads, over all ranks.
        query, key: The projections. Each is a layer, a parameter, a `QKRows`, or a list of those.
        kv_heads: The number of key heads, over all ranks. None means `heads`.
        rotary: The queries whose key all heads share, as in latent attention. That key cannot be
            scaled for one head, so these take the whole factor.
    """

    heads: int
    query: Source | list[Source]
    key: Source | list[Source]
    kv_heads: int | None = None
    rotary: Source | list[Source] | None = None


Description = QKLayer | Callable[[nn.Module], QKLayer | None] | None
Descriptions = Mapping[str | nn.Module, Description]

_ATTENTION = re.compile(r"(Attention|Attn|MHA|MLA)$")
_QK_NORM = re.compile(r"(q|k|qk|query|key)_?(layer_?)?(norm|ln)|(norm|ln)_(q|k|query|key)")
_LOOSE_BIAS = re.compile(r"(q|k|qkv)_bias|(pos_)?bias_[ku]|r_[wr]_bias")
_FUSED = (cuts.qkv, cuts.thirds, cuts.qkv_by_group, cuts.megatron_qkv, cuts.qkv_in_some_order)
_SINGLE = (cuts.heads, cuts.gated_query)
_KEYS = (cuts.key_value, cuts.key_value_by_head, cuts.latent_key_value)


@dataclass(frozen=True)
class _Found:
    projection: Projection
    rule: object
    interleaved: bool  # in the optimizer, where the user may have corrected the rule

    def rows(self, start: int, size: int, period: int | None = None) -> QKRows:
        site = self.projection.site
        dim = int(storage(site)["transposed"])
        return QKRows(site.owner if site.leaf == "weight" else site.param, start, size, period, dim)


def _fused(found: _Found) -> QKLayer:
    p, rule = found.projection, found.rule
    rule = cuts.qkv_order(p) if rule is cuts.qkv_in_some_order else rule
    if rule is cuts.qkv or rule is cuts.thirds:
        if found.interleaved:
            raise Unsure(f"the optimizer cuts {p.site.name}.weight in another order than Q, K, V")
        heads, groups, width = cuts.qkv_heads(p)
        query = found.rows(0, heads // groups * width)
        return QKLayer(heads, query, found.rows(heads * width, width), groups)
    # A group has its queries first, and its key and its value last.
    cut = cuts.megatron_qkv if rule is cuts.megatron_qkv else cuts.qkv_by_group
    sizes = cut(Projection(p.site, p.outputs, p.inputs, heads=False))["split"]
    period, width, groups = sum(sizes), sizes[-2], p.times(sum(sizes))
    query, key = found.rows(0, sizes[0], period), found.rows(period - 2 * width, width, period)
    return QKLayer(sizes[0] // width * groups, query, key, groups)


def _latent(query: _Found, key: _Found) -> QKLayer:
    plain, rotary = cuts.latent_widths(query.projection)
    key_period = plain + key.projection.size("v_head_dim")
    heads = key.projection.times(key_period)
    period = query.projection.outputs // heads
    if period != plain + rotary and query.rule is not cuts.latent_gated_query:
        raise Unsure(f"its queries are not {heads} heads of {plain} + {rotary}")
    return QKLayer(
        heads,
        query.rows(0, plain, period),
        key.rows(0, plain, key_period),
        rotary=query.rows(plain, rotary, period) if rotary else None,
    )


def _separate(query: _Found, key: _Found) -> QKLayer:
    q, k = query.projection, key.projection
    width = cuts.width_of_heads(q)
    gates = 2 if query.rule is cuts.gated_query and cuts.has_gates(q) else 1
    heads, groups = q.times(gates * width), k.times(width * (1 if key.rule in _SINGLE else 2))
    if heads % groups:
        raise Unsure(f"its {heads} query heads are no multiple of its {groups} key heads")
    period = q.outputs // groups
    queries: list[Source] = [query.rows(0, period)]
    if gates > 1:
        queries = [query.rows(start, width, period) for start in range(0, period, gates * width)]
    keys = key.rows(0, width, 2 * width if key.rule is cuts.key_value_by_head else None)
    return QKLayer(heads, queries, keys, groups)


def _check_scaling_works(module: nn.Module, latent: bool) -> None:
    # The norms of latent attention come before the projections that are scaled.
    for name, child in () if latent else module.named_children():
        if _QK_NORM.fullmatch(name) and "Identity" not in type(child).__name__:
            raise Unsure(f"it has QK-norm ({name}), which undoes any scaling of its projections")
    for name, _ in module.named_parameters(recurse=False):
        if _LOOSE_BIAS.fullmatch(name):
            raise Unsure(f"{name} enters its logits outside of its projections")
    if isinstance(module, nn.MultiheadAttention):
        raise Unsure("nn.MultiheadAttention does not show its queries and keys")


def _layer(module: nn.Module, queries: list[_Found], keys: list[_Found]) -> QKLayer:
    _check_scaling_works(module, latent=any(key.rule is cuts.latent_key_value for key in keys))
    for site in (found.projection.site for found in queries + keys):
        if site.param.dim() != 2:
            raise Unsure(f"its {site.name} is no matrix")
        if site.leaf != "weight" and site.owner is module and _has_own_bias(module):
            raise Unsure(f"it does not say which of its biases belongs to {site.name}")
    if len(queries) == 1 and queries[0].rule in _FUSED and not keys:
        return _fused(queries[0])
    if len(queries) != 1 or len(keys) != 1 or queries[0].rule in _FUSED:
        raise Unsure("it is not known which of its weights give queries and keys")
    return (_latent if keys[0].rule is cuts.latent_key_value else _separate)(queries[0], keys[0])


def _has_own_bias(module: nn.Module) -> bool:
    return any(param.dim() == 1 for param in module.parameters(recurse=False))


def _side(site: Site, rule: object) -> str:
    """ "q" for a projection that has queries, "k" for one that has keys and no queries, or ""."""
    if rule in _SINGLE:
        return cuts.letter(site).replace("v", "")
    if rule in (*_FUSED, cuts.latent_query, cuts.latent_gated_query):
        return "q"
    return "k" if rule in _KEYS else ""


def _projections(
    model: nn.Module, interleaved: set[torch.Tensor]
) -> dict[nn.Module, dict[str, list[_Found]]]:
    """By side, for the nearest module above them that is named like attention, or their parent."""
    found: dict[nn.Module, dict[str, list[_Found]]] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        site = Site.of(model, name, param)
        if param.dim() < 2 or site.adapter:
            continue
        rule = families.known_rule(site) or families.customary_cut(site)
        if not (side := _side(site, rule)):
            continue
        near = site.modules[: site.modules.index(site.parent) + 1][:-3:-1]
        if rule is cuts.latent_key_value:  # torchtitan keeps it in a module inside the layer
            near = tuple(module for module in near if module in found) or near
        module = next((m for m in near if _ATTENTION.search(type(m).__name__)), near[0])
        sides = whole_shape(site)[-2:]
        outputs, inputs = sides[::-1] if storage(site)["transposed"] else sides
        known = found.setdefault(module, {"q": [], "k": []})[side]
        if all(other.projection.site.below(-2) != site.below(-2) for other in known):
            known.append(
                _Found(Projection(site, outputs, inputs, heads=True), rule, param in interleaved)
            )
    return found


def _described(names: dict[nn.Module, str], given: Descriptions) -> dict[nn.Module, QKLayer | None]:
    layers: dict[nn.Module, QKLayer | None] = {}
    for key, description in given.items():
        if isinstance(key, str):
            chosen = [module for module, name in names.items() if fnmatchcase(name, key)]
        else:
            chosen = [module for module in names if module is bare(key)]
        if not chosen:
            label = repr(key) if isinstance(key, str) else f"a {type(key).__name__}"
            raise ArgumentError(f"layers has {label}, which matches no module of the model")
        for module in chosen:
            layer = description(module) if callable(description) else description
            if layer is not None and not isinstance(layer, QKLayer):
                raise ArgumentError(f"layers gives {layer!r} for {names[module]}, not a QKLayer")
            layers[module] = layer
    return layers


def find_layers(
    model: nn.Module, given: Descriptions, groups: Sequence[Group] = ()
) -> dict[str, tuple[nn.Module, QKLayer]]:
    """By name, each attention module with its description. `given` ones hide what lies in them."""
    names: dict[nn.Module, str] = {}
    for name, module in model.named_modules():
        names.setdefault(bare(module), plain_name(name))
    layers = _described(names, given)
    settled = {inner for module in layers for inner in module.modules()}
    interleaved = {param for group in groups if group["interleaved"] for param in group["params"]}
    found = {m: sides for m, sides in _projections(model, interleaved).items() if m not in settled}
    known = {*layers, *(m for m, sides in found.items() if sides["q"])}
    inside = {inner for module in known for inner in module.modules()}
    for module, name in names.items():
        sides = found.get(module, {"q": [], "k": []})
        unknown = (
            _ATTENTION.search(type(module).__name__)
            and module not in inside
            and known.isdisjoint(module.modules())
            and any(param.dim() > 1 for param in module.parameters())
        )
        try:
            if sides["q"] or unknown:
                layers[module] = _layer(module, sides["q"], sides["k"])
        except Unsure as doubt:
            raise ArgumentError(
                f"QKClip cannot clip {name or 'the model'} ({type(module).__name__}): {doubt}. "
                "In layers=, describe it with a QKLayer, or leave it out with None"
            ) from None
    return {name: (m, layer) for m, name in names.items() if (layer := layers.get(m))}
