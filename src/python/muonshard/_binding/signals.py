"""Holds back Python's signal handlers while the optimizer's state is half changed.

Python runs a handler in the main thread, between any two bytecodes, and Ctrl-C's raises an
exception there. Masking the signal would not help, since the kernel would hand it to another
thread and Python would still run the handler. So each handler is swapped for one that takes a
note, and runs when the block ends. A signal that has no Python handler is left alone.
"""

import _signal  # type: ignore[import-not-found]  # signal's wrappers make a scan 30 times as slow
import ctypes
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from itertools import compress
from types import FrameType
from typing import Any

_Handler = Callable[[int, FrameType | None], Any]
_SIGNALS = tuple(_signal.valid_signals())
_Action = ctypes.c_uint64 * 32  # room for a struct sigaction
_sigaction = ctypes.PyDLL(None).sigaction


def _swap(number: int, handler: _Handler) -> None:
    """Changes Python's handler alone. The kernel's may be a library's, such as faulthandler's."""
    action = _Action()
    _sigaction(number, None, action)
    try:
        _signal.signal(number, handler)
    finally:
        _sigaction(number, action, None)


class _Postponed(BaseException):
    """Stops a handler that calls the optimizer while the optimizer is calling it."""


class _Deferral:
    """The handlers that one outermost `deferred()` has replaced, and the signals that came."""

    def __init__(self) -> None:
        self.open = True
        self.handlers: dict[int, _Handler] = {}
        self.pending: dict[int, FrameType | None] = {}
        self.postponed: set[int] = set()
        self.in_handler = False
        self.insisted = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.open:
            self.insisted |= number == _signal.SIGINT and number in self.pending
            self.pending[number] = frame
        else:
            # Another signal's handler raised before this one was put back.
            _swap(number, self.handlers[number])
            self.handlers[number](number, frame)

    def __enter__(self) -> None:
        try:
            for number in compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS))):
                self.handlers[number] = _signal.getsignal(number)
                _swap(number, self)
            _this_thread.deferral = self
        except BaseException:
            self.__exit__()
            raise

    def run_early(self, number: int) -> None:
        frame, self.in_handler = self.pending.pop(number), True
        try:
            self.handlers[number](number, frame)
        except _Postponed:
            self.pending[number] = frame
            self.postponed.add(number)
        finally:
            self.in_handler = False

    def __exit__(self, *_: object) -> None:
        """Puts the handlers back, and runs each that is due, even if an earlier one raises."""
        _this_thread.deferral = None
        self.open = False
        for number, handler in self.handlers.items():
            if _signal.getsignal(number) is self:
                _swap(number, handler)
        if self.pending:
            with ExitStack() as due:
                for number, frame in reversed(self.pending.items()):
                    due.callback(self.handlers[number], number, frame)
        # The frames would keep their variables, and so whole optimizers, alive.
        self.pending.clear()


class _Thread(threading.local):
    deferral: _Deferral | None = None


_this_thread = _Thread()
_NOTHING = nullcontext()


def deferred() -> AbstractContextManager[None]:
    """Runs the handlers of signals that arrive in the block only after it. Blocks may nest."""
    outer = _this_thread.deferral
    if outer and outer.in_handler:
        raise _Postponed
    if outer or threading.current_thread() is not threading.main_thread():
        return _NOTHING
    return _Deferral()


def run_due(only_if_insisted: bool = False) -> None:
    """Inside `deferred()`, runs the handlers that are due, so that one may end a long wait.

    A handler that calls the optimizer, as to save, is stopped there and run again after the block.
    To insist is to press Ctrl-C twice.
    """
    deferral = _this_thread.deferral
    if deferral and (deferral.insisted or not only_if_insisted):
        for number in set(deferral.pending) - deferral.postponed:
            deferral.run_early(number)
