"""The ranks that share optimizers, and how they reach each other."""

import ctypes
import os
import pickle
import time
import weakref
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from . import _abi as abi
from ._library import Error, call, callback_failures, create, error_of

Key = TypeVar("Key", bound=Hashable)

_DEFAULT_TIMEOUT_MS = 30 * 60 * 1000
_OBJECT_TAG = 100  # past the library's slots
_MESSAGE_BYTES = 2048
_POLL_SECONDS = 0.002


@lru_cache(maxsize=4096)
def _bytes_at(address: int, count: int) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_char * count).from_address(address), dtype=torch.uint8)


class _Link:
    """A muon_link over gloo."""

    def __init__(self, gloo: Any) -> None:
        self._gloo = gloo
        self._batches: dict[int, list[tuple[abi.Message, Any]]] = {}
        post, wait = abi.Post(self._post), abi.Wait(self._wait)
        self.table = abi.Link(None, gloo.rank(), gloo.size(), post, wait)

    def _post(self, _: int, slot: int, messages: Any, count: int) -> int:
        try:
            batch = self._batches[slot] = []
            for message in messages[:count]:
                start = self._gloo.send if message.send else self._gloo.recv
                work = start([_bytes_at(message.data, message.bytes)], message.peer, slot)
                batch.append((message, work))
        except BaseException as error:
            callback_failures.append(error)
            return abi.STATUS.index("transport")
        return 0

    def _wait(self, _: int, slot: int, timeout_ms: int) -> int:
        deadline = time.monotonic() + timeout_ms / 1000
        for message, work in self._batches.pop(slot, []):
            try:
                # Gloo counts in whole milliseconds, and takes zero for its own default.
                work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0) + 0.002))
            except BaseException as error:
                if isinstance(error, Exception) and time.monotonic() >= deadline:
                    continue
                lost = Error(f"lost rank {message.peer}: {error}", "transport")
                callback_failures.append(lost if isinstance(error, Exception) else error)
                return abi.STATUS.index("transport")
            message.done = True
        return 0


def timeout_ms_of(seconds: float | None) -> int:
    text = os.environ.get("MUONSHARD_TIMEOUT_MS") or str(_DEFAULT_TIMEOUT_MS)
    if seconds is not None:
        if not 0.001 <= seconds < 1e9:
            raise error_of(f"timeout is {seconds}; it must be a number of seconds", "argument")
        return round(seconds * 1000)
    if not text.strip().isdecimal() or int(text) == 0:
        raise error_of(f"MUONSHARD_TIMEOUT_MS is {text!r}; it must be positive", "argument")
    return int(text)


