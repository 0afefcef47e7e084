"""torchtitan's Qwen3 MoE, with its own sharding, optimizer step, scheduler and checkpoints.

torchtitan 0.5 is written for a GPU and for a PyTorch after 2.13. on_cpu() and built() bridge that.
"""

import contextlib
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import DTensor, Replicate, Shard, debug, distribute_tensor
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import muonshard
from ranks import scratch
from support import noise, same
from sweep.zoo import without_torchtitans_extras

from .common import RATE, STEPS, assert_in_place, run_page, weights_of

WIDTH, LENGTH = 32, 16
FSDP_READS_ANNOTATIONS = hasattr(FSDPParam, "_resolve_spmd_types_for_storage")


def older_policy(param_dtype_override_fn, **options):
    return MixedPrecisionPolicy(**options)


def attention(self, q_THK, k_THK, v_THV, *, attention_metadata, **options):
    heads_first = (tensor.transpose(0, 1) for tensor in (q_THK, k_THK, v_THV))
    return scaled_dot_product_attention(*heads_first, is_causal=True, **options).transpose(0, 1)


@contextlib.contextmanager
def on_cpu():
    """Stands in for the GPU's attention kernel and cache, and drops an argument of FSDP2's."""
    with without_torchtitans_extras():
        from torchtitan.tools import utils

        utils.device_type, utils.device_module = "cpu", torch.cpu
        from torchtitan.models.common.attention.attention import VarlenInnerAttention

        with (
            mock.patch("torchtitan.components.optim.optim.device_module"),
            mock.patch("torchtitan.distributed.fsdp.MixedPrecisionPolicy", older_policy),
            mock.patch.object(VarlenInnerAttention, "forward", attention),
        ):
            yield


def model_config(parallelism):
    """The debug model, made smaller."""
    from torchtitan.models.common.rope import CosSinRoPE
    from torchtitan.models.qwen3 import build_model_config, flavors

    config = build_model_config("debugmodel_moe", parallelism=parallelism, seq_len=LENGTH)
    config.dim = config.norm.normalized_shape = WIDTH
    config.tok_embeddings.embedding_dim = config.lm_head.in_features = WIDTH
    config.layers = flavors._build_qwen3_moe_layers(
        n_layers=2,
        dim=WIDTH,
        n_heads=4,
        n_kv_heads=2,
        head_dim=8,
        moe_hidden_dim=16,
        num_experts=4,
        top_k=2,
        attn_backend="varlen",
        rope=CosSinRoPE.Config(dim=8, max_context_length=LENGTH),
        enable_sp=False,
        enable_ep=parallelism.expert_parallel_degree > 1,
    )
    return config


def make_dtensors(model, dense, sparse):
    """A later FSDP2 does this itself, from torchtitan's annotations."""
    for path, module in model.named_modules():
        mesh = sparse if "routed_experts" in path else dense
        placements = [Shard(0) if axis == "ep" else Replicate() for axis in mesh.mesh_dim_names]
        for name, param in list(module.named_parameters(recurse=False)):
            spread = DTensor.from_local(param.detach(), mesh, placements)
            module.register_parameter(name, torch.nn.Parameter(spread))


def built(layout):
    """The model and its context. `layout` is "whole", "fsdp" or "ep"."""
    from torchtitan.config import PrecisionConfig
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.distributed import ParallelismContext, fsdp

    debug._clear_sharding_prop_cache()  # it would give an earlier model's mesh, which FSDP2 refuses
    experts = 2 if layout == "ep" else 1
    parallelism = ParallelismConfig(expert_parallel_degree=experts, enable_sequence_parallel=False)
    context = ParallelismContext(1, 2, 1, 1, 1, experts, 2, False)
    with context.activate_spmd(), pytest.MonkeyPatch.context() as patch:
        with torch.device("meta"):
            model = model_config(parallelism).build()
        model._parallelize(context)
        if FSDP_READS_ANNOTATIONS:
            dense = fsdp.resolve_fsdp_mesh(context)
        elif layout == "ep":
            dense, sparse = fsdp.resolve_fsdp_mesh(context), fsdp.resolve_sparse_fsdp_mesh(context)
            make_dtensors(model, dense[0], sparse[0])
            patch.setattr(fsdp, "resolve_sparse_fsdp_mesh", lambda _: sparse)
        else:  # on a mesh of one axis FSDP2 takes plain tensors, so that a forward pass runs
            dense = context.get_mesh("dp_shard"), None
        patch.setattr(fsdp, "resolve_fsdp_mesh", lambda _: dense)
        if layout != "whole":
            model._apply_fsdp(
                parallelism_context=context, precision=PrecisionConfig(), parallelism=parallelism
            )
    return model.to_empty(device="cpu"), context


def like(param, value):
    if not isinstance(param, DTensor):
        return value
    return distribute_tensor(value, param.device_mesh, param.placements, src_data_rank=None)


def optim_for(model, context, optimizer):
    from torchtitan.components.optim import Optim

    config = Optim.Config(optimizer=optimizer)
    config.lr_scheduler.warmup_steps = 2
    return config.build(
        model_parts=[model],
        parallelism_context=context,
        training_steps=STEPS,
        pp_has_last_stage=True,
    )


