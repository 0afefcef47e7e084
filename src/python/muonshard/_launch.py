"""Joins the ranks that a launcher started, and leaves them at exit."""

import atexit
import os
import socket
import sys
import weakref
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from ._binding import abi
from ._binding.library import Error, call, create
from ._binding.world import World, timeout_ms_of

_ADDRESS_BYTES = 512

# These worlds are never destroyed before exit: that is collective, and no rank knows when the
# others are done.
_worlds: "weakref.WeakKeyDictionary[dist.ProcessGroup, World]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Ranks:
    """What `init()` returns: this process's place in the job.

    Attributes:
        rank: Its index among the trainers.
        trainers: The number of ranks that train.
        services: The number of `muonshard serve` ranks.
        local_rank: Its index among the trainers of its node.
        device: The device to put the model on.
    """

    rank: int
    trainers: int
    services: int
    local_rank: int
    device: torch.device


_joined: Ranks | None = None


def group_of(process_group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    return process_group or (dist.group.WORLD if dist.is_initialized() else None)


def _programs() -> int:
    return int(os.environ.get("OMPI_NUM_APP_CTX", 1))


def _beside_other_programs() -> bool:
    """mpirun counts the programs of its command. Our launchers give it one, and count services."""
    return _programs() > 1 or os.environ.get("MUONSHARD_SERVICES", "0") != "0"


def _refuse_services_beside_torchrun() -> None:
    """The workers of torchrun are not ranks of MPI, so they would train without the service."""
    if not dist.is_torchelastic_launched():
        return
    if "MUONSHARD_SERVICES" in os.environ:
        beside = os.environ["MUONSHARD_SERVICES"] != "0"
    else:
        # Colons may also join one torchrun for each node, and then no task is left over.
        tasks = int(os.environ.get("OMPI_COMM_WORLD_SIZE", _programs()))
        beside = _programs() > 1 and tasks > int(os.environ.get("GROUP_WORLD_SIZE", tasks))
    if beside:
        raise Error(
            "trainers under torchrun cannot reach service ranks: let mpirun or srun start each "
            "trainer, as in `mpirun -n 2 python train.py : -n 1 muonshard serve`. If this job's "
            "other programs are not `muonshard serve`, set MUONSHARD_SERVICES=0"
        )


def world_of(process_group: dist.ProcessGroup | None) -> World:
    """Collective over the group, the first time."""
    group = group_of(process_group)
    if group is not None and group in _worlds:
        return _worlds[group]
    _refuse_services_beside_torchrun()
    if _joined is None and group is None and _beside_other_programs():
        raise Error("other programs were started beside this one: call muonshard.init() first")
    if group is None or group.size() == 1:
        return World.of_one()
    return _worlds.setdefault(group, World.over(group, timeout_ms_of(None)))


def services_beside(process_group: dist.ProcessGroup | None) -> int:
    """The number of service ranks. Not collective, since only init() can have found any."""
    group = group_of(process_group)
    return _worlds[group].services if group is not None and group in _worlds else 0


def _leave(world: World, pid: int, mpi4py_finalizes: bool) -> None:
    """Lets the service ranks exit, unless this rank failed: then the launcher must end the job."""
    if os.getpid() != pid:
        return
    if not mpi4py_finalizes:
        call("world_destroy_at_exit", world.handle)
    elif hasattr(sys, "last_value"):  # an exception was not caught
        # mpi4py would now wait in MPI_Finalize for ranks that wait for this one.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
    else:
        call("world_destroy", world.handle)


def _serve_store(world: World, one_node: bool) -> dist.Store:
    """Starts PyTorch's store on the first trainer, and tells the others where it is."""
    timeout = timedelta(milliseconds=world.timeout_ms)
    store, address = None, ""
    with world.together():
        if world.rank == 0:
            host = os.environ.get("MASTER_ADDR") or (
                "127.0.0.1" if one_node else socket.gethostname()
            )
            port = int(os.environ.get("MASTER_PORT") or 0)
            store = dist.TCPStore(host, port, None, True, timeout, wait_for_workers=False)
            address = f"{host} {store.port}"
    host, port_text = world.allgather(address.encode().ljust(_ADDRESS_BYTES))[0].decode().split()
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=port_text)
    return store or dist.TCPStore(host, int(port_text), None, False, timeout)


