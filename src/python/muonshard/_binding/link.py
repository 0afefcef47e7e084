"""Messages between ranks over gloo, and waits for them that a signal can end.

A wait of gloo's can be neither polled nor interrupted, and one that runs out of time closes every
connection. So threads do that waiting, and the caller waits for the threads. Two ranks connect when
they first exchange a message, so a large job does not need a socket for every pair.

The threads must end before Python shuts down. It kills a thread that asks for the GIL after that,
and inside PyTorch, even if only to free a tensor, this aborts the process.
"""

import ctypes
import logging
import os
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from datetime import timedelta
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist

from . import abi, signals
from .library import Error, callback_failures

_OBJECT_TAG = 100  # past the library's slots
_UNUSED_TAG = 101
_NO_DEADLINE = timedelta(days=365)
_PERIOD_SECONDS = 0.2  # between a watcher's looks at a wait
_NAMED_RANKS = 8

_log = logging.getLogger("muonshard")
# What a user can do about a long wait in the current call.
wait_advice = ContextVar("wait_advice", default="")


def name_ranks(ranks: Iterable[int]) -> str:
    listed = sorted(set(ranks))
    more = " and others" if len(listed) > _NAMED_RANKS else ""
    return f"rank{'s' * (len(listed) > 1)} {', '.join(map(str, listed[:_NAMED_RANKS]))}{more}"