def _private_store(group: dist.ProcessGroup) -> dist.Store:
    # The store of torchrun outlives both restarted workers and a destroyed default group.
    prefix = f"muonshard/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    store = dist.PrefixStore(prefix, group.get_group_store())
    return dist.PrefixStore(str((store.add("joined", 1) - 1) // group.size()), store)


def _open_gloo(store: dist.Store, rank: int, size: int, timeout_ms: int) -> Any:
    """A group that torch.distributed does not know, so no traffic of the trainer's can cross it."""
    timeout = timedelta(milliseconds=timeout_ms)
    return dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, timeout)


class World:
    """A muon_world. Every method is collective over the trainers unless it says otherwise."""

    def __init__(self, handle: int | None, timeout_ms: int) -> None:
        info = call("world_describe", handle)
        self.handle = handle
        self.rank: int = info.rank
        self.trainers: int = info.trainers
        self.services: int = info.services
        self.timeout_ms = timeout_ms
        self.store: dist.Store | None = None
        self.link: _Link | None = None
        # By serial number: optimizers' handles, with the configurations that they point into.
        self._optimizers: dict[int, tuple[int | None, abi.Config]] = {}
        self._dropped: set[int] = set()
        self._created = 0
        self._pid = os.getpid()

    @classmethod
    def of_one(cls) -> "World":
        world = cls(create("world_create_linked", None, None), _DEFAULT_TIMEOUT_MS)
        weakref.finalize(world, _destroy_alone, world.handle, world._optimizers, world._pid)
        return world

    @classmethod
    def over(cls, group: dist.ProcessGroup, timeout_ms: int) -> "World":
        store = _private_store(group)
        gloo = _open_gloo(store, group.rank(), group.size(), timeout_ms)
        link = _Link(gloo)
        options = abi.WorldOptions(timeout_ms=timeout_ms)
        world = cls(create("world_create_linked", link.table, options), timeout_ms)
        world.store, world.link, world.gloo = store, link, gloo
        return world

    def adopt(self, group: dist.ProcessGroup) -> None:
        """Names the trainers' process group, in a world that MPI made."""
        self.store = _private_store(group)

    @cached_property
    def gloo(self) -> Any:
        assert self.store is not None
        return _open_gloo(self.store, self.rank, self.trainers, self.timeout_ms)

    # ---- Optimizers ----

    def create_optimizer(self, config: abi.Config, pieces: Any) -> tuple[int, int | None]:
        """Returns a serial number, which is the same on all ranks, and the handle."""
        self.destroy_dropped()
        handle = create("optimizer_create", self.handle, config, pieces, len(pieces))
        self._created += 1
        self._optimizers[self._created] = (handle, config)
        return self._created, handle

    def drop(self, serial: int) -> None:
        """Not collective, so that a finalizer may call it."""
        self._dropped.add(serial)

    def destroy_dropped(self) -> None:
        """Destroys the optimizers that every rank has dropped."""
        serials = list(self._optimizers)
        if not serials:
            return
        flags = self.allgather(bytes(serial in self._dropped for serial in serials))
        for index, serial in enumerate(serials):
            if all(dropped[index] for dropped in flags):
                self._dropped.remove(serial)
                handle, _config = self._optimizers.pop(serial)
                call("optimizer_destroy", handle)

    # ---- Agreement ----

    def allgather(self, mine: bytes) -> list[bytes]:
        everything = ctypes.create_string_buffer(len(mine) * self.trainers)
        call("world_allgather", self.handle, mine, len(mine), everything)
        raw = everything.raw
        return [raw[at : at + len(mine)] for at in range(0, len(raw), len(mine))]

    def agree(self, failure: Exception | None, flag: bool = False) -> bool:
        """Raises on all ranks if any has a failure. Otherwise says whether any set its flag."""
        notes = self.allgather(bytes([failure is not None, flag]))
        failed = [rank for rank, note in enumerate(notes) if note[0]]
        if not failed:
            return any(note[1] for note in notes)
        status = failure.status if isinstance(failure, Error) else "state"
        text = f"{status} {failure}".encode(errors="replace")[:_MESSAGE_BYTES]
        first = self.allgather(text.ljust(_MESSAGE_BYTES))[failed[0]]
        if failure is not None:
            raise failure
        status, _, message = first.decode(errors="replace").rstrip().partition(" ")
        raise error_of(f"rank {failed[0]}: {message}", status)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Runs a block that is not collective. If it raises on one rank, it raises on all."""
        try:
            yield
        except Exception as failure:
            self.agree(failure)
        else:
            self.agree(None)

    # ---- Objects and tensors, to and from one rank ----

    def send(self, tensor: torch.Tensor, peer: int) -> None:
        self.gloo.send([tensor], peer, _OBJECT_TAG).wait()

    def receive(self, tensor: torch.Tensor, peer: int) -> torch.Tensor:
        self.gloo.recv([tensor], peer, _OBJECT_TAG).wait()
        return tensor

    def _send_object(self, value: object, peer: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        self.send(torch.tensor([len(data)], device="cpu"), peer)
        self.send(data, peer)

    def _receive_object(self, peer: int) -> Any:
        data = bytearray(int(self.receive(torch.tensor([0], device="cpu"), peer)))
        self.receive(torch.frombuffer(data, dtype=torch.uint8), peer)
        return pickle.loads(data)

    def gather(self, mine: Any, root: int = 0) -> Iterator[Any]:
        """On `root`, yields each rank's value in turn, so that it need hold only one at a time."""
        if self.rank != root:
            self._send_object(mine, root)
            return
        for peer in range(self.trainers):
            yield mine if peer == root else self._receive_object(peer)

    def claim(self, keys: Iterable[Key], root: int = 0) -> set[Key]:
        """The keys that no lower rank has."""
        seen: set[Key] = set()
        won: set[Key] = set()
        for peer, theirs in enumerate(self.gather(set(keys), root)):
            new = theirs - seen
            seen |= new
            if peer == root:
                won = new
            else:
                self._send_object(new, peer)
        return won if self.rank == root else self._receive_object(root)


def _destroy_alone(handle: int | None, configs: object, pid: int) -> None:
    """`configs` keeps the allocators alive until now. A forked child has no threads to join."""
    if os.getpid() == pid:
        call("world_destroy", handle)


_meetings: "weakref.WeakKeyDictionary[dist.ProcessGroup, int]" = weakref.WeakKeyDictionary()


def meet(group: dist.ProcessGroup, patience_seconds: float) -> bool:
    """Waits for all ranks of the group. Unlike a barrier, it can be given up without harm.

    All ranks that are waiting get the same answer.
    """
    store = dist.PrefixStore("muonshard/meetings", group.get_group_store())
    number = _meetings.get(group, 0)
    while store.check([f"{number}/outcome"]):
        number += 1
    _meetings[group] = number + 1
    outcome = f"{number}/outcome"
    complete = store.add(f"{number}/arrived", 1) == group.size()
    deadline = time.monotonic() + patience_seconds
    pause = _POLL_SECONDS
    while not complete and not store.check([outcome]) and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, 0.1)
    return store.compare_set(outcome, "", "met" if complete else "missed") == b"met"
