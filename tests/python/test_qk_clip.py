"""QKClip on one rank. tests/ranks/qk_clip.c checks the arithmetic, ranks_qk_*.py the layouts."""

import copy
import math

import peft
import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.checkpoint import checkpoint
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import muonshard
from attention import (
    Attention,
    backward,
    logits_of,
    model_of,
    muon,
    scaled,
    stacked,
    tokens,
    weights,
)
from muonshard import QKClip, QKLayer, QKRows, _logits
from muonshard.models.attention import find_layers
from pages import blocks
from support import near, noise, same
from sweep import zoo

pytestmark = pytest.mark.filterwarnings("error:QKClip")

FAMILIES = {
    "llama": ("llama", {}),
    "biases": ("qwen2", {}),
    "window": ("mixtral", {"num_local_experts": 2, "sliding_window": 3}),
    "latent": ("deepseek_v3", {}),
    "no query latent": ("deepseek_v3", {"q_lora_rank": None}),
    "fused": ("phi3", {}),
    "fused by head": ("gpt_neox", {"num_key_value_heads": 4}),
    "fused and transposed": ("gpt2", {"num_key_value_heads": 4}),
}


@pytest.mark.parametrize(("family", "sizes"), FAMILIES.values(), ids=FAMILIES)
def test_a_clip_brings_the_largest_logits_of_real_models_to_the_threshold(family, sizes):
    model = model_of(family, **sizes)
    before, optimizer = copy.deepcopy(model), muon(model)
    clip = QKClip(model, optimizer)
    logits = logits_of(model, clip.max_logits, tokens())
    groups = logits.unflatten(1, (model.config.num_key_value_heads, -1)).amax(2, keepdim=True)
    clip.threshold = float(groups.quantile(0.4))
    backward(model, tokens())
    optimizer.step()

    near(stacked(clip), logits, 2e-3)
    gammas = (clip.threshold / groups).clamp(max=1).expand(-1, -1, 4 // groups.size(1)).flatten(1)
    after = logits_of(model, clip.max_logits, tokens(), before)
    near(after, logits * gammas, 2e-3)
    assert after.max() <= clip.threshold * (1 + 1e-4) < clip.max_logit
    assert clip.clipped_heads == (gammas < 1).sum()
    # Values are as they were, since attention to a single token ignores the logits.
    same(model(tokens(length=1)).logits, before(tokens(length=1)).logits)


def test_a_copy_of_a_clip_with_its_model_and_optimizer_goes_on_alike():
    model = model_of("llama")
    optimizer = muon(model)
    clip = QKClip(model, optimizer, threshold=math.inf)
    backward(model, tokens())
    optimizer.step()
    clip.threshold = clip.max_logit / 2
    runs = copy.deepcopy((model, optimizer, clip)), (model, optimizer, clip)
    for model, optimizer, clip in runs:
        backward(model, tokens())
        optimizer.step()
        assert clip.clipped_heads > 0
    same(*(model.state_dict() for model, *_ in runs))
    copy.copy(clip)
    assert optimizer._follower is clip


def test_latent_attention_takes_the_factors_of_kimi_k2(device):
    model = model_of("deepseek_v3", num_hidden_layers=1)
    expected, optimizer = copy.deepcopy(model).double(), muon(model)
    QKClip(model, optimizer, alpha=0.25, recompute=False)
    QKClip.record(model.model.layers[0].self_attn, torch.tensor([50, 400, 100, 125]))
    backward(model, tokens())
    optimizer.step()
    gammas, attention = torch.tensor([1, 0.25, 1, 0.8]).double(), expected.model.layers[0].self_attn
    queries = attention.q_b_proj.weight.detach().view(4, 10, -1)
    queries[:, :6] *= gammas[:, None, None] ** 0.25
    queries[:, 6:] *= gammas[:, None, None]
    attention.kv_b_proj.weight.detach().view(4, 14, -1)[:, :6] *= gammas[:, None, None] ** 0.75
    for actual, wanted in zip(weights(model), weights(expected), strict=True):
        near(actual, wanted, 3e-7)


@pytest.mark.parametrize("way", ["eager", "sdpa", "reentrant", "checkpointed", "compiled"])
def test_logits_are_the_largest_over_micro_batches_without_padding_or_evaluation(way):
    model = model_of("llama", "eager" if way == "eager" else "sdpa", num_hidden_layers=1).train()
    if way in ("reentrant", "checkpointed"):
        model.gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
    optimizer = muon(model)
    clip = QKClip(model, optimizer, math.inf)
    mask = torch.arange(12) >= torch.tensor([[0], [7]])
    batches = [{"batch": tokens(seed), "attention_mask": mask} for seed in (1, 2)]
    expected = torch.maximum(*(logits_of(model, clip.max_logits, **b) for b in batches))
    with torch.no_grad():
        model(tokens(3, 40))
    if way == "compiled":
        model.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    for batch in batches:
        backward(model, **batch)
    optimizer.step()
    near(stacked(clip), expected, 1e-3)


def measured(call):
    """What a call records for an `Attention`."""
    attention = Attention()
    optimizer = muon(attention)
    clip = QKClip(attention, optimizer)
    call(attention)
    attention([-1e9] * 4).backward()
    optimizer.step()
    return stacked(clip)[0]


def largest(query, key, seen):
    logits = query.double() @ key.double().repeat_interleave(2, 1).mT / 2
    return logits.masked_fill(~seen, -math.inf).amax((0, 2, 3))


@pytest.mark.parametrize("keys", [7, 11, 14])
def test_measure_takes_the_masks_of_sdpa_in_any_tiles(keys, monkeypatch, device):
    monkeypatch.setattr(_logits, "_LEAST_QUERIES", 3)
    monkeypatch.setattr(_logits, "_CPU_LOGITS", 1)
    query, key, mask = noise(0, 3, 4, 11, 4), noise(1, 3, 2, keys, 4), noise(2, 3, 1, 11, keys) > 1
    everything = torch.ones(11, keys, dtype=torch.bool)
    for options, seen in [
        ({}, everything),
        ({"is_causal": True}, everything.tril()),
        ({"attn_mask": mask}, mask),
        ({"attn_mask": torch.where(mask[0, 0], 3.0, -1e4)}, mask[0, 0]),
        ({"first_key": torch.arange(11)[None] - 2}, everything.triu(-2)),
    ]:
        found = measured(lambda module, o=options: QKClip.measure(module, query, key, **o))
        near(found, largest(query, key, seen), 1e-5)


def test_the_masks_that_transformers_gives_to_flash_and_flex_attention(monkeypatch):
    """Those kernels need a GPU, so nothing attends."""
    query, key, places = noise(0, 1, 4, 9, 4), noise(1, 1, 2, 9, 4), torch.arange(9)
    back, packed = places[:, None] - places, (places[:, None] < 4) == (places < 4)
    blocks = create_block_mask(lambda b, h, q, k: q == k, 1, 1, 9, 9, "cpu")
    for kernel, mask, options, seen in [
        ("flash_attention_2", places[None] > 5, {}, places > 5),
        ("flash_attention_2", None, {"sliding_window": 2}, back < 2),
        ("flash_attention_2", None, {"position_ids": places[None] - 4 * (places >= 4)}, packed),
        ("flash_attention_2", None, {"cu_seq_lens_q": torch.tensor([0, 4, 9])}, packed),
        ("flex_attention", blocks, {}, back == 0),
    ]:
        monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, kernel, lambda *a, **k: None)

        def attend(module, kernel=kernel, mask=mask, options=options):
            chosen = ALL_ATTENTION_FUNCTIONS.get_interface(kernel, None)
            chosen(module, query, key, key, mask, scaling=0.5, **options)

        near(measured(attend), largest(query, key, seen & (back >= 0)), 1e-5)