class Watcher:
    """Looks in on a rank's waits: says whom a long one is for, and lets signals end it."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        # It doubles with each report, so that a wait which is routine in this job falls silent.
        self._report_seconds = 10.0

    def look(
        self,
        seconds: float,
        peers: Callable[[], Iterable[int]],
        *,
        in_step: bool = False,
        free_to_leave: bool = False,
    ) -> None:
        """Raises to end the wait: for one signal if it is `free_to_leave`, or else for a second."""
        if seconds >= self._report_seconds:
            self._report_seconds *= 2
            self._report("has waited", seconds, peers())
        try:
            if free_to_leave:
                signals.run_due()
            elif signals.answer_in_wait(state_is_whole=not in_step):
                _log.warning(
                    "muonshard: rank %d will stop after this call, which waits for %s. Press Ctrl-C"
                    " again to give up now, and lose the connections that a save needs",
                    self._rank,
                    name_ranks(peers()),
                )
        except BaseException:
            self._report("was interrupted after waiting", seconds, peers())
            raise

    def _report(self, what: str, seconds: float, peers: Iterable[int]) -> None:
        text = f"muonshard: rank {self._rank} {what} {seconds:.0f} s for {name_ranks(peers)}"
        _log.warning("%s", f"{text}. {advice}" if (advice := wait_advice.get()) else text)


@lru_cache(maxsize=4096)
def _bytes_at(address: int, count: int) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_char * count).from_address(address), dtype=torch.uint8)


def _open_gloo(store: dist.Store, rank: int, size: int, timeout_ms: int) -> tuple[Any, int]:
    """A group that torch.distributed does not know, so no traffic of the trainer's can cross it.

    Also returns the number of its network interfaces, among which gloo deals out the tags.
    """
    gloo: Any = dist.ProcessGroupGloo
    names = filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
    devices = [gloo.create_device(interface=name, lazy_init=True) for name in names]
    options = gloo._Options()
    options._devices = devices or [gloo.create_default_device(lazy_init=True)]
    options._timeout, options._threads = timedelta(milliseconds=timeout_ms), 1
    return gloo(dist.PrefixStore("gloo", store), rank, size, options), len(options._devices)


class _Batch:
    """Transfers that are waited for together. Each is known by its index in `peers`."""

    def __init__(self, peers: list[int]) -> None:
        self.peers = peers
        self.started: deque[tuple[int, Any]] = deque()  # with gloo's handles; no thread has them
        self.finished: list[int] = []
        self.failure: str | None = None
        self.over: queue.SimpleQueue[None] = queue.SimpleQueue()

    def fail(self, index: int, error: RuntimeError) -> None:
        self.failure = self.failure or f"lost rank {self.peers[index]}: {error}"
        self.over.put(None)

    def finish(self, index: int, work: Any) -> None:
        try:
            work.wait(_NO_DEADLINE)
        except RuntimeError as error:
            self.fail(index, error)
            return
        self.finished.append(index)
        if len(self.finished) == len(self.peers):
            self.over.put(None)

    def drain(self) -> None:
        """Several threads may run this at once."""
        with suppress(IndexError):
            while self.started:
                self.finish(*self.started.popleft())


def _drain_each(batches: "queue.SimpleQueue[_Batch | None]") -> None:
    while batch := batches.get():
        batch.drain()


def _hang_up(gloo: Any, peer: int, tag: int) -> None:
    """Waits for a message that will not come, as running out of time makes gloo disconnect."""
    with suppress(RuntimeError):
        gloo.recv([torch.empty(1, device="cpu")], peer, tag).wait(timedelta(milliseconds=1))


# A tensor, the peer, and whether the tensor is sent.
_Transfer = tuple[torch.Tensor, int, bool]


class Link:
    """A gloo group as a muon_link, in `table`, and as a way to send tensors."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout_ms: int) -> None:
        self._gloo, self._interfaces = _open_gloo(store, rank, size, timeout_ms)
        self._pid = os.getpid()
        self.watcher = Watcher(rank)
        self._connected: set[tuple[int, int]] = set()  # peers, each with an interface
        self._batches: dict[int, _Batch] = {}  # by tag, until they are over
        self._messages: dict[int, list[abi.Message]] = {}
        self._queues: dict[int, queue.SimpleQueue[_Batch | None]] = {}  # of each tag's thread
        self._threads: list[threading.Thread] = []
        self._connecting: set[threading.Thread] = set()
        post, wait = abi.Post(self._post), abi.Await(self._wait)
        self.table = abi.Link(None, rank, size, post, wait)

    def _add_thread(
        self, target: Callable[..., None], *arguments: Any, connecting: bool = False
    ) -> None:
        thread = threading.Thread(target=target, args=arguments, name="muonshard", daemon=True)
        if connecting:
            self._connecting.add(thread)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _connect(self, gloo: Any, batch: _Batch, tag: int, transfers: dict[int, _Transfer]) -> None:
        """Runs the first transfers with one peer. Starting them waits until the peer does too."""
        works = {}
        try:
            for index, (tensor, peer, send) in transfers.items():
                works[index] = (gloo.send if send else gloo.recv)([tensor], peer, tag)
        except RuntimeError as error:
            self._connecting.discard(threading.current_thread())
            batch.fail(index, error)
            return
        self._connected.add((peer, tag % self._interfaces))
        self._connecting.discard(threading.current_thread())
        if self._gloo is None:  # the link was closed meanwhile
            _hang_up(gloo, peer, _UNUSED_TAG * self._interfaces + tag % self._interfaces)
        for index, work in works.items():
            batch.finish(index, work)

    def _start(self, tag: int, transfers: list[_Transfer]) -> None:
        gloo, interface = self._gloo, tag % self._interfaces
        if gloo is None:
            raise Error("an interrupted wait closed the connections to other ranks", "transport")
        batch = self._batches[tag] = _Batch([peer for _, peer, _ in transfers])
        strangers: dict[int, dict[int, _Transfer]] = {}
        for index, (tensor, peer, send) in enumerate(transfers):
            if (peer, interface) in self._connected:
                batch.started.append(
                    (index, (gloo.send if send else gloo.recv)([tensor], peer, tag))
                )
            else:
                strangers.setdefault(peer, {})[index] = transfers[index]
        for first in strangers.values():
            self._add_thread(self._connect, gloo, batch, tag, first, connecting=True)
        if tag not in self._queues:
            batches: queue.SimpleQueue[_Batch | None] = queue.SimpleQueue()
            try:
                self._add_thread(_drain_each, batches)
            except RuntimeError:
                if threading.main_thread().is_alive():
                    raise
                return  # Python 3.12.0 to 3.12.2 start no thread for an exit handler
            self._queues[tag] = batches
        # The thread wakes while the messages travel, and not only when the caller needs them.
        self._queues[tag].put(batch)

    def _finishes(self, tag: int, seconds: float | None) -> bool:
        batch = self._batches[tag]
        if tag not in self._queues:
            batch.drain()
        try:
            batch.over.get(timeout=seconds)
        except queue.Empty:
            # One more thread finds out which peers are only queued behind a late one.
            if batch.started:
                self._add_thread(batch.drain)
            return False
        if batch.failure:
            raise Error(batch.failure, "transport")
        del self._batches[tag]
        # An exit handler is calling, and no later one may come to end the threads.
        if not self._batches and not threading.main_thread().is_alive():
            self._end_threads()
        return True

    def _post(self, _: int, slot: int, messages: Any, count: int) -> int:
        try:
            self._messages[slot] = listed = messages[:count]
            self._start(slot, [(_bytes_at(m.data, m.bytes), m.peer, m.send) for m in listed])
        except BaseException as error:
            callback_failures.append(error)
            return abi.STATUS.index("transport")
        return 0

    def _wait(self, _: int, slot: int, timeout_ms: int) -> int:
        try:
            batch = self._batches[slot]
            over = self._finishes(slot, timeout_ms / 1000)
            finished = batch.finished.copy()
            if not over and len(finished) == len(batch.peers):  # the last one came just now
                self._finishes(slot, None)
            for index in finished:
                self._messages[slot][index].done = True
        except BaseException as error:
            callback_failures.append(error)
            return abi.STATUS.index("transport")
        return 0

    def transfer(self, tensor: torch.Tensor, peer: int, send: bool, timeout_ms: int) -> None:
        start = time.monotonic()
        with signals.deferred():
            self._start(_OBJECT_TAG, [(tensor, peer, send)])
            try:
                while not self._finishes(_OBJECT_TAG, _PERIOD_SECONDS):
                    waited = time.monotonic() - start
                    if 1000 * waited > timeout_ms:
                        raise Error(f"no answer within {waited:.0f} s from rank {peer}", "timeout")
                    self.watcher.look(waited, lambda: [peer])
            except BaseException:
                self.close()
                raise

    def close_with(self, owner: object) -> None:
        """Closes when `owner` is collected. At exit it stays open, as a later handler may save."""
        weakref.finalize(owner, self.close).atexit = False  # type: ignore[misc]
        weakref.finalize(owner, self._prepare_for_exit)

    def _prepare_for_exit(self) -> None:
        if self._batches:
            self.close()  # nothing else ends the threads' waits
        elif os.getpid() == self._pid:
            self._end_threads()

    def _end_threads(self) -> None:
        """The next transfer starts new ones."""
        while self._queues:
            self._queues.popitem()[1].put(None)
        # Nothing ends a wait for a connection but its deadline.
        for thread in set(self._threads) - self._connecting - {threading.current_thread()}:
            thread.join()

    def close(self) -> None:
        """Not collective."""
        if self._gloo is None or os.getpid() != self._pid:
            return
        gloo, self._gloo = self._gloo, None
        for peer, interface in list(self._connected) if self._batches else ():
            _hang_up(gloo, peer, _UNUSED_TAG * self._interfaces + interface)
        self._end_threads()
        self._batches.clear()
