"""All that muonshard knows of particular modules, as tables, and the users' additions to them.

A table maps classes to rules by name. A class is a pattern for its name or a base's, and may start
with its package: "torchtitan:Linear". A name is a pattern for the path from the module to the
parameter, with or without ".weight". "|" parts alternatives. A rule is a role, group options, or a
function of cuts.py. The module nearest to the parameter is asked first, and the first match holds.
"""

import difflib
import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache

from torch import nn

from .._binding.library import ArgumentError
from .._options import GEOMETRY, Group
from . import cuts
from .site import Site

Rule = str | Group | Callable[[cuts.Projection], str | Group]
Table = dict[str, dict[str, Rule]]

UNDECAYED_ROLES = ("norm", "bias", "vector", "state space")
ADAMW_ROLES = (
    *("embedding", "output head", "router", "table", "mixing weights", "depthwise convolution"),
    *UNDECAYED_ROLES,
)
MUON_ROLES = ("matrix", "experts")

_ALTERNATING: Group = {"split": 2, "interleaved": True}
_FLAT: Group = {"cut": "flatten"}
_TRANSPOSED: Group = {"transposed": True}

# Modules that store their weights as [inputs, outputs] and have no `is_transposed` to say so.
TRANSPOSED = "Conv1D|GptOssExperts|Llama4TextExperts|AriaGroupedExpertsGemm"
# Megatron's state spaces and linear attention, whose inputs are fused from parts of several sizes.
MEGATRON_MIXERS = "megatron:MambaMixer|megatron:*GatedDelta*|megatron:_GDNBase"

