"""The types of include/muonshard/. Class `StepArgs` is `muon_step_args`, and so on."""

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint64,
    c_void_p,
    sizeof,
)

MAX_DIMS = 5
PHASE_COUNT = 6
Dims = c_int64 * MAX_DIMS

# Each enumeration's values in order, named as in C after the prefix.
STATUS = ("ok", "argument", "mismatch", "state", "memory", "device", "transport", "timeout", "file")
METHOD = ("auto", "gram_ns", "gram_rational", "streaming_power", "newton_schulz")
SPECTRAL = ("sign", "clip", "power")
CUT = ("default", "stack", "flatten", "passive")
SCALE = ("original", "match_rms_adamw", "spectral", "none")
NORMALIZE = ("none", "rows", "long_side")
DEVICE = ("cpu", "cuda")
TRANSPORT = ("auto", "staged")
POLICY = ("balanced", "m2n", "round_robin", "equal_counts")
PLACEMENT = ("none", "owners", "holders")


class WorldOptions(Structure):
    _fields_ = (("service", c_bool), ("timeout_ms", c_int64))


class WorldInfo(Structure):
    _fields_ = (
        ("rank", c_int32),
        ("trainers", c_int32),
        ("services", c_int32),
        ("local_rank", c_int32),
        ("local_trainers", c_int32),
    )


class Message(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("bytes", c_int64),
        ("peer", c_int32),
        ("send", c_bool),
        ("done", c_bool),
    )


Post = CFUNCTYPE(c_int, c_void_p, c_int32, POINTER(Message), c_int32)
Await = CFUNCTYPE(c_int, c_void_p, c_int32, c_int64)


class Link(Structure):
    _fields_ = (
        ("context", c_void_p),
        ("rank", c_int32),
        ("size", c_int32),
        ("post", Post),
        ("wait", Await),
    )


class Wait(Structure):
    _fields_ = (
        ("messages", POINTER(Message)),
        ("count", c_int32),
        ("waited_ms", c_int64),
        ("in_step", c_bool),
    )


Watcher = CFUNCTYPE(c_bool, c_void_p, POINTER(Wait))


class MethodOptions(Structure):
    _fields_ = (
        ("method", c_int),
        ("steps", c_int32),
        ("coefficient_count", c_int32),
        ("coefficients", POINTER(c_float)),
        ("tolerance", c_float),
        ("spectral", c_int),
        ("spectral_argument", c_float),
        ("floor", c_double),
    )


class Split(Structure):
    _fields_ = (
        ("blocks", c_int32),
        ("axis", c_int32),
        ("sizes", POINTER(c_int64)),
        ("interleaved", c_bool),
    )


class Parameter(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dims", c_int32),
        ("shape", Dims),
        ("weight_type", c_int),
        ("gradient_type", c_int),
        ("cut", c_int),
        ("split", Split),
        ("transposed", c_bool),
        ("partial", c_bool),
        ("scale", c_int),
        ("method", MethodOptions),
        ("momentum_type", c_int),
        ("normalize", c_int),
        ("normalize_beta", c_double),
        ("update_rms", c_double),
        ("cautious", c_bool),
        ("hyperball", c_bool),
    )


class Box(Structure):
    _fields_ = (("offset", Dims), ("extent", Dims))


class Tensor(Structure):
    _fields_ = (("data", c_void_p), ("strides", Dims))


class Piece(Structure):
    _fields_ = (
        ("parameter", Parameter),
        ("whole", c_bool),
        ("box", Box),
        ("group", c_int32),
        ("weight", Tensor),
        ("momentum", Tensor),
        ("holds_momentum", c_bool),
        ("second_moment", c_void_p),
        ("holds_second_moment", c_bool),
    )


Allocate = CFUNCTYPE(c_void_p, c_void_p, c_int64)
Release = CFUNCTYPE(None, c_void_p, c_void_p)


class Allocator(Structure):
    _fields_ = (("context", c_void_p), ("allocate", Allocate), ("release", Release))


