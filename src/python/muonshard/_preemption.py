"""Lets a trainer outlive a scheduler's signals for long enough to save.

Slurm signals every process of a job. A DataLoader worker would die of that, and PyTorch would then
raise in the trainer before it could save. So the trainer only notes the signals, and the processes
that it starts through `multiprocessing` obey them only when the trainer itself is the sender.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess

import torch.distributed as dist
from torch.utils.data import get_worker_info

from ._binding.library import Error
from ._binding.world import World
from ._launch import world_of

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_start_process = BaseProcess.start
_signalled = False


def _note_signal(*_: object) -> None:
    global _signalled
    _signalled = True


@contextmanager
def _signals_blocked() -> Iterator[None]:
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _obey_only(parent: int) -> None:
    """Takes a child's signals. The parent's `terminate()` must work, or the parent cannot exit."""
    while True:
        received = signal.sigwaitinfo(_SIGNALS)
        if received.si_pid != parent:
            continue
        if received.si_signo == signal.SIGTERM and get_worker_info() is not None:
            os._exit(0)  # as PyTorch's own handler does; it reports any other end as a fault
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [received.si_signo])
        signal.raise_signal(received.si_signo)
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)


def _run_shielded(process: BaseProcess, parent: int) -> None:
    """Stands in for `process.run()`, in the child."""
    # A fork server that was running already has not passed the mask on.
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=_obey_only, args=[parent], daemon=True).start()
    type(process).run(process)


def _start_shielded(process: BaseProcess) -> None:
    """Stands in for `Process.start()`.

    A child inherits blocked signals, through fork and exec, so it is safe from its first moment. A
    handler would not do: a DataLoader worker replaces it with PyTorch's.
    """
    vars(process)["run"] = partial(_run_shielded, process, os.getpid())
    try:
        with _signals_blocked():
            _start_process(process)
    finally:
        del vars(process)["run"]


class Preemption:
    """Turns a scheduler's SIGTERM or SIGUSR1 into a request to stop, on which all ranks agree.

    Make it early, in the main thread, and before any DataLoader starts its workers. It replaces the
    program's handlers for the two signals. Processes that `multiprocessing` starts from then on,
    DataLoader workers included, ignore the signals unless their parent sends them.

    Args:
        process_group: The ranks that must agree. None means all trainers.

    >>> preemption = muonshard.Preemption()
    >>> preemption.requested()  # ask after each step; if True, save and exit with status 0
    False
    """

    def __init__(self, process_group: dist.ProcessGroup | None = None) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise Error("make muonshard.Preemption() in the main thread, which handles signals")
        self._group = process_group
        self._world: World | None = None
        for number in _SIGNALS:
            signal.signal(number, _note_signal)
        # multiprocessing launches this helper without start(), so SIGUSR1 would kill it.
        with _signals_blocked():
            resource_tracker.ensure_running()
        BaseProcess.start = _start_shielded  # type: ignore[method-assign,assignment]

    def requested(self) -> bool:
        """Collective. Returns whether any rank has had a signal. Once true, it stays true.

        The ranks exchange one byte each, in host memory, so this does not wait for a GPU.
        """
        self._world = self._world or world_of(self._group)
        return b"\1" in self._world.allgather(bytes([_signalled]))
