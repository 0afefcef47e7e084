"""The ranks that share optimizers, and how they reach each other.

The library calls them a world. It runs over MPI, or over a gloo link that Python lends it. Python
uses it too: to make an error on one rank an error on all, and to move objects for saves and loads.
"""

import ctypes
import os
import pickle
import time
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from . import abi
from .library import Error, Interruption, call, callback_failures, create, error_of
from .link import Link, Watcher, name_ranks, wait_advice

Key = TypeVar("Key", bound=Hashable)

_DEFAULT_TIMEOUT_MS = 30 * 60 * 1000
_MESSAGE_BYTES = 2048
_POLL_SECONDS = 0.002


def timeout_ms_of(seconds: float | None) -> int:
    text = os.environ.get("MUONSHARD_TIMEOUT_MS") or str(_DEFAULT_TIMEOUT_MS)
    if seconds is not None:
        if not 0.001 <= seconds < 1e9:
            raise error_of(f"timeout is {seconds}; it must be a number of seconds", "argument")
        return round(seconds * 1000)
    if not text.strip().isdecimal() or int(text) == 0:
        raise error_of(f"MUONSHARD_TIMEOUT_MS is {text!r}; it must be positive", "argument")
    return int(text)


def _advise(error: Error) -> None:
    if advice := wait_advice.get():
        error.args = (f"{error}. {advice}",)


def _await_all(store: dist.Store, number: int, group: dist.ProcessGroup, timeout_ms: int) -> None:
    """Gloo's own wait for ranks to connect could not be interrupted, and would name none."""

    def absent() -> set[int]:
        return set(range(group.size())) - set(map(int, store.get(f"{number}/here").split()))

    store.append(f"{number}/here", f"{group.rank()} ")  # type: ignore[attr-defined]
    watcher, start = Watcher(group.rank()), time.monotonic()
    while store.add("joined", 0) < (number + 1) * group.size():
        waited = time.monotonic() - start
        if 1000 * waited > timeout_ms:
            raise Error(f"no answer within {waited:.0f} s from {name_ranks(absent())}", "timeout")
        watcher.look(waited, absent, free_to_leave=True)
        time.sleep(min(_POLL_SECONDS + waited / 8, 0.2))


def _private_store(group: dist.ProcessGroup, timeout_ms: int) -> dist.Store:
    """Collective."""
    # The store of torchrun outlives both restarted workers and a destroyed default group.
    prefix = f"muonshard/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    store = dist.PrefixStore(prefix, group.get_group_store())
    number = (store.add("joined", 1) - 1) // group.size()
    try:
        _await_all(store, number, group, timeout_ms)
    except BaseException:
        store.add("joined", -1)
        raise
    return dist.PrefixStore(str(number), store)


def _callback_of(watcher: Watcher, link: Link | None) -> Any:
    """The library calls it during long waits."""

    def go_on(_: int, pointer: Any) -> bool:
        wait = pointer.contents
        peers = [message.peer for message in wait.messages[: wait.count] if not message.done]
        try:
            watcher.look(wait.waited_ms / 1000, lambda: peers, in_step=wait.in_step)
        except BaseException as error:
            callback_failures.append(Interruption(error))
            if link:
                link.close()  # so that the other ranks need not wait for their deadline
            return False
        return True

    return abi.Watcher(go_on)


