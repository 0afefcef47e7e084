"""What the tests of QKClip share: models with large logits, and those logits found another way."""

import copy

import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode

import muonshard
from support import noise, whole

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "use_cache": False,
}
LATENT = {"num_key_value_heads": 4, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 8}
LATENT |= {"kv_lora_rank": 12, "q_lora_rank": 20}


def model_of(family, attention="sdpa", **sizes):
    """Its weights and biases are so large that its logits are in the tens."""
    sizes = SIZES | (LATENT if family == "deepseek_v3" else {}) | sizes
    config = transformers.AutoConfig.for_model(family, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    for seed, (name, param) in enumerate(model.named_parameters()):
        if "norm" not in name and "ln_" not in name:
            param.detach().copy_(0.6 * noise(seed, *param.shape))
    return model.eval()  # as from_pretrained leaves it


def tokens(seed=0, length=12):
    return (1 + noise(seed, 2, length).abs() * 997 % 49).long()


def backward(model, batch, **inputs):
    model(batch, **inputs).logits.square().mean().backward()


def muon(model, **options):
    """With a rate of 0, the clip is all that changes the weights."""
    return muonshard.Muon(muonshard.param_groups(model), **{"lr": 0} | options)


class Softmaxes(TorchFunctionMode):
    """Notes each head's largest input to a softmax."""

    def __init__(self):
        super().__init__()
        self.largest = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function.__name__ == "softmax" and arguments[0].dim() == 4:
            self.largest.append(arguments[0].amax((0, 2, 3)))
        return function(*arguments, **options or {})


def in_float64(model):
    twin = copy.deepcopy(model).double()
    twin.config._attn_implementation, twin.config._experts_implementation = "eager", "eager"
    return twin


@torch.no_grad()
def logits_of(model, names, batch, before=None, **inputs):
    """[layers, heads] in float64. Each layer is given what it would get in the model `before`."""
    calls, source, twin = [], in_float64(before or model), in_float64(model)
    for name in names:
        source.get_submodule(name).register_forward_pre_hook(
            lambda _, *given: calls.append(given), with_kwargs=True
        )
    source(batch, **inputs)
    with Softmaxes() as seen:
        for name, (arguments, options) in zip(names, calls, strict=True):
            twin.get_submodule(name)(*arguments, **options)
    return torch.stack(seen.largest)


def stacked(clip):
    return torch.stack(list(clip.max_logits.values()))


def weights(model):
    return [whole(param).clone() for param in model.parameters()]


class Attention(nn.Module):
    """A user's own, with 4 heads of 4 and 2 key heads. It records the logits that it is given."""

    def __init__(self, seed=0):
        super().__init__()
        self.head_dim = 4
        self.wq, self.wk = nn.Linear(8, 16), nn.Linear(8, 8)
        for index, param in enumerate(self.parameters()):
            param.detach().copy_(noise(4 * seed + index, *param.shape))

    def forward(self, logits):
        muonshard.QKClip.record(self, torch.as_tensor(logits))
        return sum(param.sin().sum() for param in self.parameters())


def scaled(attention, *gammas):
    """Its weights after a clip, with these gammas for its two key heads."""
    factors = torch.tensor(gammas, dtype=torch.float64).sqrt()[:, None]
    return [(w.double().view(2, -1) * factors).view_as(w) for w in weights(attention)]
