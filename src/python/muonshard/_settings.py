"""The arguments of `Muon` that belong to no group, checked and put in the library's terms."""

from dataclasses import dataclass

import torch

from ._binding import abi
from ._binding.device import config_for
from ._binding.library import ArgumentError, choice
from ._layout import Layouts, Selector

# As in MUON_CONFIG_INIT.
LOOK_AHEAD, DELAY_AFTER = 1.5, 100


@dataclass
class Settings:
    gradients: str
    max_grad_norm: float | None
    layouts: Layouts
    seed: int
    threads: int | None
    workspace_bytes: int | None
    state_cap_bytes: int | None
    speed: float | None
    transport: str
    share_gpus: bool
    bf16_wire: bool
    mixed: bool
    early: bool
    delay: bool
    policy: str
    profile: bytes | None
    trace: bytes | None
    momentum_on: str = "auto"
    momentum_dtype: torch.dtype = torch.float32
    look_ahead: float = LOOK_AHEAD
    delay_after: int = DELAY_AFTER

    def __post_init__(self) -> None:
        self.layouts = Selector(self.layouts)
        choice("gradients", self.gradients, ("reduced", "partial"))
        choice("momentum_on", self.momentum_on, ("auto", "holders", "owners"))
        for name in ("share_gpus", "bf16_wire", "mixed", "early", "delay"):
            if getattr(self, name) not in (None, False, True):
                raise ArgumentError(f"{name} is {getattr(self, name)!r}; it must be True or False")
        for name in (
            "max_grad_norm",
            "seed",
            "threads",
            "workspace_bytes",
            "state_cap_bytes",
            "speed",
        ):
            if isinstance(getattr(self, name), str):
                raise ArgumentError(
                    f"{name} is the text {getattr(self, name)!r}; it must be a number"
                )
        if self.max_grad_norm is not None and not self.max_grad_norm > 0:
            raise ArgumentError(f"max_grad_norm is {self.max_grad_norm}; it must be positive")
        if self.momentum_dtype not in (torch.float32, torch.bfloat16):
            raise ArgumentError(
                f"momentum_dtype is {self.momentum_dtype!r}; it must be torch.float32 or "
                "torch.bfloat16"
            )
        if not isinstance(self.look_ahead, int | float) or not 0 <= self.look_ahead <= 4:
            raise ArgumentError(f"look_ahead is {self.look_ahead!r}; it must be in [0, 4]")
        if not isinstance(self.delay_after, int):
            raise ArgumentError(
                f"delay_after is {self.delay_after!r}; it must be a number of steps"
            )
        # ctypes would wrap a number that is too large, without a word.
        for name, bits in {
            "seed": 64,
            "threads": 31,
            "workspace_bytes": 63,
            "state_cap_bytes": 63,
            "delay_after": 63,
        }.items():
            if not 0 <= (getattr(self, name) or 0) < 2**bits:
                raise ArgumentError(
                    f"{name} is {getattr(self, name)}; it must be in [0, 2**{bits})"
                )
        # The library would take a zero for "not given".
        for name in ("workspace_bytes", "state_cap_bytes", "speed"):
            if getattr(self, name) == 0:
                raise ArgumentError(f"{name} is 0; it must be positive, or None")
        self.config(torch.device("cpu"))

    @property
    def partial(self) -> bool:
        return self.gradients == "partial"

    @property
    def looks_ahead(self) -> bool:
        return self.delay and self.look_ahead > 0

    def wants_owners(self, services: int) -> bool:
        """Whether the momentum must be on the owners, as far as this rank can tell."""
        if self.momentum_on != "auto":
            return self.momentum_on == "owners"
        return bool(services or self.partial or self.state_cap_bytes)

    def config(self, device: torch.device) -> abi.Config:
        config = config_for(device, self.threads)
        config.resources.speed = self.speed or 0
        config.resources.state_cap_bytes = self.state_cap_bytes or 0
        config.workspace_bytes = self.workspace_bytes or 0
        config.max_grad_norm = self.max_grad_norm or 0
        config.transport = choice("transport", self.transport, abi.TRANSPORT)
        config.policy = choice("policy", self.policy, abi.POLICY)
        config.profile_path, config.trace_prefix = self.profile, self.trace
        config.look_ahead, config.delay_after = self.look_ahead, self.delay_after
        for name in ("seed", "share_gpus", "bf16_wire", "mixed", "early", "delay"):
            setattr(config, name, getattr(self, name))
        return config
