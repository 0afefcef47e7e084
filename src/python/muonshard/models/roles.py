"""Decides what a parameter is.

The sources are asked in this order: the user's rules, what the tensor and its module declare, the
table of families, and customary names. Where none of them settles it, the finding has a doubt.
"""

import re
from dataclasses import dataclass, field, replace

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

from .._options import Group
from . import families
from .cuts import Projection, Unsure
from .megatron import whole_shape
from .site import Site, bare

_HEAD = re.compile(
    r"(?![qkv]_head)(.*_)?(head|classifier)|score|logits|unembed.*|embed_out|qa_outputs"
    r"|seq_relationship|logits_proj"
)
_IN_HEAD = re.compile(r"head|classif|class_embed|predict|qa_outputs|^fc$", re.IGNORECASE)
_TABLE = re.compile(r"emb|token|(^|_)pos(_|$)|position|^(wte|wpe)$")
_LATENTS = re.compile(r"latent(s|_query)|queries|prompt$|probe|regist")
_WEIGHT = re.compile(r"^[wW](\d+|[a-z]?)(_|$)|weight|proj|kernel|^(up|down)$")
_NORM = re.compile(r"Norm(\dd|Gated|$|[A-Z])")
_ROUTER_CLASS = re.compile(r"(Router|(Mo[Ee]|Top[Kk])\w*(Gate|Gating))$")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "n_experts")
_HEAD_GETTERS = ("get_output_embeddings", "get_classifier")
_LABEL_COUNTS = ("vocab_size", "num_labels", "num_classes")


@dataclass(frozen=True)
class Finding:
    """`geometry` has the options that cut a matrix, and is None for AdamW."""

    role: str
    geometry: Group | None = field(default=None)
    doubt: str = ""


def _is_linear(module: nn.Module) -> bool:
    """Whether it declares itself a linear layer, as those of torch.nn, Megatron and GPT-2 do."""
    return any(hasattr(module, size) for size in ("in_features", "input_size", "nx"))


def _layers(module: nn.Module) -> list[nn.Module]:
    """Its linear layers and convolutions, without those that adapters bring."""
    module = bare(module)
    if isinstance(module, nn.Linear | _ConvNd):
        return [module]
    return [layer for child in module.children() for layer in _layers(child)]


def _declared_heads(module: nn.Module) -> list[nn.Module]:
    """The output layers that a model of transformers or timm names."""
    heads = []
    for getter in _HEAD_GETTERS:
        if hasattr(type(module), getter):
            found = getattr(module, getter)()
            for head in found if isinstance(found, tuple | list | nn.ModuleList) else [found]:
                heads += (_layers(head) or [head])[-1:] if isinstance(head, nn.Module) else []
    return heads


def _shells(model: nn.Module) -> list[nn.Module]:
    """The model and, if it only holds another as a LightningModule does, that one's shells."""
    holders = [child for child in model.children() if next(child.parameters(), None) is not None]
    return [model, *(_shells(holders[0]) if len(holders) == 1 else ())]


