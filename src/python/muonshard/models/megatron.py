"""Reads how Megatron-Core has spread a model over ranks. Its parameters are plain local shards."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._binding.library import ArgumentError
from .._layout import Layout, Local, Replicated, Sharded
from .cuts import glu_run
from .families import MEGATRON_MIXERS, is_a
from .site import Site


def _nearest(site: Site, *names: str) -> Any:
    found = (getattr(module, name, None) for module in site.modules[::-1] for name in names)
    return next((value for value in found if value is not None), None)


def _tensor_group(site: Site) -> dist.ProcessGroup | None:
    """The ranks that the parameter is cut over, if it is cut."""
    if not getattr(site.param, "tensor_model_parallel", False):
        return None
    group = _nearest(site, "tp_group", "_tp_group")
    return group if group is not None and group.size() > 1 else None


def whole_shape(site: Site) -> list[int]:
    shape, param = list(site.param.shape), site.param
    if group := _tensor_group(site):
        shape[param.partition_dim] *= group.size()  # type: ignore[attr-defined]
    return shape


def _has_unequal_parts(site: Site) -> bool:
    """Whether each rank has its chunk of each of several parts, such as Mamba's z, x, B and C."""
    return any(
        is_a(type(module), MEGATRON_MIXERS) and name.startswith(("in_proj", "conv1d"))
        for module, name in zip(site.modules, site.names, strict=True)
    )


def _scope(name: str, site: Site) -> str | None:
    """Each pipeline stage numbers its layers from 0, and each rank its experts."""
    groups = _nearest(site, "pg_collection")
    if groups is None:
        raise ArgumentError(f"{name} lies in no module of Megatron-Core that has process groups")
    kinds = ("pp",) if getattr(site.param, "allreduce", True) else ("pp", "ep")
    spread = {kind: getattr(groups, kind, None) for kind in kinds}
    words = [f"{k}{g.rank()}" for k, g in spread.items() if g and g.size() > 1]
    if _has_unequal_parts(site):
        # The order of its rows depends on the degree, so a load under another must not find it.
        words.append(f"of{groups.tp.size()}")
    return ".".join(words) or None


def _layout(name: str, site: Site) -> Layout:
    scope, group = _scope(name, site), _tensor_group(site)
    if group is None:
        return Replicated() if scope is None else Local(scope)
    param: Any = site.param
    stride = getattr(param, "partition_stride", 1)
    if site.names[-2:][0] == "linear_fc1":
        # Each rank has its gates and then its ups, even where partition_stride does not say so.
        config = _nearest(site, "config")
        stride = 2 if config.gated_linear_unit and not glu_run(site, config) else 1
    return Sharded(group, param.partition_dim, stride=stride, scope=scope)


def megatron_layouts(model: nn.Module) -> dict[str | torch.Tensor, Layout]:
    """Returns `Muon`'s `layouts` for a Megatron-Core model.

    It reads each parameter's place in tensor, expert and pipeline parallelism from Megatron's own
    attributes. See docs/frameworks/megatron.md.

    Args:
        model: The model. For several virtual stages, pass `nn.ModuleList(chunks)` here and to
            `param_groups`.
    """
    return {
        param: _layout(name, Site.of(model, name, param))
        for name, param in model.named_parameters()
    }
