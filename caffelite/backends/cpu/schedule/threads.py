"""Runs a list of kernel calls on all cores in one native call.

Each step is cut into tasks. A thread takes its own share in order, then helps with the others', and waits until the
step is done. Nobody waits for a thread that has not claimed a task, so a sleeping worker only costs its help. Tasks
do not depend on who runs them, which makes results repeatable. A caller that finds the workers busy works alone, and a
forked child starts workers of its own.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from caffelite.backends.cpu.compiler import dsl
from caffelite.backends.cpu.compiler.dsl import (
    I32,
    I64,
    Floats,
    Int,
    Ints,
    Pointer,
    Value,
    Variable,
    loop,
    when,
    while_,
)
from caffelite.backends.cpu.compiler.jit import kernel
from caffelite.backends.cpu.target import TARGET, require_runnable
from caffelite.blob import Array, aligned_zeros
from caffelite.support import cores

# Words of the control block. Each counter has two cache lines, since lines are fetched in pairs.
SPACING = 16
EPOCH, JOB, INSIDE, DONE, CLAIMS = 0, 1, SPACING, 2 * SPACING, 3 * SPACING
PAUSES_PER_YIELD = 64
IDLE_YIELDS = 1000  # a millisecond or two, which bridges the Python between passes
FLUSH_DENORMALS = 0x8040


class Step(NamedTuple):
    function: Int
    arguments: Int
    tasks: Int


class Job(NamedTuple):
    steps: Ints
    count: Int
    threads: Int
    scratch: Floats
    scratch_size: Int


def _load(word: Pointer) -> Value:
    return Value(dsl.builder.load_atomic(word.ir, "seq_cst", 8))


def _add(word: Pointer, amount: Value | int) -> None:
    dsl.builder.atomic_rmw("add", word.ir, (dsl.constant(0) + amount).ir, "seq_cst")


def _spin_while(condition: Any, give_way: Value, patience: int | None = None) -> None:
    spins = Variable(0)
    with while_(lambda: condition() & (spins.value < patience) if patience else condition()):
        spins.value += 1
        if TARGET.is_x86:
            dsl.intrinsic("llvm.x86.sse2.pause", ir.VoidType())
        else:  # YIELD does nothing on most Arm cores, while ISB waits about as long as x86's PAUSE
            dsl.intrinsic("llvm.aarch64.isb", ir.VoidType(), I32(15))
        with when((spins.value % PAUSES_PER_YIELD).equals(0)):
            dsl.call(give_way, 0)


@contextmanager
def _denormals_flushed() -> Iterator[None]:
    if not TARGET.is_x86:  # Arm cores handle them at full speed
        yield
        return
    modes = dsl.local_array(2, I32)
    before, during = (dsl.builder.bitcast((modes + i).ir, ir.IntType(8).as_pointer()) for i in range(2))
    dsl.intrinsic("llvm.x86.sse.stmxcsr", ir.VoidType(), before)
    modes[1] = modes[0] | FLUSH_DENORMALS
    dsl.intrinsic("llvm.x86.sse.ldmxcsr", ir.VoidType(), during)
    yield
    dsl.intrinsic("llvm.x86.sse.ldmxcsr", ir.VoidType(), before)


def _take_tasks(control: Pointer, job: Job, index: Value, step: Step, me: Value | int, scratch: Pointer) -> None:
    """A share's claim word holds the step in its upper half and the tasks taken in its lower, so it is never reset."""
    finished = Variable(0)
    for turn in loop(job.threads):
        owner = (turn + me) % job.threads
        first, end = dsl.share(step.tasks, job.threads, owner)
        claim, base = control + CLAIMS + owner * SPACING, index << 32
        seen = Variable(_load(claim))
        with while_(lambda: dsl.most(seen.value - base, 0) < end - first):  # noqa: B023
            taken = dsl.most(seen.value - base, 0)
            swap = dsl.builder.cmpxchg(claim.ir, seen.value.ir, (base + taken + 1).ir, "seq_cst")
            with when(Value(dsl.builder.extract_value(swap, 1))):
                dsl.call(step.function, step.arguments, first + taken, scratch)
                finished.value += 1
            seen.value = _load(claim)
    with when(finished.value > 0):
        _add(control + DONE, finished.value)


