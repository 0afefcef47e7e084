"""Real models on the meta device, each with forward passes for the tracer."""

import contextlib
import copy
import functools
import importlib.abc
import importlib.machinery
import inspect
import pkgutil
import sys
from unittest import mock

import pytest
import torch
import transformers
from torch import nn

from muonshard.models.configs import on_meta

from .tracing import TOKENS

NUMBERED_LAYERS = ("gemma3n", "gemma4", "zamba2")  # they find their layers by index
HEADS = {"head_dim": 128, "num_key_value_heads": 8}
# What these families' default configs leave open.
SIZES = {
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 2048},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "esm": {"vocab_size": 33, "pad_token_id": 1},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "hunyuan_v1_dense": HEADS,
    "hunyuan_v1_moe": HEADS | {"num_experts": 8},
    "hunyuan_vl_text": HEADS,
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_budget": 64,
        "indexer_compress_ratio": 4,
    },
    "ministral": HEADS,
    "nemotron": HEADS,
}
TORCHTITANS_EXTRAS = (
    *("attn_gym", "triton", "fla", "tyro", "torch_checkpointing", "wandb"),
    *("grain", "datasets", "torchdata", "renderers", "requests"),
)
TIMM_VARIANTS = [
    *("resnet50", "efficientnet_b0", "vit_base_patch16_224", "vit_base_patch16_xp_224"),
    *("vit_giant_patch14_dinov2", "deit_base_distilled_patch16_224", "maxvit_tiny_tf_224"),
    *("maxvit_rmlp_nano_rw_256", "eva02_tiny_patch14_224", "gmlp_s16_224", "mixer_b16_224"),
]


def without_repeats(model):
    """Keeps two of the layers that are alike in a list. The rest would show nothing new."""
    for layers in [module for module in model.modules() if isinstance(module, nn.ModuleList)]:
        forms = [[(name, p.shape) for name, p in layer.named_parameters()] for layer in layers]
        for index in reversed(range(len(layers))):
            if len(forms[index]) > 6 and forms[:index].count(forms[index]) >= 2:
                del layers[index]
    return model


def _size(config, name, otherwise):
    for source in (config, getattr(config, "vision_config", None)):
        if value := getattr(source, name, None):
            return value
    return otherwise


def _inputs(model, name):
    config = model.config
    if name == "pixel_values":
        side = _size(config, "image_size", 224)
        sides = side if isinstance(side, list | tuple) else (side, side)
        return torch.empty(1, _size(config, "num_channels", 3), *sides[-2:], device="meta")
    if name == "input_features":
        frames = 2 * _size(config, "max_source_positions", 50)
        if hasattr(config, "max_source_positions"):
            return torch.empty(1, _size(config, "num_mel_bins", 80), frames, device="meta")
        return torch.empty(1, frames, _size(config, "num_mel_bins", 80), device="meta")
    if name == "input_values":
        return torch.empty(1, 4000, device="meta")
    return torch.ones(1, TOKENS, dtype=torch.long, device="meta")


def _forward(model, names):
    taken = inspect.signature(model.forward).parameters
    arguments = {name: _inputs(model, name) for name in names if name in taken}
    output = model(**arguments, **({"use_cache": False} if "use_cache" in taken else {}))
    return getattr(output, "logits", None)


def transformers_families():
    return list(transformers.CONFIG_MAPPING.keys())


def from_transformers(family):
    config = transformers.AutoConfig.for_model(family, **SIZES.get(family, {}))
    model = on_meta(config).eval()
    if not family.startswith(NUMBERED_LAYERS):
        without_repeats(model)
    return model, passes_of(model)


def passes_of(model):
    parts = [part for part in model.modules() if isinstance(part, transformers.PreTrainedModel)]
    passes, seen = [], set()
    for part in parts:
        # A part whose config is its parent's has been run with it.
        if id(part.config) not in seen:
            seen.add(id(part.config))
            main = part.main_input_name
            names = [*([main] if isinstance(main, str) else main), "decoder_input_ids"]
            forward = functools.partial(_forward, part, names)
            passes.append(forward if part is model else lambda forward=forward: forward() and None)
    return passes


def timm_families():
    """The first model of each of timm's families."""
    import timm

    firsts = (timm.list_models(module=module)[:1] for module in timm.list_modules())
    return [name for first in firsts for name in first] + TIMM_VARIANTS


def from_timm(name):
    import timm

    with torch.device("meta"):
        model = timm.create_model(name).eval()
    image = torch.empty(1, *model.default_cfg["input_size"], device="meta")
    return model, [lambda: (model(image), None)[not model.num_classes]]


class _Stubs(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        wanted = name.split(".")[0] in TORCHTITANS_EXTRAS
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if wanted else None

    def create_module(self, spec):
        return mock.MagicMock(__spec__=spec, __path__=[], __name__=spec.name)

    def exec_module(self, module):
        pass


def needs_torchtitan():
    if torch.__version__ < "2.13":
        pytest.skip("torchtitan needs a later PyTorch")


@contextlib.contextmanager
def without_torchtitans_extras():
    """Stubs the GPU kernels and data loaders that some models import, if they are missing."""
    needs_torchtitan()
    importlib.import_module("torch._inductor.compile_fx")  # it must not take the stub for Triton

    with mock.patch.object(sys, "meta_path", [*sys.meta_path, _Stubs()]):
        yield


def torchtitan_families():
    import torchtitan.models

    found = []
    for family in pkgutil.iter_modules(torchtitan.models.__path__):
        if family.name not in ("base", "common") and family.ispkg:
            found.append(
                f"{family.name}/" + ("flux-debug" if family.name == "flux" else "debugmodel")
            )
    return [*found, "qwen3/debugmodel_moe"]


def from_torchtitan(name):
    """Its attention kernels need a GPU, so each block runs by itself, as far as it can."""
    needs_torchtitan()
    family, flavor = name.split("/")
    package = importlib.import_module(f"torchtitan.models.{family}")
    if hasattr(package, "model_registry"):  # before 0.5
        config = package.model_registry(flavor).model
    else:
        from torchtitan.config.parallelism import ParallelismConfig

        config = package.build_model_config(flavor, parallelism=ParallelismConfig())
    with torch.device("meta"):
        model = config.build().eval()
    passes = []
    for part in model.modules():
        if widths := [p.size(-1) for p in part.parameters() if p.dim() > 1]:
            passes.append(functools.partial(_run_alone, part, widths[0]))
    tokens = torch.ones(TOKENS, dtype=torch.long, device="meta")
    if hasattr(model, "tok_embeddings"):
        model.layers, layers = nn.ModuleDict(), model.layers
        # The embedding and the head, with no layers between them.
        ends = copy.copy(model)
        ends._modules = dict(model._modules)
        model.layers = layers
        passes.append(lambda: ends(tokens))
    return model, passes


def _run_alone(module, width):
    parameters = list(inspect.signature(module.forward).parameters.values())[1:]
    required = [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    counts = torch.ones(len(next(module.parameters())), dtype=torch.long, device="meta")
    rest = [counts if "offsets" in name or "num_tokens" in name else None for name in required]
    inputs = torch.empty(TOKENS, width, device="meta")
    if hasattr(module, "token_dispatcher") and hasattr(module, "w13"):
        module.activation_fn(module.w13(inputs, counts))
    else:
        module(inputs, *rest)