class Survey:
    """What the whole model says of its parameters."""

    def __init__(self, model: nn.Module, heads: bool) -> None:
        self._model = model
        self._by_head = heads
        modules = list(model.modules())
        self._heads = {head for module in modules for head in _declared_heads(module)}
        self._vocabularies = {m.num_embeddings for m in modules if isinstance(m, nn.Embedding)}
        layers = [(n.rpartition(".")[2], bare(m)) for n, m in model.named_modules()]
        named = {m for name, m in layers if isinstance(m, nn.Linear) and _HEAD.fullmatch(name)}
        self._shells = _shells(model)
        declares = any(hasattr(shell, name) for shell in self._shells for name in _HEAD_GETTERS)
        self._linears = [layer for layer in _layers(model) if isinstance(layer, nn.Linear)]
        self._guesses_head = not (self._heads or named or declares)

    def _is_last_layer(self, site: Site) -> bool:
        """Without other signs, the head is the last layer, if that leaves the hidden space."""
        if not self._guesses_head or [site.owner] != self._linears[-1:] or len(site.names) < 2:
            return False
        if any(_HEAD.fullmatch(name) for name in site.names):
            return True
        outputs, hidden = len(site.param), {layer.in_features for layer in self._linears}
        if not all(isinstance(m, nn.Sequential) or m in self._shells for m in site.modules[:-1]):
            return outputs in self._vocabularies - hidden
        alone = sum(param.dim() > 1 for param in self._model.parameters()) == 1
        return outputs in self._vocabularies or not (alone or outputs in hidden)

    def _scores_the_vocabulary(self, site: Site) -> bool:
        """A layer of the model itself, with an output for each token, which no layer takes in."""
        if self._heads or len(site.names) < 2 or site.parent not in self._shells:
            return False
        hidden = {layer.in_features for layer in self._linears}
        return len(site.param) in self._vocabularies - hidden

    def _is_head(self, site: Site) -> bool:
        if not isinstance(site.owner, nn.Linear | _ConvNd):
            return False
        if isinstance(site.owner, nn.Linear) and (
            _HEAD.fullmatch(site.name) or self._scores_the_vocabulary(site)
        ):
            return True
        if any(map(_IN_HEAD.search, site.names[-4:])) and _layers(site.parent)[-1:] == [site.owner]:
            return self._is_last_layer(site) or len(site.param) in _label_counts(site)
        return self._is_last_layer(site) or (
            site.name.isdigit() and site.names[-3:][0] == "class_embed"
        )

    def _declared_role(self, site: Site) -> str | None:
        owner, param = site.owner, site.param
        plain = param.dim() < 2 or not (any(owner.children()) or _is_linear(owner))
        if _NORM.search(type(owner).__name__) and plain:
            return "norm"
        if "bias" in site.leaf:
            return "bias"
        if param.dim() < 2:
            return "vector"
        if site.leaf == "A_log" or getattr(param, "_no_weight_decay", False):
            return "state space"
        if site.leaf == "weight" and hasattr(owner, "num_embeddings"):
            return "embedding"
        if owner in self._heads or getattr(param, "is_embedding_or_output_parameter", False):
            return "output head"
        if isinstance(owner, _ConvNd):
            if owner.groups > 1 and owner.groups == owner.in_channels:
                return "depthwise convolution"
            return "vector" if param.numel() == len(param) or len(param) == 1 else None
        return None

    def _customary_role(self, site: Site) -> str | None:
        is_layer = _is_linear(site.owner) or isinstance(site.owner, _ConvNd)
        in_table = any(
            "Embed" in type(module).__name__ and not _WEIGHT.search(site.name.replace("weight", ""))
            for module in site.modules[-1 - site.leaf.isdigit() :]
        )
        if _TABLE.search(site.leaf) or (not is_layer and (in_table or _TABLE.search(site.name))):
            return "embedding"
        if not is_layer and _LATENTS.search(site.leaf):
            return "table"
        if _is_router(site):
            return "router"
        if self._is_head(site):
            return "output head"
        if not isinstance(site.owner, _ConvNd) and 1 in site.param.shape[-2:]:
            return "vector"
        return None

    def _by_rule(self, site: Site, rule: families.Rule, role: str = "matrix") -> Finding:
        geometry = storage(site)
        shape = whole_shape(site)
        sides = shape[:2] if "cut" in geometry else (1, 1, *shape)[-2:]
        outputs, inputs = sides[::-1] if geometry["transposed"] else sides
        found, doubt = _apply(rule, Projection(site, outputs, inputs, self._by_head))
        if isinstance(found, str):
            if found in families.ADAMW_ROLES:
                return Finding(found)
            role, found = found, {}
        geometry |= found
        if "cut" not in geometry and len(shape) > 3:
            geometry["cut"] = "stack"
        role = geometry.pop("role", f"fused {role}" if geometry.get("split") else role)
        return Finding(role, {key: value for key, value in geometry.items() if value}, doubt)

    def _of_tensor(self, site: Site) -> Finding:
        dims, convolves = site.param.dim(), isinstance(site.owner, _ConvNd)
        kind = "convolution" if convolves else "experts" if _are_experts(site) else "matrix"
        rule = families.registered_rule(site)
        # A pattern that is meant for a layer's weight also finds its bias.
        if rule is not None and (dims > 1 or rule in families.ADAMW_ROLES):
            return self._by_rule(site, rule, kind)
        if role := self._declared_role(site):
            return Finding(role)
        if (rule := families.known_rule(site)) is not None:
            return self._by_rule(site, rule, kind)
        if role := self._customary_role(site):
            return Finding(role)
        stacks_layers = site.leaf == "weight" and isinstance(site.owner, nn.Linear)
        if dims > 2 and kind == "matrix" and not stacks_layers:
            return Finding("tensor", doubt=f"nothing says which of its {dims} axes form a matrix")
        if dims > 3 and kind == "experts":
            return Finding("tensor", doubt="nothing says which axes form an expert's matrices")
        cut = None if convolves else families.customary_cut(site)
        finding = self._by_rule(site, cut or {}, kind)
        if kind == "matrix" and not (cut or _is_linear(site.owner) or _WEIGHT.search(site.leaf)):
            return replace(finding, doubt="nothing says that it is a linear map")
        return finding

    def find(self, site: Site, param: torch.Tensor) -> Finding:
        finding = self._of_tensor(site)
        return _of_adapter(site, param, finding) if site.adapter else finding


