"""Each layout, read from the tensors, gives the result of one process."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

import muonshard
from layouts import data_rank, parallelize
from moe import (
    REPLICATED,
    alone,
    assert_same_weights,
    loss_at,
    optimizer_for,
    tiny_moe,
    train_on_noise,
    weights_of,
)
from support import same, whole


def assert_trains_like_one_process(model, layout, reference=None, tolerance=0.02, **options):
    """Real backward passes agree to rounding, clipping included."""
    reference = reference or tiny_moe()
    start = weights_of(reference)
    optimizer = optimizer_for(model, max_grad_norm=0.5, **options)
    single = optimizer_for(reference, max_grad_norm=0.5, process_group=alone())
    for index in range(3):
        loss_at(model, index, *data_rank(layout)).backward()
        loss_at(reference, index).backward()
        for each in (optimizer, single):
            each.step()
            each.zero_grad()
        assert optimizer.grad_norm == pytest.approx(single.grad_norm, rel=tolerance / 10)
        assert optimizer.grad_norm > 0.5
    for actual, expected, first in zip(
        weights_of(model), weights_of(reference), start, strict=True
    ):
        assert (actual - expected).norm() <= tolerance * (expected - first).norm()


def assert_steps_in_the_same_bits(model):
    reference = tiny_moe()
    train_on_noise(model, optimizer_for(model), range(2))
    train_on_noise(reference, optimizer_for(reference, process_group=alone()), range(2))
    assert_same_weights(model, reference)


def assert_matches_one_process(layout):
    assert_steps_in_the_same_bits(parallelize(tiny_moe(), layout))
    assert_trains_like_one_process(parallelize(tiny_moe(), layout), layout)


def check_ddp():
    assert_matches_one_process("ddp")


def check_fsdp2():
    assert_matches_one_process("fsdp")


def check_hsdp():
    assert_matches_one_process("hsdp")


def check_tensor_parallel_with_fsdp2():
    assert_matches_one_process("tp")


def check_expert_parallel_with_fsdp2_on_two_meshes():
    assert_matches_one_process("ep")


def check_fsdp2_on_other_dimensions():
    def last_even(param):
        return Shard(max((d for d, n in enumerate(param.shape) if n % 4 == 0), default=0))

    assert_steps_in_the_same_bits(fully_shard(tiny_moe(), shard_placement_fn=last_even))
    assert_trains_like_one_process(fully_shard(tiny_moe(), shard_placement_fn=last_even), "fsdp")


def check_partial_gradients_replace_ddp():
    model = tiny_moe()
    assert_trains_like_one_process(model, "partial", **REPLICATED)
    for weight in weights_of(model):
        theirs = weight.clone()
        dist.broadcast(theirs, 0)
        same(weight, theirs)


def check_tied_weights_activation_checkpointing_and_compile():
    model = tiny_moe(tie_word_embeddings=True)
    layer = model.model.layers[0]
    layer.post_attention_layernorm = torch.compile(layer.post_attention_layernorm, backend="eager")
    layer.mlp = checkpoint_wrapper(layer.mlp)
    fully_shard(layer)
    assert_trains_like_one_process(fully_shard(model), "fsdp", tiny_moe(tie_word_embeddings=True))


def check_an_optimizer_made_on_the_meta_device():
    with torch.device("meta"):
        model = fully_shard(tiny_moe())
    optimizer, reference = optimizer_for(model), tiny_moe()
    model.to_empty(device=torch.get_default_device())
    sharded = fully_shard(tiny_moe())
    model.load_state_dict(sharded.state_dict())
    train_on_noise(model, optimizer, range(2))
    train_on_noise(reference, optimizer_for(reference, process_group=alone()), range(2))
    assert_same_weights(model, reference)


def check_fsdp2_mixed_precision_learns():
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    model = fully_shard(tiny_moe(), mp_policy=policy)
    optimizer, losses = optimizer_for(model), []
    for _ in range(4):
        losses.append(loss_at(model, 0))
        losses[-1].backward()
        assert whole(torch.nn.utils.clip_grad_norm_(model.parameters(), 1)) > 0
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] - 0.2


def check_handing_over_under_ddp_is_refused():
    model = parallelize(tiny_moe(), "ddp")
    optimizer = optimizer_for(model, early=True)
    train_on_noise(model, optimizer, [0])
    with pytest.raises(muonshard.ArgumentError, match="in place of DDP"), optimizer.hand_over():
        pass