def _work(control: Pointer, job: Job, me: Value, give_way: Value) -> None:
    scratch, due = job.scratch + me * job.scratch_size, Variable(0)
    with _denormals_flushed():
        for index in loop(job.count):
            step = dsl.read_record(Step, job.steps + index * len(Step._fields))
            due.value += step.tasks
            for alone in dsl.either(step.tasks.equals(1)):
                if alone:
                    with when(me.equals(0)):
                        dsl.call(step.function, step.arguments, 0, scratch)
                        _add(control + DONE, 1)
                else:
                    _take_tasks(control, job, index, step, me, scratch)
            _spin_while(lambda: _load(control + DONE) < due.value, give_way)


@kernel()
def lead(control: Pointer, job_address: Value, give_way: Pointer) -> None:
    """Open the job, which makes the epoch odd, work on it, close it, and wait for the workers to leave."""
    job = dsl.read_record(Job, job_address.pointer(I64))
    control[JOB], control[DONE] = job_address, 0
    for thread in loop(job.threads):
        control[CLAIMS + thread * SPACING] = 0
    _add(control + EPOCH, 1)
    _work(control, job, dsl.constant(0), give_way.address)
    _add(control + EPOCH, 1)
    _spin_while(lambda: _load(control + INSIDE) > 0, give_way.address)


@kernel()
def follow(control: Pointer, me: Value, give_way: Pointer) -> None:
    """Join every job that opens, and return once none has for a while."""
    last, lively = Variable(0), Variable(1)

    def is_old(epoch: Value) -> Value:
        return (epoch & 1).equals(0) | epoch.equals(last.value)

    with while_(lambda: lively.value > 0):
        before = _load(control + EPOCH)
        _spin_while(lambda: is_old(_load(control + EPOCH)), give_way.address, IDLE_YIELDS * PAUSES_PER_YIELD)
        _add(control + INSIDE, 1)
        epoch = _load(control + EPOCH)
        for old in dsl.either(is_old(epoch)):
            if old:
                lively.value = epoch - before
            else:
                last.value = epoch
                job = dsl.read_record(Job, control[JOB].pointer(I64))
                with when(me < job.threads):
                    _work(control, job, me, give_way.address)
        _add(control + INSIDE, -1)


@cache
def _entry_points() -> tuple[Any, Any, int | None]:
    require_runnable()
    native = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
    give_way = ctypes.WinDLL("kernel32").SwitchToThread if os.name == "nt" else ctypes.CDLL(None).sched_yield  # type: ignore[attr-defined]
    return native(int(lead.address())), native(int(follow.address())), ctypes.cast(give_way, ctypes.c_void_p).value


def request_entry_points() -> None:
    """Let them be compiled while a program is planned."""
    lead.address()
    follow.address()


def control_block(threads: int) -> tuple[Array, int]:
    """The words through which threads share a job, and their address."""
    words = aligned_zeros(CLAIMS + threads * SPACING, np.int64)
    return words, words.ctypes.data


class _Workers:
    def __init__(self, size: int) -> None:
        self.size = size
        self.memory, self.control = control_block(size)
        self.is_busy = self.is_retired = False
        self.alarms: list[threading.Event] = []  # of the workers that sleep
        for number in range(1, size):
            threading.Thread(target=self._serve, args=[number], name=f"caffelite-{number}", daemon=True).start()

    def _serve(self, number: int) -> None:
        _, follow_jobs, give_way = _entry_points()
        alarm = threading.Event()
        while not self.is_retired:
            alarm.clear()
            self.alarms.append(alarm)
            if not (self.is_busy or self.is_retired):  # asked after leaving the alarm, so that no change is missed
                alarm.wait()
            follow_jobs(self.control, number, give_way)

    def retire(self) -> None:
        self.is_retired = True
        while self.alarms:
            self.alarms.pop().set()


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock, self.workers = threading.Lock(), _Workers(1)

    def run(self, job: int, threads: int, private_control: tuple[Array, int]) -> None:
        """Run the `Job` at this address. `private_control` serves if the caller has to work alone."""
        lead_job, _, give_way = _entry_points()
        if threads == 1 or self.lock.locked():
            lead_job(private_control[1], job, give_way)
            return
        with self.lock:
            # Workers beyond the number that the user has set would spin through every job.
            if self.workers.size != threads and not threads < self.workers.size <= cores.threads:
                self.workers.retire()
                self.workers = _Workers(threads)
            try:
                self.workers.is_busy = True
                while self.workers.alarms:
                    self.workers.alarms.pop().set()
                lead_job(self.workers.control, job, give_way)
            finally:
                self.workers.is_busy = False


_pool = _Pool()
run_job = _pool.run
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)
