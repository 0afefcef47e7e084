"""param_groups on the real models of other libraries. `python -m sweep` runs all their families."""

import copy
import dataclasses
import sys
import types
import warnings

import peft
import pytest
import timm
import torch
import transformers
from torch import nn

import muonshard
from pages import blocks
from support import JORDAN, near, newton_schulz, noise, output_of
from sweep import judging, megatron_models, tracing, zoo
from test_groups import SMALL, holder, on_meta, treatments

pytestmark = pytest.mark.filterwarnings("error::muonshard.UnsureWarning")

SAMPLE = {
    "transformers": (
        *("bert", "dbrx", "deberta", "deepseek_v3", "deepseek_v4", "gpt2", "gpt_neox", "gpt_oss"),
        *("jamba", "lfm2_moe", "mamba2", "qwen3_next", "resnet", "t5", "vit"),
    ),
    "timm": ("convnext_atto", "resnet50", "tiny_vit_5m_224", "vit_base_patch16_xp_224"),
    "torchtitan": ("deepseek_v3/debugmodel", "gpt_oss/debugmodel", "qwen3/debugmodel_moe"),
}


def check(family, model, passes):
    evidence, errors = tracing.trace(model, *passes)
    tensors = {name for name, param in model.named_parameters() if param.dim() > 1}
    assert len(tensors & evidence.keys()) >= 0.9 * len(tensors), errors
    assert judging.unexplained(family, judging.faults(model, evidence)) == {}


@pytest.mark.parametrize(("library", "family"), [(k, f) for k, v in SAMPLE.items() for f in v])
def test_roles_agree_with_a_traced_forward_pass(library, family):
    check(family, *getattr(zoo, f"from_{library}")(family))


@pytest.mark.parametrize("family", megatron_models.OPTIONS)
def test_megatrons_roles_agree_with_a_traced_forward_pass(family):
    with megatron_models.on_cpu():
        check(family, *megatron_models.from_megatron(family))


@pytest.mark.parametrize(
    ("ending", "wrong", "fault"),
    [
        ("embed_tokens.weight", "muon", "looked up"),
        ("lm_head.weight", "muon", "gives logits"),
        ("router.weight", "muon", "gives routing scores"),
        ("o_proj.weight", "adamw", "is a hidden matrix"),
        ("gate_up_proj", {"interleaved": False}, "but used as"),
        ("gate_up_proj", {"split": None, "interleaved": False}, "but used as"),
        ("gate_up_proj", {"transposed": False}, "another axis"),
        ("v_proj.weight", {"split": 2}, "but used as"),
    ],
)
def test_the_trace_exposes_a_wrong_rule(ending, wrong, fault):
    model = on_meta("gpt_oss", **SMALL)
    evidence, _ = tracing.trace(model, *zoo.passes_of(model))
    rows = muonshard.param_groups(model, {f"*{ending}": wrong}).rows
    row = next(row for row in rows if row.name.endswith(ending))
    assert fault in judging.fault_of(row, evidence[row.name])


def gets(model, ending, **options):
    (only,) = {t for name, t in treatments(model, **options).items() if name.endswith(ending)}
    return only


def test_state_spaces_and_grouped_projections():
    mamba = on_meta("mamba", hidden_size=16, num_hidden_layers=1)
    assert (gets(mamba, "A_log"), gets(mamba, "in_proj.weight")) == (
        "adamw, no decay",
        "muon, split 2",
    )
    assert gets(on_meta("deepseek_v4", num_hidden_layers=2), "o_a_proj.weight") == "muon, split 8"


def test_fused_weights_of_torchtitans_gated_delta_net():
    """In a process of its own, since the imports of these models need stubs."""
    zoo.needs_torchtitan()
    output = output_of([sys.executable, "-m", "sweep", "torchtitan", "qwen3_5/debugmodel"])
    assert "1 families" in output


def test_a_timm_head_inside_a_container():
    with torch.device("meta"):
        assert gets(timm.create_model("convnext_atto"), "head.fc.weight") == "adamw"


# ---- heads=True ----


def test_heads_of_grouped_queries():
    llama, phi = on_meta("llama", **SMALL), on_meta("phi3", **SMALL)
    found = [gets(llama, f"{name}_proj.weight", heads=True) for name in "qkvo"]
    assert found == ["muon, split 4", "muon, split 2", "muon, split 2", "muon"]
    assert gets(phi, "qkv_proj.weight", heads=True) == "muon, split 8"
    assert gets(nn.MultiheadAttention(8, 2), "in_proj_weight", heads=True) == "muon, split 6"