class World:
    """A muon_world. Every method is collective over the trainers unless it says otherwise."""

    def __init__(self, handle: int | None, timeout_ms: int, link: Link | None = None) -> None:
        info = call("world_describe", handle)
        self.handle = handle
        self.rank: int = info.rank
        self.trainers: int = info.trainers
        self.services: int = info.services
        self.timeout_ms = timeout_ms
        self.store: dist.Store | None = None
        self.link = link
        # By serial number: optimizers' handles, with the configurations that they point into.
        self._optimizers: dict[int, tuple[int | None, abi.Config]] = {}
        self._dropped: set[int] = set()
        self._created = 0
        self.watcher = link.watcher if link else Watcher(self.rank)
        if self.trainers + self.services > 1:
            self._callback = _callback_of(self.watcher, link)
            call("world_watch", handle, self._callback, None)

    @classmethod
    def _linked(cls, link: Link | None, timeout_ms: int) -> "World":
        options = abi.WorldOptions(timeout_ms=timeout_ms)
        world = cls(create("world_create_linked", link and link.table, options), timeout_ms, link)
        release = weakref.finalize(world, _release, world.handle, world._optimizers, os.getpid())
        # A later exit handler may still save.
        release.atexit = False  # type: ignore[misc]
        return world

    @classmethod
    def of_one(cls) -> "World":
        return cls._linked(None, _DEFAULT_TIMEOUT_MS)

    @classmethod
    def over(cls, group: dist.ProcessGroup, timeout_ms: int) -> "World":
        store = _private_store(group, timeout_ms)
        link = Link(store, group.rank(), group.size(), timeout_ms)
        try:
            world = cls._linked(link, timeout_ms)
        except BaseException:
            link.close()
            raise
        link.close_with(world)
        return world

    def adopt(self, group: dist.ProcessGroup) -> None:
        """Names the trainers' process group, in a world that MPI made."""
        self.store = _private_store(group, self.timeout_ms)

    # ---- Optimizers ----

    def create_optimizer(self, config: abi.Config, pieces: Any) -> tuple[int, int | None]:
        """Returns a serial number, which is the same on all ranks, and the handle."""
        self.destroy_dropped()
        handle = create(
            "optimizer_create_sized", self.handle, config, pieces, len(pieces), abi.SIZES
        )
        self._created += 1
        self._optimizers[self._created] = (handle, config)
        return self._created, handle

    def replan(self, serial: int, config: abi.Config, pieces: Any, stream: int | None) -> None:
        """Plans an optimizer again, with its state. If this fails, the old plan stays."""
        handle, _old_config = self._optimizers[serial]
        call("optimizer_replan", handle, config, pieces, len(pieces), stream)
        self._optimizers[serial] = (handle, config)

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
        while True:
            try:
                call("world_allgather", self.handle, mine, len(mine), everything)
                break
            except Error as error:
                if error.status != "mismatch":
                    raise
                if not self.settle_mismatch(leaving=False):
                    _advise(error)  # here, a mismatch can only mean that ranks are in other calls
                    raise
        raw = everything.raw
        return [raw[at : at + len(mine)] for at in range(0, len(raw), len(mine))]

    def settle_mismatch(self, leaving: bool) -> bool:
        """Follows a call in which ranks differed. Says whether some rank is `leaving` its call.

        Ctrl-C may find one rank just inside a step and another just outside, which goes on to
        save. The first then leaves its step untaken, and the second asks again.
        """
        flags = ctypes.create_string_buffer(self.trainers)
        try:
            call("world_allgather", self.handle, bytes([leaving]), 1, flags)
        except Error:
            return False  # the first error says more
        return any(flags.raw)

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

    @staticmethod
    @contextmanager
    def advising(advice: str) -> Iterator[None]:
        """Says what to do if the block waits long for other ranks, or they are in another call."""
        token = wait_advice.set(advice)
        try:
            yield
        except Error as error:
            if error.status in ("timeout", "transport"):
                _advise(error)
            raise
        finally:
            wait_advice.reset(token)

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

    def _transfer(self, tensor: torch.Tensor, peer: int, send: bool) -> None:
        if self.link is None:
            assert self.store is not None
            self.link = Link(self.store, self.rank, self.trainers, self.timeout_ms)
            self.link.close_with(self)
        self.link.transfer(tensor, peer, send, self.timeout_ms)

    def send(self, tensor: torch.Tensor, peer: int) -> None:
        self._transfer(tensor, peer, send=True)

    def receive(self, tensor: torch.Tensor, peer: int) -> torch.Tensor:
        self._transfer(tensor, peer, send=False)
        return tensor

    def _send_bytes(self, data: bytes | bytearray, peer: int) -> None:
        self.send(torch.tensor([len(data)], device="cpu"), peer)
        self.send(torch.frombuffer(bytearray(data), dtype=torch.uint8), peer)

    def _receive_bytes(self, peer: int) -> bytearray:
        data = bytearray(int(self.receive(torch.tensor([0], device="cpu"), peer)))
        self.receive(torch.frombuffer(data, dtype=torch.uint8), peer)
        return data

    def _tree(self) -> tuple[int | None, list[range]]:
        """This rank's parent in a binary tree under rank 0, and the ranks of each child's subtree.

        Objects travel along it, so that no rank needs a connection to all others. A subtree is a
        run of ranks that starts with its own root.
        """
        parent, subtree = None, range(self.trainers)
        while True:
            below = subtree[1:]
            halves = [half for half in (below[: len(below) // 2], below[len(below) // 2 :]) if half]
            if subtree[0] == self.rank:
                return parent, halves
            parent, subtree = subtree[0], next(half for half in halves if self.rank in half)

    def gather(self, mine: Any) -> Iterator[Any]:
        """On rank 0, yields each rank's value in turn, so that it need hold only one at a time."""
        parent, subtrees = self._tree()
        below = (self._receive_bytes(subtree[0]) for subtree in subtrees for _ in subtree)
        if parent is None:
            yield mine
            yield from map(pickle.loads, below)
            return
        self._send_bytes(pickle.dumps(mine), parent)
        for data in below:
            self._send_bytes(data, parent)

    def scatter(self, values: Sequence[Any]) -> Any:
        """Gives each rank its item of rank 0's `values`."""
        parent, subtrees = self._tree()
        if parent is not None:
            values = pickle.loads(self._receive_bytes(parent))
        for subtree in subtrees:
            theirs = values[subtree.start - self.rank : subtree.stop - self.rank]
            self._send_bytes(pickle.dumps(theirs), subtree[0])
        return values[0]

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value. It travels once to each rank, as pickle writes a repeated object once."""
        return self.scatter([value] * self.trainers)

    def collect(self, mine: Any, root: int) -> list[Any]:
        """Every rank's value on `root`, and an empty list on the others."""
        values = list(self.gather(mine))
        return list(self.scatter([values if rank == root else [] for rank in range(self.trainers)]))

    def claim(self, keys: Iterable[Key]) -> set[Key]:
        """The keys that no lower rank has."""
        seen: set[Key] = set()
        won = []
        for theirs in self.gather(set(keys)):
            won.append(theirs - seen)
            seen |= theirs
        return set(self.scatter(won))


def _release(handle: int | None, configs: object, pid: int) -> None:
    """`configs` keeps the allocators alive until now. A forked child has no threads to join."""
    if os.getpid() == pid:
        call("world_release", handle)
