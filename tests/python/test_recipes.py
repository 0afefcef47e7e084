"""The examples of docs/recipes.md train small models of their families, as the page says."""

import re

import pytest
import torch
import transformers
from torch import nn

import muonshard
from pages import blocks
from support import ROOT, noise, same, step

PAGE = (ROOT / "docs/recipes.md").read_text()
KIMI, DEEPSEEK, QWEN, NANOCHAT, BF16, METRICS = blocks("docs/recipes.md", "python")

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}


def model_of(family, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


def kimi():
    latent = {"q_lora_rank": 16, "kv_lora_rank": 16, "num_key_value_heads": 2}
    heads = {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
    routing = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
    return model_of("deepseek_v3", **EXPERTS, **latent, **heads, **routing)


def trained(model, example):
    """The example's variables, after the training loop of the page's last example."""
    names = {"model": model, "muonshard": muonshard, "torch": torch}
    exec(example, names)
    exec(METRICS, names)
    assert not names["optimizer"].skipped
    assert all(param.isfinite().all() for param in model.parameters())
    return names


def options(names, ending, *keys):
    """Those of the one group that has parameters whose names end so."""
    groups = names["optimizer"].param_groups
    (group,) = (g for g in groups if any(name.endswith(ending) for name in g["param_names"]))
    return [group[key] for key in keys]


def test_kimi_k2():
    names = trained(kimi(), KIMI)
    assert 0 < names["clip"].max_logit < 100
    assert options(names, "kv_b_proj.weight", "adjust_lr_fn") == ["match_rms_adamw"]
    names["clip"].remove()


def test_deepseek_v4():
    attention = {"head_dim": 16, "q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 8}
    names = trained(model_of("deepseek_v4", n_routed_experts=4, **EXPERTS, **attention), DEEPSEEK)
    for ending in ("mlp.gate.weight", "attn_hc.fn", "hc_head.hc_fn"):
        assert options(names, ending, "algorithm") == ["muon"]
    assert options(names, "norm.weight", "algorithm", "weight_decay") == ["adamw", 0.1]
    rms = names["figures"]["update_rms/model.layers.0.mlp.shared_experts.down_proj.weight"]
    assert rms == pytest.approx(0.18, rel=0.02)


def test_qwen():
    model = model_of(
        "qwen4_exp_text",
        **EXPERTS,
        **{"num_experts": 4, "shared_expert_intermediate_size": 16, "hc_lowrank": 8},
        **{"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
        **{"num_key_value_heads": 1, "head_dim": 16, "eos_token_id": 1},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
        **{"linear_key_head_dim": 8, "linear_value_head_dim": 8},
        **{"ple_layer_ids": [1], "ple_embed_dim": 32, "split_ngram_parts": 1},
        **{"ngram_vocab_size_base": 64, "heads_per_ngram": 2},
        **{"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16},
        **{"indexer_budget": 8, "indexer_compress_ratio": 4},
    )
    names = trained(model, QWEN)
    assert options(names, "in_proj_qkv.weight", "split") == [8]
    assert options(names, "self_attn.q_proj.weight", "split") == [4]
    for ending in ("in_proj_a.weight", "in_proj_z.weight", "input_mix_weight_up.weight"):
        assert options(names, ending, "algorithm") == ["adamw"]
    assert options(names, "ngram_embedding.weight", "weight_decay") == [0]


def test_nanochat():
    names = trained(model_of("nanochat", intermediate_size=128, num_key_value_heads=2), NANOCHAT)
    keys = ("cautious", "weight_decay")
    assert options(names, "fc1.weight", *keys, "adjust_lr_fn") == [True, 0.56, "original"]
    assert options(names, "lm_head.weight", *keys) == [False, 0.01]


def test_bf16_momentum_and_the_keys_of_the_metrics():
    names = trained(kimi(), BF16)
    name = "model.layers.0.mlp.experts.gate_up_proj"
    momentum = names["optimizer"].state[names["model"].get_parameter(name)]["momentum_buffer"]
    assert momentum.dtype is torch.bfloat16
    norm = names["figures"][f"momentum_norm/{name}/3/block_1"]
    assert norm == pytest.approx(momentum[3, 16:].double().norm().item())
    kinds = {key.partition("/")[0] for key in names["figures"]}
    assert kinds == set(re.findall(r"^\| `(\w+)/NAME`", PAGE, re.M))


@pytest.mark.parametrize("rule", [{}, {"normalize": "rows"}, {"hyperball": True}])
def test_measuring_changes_no_result_on_the_cpu(rule):
    weights = [nn.Parameter(noise(0, 96, 128)) for _ in range(2)]
    measured, plain = (muonshard.Muon([weight], lr=0.1, **rule) for weight in weights)
    for index in range(3):
        for optimizer in (measured, plain):
            step(optimizer, noise(1 + index, 96, 128))
        measured.metrics()
    same(*weights)
    assert [key.partition("/")[0] for key in plain.metrics()] == ["momentum_norm"]
