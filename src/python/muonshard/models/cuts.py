"""The ways in which a projection's outputs are cut into logical matrices.

Each function gives a projection's group options, and families.py says where each applies. They read
sizes from the modules, and raise `Unsure` if those are missing.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from .._options import Group
from .site import Site

_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "nhead", "heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_local_heads", "kv_heads")
_WIDTH = (
    *("head_dim", "head_size", "attention_head_size", "dim_head", "d_head"),
    *("key_value_proj_dim", "kv_channels", "d_k"),
)
_CODEGEN_PARTS = 4


class Unsure(Exception):
    """The reason why a rule cannot tell."""


@dataclass(frozen=True)
class Projection:
    """A weight with the sides of one whole matrix. `heads` asks for a matrix for each head."""

    site: Site
    outputs: int
    inputs: int
    heads: bool

    def size(self, *names: str) -> int:
        if found := self.site.number(*names):
            return found
        raise Unsure(f"it has parts, but its module has no {names[0]}")

    def times(self, size: int) -> int:
        """How often the outputs hold this many."""
        if size < 1 or self.outputs % size:
            raise Unsure(f"its {self.outputs} outputs are no multiple of {size}")
        return self.outputs // size

    def equal(self, count: int) -> Group:
        self.times(count)
        return {"split": count} if count > 1 else {}

    def blocks(self, *sizes: int) -> Group:
        if sum(sizes) != self.outputs:
            raise Unsure(f"its {self.outputs} outputs are not parts of {sizes}")
        return {"split": tuple(size for size in sizes if size)}

    def runs(self, *sizes: int) -> Group:
        """One matrix for each of the sizes, which repeat along the outputs."""
        self.times(sum(sizes))
        return {"split": sizes, "interleaved": True}

    def by_head(self, *sizes: int) -> Group:
        """One matrix for each of the sizes in each repeat."""
        if len(set(sizes)) == 1:
            return self.equal(self.times(sizes[0]))
        return self.blocks(*sizes * self.times(sum(sizes)))


Cut = Callable[[Projection], Group]


def equal(count: int | str) -> Cut:
    """So many equal blocks, or as many as the module's attribute of this name says."""
    return lambda p: p.equal(count if isinstance(count, int) else p.size(count))


def hidden_sized(p: Projection) -> Group:
    """Blocks as wide as the inputs, as in a modulation's shifts, scales and gates."""
    return p.equal(p.times(p.inputs))


def grouped_linear(p: Projection) -> Group:
    return p.equal(cast(int, p.site.owner.n_groups))


def unknown_parts(p: Projection) -> Group:
    raise Unsure("it has parts whose sizes are not known")


# ---- Feed-forward blocks ----


def gate_up(p: Projection) -> Group:
    alternating = not getattr(p.site.parent, "is_concatenated", True)
    return p.equal(2) | {"interleaved": alternating}


def dbrx_experts(p: Projection) -> Group:
    return p.equal(p.size("moe_num_experts")) | {"role": "experts"}


def glu_run(site: Site, config: object) -> int | None:
    """The length of the runs in which Megatron's gates and ups alternate, if they do."""
    kind = {"experts": "mlp", "shared_experts": "shared_expert"}.get(site.names[-3:][0])
    return getattr(config, f"moe_{kind}_glu_interleave_size", None)


def megatron_fc1(p: Projection) -> Group:
    config = p.site.parent.config
    if not config.gated_linear_unit:
        return {}
    run = glu_run(p.site, config)
    return p.runs(run, run) if run else p.equal(2)


# ---- Attention ----


def _head_width(p: Projection) -> int:
    return p.site.number(*_WIDTH) or p.size("hidden_size", "embed_dim", "dim") // p.size(*_HEADS)


def letter(site: Site) -> str:
    """Of a projection that has one kind of heads: "q", "k" or "v"."""
    return re.sub(r"^(w_?|to_|linear_)", "", site.name.lower())[0]


def width_of_heads(p: Projection) -> int:
    """For a projection that has the queries alone."""
    return p.site.number(*_WIDTH) or p.times(p.size(*_HEADS))


