"""QKClip on two ranks that hold different things: pipeline stages, and Megatron-Core's shards."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import muonshard
from attention import Attention, Softmaxes, muon, scaled, stacked, weights
from ranks_models import megatron
from support import near
from sweep import megatron_models


def check_stages_clip_their_own_layers_under_one_name_or_have_none():
    rank = dist.get_rank()
    attention = Attention(rank)
    optimizer = muon(attention, layouts={"*": muonshard.Local()})
    clip = muonshard.QKClip(attention, optimizer)
    expected = scaled(attention, *[(0.5, 1), (1, 0.25)][rank])
    attention([[200, 0, 0, 0], [0, 0, 0, 400]][rank]).backward()
    optimizer.step()
    assert (clip.max_logit, clip.clipped_heads) == (400, 4)
    for actual, wanted in zip(weights(attention), expected, strict=True):
        near(actual, wanted, 1e-6)

    stage = Attention() if rank else nn.Embedding(4, 4)
    optimizer = muon(stage)
    clip = muonshard.QKClip(stage, optimizer)
    stage(torch.arange(4)).sum().backward()
    optimizer.step()
    assert clip.max_logit == 3
    if rank:
        stage.wk.requires_grad_(False).zero_grad()
    with pytest.raises(ValueError, match="Attention: some of its query and key weights are frozen"):
        optimizer.step()


def check_megatrons_fused_shards_come_to_the_threshold():
    def measure(attention):
        def hook(_, arguments):
            query, key = (tensor.permute(1, 2, 0, 3) for tensor in arguments[:2])
            muonshard.QKClip.measure(attention, query, key, is_causal=True)

        attention.core_attention.register_forward_pre_hook(hook)

    for name in ("llama", "gated_attention"):
        with torch.device("cpu"), megatron_models.on_cpu(tensor_model_parallel_size=2):
            model, optimizer = megatron(name, tensor_model_parallel_size=2)
            for group in optimizer.param_groups:
                group["lr"] = 0
            clip = muonshard.QKClip(model, optimizer, 1e-3)
            for layer in model.decoder.layers:
                measure(layer.self_attention)
            with Softmaxes() as before:
                megatron_models.logits(model).square().sum().backward()
            optimizer.step()
            with Softmaxes() as after:
                megatron_models.logits(model)
        near(stacked(clip).chunk(2, 1)[dist.get_rank()], torch.stack(before.largest), 1e-7)
        assert before.largest[0].max() > 1e-2
        near(after.largest[0].max(), torch.tensor(1e-3), 1e-8)