def trained(name, layout, resume=False, **muon):
    """On given gradients. It saves after the second step, or goes on from there."""
    from torchtitan.components.checkpointer import CheckpointManager

    from muonshard.integrations.torchtitan import MuonContainer

    model, context = built(layout)
    with torch.no_grad():
        for index, param in enumerate(model.parameters()):
            param.copy_(like(param, noise(index + resume, *param.shape)))
        for buffer in model.buffers():
            buffer.zero_()
    optim = optim_for(model, context, MuonContainer.Config(lr=RATE, muon=muon, steps=STEPS))
    checkpoints = CheckpointManager.Config(
        interval=2, keep_latest_k=0, initial_load_model_only=False
    ).build(
        model_parts=[model],
        optimizers=optim.optimizers,
        lr_schedulers=optim.lr_schedulers,
        ema=None,
        extra_states={},
        sd_adapter=None,
        base_folder=str(scratch(f"torchtitan {name}")),
    )
    assert checkpoints.load() == resume
    for step in range(1 + 2 * resume, 1 + STEPS):
        for index, param in enumerate(model.parameters()):
            param.grad = like(param, noise(100 * step + index, *param.shape))
        optim.step(torch.ones(()), current_step=step)
        if step == 2:
            assert checkpoints.save(step)
    checkpoints.close()
    assert_in_place(optim.optimizers.muon)
    weights = weights_of(model)
    optim.zero_grad()
    optim.optimizers.muon.step()
    same(weights_of(model), weights)  # no delayed update was left waiting
    return weights


def check_fsdp2_and_expert_parallelism_step_as_a_whole_model_and_resume():
    with on_cpu():
        expected, expert = trained("whole", "whole"), trained("ep", "ep")
        same(trained("ep", "ep", resume=True), expert)
        for weights in (expert, trained("fsdp", "fsdp"), trained("ep", "fsdp", resume=True)):
            torch.testing.assert_close(weights, expected, atol=RATE / 100, rtol=0)
        delayed = trained("delay", "fsdp", delay=True, delay_after=0)
        same(trained("delay", "fsdp", resume=True, delay=True, delay_after=0), delayed)


def check_a_run_that_is_extended_applies_the_delayed_update_at_each_end():
    with on_cpu():
        from muonshard.integrations.torchtitan import MuonContainer

        model, saved = torch.nn.Linear(8, 8, bias=False), None
        for steps in (2, 4):
            config = MuonContainer.Config(muon={"delay": True, "delay_after": 0}, steps=steps)
            container = config.build(model_parts=[model])
            if saved:
                container.load_state_dict(saved)
            for waits in (True, False):
                model.weight.grad = noise(steps, 8, 8)
                container.step()
                saved = container.state_dict()
                assert bool(saved["state.weight.delayed"]) == waits


def check_the_page_trains_under_fsdp2():
    with on_cpu():
        from torchtitan.components.optim import Optim

        config = types.SimpleNamespace(optim=Optim.Config())
        run_page("torchtitan", config=config)
        model, context = built("fsdp")
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.set_force_sum_reduction_for_comms(True)  # gloo cannot scale as it sums
        optim = optim_for(model, context, config.optim.optimizer)
        positions, losses = torch.arange(LENGTH), []
        text = positions + LENGTH * dist.get_rank()
        with context.activate_spmd():
            with torch.no_grad():
                model.init_weights()
            for step in range(STEPS):
                optim.zero_grad()
                logits = model(text, positions, aux_loss_denominators=torch.tensor([2.0 * LENGTH]))
                losses.append(cross_entropy(logits.float(), text + 1))
                losses[-1].backward()
                optim.step(losses[-1], current_step=step)
        assert losses[-1] < losses[0] - 0.1, losses


def check_pipeline_stages_share_one_optimizer():
    from torch import nn

    with on_cpu():
        from muonshard.integrations.torchtitan import MuonContainer

        def stages():
            names = ("first", "third") if dist.get_rank() == 0 else ("second",)
            return [nn.ModuleDict({name: nn.Linear(8, 8)}) for name in names]

        def container(parts, **options):
            config = MuonContainer.Config(overrides={"third.*": "adamw"}, **options)
            context = types.SimpleNamespace(pp_enabled=True)
            return config.build(model_parts=parts, parallelism_context=context)

        parts = stages()
        saved, loaded = container(parts), container(stages())
        for part in parts:
            for param in part.parameters():
                param.grad = noise(0, *param.shape)
        saved.step()
        state = saved.state_dict()
        own = ("first.weight.momentum_buffer", "third.weight.exp_avg")
        for key in own if dist.get_rank() == 0 else ("second.weight.momentum_buffer",):
            assert state[f"state.{key}"].any()
        loaded.load_state_dict(state)
        again = loaded.state_dict()
        same(*({k: v for k, v in s.items() if k.startswith("state.")} for s in (again, state)))

        with pytest.raises(muonshard.ArgumentError, match="takes no optimizers"):
            container(parts, optimizers=[None])
        with pytest.raises(muonshard.ArgumentError, match="with delay, give"):
            container(parts, muon={"delay": True})
        with pytest.raises(muonshard.ArgumentError, match="cannot be captured"):
            MuonContainer.Config().build(model_parts=parts, enable_accelerator_graph=True)
