"""The methods alone."""

import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from ._binding import abi
from ._binding.device import config_for, dtype_of, is_expanded, memory_of, stream_of
from ._binding.library import ArgumentError, call, create
from ._binding.memory import check_readable, check_wrapper, is_aligned, unwrap
from ._layout import is_distributed
from ._options import method_of


def _destroy(handle: int | None, config: abi.Config, pid: int) -> None:
    if os.getpid() == pid:
        call("orthogonalizer_destroy", handle)


class _Orthogonalizer:
    def __init__(self, device: torch.device) -> None:
        config = config_for(device, None)
        self.handle = create("orthogonalizer_create", config)
        weakref.finalize(self, _destroy, self.handle, config, os.getpid())


_latest = threading.local()


def _orthogonalizer(device: torch.device) -> _Orthogonalizer:
    """This thread's, which keeps its scratch memory from one call to the next."""
    key = (device, stream_of(device), torch.get_num_threads(), os.getpid())
    if getattr(_latest, "key", None) != key:
        _latest.value, _latest.key = _Orthogonalizer(device), key
    value: _Orthogonalizer = _latest.value
    return value


@torch._disable_dynamo
def orthogonalize(
    x: torch.Tensor,
    method: str = "auto",
    ns_coefficients: Sequence[Any] | None = None,
    *,
    ns_steps: int | None = None,
    tolerance: float | None = None,
    floor: float | None = None,
    spectral: str = "sign",
    spectral_argument: float | None = None,
) -> torch.Tensor:
    """Returns the approximate polar factor of each matrix: about U V^T, where x = U S V^T.

    It needs no optimizer and no other ranks. The result has the type of `x`, and no gradient.

    Args:
        x: A plain, dense tensor of `[..., rows, cols]`, in fp32, bf16 or fp16.
        method, ns_coefficients, ns_steps, tolerance, floor, spectral, spectral_argument: As for
            `Muon`.

    >>> update = muonshard.orthogonalize(torch.randn(8, 96, 256))
    >>> bool((torch.linalg.svdvals(update) - 1).abs().max() < 0.1)
    True
    """
    if is_distributed(x) or x.layout != torch.strided or x.dim() < 2:
        raise ArgumentError(f"x must be a plain, dense [..., rows, cols]; it is {list(x.shape)}")
    check_wrapper("x", x)
    stored = unwrap(x)
    check_readable("x", stored)
    args = abi.OrthogonalizeArgs(type=dtype_of("x", x.dtype))
    options = {
        "method": method,
        "ns_coefficients": ns_coefficients,
        "ns_steps": ns_steps,
        "tolerance": tolerance,
        "floor": floor,
        "spectral": spectral,
        "spectral_argument": spectral_argument,
    }
    args.method = method_of(options)
    result = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    if x.numel() == 0:
        return result
    stack = stored.detach().resolve_neg().reshape(-1, *x.shape[-2:])
    # The library takes strides that are all zero for those of a dense tensor.
    if is_expanded(stack[0]) or not any(stack.stride()):
        stack = stack.contiguous()
    if not is_aligned(stack):
        stack = stack.clone()
    args.count, args.rows, args.cols = stack.shape
    args.input, args.output = memory_of(stack), memory_of(result.view(stack.shape))
    args.stream = stream_of(x.device)
    call("orthogonalize_sized", _orthogonalizer(x.device).handle, args, abi.SIZES)
    return result