def test_heads_of_latent_attention():
    sizes = {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 8, "kv_lora_rank": 16}
    model = on_meta("deepseek_v3", **SMALL | sizes | {"num_attention_heads": 2})
    assert {
        name: gets(model, f"{name}.weight", heads=True)
        for name in ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")
    } == {
        "q_a_proj": "muon",
        "q_b_proj": "muon, split (6, 4, 6, 4)",
        "kv_a_proj_with_mqa": "muon, split (16, 4)",
        "kv_b_proj": "muon, split (6, 8, 6, 8)",
    }


def test_heads_of_latent_attention_without_a_query_latent_and_in_other_libraries():
    sizes = {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "q_lora_rank": None}
    moonlight = on_meta("deepseek_v3", **SMALL | sizes | {"num_attention_heads": 2})
    assert gets(moonlight, "q_proj.weight", heads=True) == "muon, split (6, 4, 6, 4)"
    with megatron_models.on_cpu():
        rows = muonshard.param_groups(megatron_models.build("latent"), heads=True).rows
    rows += muonshard.param_groups(
        zoo.from_torchtitan("deepseek_v3/debugmodel")[0], heads=True
    ).rows
    splits = {row.name.split(".")[-2]: row.options.get("split") for row in rows if "." in row.name}
    expected = {"linear_q_up_proj": (8, 4) * 4, "linear_kv_up_proj": (8, 6) * 4}
    expected |= {"linear_kv_down_proj": (20, 4), "linear_q_down_proj": None}
    expected |= {"wq": (128, 64) * 16, "wkv_b": 32, "wkv_a": (512, 64)}
    assert {name: splits[name] for name in expected} == expected


@pytest.mark.parametrize("name", ["Wq", "W_K", "w_v", "q_linear", "linear_k", "W_query"])
def test_heads_under_other_customary_names(name):
    model = holder(attention=holder(num_heads=4, **{name: nn.Linear(8, 16)}))
    assert gets(model, "weight", heads=True) == "muon, split 4"
    assert gets(model, "weight") == "muon"


def test_the_order_of_an_unknown_wqkv_is_not_guessed():
    def attention(**sizes):
        return holder(wqkv=nn.Linear(8, 32), n_head=4, head_dim=4, **sizes)

    with pytest.warns(muonshard.UnsureWarning, match="whether .* grouped by key head"):
        assert gets(attention(), "weight") == "muon"
    assert gets(attention(), "weight", heads=True) == "muon, split 8"
    assert gets(attention(n_local_heads=2), "weight") == "muon, split (16, 8, 8)"
    internlm = attention()
    internlm.__class__ = type("InternLM2Attention", (nn.Module,), {})
    assert gets(internlm, "weight") == "muon, interleaved (8, 4, 4)"


# ---- PEFT ----


def small(family="qwen3_moe", task=transformers.AutoModelForCausalLM):
    config = transformers.AutoConfig.for_model(family, **SMALL | {"num_hidden_layers": 1})
    return task.from_config(config)


def lora(model, **options):
    with warnings.catch_warnings(action="ignore"):
        return peft.get_peft_model(model, peft.LoraConfig(r=3, **options))


@pytest.mark.parametrize(
    ("options", "endings"),
    [
        ({"modules_to_save": ["lm_head"]}, ["lm_head.modules_to_save.default.weight"]),
        ({"trainable_token_indices": [1, 2, 3]}, ["trainable_tokens_delta.default"]),
        ({"target_modules": ["embed_tokens"]}, ["lora_embedding_A.default", "_B.default"]),
        ({"target_modules": ["lm_head"]}, ["lm_head.lora_A.default.weight"]),
        (
            {"target_parameters": ["mlp.gate.weight"]},
            [f"gate.lora_{x}.default.weight" for x in "AB"],
        ),
    ],
)
def test_what_peft_wraps_keeps_its_role(options, endings):
    model = lora(small(), **{"target_modules": ["q_proj"]} | options)
    assert [gets(model, ending) for ending in endings] == ["adamw"] * len(endings)


