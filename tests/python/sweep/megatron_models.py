"""Small models of Megatron-Core on the CPU, made of its own layers and not Transformer Engine's.

It expects a GPU in two ways. Some modules of kernels import Triton, and some layers ask for
the CUDA device, a stream or the state of its generator. Those are stubbed, and no layer is.
"""

import contextlib
import sys
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from .tracing import TOKENS

TRITON_KERNELS = (
    "transformer.moe.ops.paged_stash",
    "ssm.ops.common.causal_conv1d_varlen",
    "ssm.ops.mamba2.batch_invariant_decode",
)
VOCABULARY = 96
GATED = {"gated_linear_unit": True, "activation_func": torch.nn.functional.silu}
MOE = GATED | {"num_moe_experts": 4, "moe_ffn_hidden_size": 24, "add_bias_linear": False}
LATENT = {"kv_lora_rank": 20, "qk_head_dim": 8, "qk_pos_emb_head_dim": 4, "v_head_dim": 6}
OPTIONS = {
    "gpt": {},
    "llama": GATED | {"num_query_groups": 2},
    "gated_attention": GATED | {"num_query_groups": 2, "attention_output_gate": True},
    "moe": MOE
    | {
        "num_query_groups": 2,
        "moe_shared_expert_intermediate_size": 12,
        "moe_shared_expert_gate": True,
    },
    "latent": MOE
    | LATENT
    | {"multi_latent_attention": True, "q_lora_rank": 28, "rope_type": "rope"},
}


@contextlib.contextmanager
def on_cpu(**degrees):
    """Sets up Megatron's process groups, in a world of one unless there is a world already."""
    if sys.version_info < (3, 12):
        pytest.skip("Megatron-Core needs Python 3.12")
    for kernels in TRITON_KERNELS:
        sys.modules.setdefault(f"megatron.core.{kernels}", mock.MagicMock())
    from megatron.core import parallel_state

    with contextlib.ExitStack() as stack:
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
        stack.enter_context(mock.patch("torch.cuda.current_device", lambda: "cpu"))
        for name in ("Stream", "stream", "current_stream"):
            stack.enter_context(mock.patch(f"torch.cuda.{name}"))
        stack.enter_context(mock.patch("torch.cuda.is_current_stream_capturing", lambda: False))
        stack.enter_context(mock.patch("megatron.core.tensor_parallel.get_cuda_rng_tracker"))
        parallel_state.initialize_model_parallel(**degrees)
        stack.callback(parallel_state.destroy_model_parallel)
        yield


def build(name, **degrees):
    """Call it inside on_cpu()."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    options = OPTIONS[name]
    latent = options.get("multi_latent_attention", False)
    config = (MLATransformerConfig if latent else TransformerConfig)(
        num_layers=2,
        hidden_size=32,
        ffn_hidden_size=40,
        num_attention_heads=4,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
        hidden_dropout=0,
        attention_dropout=0,
        **options | degrees,
    )
    spec = get_gpt_layer_local_spec(config.num_moe_experts, multi_latent_attention=latent)
    if latent:  # its kernel, which has no parameters, exists only in Transformer Engine
        attention = spec.submodules.self_attention.submodules
        attention.core_attention = torch.nn.Identity
    return GPTModel(
        config,
        spec,
        VOCABULARY,
        TOKENS,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    )


def mamba_mixer(**degrees):
    """Call it inside on_cpu(). Only a forward pass needs the kernels of mamba_ssm."""
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.ssm import mamba_mixer as source
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
    from megatron.core.transformer import TransformerConfig

    sizes = {"mamba_state_dim": 4, "mamba_head_dim": 8, "mamba_num_groups": 2}
    config = TransformerConfig(
        num_layers=1,
        hidden_size=16,
        num_attention_heads=2,
        use_cpu_initialization=True,
        **sizes | degrees,
    )
    layers = source.MambaMixerSubmodules(ColumnParallelLinear, RowParallelLinear)
    groups = ProcessGroupCollection.use_mpu_process_groups()
    with mock.patch.multiple(source, HAVE_MAMBA_SSM=True, get_cuda_rng_tracker=mock.MagicMock()):
        return source.MambaMixer(config, layers, 16, rmsnorm=False, pg_collection=groups)


def logits(model):
    positions = torch.arange(TOKENS)[None]
    future = torch.ones(1, 1, TOKENS, TOKENS, dtype=torch.bool).triu(1)
    return model(positions * 7, positions, future)


def from_megatron(name):
    model = build(name).eval()
    for module in model.modules():
        if hasattr(module, "inv_freq"):  # from the CPU it would be moved to a GPU
            module.inv_freq = module.inv_freq.to("meta")

    def run(block, *rest):
        block(torch.randn(64, 1, 32), *rest)

    # Latent attention stops at its kernel, so each block also runs by itself.
    passes = [lambda: logits(model)]
    for layer in model.decoder.layers:
        passes += [partial(run, layer.self_attention, None), partial(run, layer.mlp)]
    return model, passes
