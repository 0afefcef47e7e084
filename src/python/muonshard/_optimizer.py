"""muonshard.Muon: its arguments, and the parts that it is made of.

There are three roads for the state: `state_dict()`, which torch.distributed.checkpoint takes too;
`consolidate_state_dict()`, which first brings it to one rank; and the library's own checkpoints.
"""

import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import ParamsT

from . import _keys as keys
from . import _options as options
from ._binding import abi
from ._binding.library import ArgumentError
from ._checkpoints.calls import Checkpoints
from ._checkpoints.save import StrPath
from ._entries import Entries
from ._launch import group_of
from ._layout import Layouts, Local, Replicated, Sharded
from ._reports import Reports
from ._settings import DELAY_AFTER, LOOK_AHEAD, Settings
from ._state_dict import StateDicts
from ._stepper import Stepper


class Muon(Stepper, Reports, StateDicts, Checkpoints):
    """A `torch.optim.Optimizer` that runs Muon on matrices and AdamW on everything else.

    For a weight matrix W with gradient g, one step is:

        m = momentum * m + (1 - momentum) * g
        x = (1 - momentum) * g + momentum * m        (x = m without `nesterov`)
        W = (1 - lr * weight_decay) * W - lr * scale * orthogonalize(x)

    Each matrix is orthogonalized by one rank, its owner. Every rank makes the optimizer and calls
    `step()`. Nothing is planned or allocated before the first step, save or load, so the weights
    may be on the meta device until then.

    >>> from torch import nn
    >>> model = nn.Sequential(nn.Embedding(100, 32), nn.Linear(32, 32), nn.Linear(32, 100))
    >>> optimizer = muonshard.Muon(muonshard.param_groups(model), lr=3e-3, max_grad_norm=1.0)
    >>> model(torch.arange(8)).square().mean().backward()
    >>> optimizer.step()
    >>> optimizer.methods()  # the embedding, the head and the biases went to AdamW
    {'1.weight': ['gram_rational']}

    Args:
        params: Tensors, `(name, tensor)` pairs or groups, all on one device. `param_groups(model)`
            makes the groups for you. Ranks and checkpoints match parameters by name.

    Arguments that a group may also set for itself:
        lr: The learning rate.
        weight_decay: Decoupled weight decay, as in AdamW.
        momentum: The decay of the momentum, in [0, 1).
        nesterov: Whether to orthogonalize the Nesterov blend of gradient and momentum.
        eps: A floor under the norm of x. It applies only while a matrix's gradient is exactly
            zero, and lets the update of an idle expert fade.
        adjust_lr_fn: Chooses `scale`: `"original"`, `"match_rms_adamw"`, `"spectral"` or `"none"`.
            None means `"match_rms_adamw"` for the groups of `param_groups`, and `"original"` for
            others. docs/recipes.md has the formulas.
        update_rms: The RMS that `"match_rms_adamw"` aims at. None means 0.2.
        method: How to orthogonalize: `"gram_rational"`, `"gram_ns"`, `"streaming_power"` or
            `"newton_schulz"`. Under `"auto"`, an option that belongs to one method selects it.
            See docs/methods.md.
        ns_coefficients: Newton-Schulz coefficients: one `(a, b, c)`, or one for each step. None
            means Polar Express. `torch.optim.Muon` uses `(3.4445, -4.7750, 2.0315)`.
        ns_steps: The number of Newton-Schulz steps, up to 99. None means one for each triple of a
            list, and otherwise five.
        floor, tolerance: For `gram_rational`: singular values of at least `floor` times the
            Frobenius norm end within `tolerance` of 1. `floor=3.3e-4` stands in for eight Polar
            Express steps. See docs/methods.md#floor-and-tolerance.
        spectral, spectral_argument: For `streaming_power`: what becomes of a singular value s.
            `"sign"` gives 1, `"clip"` gives `min(s / argument, 1)` and `"power"` gives
            `s ** argument`.
        normalize: NorMuon. `"rows"` evens out the sizes of the update's rows, and `"long_side"`
            those of its rows or columns, whichever are more.
        normalize_beta: The decay of NorMuon's running mean. None means 0.95.
        cautious: Decays only the elements that the update shrinks too. It applies to AdamW groups
            as well.
        hyperball: Keeps each matrix at its Frobenius norm, and uses no decay and no `scale`.

    Options that only a group can set:
        algorithm: `"muon"`, the default, or `"adamw"`.
        betas: For AdamW; `(0.9, 0.95)` by default. An AdamW group also has its own default `eps`,
            1e-8.
        split: Cuts a fused matrix along its outputs into blocks that are orthogonalized
            separately. Give a number of equal blocks, or a list of sizes.
        interleaved: With True, the sizes in `split` are runs that repeat along the axis. A number
            of blocks then means runs of 1.
        split_inputs: With True, `split` cuts along the inputs.
        transposed: True if the matrices are stored as `[inputs, outputs]`.
        cut: Says where the matrices are in a tensor. By default two dimensions are a matrix and
            three are a stack of matrices. With more, give `"flatten"` for one matrix, `"stack"`, or
            the axes of the rows and of the columns: `(1, 3)` for `[E, H, 2, D]`. A checkpoint
            stores that momentum with those two axes last.
        maximize: With True, the step ascends, using negated copies of the gradients. Muon groups
            refuse it together with `early`.
        use_muon, cautious_wd: Other Muons' ways to say `algorithm` and `cautious`.

    Arguments for gradients and state:
        max_grad_norm: Clips gradients by their norm over all groups, meshes and pipeline stages.
            `math.inf` only measures the norm.
        gradients: `"reduced"` if DDP or FSDP2 has averaged the gradients. With `"partial"` the
            step averages them, so do not use DDP.
        layouts: Declares plain tensors that differ between ranks. It maps a tensor, or a pattern of
            names, to `Sharded`, `Local` or `Replicated`. DTensors need no declaration.
        process_group: The ranks that share this optimizer. None means all trainers, and only then
            are service ranks used.
        momentum_on: `"holders"` keeps the momentum in `optimizer.state`, laid out like the weight.
            `"owners"` keeps one copy, on the matrix's owner. `"auto"` means holders, unless there
            are service ranks, partial gradients or a state cap.
        momentum_dtype: With `torch.bfloat16`, the momentum is rounded stochastically and takes half
            the memory.
        bf16_wire: Sends the fp32 gradients of matrices as bf16.
        seed: Seeds all stochastic rounding: of 16-bit weights, bf16 momentum and `bf16_wire`.

    Arguments for service ranks (see docs/how-it-works.md#three-modes):
        early: Inside `hand_over()`, sends each gradient as soon as it is final. It needs FSDP2,
            partial gradients or a single trainer. Several CUDA trainers also need
            `transport="staged"` or a service on the CPU.
        delay: Applies each Muon update one step late, so that the service works during the next
            forward and backward pass. This changes the algorithm; see docs/training.md#the-delay.
        delay_after: With `delay`, this many steps at the start are not delayed.
        look_ahead: With `delay`, the weights run ahead by this many times their latest update, to
            stand in for the one that they lack. It is in [0, 4].
        mixed: Keeps a matrix that is whole on one trainer there, and gives the service the rest.

    Arguments for planning and resources:
        policy: How matrices get their owners. See docs/planner.md#policies.
        profile: A file of costs that `muonshard bench` has measured, for the planner.
        speed: This rank's speed relative to the other owners. None means 1.
        state_cap_bytes: The most state that this rank may keep as an owner.
        workspace_bytes: A cap on scratch memory. None means 4 GiB on a GPU. On the CPU it means
            room for one matrix per thread, from 256 MiB to 4 GiB.
        threads: Threads for arithmetic on the CPU. None means as many as PyTorch uses.
        transport: `"staged"` moves GPU data through host memory in place of NCCL.
        share_gpus: Allows several ranks on one GPU. They need `transport="staged"`.
        trace: A path prefix. Rank R writes a timeline for Perfetto to `PREFIX.R.json`.

    Attributes:
        grad_norm: The latest step's global gradient norm, before clipping. With partial gradients
            it is NaN unless `max_grad_norm` is set.
        skipped: Whether the latest step was skipped, because a gradient was not finite.

    Keys that a framework keeps in a group, such as `name` or `lr_mult`, are left alone. These keys
    are refused, so that no setting is silently ignored:

    - a near miss of an option (`splits`), or another Muon's name for one (`mu`);
    - an argument that holds for all groups (`max_grad_norm`), or one not offered (`amsgrad`);
    - an option that only the other algorithm reads (`betas` on Muon; `momentum` or `split` on
      AdamW), unless a group that reads it has the same value.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[Any] | None = None,
        eps: float = 1e-7,
        ns_steps: int | None = None,
        adjust_lr_fn: str | None = None,
        *,
        method: str = "auto",
        tolerance: float | None = None,
        floor: float | None = None,
        spectral: str = "sign",
        spectral_argument: float | None = None,
        normalize: str | None = None,
        normalize_beta: float | None = None,
        cautious: bool | None = None,
        hyperball: bool | None = None,
        update_rms: float | None = None,
        momentum_on: str = "auto",
        momentum_dtype: torch.dtype = torch.float32,
        gradients: str = "reduced",
        max_grad_norm: float | None = None,
        layouts: Layouts | None = None,
        process_group: dist.ProcessGroup | None = None,
        seed: int = 0,
        bf16_wire: bool = False,
        early: bool = False,
        delay: bool = False,
        look_ahead: float = LOOK_AHEAD,
        delay_after: int = DELAY_AFTER,
        mixed: bool = False,
        policy: str = "balanced",
        profile: StrPath | None = None,
        trace: StrPath | None = None,
        threads: int | None = None,
        workspace_bytes: int | None = None,
        state_cap_bytes: int | None = None,
        speed: float | None = None,
        transport: str = "auto",
        share_gpus: bool = False,
    ) -> None:
        for layout in (layouts or {}).values():
            if not isinstance(layout, Replicated | Local | Sharded):
                raise ArgumentError(
                    f"layouts has {layout!r}; it takes Replicated(), Local() or Sharded(group)"
                )
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise ArgumentError(
                f"process_group is {process_group!r}; it must be a group that this rank is in"
            )
        self._settings = Settings(
            momentum_on=momentum_on,
            gradients=gradients,
            max_grad_norm=max_grad_norm,
            layouts=layouts or {},
            seed=seed,
            threads=threads,
            workspace_bytes=workspace_bytes,
            state_cap_bytes=state_cap_bytes,
            speed=speed,
            transport=transport,
            share_gpus=share_gpus,
            bf16_wire=bf16_wire,
            mixed=mixed,
            early=early,
            delay=delay,
            look_ahead=look_ahead,
            delay_after=delay_after,
            momentum_dtype=momentum_dtype,
            policy=policy,
            profile=None if profile is None else os.fsencode(profile),
            trace=None if trace is None else os.fsencode(trace),
        )
        self._process_group = process_group
        self._start()
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "method": method,
            "tolerance": tolerance,
            "spectral": spectral,
            "spectral_argument": spectral_argument,
            **options.GEOMETRY,
            **options.stated(
                floor=floor,
                normalize=normalize,
                normalize_beta=normalize_beta,
                cautious=cautious,
                hyperball=hyperball,
                update_rms=update_rms,
            ),
        }
        self._built = False
        if isinstance(params, torch.nn.Module):
            raise TypeError(
                "Muon takes parameters, not a model: pass muonshard.param_groups(model)"
            )
        if not isinstance(params, torch.Tensor):
            params = list(params)  # type: ignore[assignment]
            group = group_of(process_group)
            if not params and group is not None and group.size() > 1:
                params = [{"params": []}]  # a frozen pipeline stage still takes part in steps
        super().__init__(params, options.with_lists(defaults))
        self.state = Entries(dict)
        keys.check_read(self.param_groups, self.param_groups, self.defaults)
        self._built = True

    __init__.__qualname__ = "Muon"  # for the error about a misspelled keyword

    def __getstate__(self) -> dict[str, Any]:
        kept = ("defaults", "param_groups", "_settings", "_process_group")
        values = {name: getattr(self, name) for name in kept}
        if self._is_fresh() and not self.state:
            return values | {"saved": None}
        if not self._state_is_local():
            return values | {"saved": self._collect_state()}
        # All ranks must copy in one way, also if one of them has a consolidated state.
        with self._between_steps():
            saved, progress = self._stage(self._read_local()), self._progress()
        stateful = [param for *_, param in self._members() if param in self._stateful]
        return values | {"saved": saved, "local": (stateful, (progress.steps, progress.seed))}

    def __setstate__(self, values: dict[str, Any]) -> None:
        values = dict(values)
        saved, local = values.pop("saved"), values.pop("local", None)
        self._start()
        super().__setstate__({**values, "state": Entries(dict)})
        self._names = {name for group in self.param_groups for name in group["param_names"]}
        if local is not None:
            # A load is collective, but one rank alone may copy a state that it keeps itself.
            params = dict(enumerate(param for *_, param in self._members()))
            self.state.update({params.get(key, key): v for key, v in saved["state"].items()})
            self._stateful, self._copied_progress = set(local[0]), abi.Progress(*local[1])
        elif saved is not None:
            self.load_state_dict(saved)