def test_peft_on_a_classifier_and_on_fused_weights():
    base = small("phi3", transformers.AutoModelForSequenceClassification)
    model = lora(base, task_type="SEQ_CLS", target_modules=["qkv_proj"], use_dora=True)
    assert gets(model, "score.modules_to_save.default.weight") == "adamw"
    assert gets(model, "lora_A.default.weight") == "muon"
    assert gets(model, "lora_B.default.weight") == "muon, split (32, 16, 16)"
    assert gets(model, "lora_magnitude_vector.default.weight") == "adamw, no decay"


def test_a_saved_copy_of_a_block_is_cut_like_the_block():
    model = lora(small(), target_modules=["q_proj"], modules_to_save=["mlp"])
    assert gets(model, "default.experts.gate_up_proj") == "muon, stack of 4, split 2"
    assert gets(model, "default.gate.weight") == "adamw"


def test_lora_on_experts_steps_each_experts_factors_apart():
    model = lora(small(), target_modules=[], target_parameters=["mlp.experts.down_proj"])
    (wrapper,) = (module for module in model.modules() if hasattr(module, "get_delta_factors"))
    trained = [param for param in model.parameters() if param.requires_grad]
    gradients = copy.deepcopy(wrapper)
    for seed, (param, twin) in enumerate(
        zip(trained, (p for p in gradients.parameters() if p.requires_grad), strict=True)
    ):
        param.detach().zero_()
        param.grad = twin.detach().copy_(noise(seed, *param.shape)).clone()
    options = {"lr": 1, "momentum": 0, "ns_coefficients": JORDAN, "adjust_lr_fn": "original"}
    muonshard.Muon(muonshard.param_groups(model), **options).step()
    # PEFT itself says which elements are an expert's.
    factors = (module.get_delta_factors("default")[:2] for module in (wrapper, gradients))
    for stepped, gradient in zip(*factors, strict=True):
        scale = max(1, stepped.size(1) / stepped.size(2)) ** 0.5
        near(stepped, -scale * torch.stack(list(map(newton_schulz, gradient))), 0.02)


def test_torchtitans_own_lora_is_trained_as_what_it_adapts(monkeypatch):
    # These experts, which the model lacks, need a later PyTorch.
    experts = types.SimpleNamespace(DistMoeRoutedExperts=object)
    monkeypatch.setitem(sys.modules, "torchtitan.models.common.dist_moe", experts)
    with zoo.without_torchtitans_extras():
        from torchtitan.config.parallelism import ParallelismConfig
        from torchtitan.models.common import Linear
        from torchtitan.models.common.lora import get_lora_linear
        from torchtitan.models.llama3 import build_model_config

        config = build_model_config("debugmodel", parallelism=ParallelismConfig())
        # This is what its LoRATransform does, which cannot be imported without them.
        for _, layer, parent, name in list(config.traverse(Linear.Config)):
            fields = {f.name: getattr(layer, f.name) for f in dataclasses.fields(layer) if f.init}
            setattr(parent, name, get_lora_linear(layer._owner).Config(**fields, rank=4, alpha=8))
        with torch.device("meta"):
            model = config.build()
    assert [gets(model, f"lm_head.lora_{x}.weight") for x in "ab"] == ["adamw"] * 2
    assert gets(model, "wqkv.lora_a.weight") == gets(model, "w13.lora_a.weight") == "muon"
    assert gets(model, "wqkv.lora_b.weight") == "muon, interleaved (16, 16, 16)"
    assert gets(model, "w13.lora_b.weight") == "muon, stack of 2"


# ---- Modules of the user's own ----


def test_a_swiglu_gate_beside_a_sequential_is_no_router():
    down = nn.Sequential(nn.Linear(16, 8), nn.Dropout())
    block = holder(gate=nn.Linear(8, 16), up=nn.Linear(8, 16), down=down)
    assert treatments(holder(block=block))["block.gate.weight"] == "muon"
    experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(8))
    assert treatments(holder(gate=nn.Linear(8, 8), ffns=experts))["gate.weight"] == "adamw"


