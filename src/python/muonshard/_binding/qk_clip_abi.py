"""The types and the function of include/muonshard/qk_clip.h, named as in abi.py."""

from ctypes import (
    POINTER,
    Structure,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int32,
    c_int64,
    c_void_p,
)

from .abi import Tensor
from .library import SIGNATURES, STATUS

QK = ("query", "key", "rotary")


class QkRows(Structure):
    _fields_ = (
        ("piece", c_int64),
        ("part", c_int),
        ("axis", c_int32),
        ("start", c_int64),
        ("size", c_int64),
        ("period", c_int64),
        ("type", c_int),
        ("weight", Tensor),
    )


class QkLayer(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("heads", c_int32),
        ("kv_heads", c_int32),
        ("logits", POINTER(c_float)),
        ("rows", POINTER(QkRows)),
        ("row_count", c_int64),
    )


class QkClipArgs(Structure):
    _fields_ = (
        ("layers", POINTER(QkLayer)),
        ("layer_count", c_int64),
        ("threshold", c_double),
        ("alpha", c_double),
        ("stream", c_void_p),
    )


class QkReport(Structure):
    _fields_ = (("max_logit", c_double), ("heads", c_int64), ("clipped_heads", c_int64))


SIGNATURES |= {"qk_clip": (STATUS, c_void_p, POINTER(QkClipArgs), POINTER(QkReport))}
