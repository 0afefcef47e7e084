"""A tiny transformers MoE whose sizes divide by few numbers, so that shards are uneven."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import muonshard
from layouts import data_rank, parallelize
from support import whole

REPLICATED = {"gradients": "partial", "layouts": {"*.experts.*": muonshard.Replicated()}}


def tiny_moe(seed=0, **changes):
    from transformers import MixtralConfig, MixtralForCausalLM

    torch.manual_seed(seed)
    sizes = {
        "vocab_size": 37,
        "hidden_size": 20,
        "intermediate_size": 14,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 6,
        "num_local_experts": 6,
        "initializer_range": 0.2,
        "use_cache": False,
        "experts_implementation": "eager",
    }
    return MixtralForCausalLM(MixtralConfig(**sizes | changes))


def optimizer_for(model, **options):
    return muonshard.Muon(muonshard.param_groups(model), **{"lr": 0.01} | options)


def trainer(layout, seed=0, **options):
    model = parallelize(tiny_moe(seed), layout)
    return model, optimizer_for(model, **(REPLICATED if layout == "partial" else {}) | options)


def loss_at(model, index, share=0, shares=1):
    generator = torch.Generator().manual_seed(index)
    tokens = torch.randint(37, (12, 16), generator=generator, device="cpu")[share::shares]
    tokens = tokens.to(torch.get_default_device())
    return model(tokens, labels=tokens).loss


def train(model, optimizer, layout, steps):
    for index in steps:
        loss_at(model, index, *data_rank(layout)).backward()
        optimizer.step()
        optimizer.zero_grad()


def laid_out_like(param, tensor):
    """Not distribute_tensor(), which cuts uneven strided shards in another way than FSDP2."""
    if not isinstance(param, DTensor):
        return tensor
    local = tensor
    cuts = zip(
        param.placements, param.device_mesh.shape, param.device_mesh.get_coordinate(), strict=True
    )
    for placement, count, index in sorted(cuts, key=lambda cut: hasattr(cut[0], "split_factor")):
        if hasattr(placement, "dim"):
            size = -(-local.shape[placement.dim] // count)
            local = local.movedim(placement.dim, 0)[index * size :][:size].movedim(0, placement.dim)
    return DTensor.from_local(
        local.contiguous(),
        param.device_mesh,
        param.placements,
        shape=param.shape,
        stride=param.stride(),
    )


def train_on_noise(model, optimizer, steps):
    """Gradients that are the same in every layout, so that the results can be compared in bits."""
    for index in steps:
        generator = torch.Generator().manual_seed(index)
        for param in model.parameters():
            gradient = torch.randn(param.shape, generator=generator, device="cpu")
            param.grad = laid_out_like(param, gradient.to(param.device, param.dtype))
        optimizer.step()
        optimizer.zero_grad()


def gathered(param):
    """On PyTorch 2.9, full_tensor() puts uneven strided shards together in the wrong order."""
    if not any(hasattr(cut, "split_factor") for cut in getattr(param, "placements", ())):
        return whole(param).clone()
    local = param.detach().to_local()
    places = torch.arange(param.numel(), device=local.device).view(param.shape)
    full = local.new_zeros(param.numel())
    full[laid_out_like(param, places).to_local()] = local
    for dim, placement in enumerate(param.placements):
        if not placement.is_replicate():
            dist.all_reduce(full, group=param.device_mesh.get_group(dim))
    return full.view(param.shape)


def weights_of(model):
    return [gathered(param) for param in model.parameters()]


def alone():
    """Collective. A group for each rank, for an optimizer that shares nothing."""
    return dist.new_subgroups(1)[0]


def assert_same_weights(model, reference):
    """In bits for matrices on the CPU. AdamW's kernel rounds a vector's tail in another way."""
    rows = muonshard.param_groups(reference).rows
    for row, param in zip(rows, model.parameters(), strict=True):
        expected = row.param if isinstance(row.param, DTensor) else laid_out_like(param, row.param)
        pair = [t.to_local() if isinstance(t, DTensor) else t for t in (param, expected)]
        exact = row.options["algorithm"] == "muon" and param.is_cpu
        tolerance = 0 if exact else 1e-6 if param.is_cpu else 1e-4
        assert torch.allclose(*(t.flatten() for t in pair), atol=tolerance, rtol=0), row.name