def test_it_says_what_it_is_unsure_of():
    def block():
        tensors = {"mix": torch.zeros(4, 8, 8), "memory": torch.zeros(5, 8)}
        return holder(**tensors, qkv=nn.Linear(8, 14))

    model = holder(layers=nn.ModuleList([block(), block()]))
    with pytest.warns(muonshard.UnsureWarning) as caught:
        groups = muonshard.param_groups(model)
    assert [line.split(":")[0].strip() for line in str(caught[0].message).splitlines()[1:-1]] == [
        "layers.*.mix [4, 8, 8] gets adamw",
        "layers.*.memory [5, 8] gets muon",
        "layers.*.qkv.weight [14, 8] gets muon",
    ]
    assert str(groups).count("unsure") == 6
    muonshard.param_groups(model, {"*.mix": "muon", "*.memory": "adamw", "*.qkv.weight": "muon"})


def test_nearby_words_and_sizes_make_no_experts():
    model = holder(moe=holder(mix=torch.zeros(4, 8, 8), input_size=8))
    with pytest.warns(muonshard.UnsureWarning, match="moe.mix"):
        assert treatments(model) == {"moe.mix": "adamw"}


def test_registered_rules_come_first_and_reach_subclasses_through_wrappers():
    class Mixer(nn.Module):
        def __init__(self):
            super().__init__()
            self.ways = 3
            self.slots, self.mix = (nn.Parameter(torch.zeros(s)) for s in [(5, 8), (4, 8, 8)])
            self.inputs, self.lm_head = nn.Linear(8, 12), nn.Linear(8, 8)

    class Derived(Mixer):
        pass

    muonshard.register_module(Mixer, {"slots": "matrix", "mix": "experts", "lm_head*": "matrix"})
    muonshard.register_module(Mixer, {"slots": "table", "inputs": lambda m: {"split": m.ways}})
    assert treatments(holder(block=torch.compile(Derived()))) == {
        "block.slots": "adamw",
        "block.mix": "muon, stack of 4",
        "block.inputs.weight": "muon, split 3",
        "block.inputs.bias": "adamw, no decay",
        "block.lm_head.weight": "muon",
        "block.lm_head.bias": "adamw, no decay",
    }
    with pytest.raises(ValueError, match="'slots' is 'tabel', not a dict or a role"):
        muonshard.register_module(Mixer, {"slots": "tabel"})
    with pytest.raises(ValueError, match=r"'mix' has \['lr'\]"):
        muonshard.register_module(Mixer, {"mix": {"lr": 1}})
    with pytest.raises(TypeError, match="class or its name"):
        muonshard.register_module(Mixer(), {})


def test_a_mistyped_pattern_is_reported_and_an_absent_part_is_not():
    class Block(nn.Module):
        def __init__(self, wide):
            super().__init__()
            self.inputs, self.gate = nn.Linear(8, 12), None
            if wide:
                self.extra = nn.Linear(8, 12)

    muonshard.register_module(Block, {"imputs": {"split": 3}, "gate": "router", "extra": "table"})
    muonshard.param_groups(holder(other=nn.Linear(8, 8)))
    with pytest.warns(muonshard.UnsureWarning) as caught:
        muonshard.param_groups(holder(first=Block(wide=False), second=Block(wide=True)))
    assert [str(warning.message) for warning in caught] == [
        "register_module's pattern 'imputs' matches no parameter of Block, which has 'inputs'"
    ]


def test_options_for_the_adamw_groups():
    model = nn.Sequential(nn.Linear(8, 9), nn.Linear(9, 9), nn.Linear(9, 3))
    adamw = {"lr": 0.5, "betas": (0.8, 0.9), "eps": 1e-10, "weight_decay": 0.25}
    groups = muonshard.param_groups(model, {"1.weight": "adamw"}, adamw=adamw)
    muon, biases, others = muonshard.Muon(groups, lr=0.01).param_groups
    assert (muon["lr"], muon["eps"], muon["weight_decay"]) == (0.01, 1e-7, 0.1)
    assert others["param_names"] == ["1.weight", "2.weight"]
    assert {key: others[key] for key in adamw} == adamw
    assert {key: biases[key] for key in adamw} == adamw | {"weight_decay": 0}
    with pytest.raises(ValueError, match=r"adamw has \['split'\]"):
        muonshard.param_groups(model, adamw={"split": 2})


def test_the_manuals_examples_print_its_tables(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in blocks("docs/models.md", "python"):
        exec(example, names)
    printed = [line.split() for line in capsys.readouterr().out.splitlines()]
    shown = "".join(blocks("docs/models.md", "text")).replace("...\n", "")
    assert shown and [line for line in shown.splitlines() if line.split() not in printed] == []
