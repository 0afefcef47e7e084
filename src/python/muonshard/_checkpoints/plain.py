"""Values that are saved as they are, such as rates and `extra`, in torch.save's format."""

import io
import pickle
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_any, tree_map_only

from .._binding.library import ArgumentError
from .._layout import is_distributed


def _is_numpy_scalar(value: Any) -> bool:
    return type(value).__module__ == "numpy" and getattr(value, "shape", None) == ()


def without_numpy(value: Any) -> Any:
    """Schedulers leave NumPy's numbers in rates, and torch.load(weights_only=True) reads none."""
    if not tree_any(_is_numpy_scalar, value):
        return value
    return tree_map_only(_is_numpy_scalar, lambda number: number.item(), value)


def decode(blob: bytes) -> Any:
    return torch.load(io.BytesIO(blob), map_location="cpu", weights_only=True)


def _if_readable(value: Any) -> bytes | None:
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        decode(buffer.getvalue())
    except (pickle.PickleError, AttributeError, TypeError):  # pickle raises all three
        return None
    return buffer.getvalue()


def _culprit(where: str, value: Any, around: tuple[int, ...] = ()) -> tuple[str, Any]:
    """The innermost part of an unreadable value that is so too. `around` guards against cycles."""
    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, dict):
        items = value.items()
    elif isinstance(value, list | tuple):
        items = enumerate(value)
    around += (id(value),)
    for key, item in items:
        if _if_readable(key) is None:
            return f"a key of {where}", key
        if id(item) not in around and _if_readable(item) is None:
            return _culprit(f"{where}[{key!r}]" if where else key, item, around)
    return where, value


def encode(contents: dict[str, Any]) -> bytes:
    """Refuses what decode() could not read."""
    if (blob := _if_readable(contents)) is not None:
        return blob
    where, value = _culprit("", contents)
    kind = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
    raise ArgumentError(
        f"cannot save {where}: torch.load(weights_only=True) reads no {kind}. Convert it to "
        "tensors, numbers, strings, lists and dicts, as array.tolist() and vars(namespace) do"
    )


def equal(a: Any, b: Any) -> bool:
    """A list may equal a tuple. A DTensor is one rank's part, and so equals nothing else."""
    if a is b:
        return True
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        if any(is_distributed(t) for t in (a, b)):
            return False
        return a.dtype == b.dtype and torch.equal(a.to_dense().cpu(), b.to_dense().cpu())
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(equal(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(equal, a, b))
    return (a == b) is True or (isinstance(a, float) and repr(a) == repr(b))
