"""Holds back Python's signal handlers while the optimizer's state is half changed.

Python runs a handler in the main thread, between any two bytecodes, and Ctrl-C's raises an
exception there. Masking the signal would not help, since the kernel would hand it to another
thread and Python would still run the handler. So each handler is swapped for one that takes a
note, and runs when the block ends. A signal that has no Python handler is left alone.

To leave a wait for other ranks loses the connections to them, and no rank can know whether a peer
is late or will never come. So the user decides: a signal lets the call end, and a second gives up.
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
        self.held: tuple[int, BaseException] | None = None  # a signal, and what its handler raised
        self.in_handler = False
        self.insisted = False
        self.announced = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.open:
            # torchrun passes a second Ctrl-C on as SIGTERM.
            if self.held:
                first = self.held[0]
                self.insisted |= number in (_signal.SIGINT, first)
                self.insisted |= number == _signal.SIGTERM and first == _signal.SIGINT
            if _signal.SIGINT in self.pending:
                self.insisted |= number in (_signal.SIGINT, _signal.SIGTERM)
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

    def due(self) -> list[int]:
        return [number for number in self.pending if number not in self.postponed]

    def raise_held(self) -> None:
        if self.held:
            (_, error), self.held = self.held, None
            raise error

    def __exit__(self, *_: object) -> None:
        """Puts the handlers back, and runs each that is due, even if an earlier one raises."""
        _this_thread.deferral = None
        self.open = False
        for number, handler in self.handlers.items():
            if _signal.getsignal(number) is self:
                _swap(number, handler)
        if self.pending or self.held:
            with ExitStack() as due:
                # The frames would keep their variables, and so whole optimizers, alive.
                due.callback(self.pending.clear)
                for number, frame in reversed(self.pending.items()):
                    due.callback(self.handlers[number], number, frame)
                self.raise_held()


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


def run_due() -> None:
    """Inside `deferred()`, runs the handlers that are due, and raises what they raise or raised.

    A handler that calls the optimizer, as to save, is stopped there and run again after the block.
    """
    if deferral := _this_thread.deferral:
        for number in deferral.due():
            deferral.run_early(number)
        deferral.raise_held()


def answer_in_wait(state_is_whole: bool) -> bool:
    """Lets signals act on a wait for other ranks. Raises if the user insists, with a second one.

    Otherwise handlers run only if `state_is_whole`, and what one raises is held until the block
    ends. Returns True the first time that an exception or a Ctrl-C waits for that.
    """
    deferral = _this_thread.deferral
    if deferral is None:
        return False
    if deferral.insisted:
        deferral.insisted = False
        run_due()
        if _signal.SIGINT in deferral.postponed:  # its handler wants to save, which it cannot yet
            raise KeyboardInterrupt
    for number in deferral.due() if state_is_whole and not deferral.held else ():
        try:
            deferral.run_early(number)
        except BaseException as error:
            deferral.held = (number, error)
            break
    if deferral.announced:
        return False
    deferral.announced = bool(deferral.held) or _signal.SIGINT in deferral.pending
    return deferral.announced
