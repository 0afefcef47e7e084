"""Keeps the largest logit of each attention head from one step to the next, for QKClip.

A layer's maxima lie in a tensor on the layer's module. Recording them never waits for the device,
and can be compiled. Attention kernels mostly do not return them, so `measure` forms the logits
again, a few queries at a time, and `watch_transformers` does that for transformers' models.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.attention.flex_attention import BlockMask, create_mask

from ._binding.library import ArgumentError

# Not a buffer, which DDP would broadcast, a cast would round and a state dict would hold.
ATTRIBUTE = "_qk_clip_logits"
# What stands for a logit that is not finite. Minus infinity stands for none at all.
LOWEST = torch.finfo(torch.float32).min
# An additive mask below this hides a key. Models use anything from -1e4 to minus infinity.
_HIDDEN = -1e3
# How many logits exist at a time: a cache's worth on the CPU, and enough to fill a GPU.
_CPU_LOGITS, _GPU_LOGITS = 1 << 20, 1 << 27
_LEAST_QUERIES = 64


@dataclass
class Maxima:
    largest: torch.Tensor  # fp32, one for each head of all ranks
    own: tuple[int, int]  # this rank's first head and their number, under tensor parallelism
    recompute: bool  # for a layer of transformers


def _keep(module: nn.Module, found: torch.Tensor, first_head: int | None) -> None:
    maxima: Maxima = getattr(module, ATTRIBUTE)
    count, heads = found.size(0), maxima.largest.size(0)
    if first_head is None and count in (heads, maxima.own[1]):
        first_head = 0 if count == heads else maxima.own[0]
    if first_head is None or not 0 <= first_head <= heads - count:
        raise ArgumentError(
            f"a {type(module).__name__} has {heads} heads, but records logits of {count}. If those "
            "are this rank's share, say with first_head= where they start"
        )
    if maxima.largest.device != found.device:
        with torch.inference_mode(False):
            maxima.largest = maxima.largest.to(found.device)
    # One overflow must not hide what the other micro-batches saw.
    finite = found.float().nan_to_num(LOWEST, LOWEST, LOWEST)
    maxima.largest[first_head : first_head + count].clamp_min_(finite)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def record(module: nn.Module, logits: torch.Tensor, *, first_head: int | None = None) -> None:
    """Records the largest logits that an attention kernel has returned.

    Call it in the forward pass. It does nothing without a `QKClip`, or in `eval()` mode without
    gradients.

    Args:
        module: The attention layer.
        logits: `[heads]` or `[batch, heads, ...]`, with the softmax's scale applied, such as
            flex_attention's `max_scores`. Under tensor parallelism, pass this rank's heads.
        first_head: The index of the first of those heads, if they are shared out in another way.
    """
    if not hasattr(module, ATTRIBUTE) or not (module.training or torch.is_grad_enabled()):
        return
    logits = _local(logits)
    if logits.dim() == 0:
        raise ArgumentError(
            "the logits are one number; they must be [heads] or [batch, heads, ...]"
        )
    if logits.dim() > 1 and logits.numel():
        logits = logits.amax([0, *range(2, logits.dim())])
    if logits.numel():
        _keep(module, logits, first_head)


def _hide(scores: torch.Tensor, seen: torch.Tensor) -> None:
    """An addition is several times as fast as masked_fill_ with a mask that is broadcast."""
    scores.add_(torch.where(seen, 0, -math.inf).to(scores.dtype))


# As one operator, its loop is not unrolled by torch.compile, and selective activation
# checkpointing does not keep its products.
@torch.library.custom_op("muonshard::largest_logits", mutates_args=())
def _largest_logits(
    query: torch.Tensor,
    key: torch.Tensor,
    mask: torch.Tensor | None,
    first_key: torch.Tensor | None,
    causal: bool,
    scale: float,
) -> torch.Tensor:
    (batch, heads, length, width), (_, groups, keys, _) = query.shape, key.shape
    room = (_CPU_LOGITS if query.is_cpu else _GPU_LOGITS) // (heads * keys)
    tall = min(max(room // batch, _LEAST_QUERIES), length)
    deep = max(room // tall, 1)
    key = key.to(query.dtype).expand(batch, -1, -1, -1).contiguous()
    places = torch.arange(max(length, keys), device=query.device)
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())].expand(batch, -1, length, -1)
    found = []
    for samples in (slice(first, first + deep) for first in range(0, batch, deep)):
        for start in range(0, length, tall):
            rows = slice(start, min(start + tall, length))
            end = min(rows.stop, keys) if causal else keys
            some = query[samples, :, rows] * scale
            grouped = some.reshape(len(some), groups, -1, width)
            scores = (grouped @ key[samples, :, :end].mT).view(*some.shape[:3], end)
            if causal:
                _hide(scores[..., start:], places[start:end] <= places[rows, None])
            if mask is not None:
                part = mask[samples, :, rows, :end]
                _hide(scores, part if part.dtype == torch.bool else part > _HIDDEN)
            if first_key is not None:
                _hide(
                    scores, places[:end] >= first_key.expand(batch, -1)[samples, None, rows, None]
                )
            found.append(scores.flatten(2).amax(2))
    return torch.cat(found).amax(0).float()


@_largest_logits.register_fake
def _(query: torch.Tensor, *_: Any) -> torch.Tensor:
    return query.new_empty(query.size(1), dtype=torch.float32)


def measure(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    first_key: torch.Tensor | None = None,
    first_head: int | None = None,
) -> None:
    """Computes the largest logits from queries and keys, and records them.

    Call it in the forward pass, if the kernel returns no maxima. It does nothing without a
    `QKClip`, or without gradients.

    Args:
        module, first_head: As for `record`.
        query, key: `[batch, heads, tokens, width]`.
        attn_mask, is_causal, scale: As for `scaled_dot_product_attention`.
        first_key: For windows and packed documents: the first key that each query sees, as
            `[batch, tokens]`.
    """
    if not hasattr(module, ATTRIBUTE) or not torch.is_grad_enabled():
        return
    for tensor in (query, key):
        if isinstance(tensor, DTensor) and any(p.is_shard(2) for p in tensor.placements):
            raise ArgumentError("queries or keys are sharded by token; use QKClip.record")
    query, key = _local(query), _local(key)
    if query.dim() != 4 or key.dim() != 4 or query.size(1) % key.size(1):
        raise ArgumentError(
            f"the queries are {list(query.shape)} and the keys {list(key.shape)}; both must be "
            "[batch, heads, tokens, width]"
        )
    if query.numel() and key.numel():
        scale = query.size(-1) ** -0.5 if scale is None else scale
        mask = None if attn_mask is None else _local(attn_mask)
        _keep(module, _largest_logits(query, key, mask, first_key, is_causal, scale), first_head)


# ---- transformers ----


def _first_keys(query: torch.Tensor, options: dict[str, Any]) -> torch.Tensor | None:
    """FlashAttention gets windows and packed documents as arguments, and not in its mask."""
    places = torch.arange(query.size(2), device=query.device)[None]
    first, positions = None, options.get("position_ids")
    if (starts := options.get("cu_seq_lens_q")) is not None and query.size(0) == 1:
        first = starts[torch.bucketize(places, starts, right=True) - 1]
    elif positions is not None and positions.shape == places.shape and query.size(0) == 1:
        first = torch.where(positions == 0, places, 0).cummax(-1).values
    if window := options.get("sliding_window"):
        first = (places - window + 1).clamp_min(0 if first is None else first)
    return first


def _measured(
    attend: Callable[..., Any],
    implementation: str | None,
    /,
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    *rest: Any,
    **options: Any,
) -> Any:
    maxima = getattr(module, ATTRIBUTE, None)
    if maxima is not None and maxima.recompute and torch.is_grad_enabled():
        mask = rest[1] if len(rest) > 1 else options.get("attention_mask")
        causal, first_key = options.get("is_causal"), None
        causal = getattr(module, "is_causal", True) if causal is None else causal
        if isinstance(mask, BlockMask):
            sizes = query.size(0), 1, query.size(2), key.size(2)
            mask, causal = create_mask(mask.mask_mod, *sizes, query.device), False
        elif (mask is not None and mask.dim() != 2) or implementation in (None, "eager"):
            causal = False  # the mask says it all
        elif implementation == "sdpa":
            causal = causal and mask is None and query.size(2) > 1
        else:
            causal = causal and query.size(2) == key.size(2)
            first_key = _first_keys(query, options) if causal else None
            mask = None if mask is None else mask[:, None, None].bool()
        scale = options.get("scaling")
        measure(module, query, key, mask, is_causal=bool(causal), scale=scale, first_key=first_key)
    return attend(module, query, key, *rest, **options)


@cache
def _wrap(interface: Any) -> None:
    choose = interface.get_interface

    def get_interface(self: Any, attn_implementation: str | None, default: Any) -> Any:
        return partial(_measured, choose(self, attn_implementation, default), attn_implementation)

    interface.get_interface = get_interface


def watch_transformers() -> None:
    """Wraps the function by which transformers' layers choose their attention kernel.

    A kernel registered under a new name would not do: models and masks depend on the name.
    """
    interface = getattr(sys.modules.get("transformers.modeling_utils"), "AttentionInterface", None)
    if hasattr(interface, "get_interface"):
        _wrap(interface)