def _apply(rule: families.Rule, projection: Projection) -> tuple[str | Group, str]:
    """What the rule says, and its doubt. Heads that cannot be found leave the cut without them."""
    try:
        return rule(projection) if callable(rule) else rule, ""
    except Unsure as doubt:
        rest = _apply(rule, replace(projection, heads=False))[0] if projection.heads else {}
        return rest, str(doubt)


def _label_counts(site: Site) -> set[int]:
    """The numbers of classes that the enclosing models declare. Detectors add one for "none"."""
    sources = [s for module in site.modules for s in (module, getattr(module, "config", None))]
    counts = [getattr(source, name, None) for source in sources for name in _LABEL_COUNTS]
    return {count + extra for count in counts if isinstance(count, int) for extra in (0, 1)}


def _has_transposed_experts(module: nn.Module) -> bool:
    """Whether it has [experts, hidden, 2 x inner] beside [experts, inner, hidden]."""
    fused, down = (getattr(module, name, None) for name in ("gate_up_proj", "down_proj"))
    if not (isinstance(fused, torch.Tensor) and isinstance(down, torch.Tensor) and down.dim() == 3):
        return False
    return fused.shape[1:] == (down.shape[2], 2 * down.shape[1])


def storage(site: Site) -> Group:
    owner = site.owner
    if isinstance(owner, _ConvNd):
        return {"cut": "flatten", "transposed": bool(owner.transposed)}
    declared = getattr(owner, "is_transposed", False) or _has_transposed_experts(owner)
    return {"transposed": bool(declared or families.is_a(type(owner), families.TRANSPOSED))}


def _are_experts(site: Site) -> bool:
    """Whether the first of more than two axes counts experts."""
    if site.param.dim() < 3:
        return False
    count = len(site.param)
    if any(getattr(m, name, None) == count for m in site.modules[-2:] for name in _EXPERT_COUNTS):
        return True
    words = " ".join((*site.names[-3:], type(site.owner).__name__)).lower()
    if "expert" in words or ("moe" in words and _WEIGHT.search(site.leaf)):
        return True
    routers = (getattr(m, name, None) for m in site.modules[-2:] for name in ("router", "gate"))
    return any(getattr(router, "out_features", None) == count for router in routers)


def _is_router(site: Site) -> bool:
    if site.param.dim() != 2:
        return False
    if any("router" in part for part in site.names) or site.name == "shared_expert_gate":
        return True
    if any(_ROUTER_CLASS.search(type(module).__name__) for module in site.modules[-2:]):
        return not any("expert" in part for part in site.names[-2:])
    if site.name not in ("gate", "gating", "w_gate", "wg"):
        return False
    # In a plain SwiGLU block, "gate" is a projection like the others, and "up" has its shape.
    params = dict(site.parent.named_parameters())
    if any("expert" in name for name in params):
        return True
    if sum(param.shape == site.param.shape for param in params.values()) > 1:
        lengths = [len(m) for m in site.parent.children() if isinstance(m, nn.ModuleList)]
        return len(site.param) in lengths + [len(p) for p in params.values() if p.dim() == 3]
    lists = (isinstance(child, nn.ModuleList | nn.ModuleDict) for child in site.parent.children())
    return any(lists) or any(param.dim() == 3 for param in params.values())


def _of_adapter(site: Site, param: torch.Tensor, adapted: Finding) -> Finding:
    """An adapter is trained as what it adapts. LoRA's B has its outputs, and so its cut."""
    if sum(size > 1 for size in param.shape) < 2:
        return Finding("vector")
    if adapted.geometry is None:
        return adapted
    if site.adapter not in ("lora_A", "lora_B"):
        doubt = f"{site.adapter} is no adapter that muonshard knows"
        return Finding("adapter", {} if param.dim() == 2 else None, doubt)
    if param.dim() > 2:
        return Finding("adapter", {"cut": "flatten"})
    if site.param.dim() == 3:
        # PEFT keeps A as [experts x rank, inputs], and B as [outputs, rank x experts].
        across = {"split_inputs": True, "interleaved": True} if site.adapter == "lora_B" else {}
        return Finding("experts' adapter", {"split": len(site.param), **across})
    if site.adapter == "lora_A":
        return Finding("adapter", {})
    split = {k: v for k, v in adapted.geometry.items() if k in ("split", "interleaved")}
    return Finding("adapter", split, adapted.doubt)
