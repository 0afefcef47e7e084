"""Signals on several ranks. Those that lose the world each get a process group of their own."""

import contextlib
import logging
import signal
from functools import partial

import pytest
import torch.distributed as dist

import muonshard
from interrupts import Signalling
from ranks import on, scratch
from support import bare, gradient_a, near, step, update_u, zeros


@contextlib.contextmanager
def alarm(seconds, handler=signal.default_int_handler):
    previous = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@contextlib.contextmanager
def when_told_to_press_again(react):
    """Yields the lines that are logged in the block."""
    lines = []

    def note(record):
        lines.append(record.getMessage())
        if "Ctrl-C again" in lines[-1]:
            react()

    logging.getLogger("muonshard").addFilter(note)
    try:
        yield lines
    finally:
        logging.getLogger("muonshard").removeFilter(note)


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def expect_interrupted_wait(optimizer, peers, signals):
    told = when_told_to_press_again(press_ctrl_c)
    with told as lines, pytest.raises(KeyboardInterrupt), alarm(0.5):
        step(optimizer, gradient_a())
    assert sum("Ctrl-C again" in line for line in lines) == signals - 1
    assert lines[-1].endswith(f"for {peers}")


def step_with_ctrl_c(optimizer, react):
    """The rate becomes 2, since a step reads only one that has changed."""
    optimizer.param_groups[0]["lr"] = lr = Signalling(2)
    lr.numbers = [signal.SIGINT]
    with when_told_to_press_again(react), pytest.raises(KeyboardInterrupt):
        step(optimizer, gradient_a())
    optimizer.param_groups[0]["lr"] = 2


def check_a_wait_for_a_peer_can_be_interrupted_and_names_it():
    group, rank = dist.new_group([0, 1, 2]), dist.get_rank()
    weight = zeros(2, 2)
    if rank == 3:
        return
    optimizer = bare([weight], process_group=group)
    if rank == 0:  # before the ranks have connected, which loses nothing
        expect_interrupted_wait(optimizer, "ranks 1, 2", signals=1)
    dist.barrier(group)
    step(optimizer, gradient_a())
    if rank == 0:
        expect_interrupted_wait(optimizer, "ranks 1, 2", signals=2)
    dist.barrier(group)
    with pytest.raises(muonshard.Error):
        step(optimizer, gradient_a())
    near(weight, -update_u())


@on(2)
def check_one_ctrl_c_lets_a_late_peer_come_and_loses_nothing(group, rank):
    store = group.get_group_store()
    for peer_steps in (True, False):
        weight = zeros(2, 2)
        optimizer = bare([weight], process_group=group)
        step(optimizer, gradient_a())
        key = f"told {peer_steps}"
        if rank == 0:
            step_with_ctrl_c(optimizer, partial(store.set, key, ""))
        else:
            optimizer.param_groups[0]["lr"] = 2
            store.wait([key])
            if peer_steps:
                step(optimizer, gradient_a())
        optimizer.save_checkpoint(scratch(key))
        near(weight, -(1 + 2 * peer_steps) * update_u(), 0.03)


def expect_second_signal_ends_wait(number, handler):
    """`handler` is that signal's, and gets the optimizer."""
    group, rank = dist.new_group([0, 1]), dist.get_rank()
    if rank > 1:
        return
    optimizer = bare([zeros(2, 2)], process_group=group)
    step(optimizer, gradient_a())
    if rank == 0:
        previous = signal.signal(number, lambda *_: handler(optimizer))
        step_with_ctrl_c(optimizer, partial(signal.raise_signal, number))
        signal.signal(number, previous)
    dist.barrier(group)


def check_a_second_ctrl_c_ends_a_wait_even_if_its_handler_wants_to_save():
    expect_second_signal_ends_wait(signal.SIGINT, muonshard.Muon.state_dict)


def check_a_second_ctrl_c_ends_a_wait_as_the_sigterm_that_torchrun_makes_of_it():
    expect_second_signal_ends_wait(signal.SIGTERM, lambda _: None)  # as Preemption's


@on(2)
def check_a_handler_that_saves_during_a_wait_gets_the_whole_step(group, rank):
    optimizer, store, seen = bare([zeros(2, 2)], process_group=group), group.get_group_store(), []

    def save(*_):
        store.set("signalled", "")
        seen.append(int(optimizer.state_dict()["state"][0]["step"]))

    step(optimizer, gradient_a())
    if rank == 0:
        with alarm(1, save):
            step(optimizer, gradient_a())
    else:
        store.wait(["signalled"])
        step(optimizer, gradient_a())
        save()
    assert seen == [2]


@on(2)
def check_a_rank_interrupted_in_a_step_saves_with_one_that_never_began_it(group, rank):
    for steps in (0, 1):
        weight, lr = zeros(2, 2), Signalling(2)
        optimizer = bare([weight], process_group=group)
        for _ in range(steps):
            step(optimizer, gradient_a())
        dist.barrier(group)
        if rank == steps:
            optimizer.param_groups[0]["lr"], lr.numbers = lr, [signal.SIGINT]
            with pytest.raises(KeyboardInterrupt):
                step(optimizer, gradient_a())
            optimizer.param_groups[0]["lr"] = 1
        optimizer.save_checkpoint(scratch(f"interrupted{steps}"))
        step(optimizer, gradient_a())
        near(weight, -(steps + 1) * update_u(), 0.02)
