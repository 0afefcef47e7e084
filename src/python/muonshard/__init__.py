"""The Muon optimizer for Mixture-of-Experts training, sharded over ranks.

optimizer = muonshard.Muon(muonshard.param_groups(model), lr=3e-3)
"""

from ._binding.library import ArgumentError, Error, version
from ._checkpoints.save import latest_checkpoint
from ._launch import Ranks, init
from ._layout import Local, Replicated, Sharded
from ._optimizer import Muon
from ._orthogonalize import orthogonalize
from ._preemption import Preemption
from ._qk_clip import QKClip
from ._rebalance import Balance
from .models import (
    ParamGroups,
    QKLayer,
    QKRows,
    UnsureWarning,
    megatron_layouts,
    param_groups,
    register_module,
)

__version__ = version()
__all__ = [
    "ArgumentError",
    "Balance",
    "Error",
    "Local",
    "Muon",
    "ParamGroups",
    "Preemption",
    "QKClip",
    "QKLayer",
    "QKRows",
    "Ranks",
    "Replicated",
    "Sharded",
    "UnsureWarning",
    "init",
    "latest_checkpoint",
    "megatron_layouts",
    "orthogonalize",
    "param_groups",
    "register_module",
]