FAMILIES: Table = {
    # ---- torch.nn ----
    "torch:MultiheadAttention": {"in_proj_weight": cuts.thirds, "?_proj_weight": cuts.heads},
    "torch:RNNBase|torch:RNNCellBase": {"weight_ih*|weight_hh*": cuts.recurrent_gates},
    # ---- transformers: attention ----
    "AXK2Attention": {"q_gate_proj": cuts.latent_gated_query},
    "BarkSelfAttention": {"att_proj": cuts.thirds},
    "CodeGenAttention": {"qkv_proj": cuts.codegen_qkv},
    "DeepseekV4GroupedLinear": {"weight": cuts.grouped_linear},
    "DisentangledSelfAttention": {
        "in_proj": cuts.qkv_by_group,
        "query_proj|key_proj|value_proj": cuts.heads,
    },
    "*ChannelAttention": {"qkv": cuts.equal(3)},
    "FunnelRelMultiheadAttention": {"?_head": cuts.heads, "r_kernel": _FLAT | _TRANSPOSED},
    "GPTBigCodeAttention|MiniMaxLightningAttention": {"c_attn|qkv_proj": cuts.qkv_by_group},
    # These have no heads of softmax attention, whatever their names suggest.
    "GroupViTAssignAttention|OlmoHybridGatedDeltaNet|Rwkv*": {"?_proj|key|value": "matrix"},
    "InternLM2*Attention*": {"wqkv": cuts.qkv_by_group},
    "JetMoeAttention": {"kv_proj": cuts.key_value},
    "Qwen*Attention": {"q_proj|wq": cuts.gated_query},
    "XLNetRelativeAttention": {"q|k|v|r": _FLAT | _TRANSPOSED, "o": _FLAT},
    # ---- transformers: feed-forward blocks ----
    "ClvpGatedLinearUnit": {"proj": cuts.gate_up},
    "DbrxExpertGLU": {
        "w1|v1": cuts.dbrx_experts,
        "w2": lambda p: cuts.dbrx_experts(p) | _TRANSPOSED | {"split_inputs": True},
    },
    "GptOssExperts": {"gate_up_proj": _ALTERNATING},
    "GraniteMoe*MLP|GraniteMoe*MoE|JetMoeMoE": {"input_linear": cuts.gate_up},
    "ModernBert*MLP": {"Wi": cuts.gate_up},
    "MoonshineDecoderMLP|*GatingMLP": {"fc1|fc1.linears.*": cuts.gate_up},
    # ---- transformers: linear attention and state spaces ----
    "*GatedDeltaNet": {"in_proj_qkvz|in_proj_ba|in_proj_qkv": cuts.delta_net},
    "Lfm2*ShortConv": {"in_proj": cuts.equal(3)},
    "RecurrentGemmaRglru": {"*_gate_weight": _TRANSPOSED},
    "ZambaMambaMixer": {
        "in_proj": _ALTERNATING,
        "x_proj_weight": cuts.mamba_selection,
        "dt_proj_weight": "matrix",
        "D": "state space",
    },
    "transformers:*Mamba*Mixer|BambaMixer|FalconH1Mixer|GraniteMoeHybridMambaLayer": {
        "in_proj": cuts.mamba_inputs,
        "x_proj": cuts.mamba_selection,
    },
    # ---- transformers: tensors that are no hidden linear maps, and other bare ones ----
    "Qwen*GatedResidual": {"input_mix_weight_*|block_inject_weight": "mixing weights"},
    "*HyperConnection|*HyperHead|Hc*": {"fn|hc_fn": "mixing weights"},
    "*Indexer|*IndexerScorer": {
        "*_ape": "table",
        "wk|index_kpool_compress_gate": "matrix",
        "wq_b|q_b_proj": cuts.indexer_query,
    },
    "*Projector|*Resampler": {"query": "table", "mm_input_projection_weight": _TRANSPOSED},
    "CsmCodebooksHead|MobileBertLMPredictionHead": {"weight|dense": "output head"},
    "EsmFold2ConfidenceHead": {"plddt_weight|resolved_weight": "output head"},
    "FSMTDecoder|UperNet*Head": {"output_projection|classifier": "output head"},
    "SLANe*MLP": {"fc2": "output head"},
    "TvpFrame*Prompter": {"pad_*": "table"},
    "EsmFold2Parcae": {"input_matrix_continuous": "matrix"},
    "InklingRelativeLogits": {"proj": _TRANSPOSED},
    "LayoutLMv?Encoder": {"rel_pos*_bias": "embedding"},
    # ---- timm ----
    "timm:GluMlp|timm:GatedMlp": {"fc1": cuts.gate_up},
    "timm:ParallelScalingBlock": {"in_proj": cuts.mlp_and_qkv},
    "timm.models.convit:GPSA|timm.models.tnt:Attention": {"qk": cuts.key_value},
    "timm.models.efficientformer:Attention|timm.models.tiny_vit:Attention": {
        "qkv": cuts.narrow_keys_by_head
    },
    "timm.models.gcvit:WindowAttentionGlobal": {"qkv": cuts.hidden_sized},
    "timm.models.mambaout:GatedConvBlock": {"fc1": cuts.gate_up},
    "timm.models.maxxvit:AttentionCl": {
        "qkv": lambda p: cuts.qkv_by_group(p) if p.site.parent.head_first else cuts.qkv(p)
    },
    # ---- torchtitan: 0.5 gives fused projections an axis; 0.3 and 0.4 have the rest ----
    "torchtitan:GroupedLinear": {"weight": "experts"},
    "torchtitan:*QKVLinear": {"wqkv": cuts.qkv_by_group},
    "torchtitan:FeedForward|torchtitan:GroupedExperts": {
        "w13": lambda p: {"cut": (-3, -1)} if p.site.leaf == "w13" else {"role": "fused matrix"},
        "mlp1_weight*": _ALTERNATING,
    },
    "torchtitan:GDN": {"in_proj": lambda p: p.runs(*p.site.parent.in_proj_split_sizes)},
    "torchtitan:Compressor": {"ape": "table"},
    "torchtitan:DeepSeekV4Attention": {"wo_a": cuts.equal("n_groups")},
    "torchtitan:Modulation|torchtitan:LastLayer": {"lin|adaLN_modulation.1": cuts.hidden_sized},
    "torchtitan:SingleStreamBlock": {"linear1": cuts.qkv_and_mlp},
    # ---- Megatron-Core ----
    "megatron:*Attention": {
        "linear_qkv": cuts.megatron_qkv,
        "linear_q": cuts.heads,
        "linear_kv": cuts.key_value_by_head,
        "linear_q_proj|linear_q_up_proj": cuts.latent_query,
        "linear_kv_down_proj": cuts.latent_down,
        "linear_kv_up_proj": cuts.latent_key_value,
        "linear_qkv_down_proj|linear_o_group_proj": cuts.unknown_parts,
    },
    "megatron:*MLP": {"linear_fc1": cuts.megatron_fc1},
    MEGATRON_MIXERS: {
        "in_proj": cuts.unknown_parts,
        "conv1d_weight": "depthwise convolution",
    },
    "megatron:*": {"hc_head_fn|mapping_proj": "mixing weights", "ape": "table"},
}

# What these names mean in any module. They are asked last, and only for a linear map.
CUSTOMARY: dict[str, cuts.Cut] = {
    "gate_up_proj|gate_up|gate_and_up_proj|w12|w13": cuts.gate_up,
    "qkv|qkv_proj|to_qkv|Wqkv|c_attn|in_proj_qkv|in_proj_weight": cuts.qkv,
    "wqkv": cuts.qkv_in_some_order,
    "query_key_value": cuts.qkv_by_group,
    "to_kv|kv": cuts.key_value,
    "[qkv]_proj|[qkv]|to_[qkv]|[qkv]_lin|q_attn|query|key|value": cuts.heads,
    "[wW][qkvQKV]|[wW]_[qkvQKV]|[wW]_query|[wW]_key|[wW]_value|[qkv]_linear": cuts.heads,
    "linear_[qkv]": cuts.heads,
    "q_b_proj|wq_b": cuts.latent_query,
    "kv_a_proj_with_mqa|wkv_a": cuts.latent_down,
    "kv_b_proj|wkv_b": cuts.latent_key_value,
}

