"""What muonshard knows of models: which parameters are matrices, and how each is cut."""

from .attention import QKLayer, QKRows
from .families import register_module
from .groups import ParamGroups, UnsureWarning, param_groups
from .megatron import megatron_layouts

__all__ = [
    "ParamGroups",
    "QKLayer",
    "QKRows",
    "UnsureWarning",
    "megatron_layouts",
    "param_groups",
    "register_module",
]