def heads(p: Projection) -> Group:
    """Queries, keys or values alone."""
    if not p.heads:
        return {}
    if p.site.number("kv_lora_rank") and letter(p.site) == "q":
        return latent_query(p)
    if letter(p.site) == "v" and (width := p.site.number("v_head_dim")):
        return p.by_head(width)
    width = p.site.number(*_WIDTH)
    return p.by_head(width) if width else p.equal(p.size(*_HEADS))


def has_gates(p: Projection) -> bool:
    """If the projection is twice as wide as the queries, each head is followed by its gate."""
    count, width = p.site.number(*_HEADS), p.site.number(*_WIDTH)
    return bool(count and width and p.outputs == 2 * count * width)


def gated_query(p: Projection) -> Group:
    if not has_gates(p):
        return heads(p)
    width = p.size(*_WIDTH)
    return p.by_head(width) if p.heads else p.runs(width, width)


def qkv_heads(p: Projection) -> tuple[int, int, int]:
    """The numbers of query heads and of key heads, and their width."""
    count, width = p.size(*_HEADS), p.site.number("head_dim", "head_size")
    if width and not p.outputs % width:
        kv_count = (p.outputs // width - count) // 2
    else:
        kv_count = p.site.number(*_KV_HEADS) or count
        # Beside queries as wide as the inputs, these outputs would hold fewer keys.
        shares = (n for n in range(2, count + 1) if count % n == 0)
        if kv_count == count and any(p.outputs * n == p.inputs * (n + 2) for n in shares):
            raise Unsure("its module does not say how many key heads it has")
    if kv_count < 1 or count % kv_count:
        raise Unsure(
            f"its {p.outputs} outputs are not the queries, keys and values of {count} heads"
        )
    return count, kv_count, p.times(count + 2 * kv_count)


def qkv(p: Projection) -> Group:
    """All queries, then all keys, then all values."""
    if getattr(p.site.parent, "is_cross_attention", False) and p.outputs == 2 * p.inputs:
        return key_value(p)
    try:
        count, kv_count, width = qkv_heads(p)
    except Unsure:
        if p.outputs != 3 * p.inputs or p.heads:
            raise
        return p.equal(3)
    return p.by_head(width) if p.heads else p.blocks(*(n * width for n in (count, *[kv_count] * 2)))


def thirds(p: Projection) -> Group:
    """The same, with as many keys as queries."""
    return p.equal(3 * p.size(*_HEADS) if p.heads else 3)


def key_value(p: Projection) -> Group:
    if not p.heads:
        return p.equal(2)
    width = p.site.number(*_WIDTH)
    return p.by_head(width) if width else p.equal(2 * p.size(*_HEADS))


def _grouped(p: Projection, width: int, *counts: int) -> Group:
    return p.by_head(width) if p.heads else p.runs(*(count * width for count in counts))


def qkv_by_group(p: Projection) -> Group:
    """Each key head's queries, its key and its value lie together."""
    if share := p.site.number("heads_per_kv"):
        return _grouped(p, p.size(*_WIDTH), share, 1, 1)
    count, kv_count, width = qkv_heads(p)
    return _grouped(p, width, count // kv_count, 1, 1)


def qkv_order(p: Projection) -> Cut:
    """`wqkv` is grouped in torchtitan and InternLM2. It is not in gpt-fast, whose name this is."""
    if p.site.number("heads_per_kv"):
        return qkv_by_group
    if p.site.number("n_local_heads"):
        return qkv
    raise Unsure("nothing says whether its queries, keys and values are grouped by key head")


def qkv_in_some_order(p: Projection) -> Group:
    """Either order gives the same heads."""
    return qkv(p) if p.heads else qkv_order(p)(p)


def key_value_by_head(p: Projection) -> Group:
    return _grouped(p, _head_width(p), 1, 1)


def narrow_keys_by_head(p: Projection) -> Group:
    """Each head's query, key and value lie together, and the value has a width of its own."""
    key = p.size("key_dim")
    sizes = key, key, p.times(p.size(*_HEADS)) - 2 * key
    return p.by_head(*sizes) if p.heads else p.runs(*sizes)


def codegen_qkv(p: Projection) -> Group:
    return p.by_head(_head_width(p)) if p.heads else p.runs(*[p.times(3 * _CODEGEN_PARTS)] * 3)


def _square_qkv(p: Projection) -> list[int]:
    count = p.size(*_HEADS) if p.heads else 1
    return [p.inputs // count] * (3 * count)


def qkv_and_mlp(p: Projection) -> Group:
    """A parallel block's queries, keys and values, and then its feed-forward inputs."""
    return p.blocks(*_square_qkv(p), p.outputs - 3 * p.inputs)


def mlp_and_qkv(p: Projection) -> Group:
    return p.blocks(p.outputs - 3 * p.inputs, *_square_qkv(p))


def megatron_qkv(p: Projection) -> Group:
    if layout := getattr(p.site.param, "qkv_layout", None):
        sizes = layout.per_head_split_shapes if p.heads else layout.projection_split_shapes
        return p.by_head(*sizes) if p.heads else p.runs(*sizes)
    config = p.site.parent.config
    share = config.num_attention_heads // config.num_query_groups
    gates = [share] if getattr(config, "attention_output_gate", False) else []
    return _grouped(p, config.kv_channels, share, *gates, 1, 1)


# ---- Latent attention, which is cut only by `heads` ----


def latent_widths(p: Projection) -> tuple[int, int]:
    """Of a query head's part without rotation, and of its rotary part."""
    if rotary := p.site.number("qk_pos_emb_head_dim"):  # Megatron's qk_head_dim leaves that out
        return p.size("qk_head_dim"), rotary
    return p.size("qk_nope_head_dim"), p.site.number("qk_rope_head_dim") or 0


def latent_query(p: Projection) -> Group:
    if not p.heads:
        return {}
    if not p.site.number("kv_lora_rank"):
        return p.by_head(p.size(*_WIDTH))
    return p.by_head(*filter(None, latent_widths(p)))


def indexer_query(p: Projection) -> Group:
    return p.by_head(p.size("index_head_dim", "head_dim")) if p.heads else {}


def latent_gated_query(p: Projection) -> Group:
    if p.heads:
        return p.by_head(*latent_widths(p), p.size("v_head_dim"))
    return p.runs(sum(latent_widths(p)), p.size("v_head_dim"))


def latent_down(p: Projection) -> Group:
    """The latent, and then the rotary key that all heads share."""
    latent = p.size("kv_lora_rank") if p.heads else p.outputs
    return p.blocks(latent, p.outputs - latent) if latent < p.outputs else {}


def latent_key_value(p: Projection) -> Group:
    return p.by_head(latent_widths(p)[0], p.size("v_head_dim")) if p.heads else {}


# ---- Linear attention and state spaces ----


def delta_net(p: Projection) -> Group:
    share = p.size("num_v_heads") // p.size("num_k_heads")
    key, value = p.size("head_k_dim"), share * p.size("head_v_dim")
    if p.site.name == "in_proj_qkvz":
        return p.runs(key, key, value, value)
    if p.site.name == "in_proj_ba":
        return p.runs(share, share)
    return p.blocks(p.size("key_dim"), p.size("key_dim"), p.size("value_dim"))


def mamba_inputs(p: Projection) -> Group:
    """Mamba's x and gate, or Mamba-2's gate, x, B, C and time steps."""
    inner = p.size("intermediate_size")
    if p.outputs == 2 * inner:
        return p.equal(2)
    state = p.size("n_groups") * p.size("ssm_state_size")
    return p.blocks(inner, inner, state, state, p.size("num_heads"))


def mamba_selection(p: Projection) -> Group:
    """The time step's low-rank input, B and C."""
    state = p.size("ssm_state_size")
    return p.blocks(p.size("time_step_rank"), state, state)


def recurrent_gates(p: Projection) -> Group:
    return p.equal(p.times(p.size("hidden_size")))