def _device_for(backend: str, local_rank: int) -> torch.device:
    if "nccl" not in backend and "cuda" not in backend:
        return torch.device("cpu")
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def _join_mpi(world: World, backend: str) -> Ranks:
    info = call("world_describe", world.handle)
    os.environ.update(
        RANK=str(info.rank),
        WORLD_SIZE=str(info.trainers),
        LOCAL_RANK=str(info.local_rank),
        LOCAL_WORLD_SIZE=str(info.local_trainers),
    )
    if "OMP_NUM_THREADS" not in os.environ:
        share = (os.cpu_count() or 1) // info.local_trainers
        torch.set_num_threads(max(1, min(share, torch.get_num_threads())))
    device = _device_for(backend, info.local_rank)
    store = _serve_store(world, info.local_trainers == info.trainers)
    dist.init_process_group(backend, store=store, rank=info.rank, world_size=info.trainers)
    assert dist.group.WORLD is not None
    world.adopt(dist.group.WORLD)
    _worlds[dist.group.WORLD] = world
    return Ranks(info.rank, info.trainers, info.services, info.local_rank, device)


def _launched_without_mpi() -> bool:
    """Whether the trainers are to meet at MASTER_ADDR, as they do under torchrun."""
    if dist.is_torchelastic_launched():
        return True
    # These two mean that MPI works, and there may be service ranks to find.
    if "OMPI_COMM_WORLD_SIZE" in os.environ or "PMIX_RANK" in os.environ:
        return False
    # Some clusters give every job PMI-2, which most builds of Open MPI cannot use.
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS")
    if "PMI_RANK" in os.environ and (tasks is None or os.environ.get("WORLD_SIZE", tasks) != tasks):
        return False
    return "MASTER_ADDR" in os.environ and not _beside_other_programs()


def _default_to_slurm_ranks() -> None:
    """Without LOCAL_RANK, every task of a node would take its first GPU."""
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        os.environ.setdefault("RANK", os.environ["SLURM_PROCID"])
        os.environ.setdefault("LOCAL_RANK", os.environ["SLURM_LOCALID"])
        os.environ.setdefault("WORLD_SIZE", os.environ["SLURM_STEP_NUM_TASKS"])


def _join_environment(backend: str, timeout_ms: int) -> Ranks:
    local_rank = int(os.environ.setdefault("LOCAL_RANK", "0"))
    device = _device_for(backend, local_rank)
    if "MASTER_ADDR" in os.environ and "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        os.environ.update(RANK="0", WORLD_SIZE="1")
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    group = dist.group.WORLD
    assert group is not None
    if group.size() > 1:
        _worlds[group] = World.over(group, timeout_ms)
    return Ranks(group.rank(), group.size(), 0, local_rank, device)


def init(backend: str | None = None, *, timeout: float | None = None) -> Ranks:
    """Sets up `torch.distributed` among the trainers, and returns `Ranks`.

    Call it in place of `init_process_group`. Under `mpirun` or `srun` it finds the
    `muonshard serve` ranks, and exports `RANK`, `LOCAL_RANK`, `WORLD_SIZE` and `MASTER_*`. It also
    works in a lone process, under `torchrun`, and under an `srun` without MPI if `MASTER_ADDR` and
    `MASTER_PORT` are set.

    Args:
        backend: As for `init_process_group`. None means gloo, and NCCL too where there is a GPU.
            With a GPU backend, the call selects this rank's GPU.
        timeout: The deadline of the optimizer's collective calls, in seconds. None means
            `MUONSHARD_TIMEOUT_MS`, or else 30 minutes.

    >>> ranks = muonshard.init("gloo")
    >>> ranks.rank, ranks.trainers, ranks.services
    (0, 1, 0)
    >>> torch.distributed.destroy_process_group()
    """
    global _joined
    if dist.is_initialized():
        if _joined is not None:
            return _joined
        raise Error("muonshard.init() replaces init_process_group(), which was already called")
    backend = backend or ("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    timeout_ms = timeout_ms_of(timeout)
    _refuse_services_beside_torchrun()
    if _launched_without_mpi():
        _default_to_slurm_ranks()
    else:
        world = World(create("world_create", abi.WorldOptions(timeout_ms=timeout_ms)), timeout_ms)
        atexit.register(_leave, world, os.getpid(), "mpi4py.MPI" in sys.modules)
        if world.trainers + world.services > 1:
            _joined = _join_mpi(world, backend)
            return _joined
    _joined = _join_environment(backend, timeout_ms)
    return _joined
