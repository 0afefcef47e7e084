"""QKClip in every layout of four ranks, against one rank."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import muonshard
from attention import Attention, backward, model_of, muon, scaled, stacked, tokens, weights
from layouts import data_rank, parallelize
from moe import alone, laid_out_like
from support import near, same


def clipped(model, batches, **options):
    optimizer = muon(model, **options)
    clip = muonshard.QKClip(model, optimizer, 30)
    for batch in batches:
        backward(model, batch)
    optimizer.step()
    assert clip.clipped_heads
    return stacked(clip), weights(model)


def check_a_model_with_biases_is_clipped_as_on_one_rank():
    for layout in ("ddp", "partial", "fsdp", "hsdp", "tp"):
        share, shares = data_rank(layout)
        logits, after = clipped(
            model_of("qwen2"), map(tokens, range(shares)), process_group=alone()
        )
        options = {"gradients": "partial"} if layout == "partial" else {}
        found = clipped(parallelize(model_of("qwen2"), layout), [tokens(share)], **options)
        # Tensor parallelism sums the first layer's output in another order.
        tolerance = 1e-4 if layout == "tp" else 0
        torch.testing.assert_close(found, (logits, after), rtol=tolerance, atol=0)


def check_bf16_shards_that_cut_through_heads_have_the_bits_of_one_rank():
    for family, sizes in {"deepseek_v3": {"num_key_value_heads": 3}, "gpt2": {}}.items():
        sizes = sizes | {"num_attention_heads": 3, "hidden_size": 30, "num_hidden_layers": 1}
        model, one = (model_of(family, **sizes).bfloat16() for _ in range(2))
        mesh = init_device_mesh(model.device.type, (4,))
        found = clipped(fully_shard(model, mesh=mesh), [tokens(dist.get_rank())])
        same(found, clipped(one, map(tokens, range(4)), process_group=alone()))


def check_fsdp2_is_not_taken_for_a_share_of_the_heads():
    attention = Attention()
    fully_shard(attention, mesh=init_device_mesh(attention.wq.weight.device.type, (4,)))
    optimizer = muon(attention)
    clip, logit = muonshard.QKClip(attention, optimizer), torch.tensor([dist.get_rank()])
    with pytest.raises(ValueError, match="first_head"):
        clip.record(attention, logit)
    clip.record(attention, logit, first_head=3 - dist.get_rank())
    optimizer.step()
    assert stacked(clip).tolist() == [[3, 2, 1, 0]]


def check_a_model_from_the_meta_device_that_stays_unsharded_after_backward():
    start = Attention()
    mesh = init_device_mesh(start.wq.weight.device.type, (4,))
    attention = fully_shard(Attention().to("meta"), mesh=mesh)
    optimizer = muon(attention)
    muonshard.QKClip(attention, optimizer)
    attention.to_empty(device=mesh.device_type).set_reshard_after_backward(False)
    for param, value in zip(attention.parameters(), weights(start), strict=True):
        param.detach().copy_(laid_out_like(param, value))
    attention([100 * dist.get_rank(), 0, 0, 0]).backward()
    optimizer.step()
    attention.reshard()
    for actual, wanted in zip(weights(attention), scaled(start, 1 / 3, 1), strict=True):
        near(actual, wanted, 1e-6)


def check_ranks_that_have_run_out_of_inputs_clip_too():
    model = DistributedDataParallel(Attention())
    optimizer, expected = muon(model), scaled(model, 0.25, 0.25**3)
    muonshard.QKClip(model, optimizer)
    with Join([model, optimizer]):
        for step in range(dist.get_rank()):
            optimizer.zero_grad()
            model([400 * (step == 2), 0, 400, 0]).backward()
            optimizer.step()
    for actual, wanted in zip(weights(model), expected, strict=True):
        near(actual, wanted, 1e-6)
