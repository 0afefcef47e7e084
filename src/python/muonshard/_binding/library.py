"""Loads libmuonshard, and turns its statuses into exceptions. Calls release the GIL."""

import ctypes
import itertools
import os
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_double, c_int, c_int32, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

# The library binds the NCCL that is already in the process, which must be PyTorch's.
import torch

from . import abi, signals


class Error(RuntimeError):
    """An error of muonshard. One that a rank meets in a collective call is raised on all ranks.

    Attributes:
        status: Its kind: `"argument"`, `"mismatch"`, `"state"`, `"memory"`, `"device"`,
            `"transport"`, `"timeout"` or `"file"`.
    """

    def __init__(self, message: str, status: str = "state") -> None:
        super().__init__(message)
        self.status = status


class ArgumentError(Error, ValueError):
    """An `Error` and a `ValueError`: a value is wrong or past a limit. The message names it."""

    def __init__(self, message: str, status: str = "argument") -> None:
        super().__init__(message, status)


class Interruption(Exception):
    """Carries what a signal's handler raised in a callback, which the call then raises as it is."""


def error_of(message: str, status: str) -> Error:
    return ArgumentError(message) if status == "argument" else Error(message, status)


def _load() -> ctypes.CDLL:
    package = Path(__file__).resolve().parents[1]
    prefix = package if (package / "lib").is_dir() else package.parents[2] / "build"
    path = prefix / "lib" / "libmuonshard.so.0"
    if not path.exists():
        raise ImportError(f"{path} is missing; run `pip install .`, or build the checkout")
    try:
        return ctypes.CDLL(os.fspath(path))
    except OSError as error:
        raise ImportError(
            f"cannot load {path}: {error}. A build from source needs the libraries that it was "
            "built with on every node: load their modules, or install the wheel that launch/wheel "
            "makes, which carries them"
        ) from error


STATUS = object()
_HANDLE = c_void_p
_OUT = POINTER(c_void_p)
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "last_error": (c_char_p,),
    "version": (c_char_p,),
    "phase_name": (c_char_p, c_int),
    "transport_name": (c_char_p, _HANDLE),
    "world_create": (STATUS, POINTER(abi.WorldOptions), _OUT),
    "world_create_linked": (STATUS, POINTER(abi.Link), POINTER(abi.WorldOptions), _OUT),
    "world_describe": (abi.WorldInfo, _HANDLE),
    "world_allgather": (STATUS, _HANDLE, c_char_p, c_int64, c_void_p),
    "world_watch": (STATUS, _HANDLE, abi.Watcher, c_void_p),
    "world_release": (STATUS, _HANDLE),
    "world_destroy": (STATUS, _HANDLE),
    "world_destroy_at_exit": (STATUS, _HANDLE),
    "optimizer_create_sized": (
        STATUS,
        _HANDLE,
        POINTER(abi.Config),
        POINTER(abi.Piece),
        c_int64,
        POINTER(abi.Sizes),
        _OUT,
    ),
    "momentum_move": (STATUS, _HANDLE, c_int64, POINTER(abi.Tensor)),
    "second_moment_move": (STATUS, _HANDLE, c_int64, c_void_p),
    "delayed_rate_get": (STATUS, _HANDLE, c_char_p, POINTER(c_double)),
    "delayed_rates_set": (STATUS, _HANDLE, POINTER(c_char_p), POINTER(c_double), c_int64),
    "metrics_gather": (
        STATUS,
        _HANDLE,
        c_int64,
        c_void_p,
        POINTER(POINTER(abi.Metrics)),
        POINTER(c_int64),
    ),
    "optimizer_replan": (
        STATUS,
        _HANDLE,
        POINTER(abi.Config),
        POINTER(abi.Piece),
        c_int64,
        c_void_p,
    ),
    "optimizer_rebalance": (STATUS, _HANDLE, POINTER(abi.RankSpeed), POINTER(c_int64), c_void_p),
    "field_name": (c_char_p, c_int),
    "field_describe": (STATUS, _HANDLE, c_char_p, c_int, c_int32, POINTER(abi.FieldInfo)),
    "optimizer_destroy": (STATUS, _HANDLE),
    "piece_move": (STATUS, _HANDLE, c_int64, POINTER(abi.Tensor)),
    "step_begin": (STATUS, _HANDLE, POINTER(abi.StepArgs), POINTER(abi.Verdict)),
    "step_end": (STATUS, _HANDLE),
    "gradient_ready": (STATUS, _HANDLE, c_int64, POINTER(abi.Tensor), c_void_p),
    "weights_round": (STATUS, _HANDLE, POINTER(abi.Rounding), c_int64, c_void_p),
    "state_read": (STATUS, _HANDLE, POINTER(abi.StateBox), c_int64, c_void_p),
    "state_write": (STATUS, _HANDLE, POINTER(abi.StateBox), c_int64, c_void_p),
    "progress_get": (abi.Progress, _HANDLE),
    "progress_set": (STATUS, _HANDLE, POINTER(abi.Progress)),
    "block_describe": (STATUS, _HANDLE, c_char_p, c_int32, POINTER(abi.BlockInfo)),
    "stats_get": (abi.Stats, _HANDLE),
    "stats_gather": (STATUS, _HANDLE, POINTER(abi.Stats)),
    "orthogonalizer_create": (STATUS, POINTER(abi.Config), _OUT),
    "orthogonalize_sized": (STATUS, _HANDLE, POINTER(abi.OrthogonalizeArgs), POINTER(abi.Sizes)),
    "orthogonalizer_destroy": (None, _HANDLE),
}

# An exception cannot cross C, so a callback leaves it here for the call that it made fail.
callback_failures: list[BaseException] = []


def _check(status: int, *_: object) -> None:
    if not status:
        return
    error = error_of(call("last_error").decode(errors="replace"), abi.STATUS[status])
    if not callback_failures:
        raise error
    cause = callback_failures[0]
    callback_failures.clear()
    if isinstance(cause, Interruption):
        raise cause.args[0]
    if not isinstance(cause, Exception):
        raise cause
    raise error_of(f"{error}: {cause}", error.status) from cause


_library = _load()


@cache
def _function(name: str) -> Any:
    function = getattr(_library, f"muon_{name}")
    result, *function.argtypes = SIGNATURES[name]
    if result is STATUS:
        function.errcheck = _check
    else:
        function.restype = result
    return function


def call(name: str, *arguments: Any) -> Any:
    """Calls `muon_<name>`, and raises if it returns a status other than MUON_OK."""
    # A handler that raised at the start of a callback would make it return garbage to C.
    with signals.deferred():
        if not torch.cuda.is_initialized():
            return _function(name)(*arguments)
        # The library makes its GPU current and leaves it so.
        with torch.cuda.device(torch.cuda.current_device()):
            return _function(name)(*arguments)


def create(name: str, *arguments: Any) -> int | None:
    """Calls a function whose last argument receives a handle."""
    handle = c_void_p()
    call(name, *arguments, handle)
    return handle.value


def version() -> str:
    return str(call("version").decode())


@cache
def field_names() -> list[str]:
    """The kinds of state that the library knows, in the order of muon_field."""
    names = (call("field_name", field) for field in itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def choice(option: str, value: object, names: Sequence[str]) -> int:
    """The index of `value` in `names`."""
    if value not in names:
        raise ArgumentError(f"{option} is {value!r}; it must be one of {', '.join(names)}")
    return names.index(value)


def array(kind: Any, items: Sequence[Any]) -> Any:
    return (kind * len(items))(*items)