_registered: list[tuple[type[nn.Module] | str, dict[str, Rule]]] = []


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, pattern.split("|"))))


def is_a(kind: type, pattern: type | str) -> bool:
    return _is_named(kind, pattern) if isinstance(pattern, str) else issubclass(kind, pattern)


@cache
def _is_named(kind: type, pattern: str) -> bool:
    return any(
        fnmatch.fnmatchcase(base.__name__, name)
        and (not package or f"{base.__module__}.".startswith(f"{package}."))
        for package, _, name in (choice.rpartition(":") for choice in pattern.split("|"))
        for base in kind.__mro__
    )


@cache
def _known_rules(kind: type) -> list[tuple[str, Rule]]:
    return [rule for key, rules in FAMILIES.items() if is_a(kind, key) for rule in rules.items()]


def _registered_rules(kind: type) -> list[tuple[str, Rule]]:
    return [rule for key, rules in _registered if is_a(kind, key) for rule in rules.items()]


def _find(site: Site, rules_of: Callable[[type], list[tuple[str, Rule]]]) -> Rule | None:
    for level in reversed(range(len(site.modules))):
        for pattern, rule in rules_of(type(site.modules[level])):
            if any(map(_compiled(pattern).match, site.below(level))):
                return rule
    return None


def known_rule(site: Site) -> Rule | None:
    return _find(site, _known_rules)


def registered_rule(site: Site) -> Rule | None:
    return _find(site, _registered_rules)


def idle_patterns(sites: Iterable[Site]) -> list[str]:
    """Describes each registered pattern that matches nothing, though its class is in the model."""
    inside: dict[int, list[tuple[nn.Module, str]]] = {}
    for site in sites if _registered else ():
        for level, module in enumerate(site.modules):
            for index, (kind, _) in enumerate(_registered):
                if is_a(type(module), kind):
                    inside.setdefault(index, []).extend((module, n) for n in site.below(level))
    idle = []
    for index, found in inside.items():
        modules, names = map(dict.fromkeys, zip(*found, strict=True))
        # A module says with None that it can do without a part.
        absent = [
            name
            for module in modules
            for name, value in (vars(module) | module._modules | module._parameters).items()
            if value is None
        ]
        for pattern in _registered[index][1]:
            if (
                not any(map(_compiled(pattern).match, names))
                and pattern.split(".")[0] not in absent
            ):
                similar = difflib.get_close_matches(pattern, names, 1)
                idle.append(
                    f"{pattern!r} matches no parameter of {type(found[0][0]).__name__}"
                    + "".join(f", which has {name!r}" for name in similar)
                )
    return idle


def customary_cut(site: Site) -> cuts.Cut | None:
    return next((cut for key, cut in CUSTOMARY.items() if _compiled(key).match(site.name)), None)


def _checked(name: str, rule: object) -> str | Group:
    if isinstance(rule, Mapping):
        if strays := rule.keys() - (GEOMETRY.keys() - {"algorithm"}):
            raise ArgumentError(
                f"the rule for {name!r} has {sorted(strays)}, but may only cut a matrix; "
                "give other options to param_groups as overrides"
            )
        return dict(rule)
    if not isinstance(rule, str) or rule not in ADAMW_ROLES + MUON_ROLES:
        roles = ", ".join(MUON_ROLES + ADAMW_ROLES)
        raise ArgumentError(f"the rule for {name!r} is {rule!r}, not a dict or a role: {roles}")
    return rule


def register_module(
    kind: type[nn.Module] | str,
    rules: Mapping[str, str | Group | Callable[[nn.Module], str | Group]],
) -> None:
    """Tells `param_groups` what the parameters are in every module of a class.

    These rules come before all others, and a later call comes before an earlier one.

    Args:
        kind: The class, or its name. Subclasses inherit the rules.
        rules: Maps a pattern of names inside the module to a role such as `"table"`, to the group
            options that cut a matrix, or to a function of the module that returns either.
            docs/models.md lists the roles.

    >>> class Memory(torch.nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.slots = torch.nn.Parameter(torch.randn(16, 64))
    >>> muonshard.register_module(Memory, {"slots": "table"})
    >>> muonshard.param_groups(Memory())[0]["algorithm"]
    'adamw'
    """
    if not isinstance(kind, str) and not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise TypeError(f"register_module takes a module's class or its name, not {kind!r}")

    def rule_of(name: str, rule: object) -> Rule:
        if not callable(rule):
            return _checked(name, rule)
        return lambda p: _checked(
            name, rule(next(m for m in reversed(p.site.modules) if is_a(type(m), kind)))
        )

    _registered.insert(0, (kind, {name: rule_of(name, rule) for name, rule in rules.items()}))
