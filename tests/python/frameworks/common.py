"""What the checks of all frameworks share. They run on two trainers, with or without a service."""

import contextlib
import gc
import os
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import muonshard
from pages import blocks
from ranks import scratch
from support import same, whole

VOCABULARY = 37
STEPS = 4
RATE = 0.02
DELAY = {"delay": True, "delay_after": 0}
CLIP = 0.05  # far below the gradients' norm


def tiny_model(seed=0):
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    torch.manual_seed(seed)
    widths = {"hidden_size": 16, "moe_intermediate_size": 12, "head_dim": 8}
    counts = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "experts_implementation": "eager"}
    return Qwen3MoeForCausalLM(
        Qwen3MoeConfig(vocab_size=VOCABULARY, use_cache=False, **widths | counts | experts)
    )


def tokens(count):
    return torch.randint(VOCABULARY, (count, 8), generator=torch.Generator().manual_seed(0))


def weights_of(model):
    return {name: whole(param).clone() for name, param in model.named_parameters()}


def by_hand(batches, **muon):
    """The weights after a plain loop on one process, with linear decay and clipping."""
    model, alone = tiny_model(), dist.new_subgroups(1)[0]
    optimizer = muonshard.Muon(muonshard.param_groups(model), lr=RATE, process_group=alone, **muon)
    scheduler = linear_decay(optimizer)
    for batch in batches:
        model(batch, labels=batch).loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP) > CLIP
        optimizer.step()
        optimizer.zero_grad()
        if batch is not batches[-1]:
            scheduler.step()
    optimizer.step()  # applies a delayed update, at the rate of its own step
    return weights_of(model)


def assert_as_by_hand(weights, steps=STEPS, **muon):
    """Each step took four rows of tokens() in order: two ranks' two micro-batches."""
    expected = by_hand(tokens(4 * STEPS).chunk(STEPS)[:steps], **muon)
    torch.testing.assert_close(weights, expected, atol=RATE / 20, rtol=0)


def linear_decay(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / STEPS)


def assert_resumes(run):
    """`run(seed, resume)` trains, saves halfway, and returns the weights. So does this."""
    unbroken, start = run(0, False), weights_of(tiny_model())
    assert not [name for name in start if name in unbroken and unbroken[name].equal(start[name])]
    dist.barrier()
    same(run(1, True), unbroken)
    return unbroken


def watch(model):
    return [weakref.ref(param) for param in model.parameters()]


def assert_in_place(optimizer, unsharded=None):
    """A service, if there is one, owns the matrices. Under FSDP2, nothing whole is left."""
    assert isinstance(optimizer, muonshard.Muon)
    momenta = [e["momentum_buffer"] for e in optimizer.state.values() if "momentum_buffer" in e]
    assert momenta
    if muonshard.init().services:
        assert not any(map(torch.is_tensor, momenta))
    if unsharded is not None:
        gc.collect()
        assert unsharded and not [param().shape for param in unsharded if param() is not None]
        held = [param for group in optimizer.param_groups for param in group["params"]]
        held += [v for entry in optimizer.state.values() for v in entry.values()]
        for tensor in (value for value in held if torch.is_tensor(value) and value.dim()):
            assert isinstance(tensor, DTensor) and tensor.to_local().numel() < tensor.numel()


@contextlib.contextmanager
def accelerate_on_cpu(fsdp=None):
    """Accelerate offers FSDP2 only on accelerators, though it runs on a CPU. `fsdp` selects it."""
    from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
    from accelerate.state import AcceleratorState, GradientState, PartialState

    start = Accelerator.__init__

    def with_fsdp(self, *arguments, **options):
        start(self, *arguments, **options)
        self.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        self.state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap", state_dict_type=fsdp
        )
        if self.mixed_precision != "no":
            self.state.fsdp_plugin.set_mixed_precision(self.mixed_precision)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", os.environ.copy())  # where Accelerate leaves its settings
        patch.setattr(torch.cuda, "is_available", lambda: False)
        if fsdp:
            patch.setattr(Accelerator, "__init__", with_fsdp)
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def run_page(name, **given):
    """Runs the examples of a page in order, and returns their variables."""
    scratch(name).mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("error", muonshard.UnsureWarning)
        patch.chdir(scratch(name))
        for example in blocks(f"docs/frameworks/{name}.md", "python"):
            exec(example, given)
    return given