class Resources(Structure):
    _fields_ = (
        ("threads", c_int32),
        ("gpu", c_int32),
        ("speed", c_double),
        ("state_cap_bytes", c_int64),
        ("allocator", Allocator),
    )


class Config(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("device", c_int),
        ("resources", Resources),
        ("workspace_bytes", c_int64),
        ("max_grad_norm", c_double),
        ("seed", c_uint64),
        ("transport", c_int),
        ("share_gpus", c_bool),
        ("bf16_wire", c_bool),
        ("mixed", c_bool),
        ("early", c_bool),
        ("delay", c_bool),
        ("policy", c_int),
        ("profile_path", c_char_p),
        ("trace_prefix", c_char_p),
        ("look_ahead", c_double),
        ("delay_after", c_int64),
    )


class Group(Structure):
    _fields_ = (
        ("lr", c_double),
        ("weight_decay", c_double),
        ("momentum", c_double),
        ("eps", c_double),
        ("nesterov", c_bool),
    )


class Gradient(Structure):
    _fields_ = (("tensor", Tensor), ("absent", c_bool))


class StepArgs(Structure):
    _fields_ = (
        ("groups", POINTER(Group)),
        ("group_count", c_int32),
        ("gradients", POINTER(Gradient)),
        ("loss_scale", c_double),
        ("skip", c_bool),
        ("stream", c_void_p),
        ("active", POINTER(c_bool)),
    )


class Sizes(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("piece", c_size_t),
        ("group", c_size_t),
        ("step_args", c_size_t),
        ("parameter", c_size_t),
        ("method_options", c_size_t),
    )


SIZES = Sizes(*map(sizeof, (Sizes, Piece, Group, StepArgs, Parameter, MethodOptions)))


class Verdict(Structure):
    _fields_ = (("skipped", c_bool), ("grad_norm", c_double), ("gradient_scale", c_double))


class Rounding(Structure):
    _fields_ = (
        ("piece", c_int64),
        ("box", Box),
        ("step", c_int64),
        ("type", c_int),
        ("value", Tensor),
        ("weight", Tensor),
    )


class FieldInfo(Structure):
    _fields_ = (
        ("placement", c_int),
        ("type", c_int),
        ("per_block", c_bool),
        ("dims", c_int32),
        ("shape", Dims),
    )


class StateBox(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("field", c_int),
        ("block", c_int32),
        ("whole", c_bool),
        ("box", Box),
        ("tensor", Tensor),
    )


class Progress(Structure):
    _fields_ = (("steps", c_int64), ("seed", c_uint64))


class BlockInfo(Structure):
    _fields_ = (
        ("matrices", c_int64),
        ("rows", c_int64),
        ("cols", c_int64),
        ("method", c_int),
        ("delayed", c_bool),
    )


class RankSpeed(Structure):
    _fields_ = (("speed", c_double), ("measured", c_bool), ("slow", c_bool))


class Stats(Structure):
    _fields_ = (
        ("threads", c_int32),
        ("rounds", c_int64),
        ("owned_matrices", c_int64),
        ("owned_elements", c_int64),
        ("state_bytes", c_int64),
        ("buffer_bytes", c_int64),
        ("workspace_bytes", c_int64),
        ("predicted_seconds", c_double),
        ("steps", c_int64),
        ("skipped_steps", c_int64),
        ("orthogonalized", c_int64),
        ("redone", c_int64),
        ("dropped", c_int64),
        ("flops", c_double),
        ("sent_bytes", c_int64),
        ("received_bytes", c_int64),
        ("seconds", c_double * PHASE_COUNT),
    )


class Metrics(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("stack_index", c_int32),
        ("block", c_int32),
        ("gradient_norm", c_double),
        ("update_rms", c_double),
        ("momentum_norm", c_double),
    )


class OrthogonalizeArgs(Structure):
    _fields_ = (
        ("count", c_int64),
        ("rows", c_int64),
        ("cols", c_int64),
        ("type", c_int),
        ("input", Tensor),
        ("output", Tensor),
        ("method", MethodOptions),
        ("stream", c_void_p),
    )