def test_recording_compiles_once_for_all_layers_inside_activation_checkpointing():
    model, graphs = nn.ModuleList(Attention(seed) for seed in range(3)), []
    optimizer = muon(model)
    clip = QKClip(model, optimizer)

    def count(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    @torch.compile(backend=count, fullgraph=True)
    def run(layer, logits):
        return checkpoint(layer, logits, use_reentrant=False)

    for seed, layer in enumerate(model):
        run(layer, noise(seed, 2, 4, 5)).backward()
    optimizer.step()
    same(stacked(clip), torch.stack([noise(seed, 2, 4, 5).amax((0, 2)) for seed in range(3)]))
    assert len(graphs) == 1


def stepped(attention, optimizer, *micro_batches):
    optimizer.zero_grad()
    for logits in micro_batches:
        attention(logits).backward()
    optimizer.step()


def expect(attention, expected):
    for actual, wanted in zip(weights(attention), expected, strict=True):
        near(actual, wanted, 1e-6)


def test_logits_that_are_not_finite_hide_no_others_and_each_step_starts_afresh(device):
    attention = Attention()
    optimizer, expected = muon(attention), scaled(attention, 0.25, 1)
    clip = QKClip(attention, optimizer)
    stepped(attention, optimizer, [400, 0, math.nan, -5], [math.inf, math.nan, math.inf, -math.inf])
    assert stacked(clip).tolist() == [[400, 0, -math.inf, -5]]
    expect(attention, expected)
    stepped(attention, optimizer, [1, 2, 3, 4])
    assert (clip.max_logit, clip.clipped_heads) == (4, 0)
    expect(attention, expected)


def test_a_skipped_step_or_a_load_drops_what_was_recorded(tmp_path):
    attention = Attention()
    optimizer, expected = muon(attention), weights(attention)
    QKClip(attention, optimizer)
    stepped(attention, optimizer, [0.0] * 4)
    optimizer.save_checkpoint(tmp_path, attention)
    (attention([400] * 4) * math.inf).backward()
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        optimizer.step()
    stepped(attention, optimizer, [0.0] * 4)
    attention([400] * 4)
    optimizer.load_checkpoint(tmp_path, attention)
    stepped(attention, optimizer, [0.0] * 4)
    same(weights(attention), expected)


@pytest.mark.parametrize("delay", [False, True])
def test_a_resumed_run_in_bf16_has_the_same_bits(delay, tmp_path, device):
    def start():
        attention = Attention().bfloat16()
        optimizer = muon(attention, lr=0.01, delay=delay)
        return attention, optimizer, QKClip(attention, optimizer)

    *first, _ = start()
    stepped(*first, [101, 0, 130, 0])
    first[1].save_checkpoint(tmp_path, first[0])
    *second, clip = start()
    second[1].load_checkpoint(tmp_path, second[0])
    for run in (first, second):
        stepped(*run, [150, 0, 101, 0])
    same(weights(second[0]), weights(first[0]))
    assert clip.clipped_heads == 4 and list(first[0].state_dict()) == list(Attention().state_dict())


def test_the_clip_follows_weights_that_move_or_freeze_and_leaves_the_momentum():
    attention, twin = Attention(), Attention()
    optimizer, plain, expected = muon(attention), muon(twin), scaled(attention, 0.25, 1)
    clip = QKClip(attention, optimizer)
    stepped(attention, optimizer, [0.0] * 4)
    for param in attention.parameters():
        param.data = param.data.clone()
    stepped(attention, optimizer, [400, 0, 0, 0])
    expect(attention, expected)
    for _ in range(2):
        stepped(twin, plain, [400, 0, 0, 0])
    same(optimizer.state_dict()["state"], plain.state_dict()["state"])

    attention.wk.requires_grad_(False)
    with pytest.raises(ValueError, match="some of its query and key weights are frozen"):
        stepped(attention, optimizer, [400] * 4)
    clip.remove()
    stepped(attention, optimizer, [400] * 4)
    expect(attention, expected)


def test_described_rows_along_any_axis():
    block = nn.Module()
    block.mix = nn.Parameter(noise(0, 5, 2, 6))  # [inputs, Q or K, outputs], for 3 heads
    optimizer = muonshard.Muon([{"params": [block.mix], "cut": (2, 0)}], lr=0)
    QKClip(block, optimizer, layers={block: QKLayer(3, QKRows(block.mix, dim=-1), [])})
    QKClip.record(block, torch.tensor([0, 400, 0]))
    block.mix.grad = noise(1, 5, 2, 6)
    optimizer.step()
    same(block.mix.detach(), noise(0, 5, 2, 6) * torch.tensor([1, 1, 0.5, 0.5, 1, 1]))


def test_qk_norm_is_refused_but_its_gains_can_be_clipped():
    model = model_of("qwen3", head_dim=8)
    before, optimizer = copy.deepcopy(model), muon(model)
    with pytest.raises(ValueError, match=r"model.layers.0.self_attn .* QK-norm \(q_norm\)"):
        QKClip(model, optimizer)
    gains = {"*.self_attn": lambda a: QKLayer(4, a.q_norm, a.k_norm, kv_heads=1)}
    clip = QKClip(model, optimizer, 1.5, layers=gains)
    backward(model, tokens())
    optimizer.step()
    near(logits_of(model, clip.max_logits, tokens(), before).amax(1), torch.full([2], 1.5), 1e-5)


def test_torchtitans_layers_are_found():
    ((_, latent), *_) = find_layers(zoo.from_torchtitan("deepseek_v3/debugmodel")[0], {}).values()
    assert (latent.heads, latent.rotary.start, latent.rotary.size) == (16, 128, 64)
    ((module, fused), *_) = find_layers(zoo.from_torchtitan("gpt_oss/debugmodel")[0], {}).values()
    assert (fused.heads, fused.kv_heads) == (module.n_heads, module.n_kv_heads)
    assert fused.key.start == fused.query.size == fused.key.period - 2 * module.head_dim
    with pytest.raises(ValueError, match="QK-norm"):
        find_layers(zoo.from_torchtitan("qwen3/debugmodel_moe")[0], {})


def test_what_cannot_be_clipped_is_refused_by_name():
    def refused(cause, model, optimizer=None, **options):
        with pytest.raises(ValueError, match=cause):
            QKClip(model, optimizer or muon(model), **options)

    lora = peft.get_peft_model(model_of("llama"), peft.LoraConfig(target_modules=["q_proj"]))
    refused("layers.0.self_attn: its queries or keys have an adapter", lora)
    refused("have an adapter", lora, layers={"*.self_attn": lambda a: QKLayer(4, a.q_proj, [])})
    refused("MultiheadAttention does not show", nn.Sequential(nn.MultiheadAttention(8, 2)))
    refused("finds no attention in Linear", nn.Linear(4, 4))
    attention = Attention()
    refused("the optimizer lacks", attention, muonshard.Muon([attention.wq.weight]))
    refused("threshold is 0", attention, threshold=0)
    refused("'atn', which matches no module", attention, layers={"atn": None})
    twice = {attention: QKLayer(2, attention.wq, attention.wq)}
    refused("would scale wq.weight twice", attention, layers=twice)
    attention.wq = attention.wk = None
    attention.mix = nn.Linear(8, 24)
    refused("not known which of its weights", attention)

    attention = Attention()
    optimizer = muon(attention)
    QKClip(attention, optimizer)
    refused("has a QKClip already", attention, optimizer)
    with pytest.raises(ValueError, match="has 4 heads, but records logits of 2"):
        attention([1.0, 2.0])
    attention.wq.weight.sum().backward()
    with pytest.warns(RuntimeWarning, match="no logits from some heads of Attention"):
        optimizer.step()

    fused = nn.Module()
    fused.qkv, fused.num_heads = nn.Linear(8, 24), 2
    groups = muonshard.param_groups(fused, {"qkv.weight": {"split": [4] * 3, "interleaved": True}})
    refused("cuts qkv.weight in another order", fused, muonshard.Muon(groups))


def test_the_manuals_examples_run():
    names = {}
    for example in blocks("docs/qk-clip.md", "python"):
        exec(example, names)
        assert names["clip"].max_logit > -math.inf
