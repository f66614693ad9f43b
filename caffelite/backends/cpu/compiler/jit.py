"""Compiles each variant of a kernel once, on all cores, and keeps it on disk for later processes.

Planning asks for addresses and goes on, while helper threads translate the IR. Only the first run waits, and it helps.
"""

from __future__ import annotations

import atexit
import gc
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from caffelite.backends.cpu.compiler import codegen, dsl, store
from caffelite.backends.cpu.compiler.builder import Builder
from caffelite.support import cores
from caffelite.support.log import log

Item = TypeVar("Item")

SPARE_DELAY = 2.0  # seconds in which nothing was compiled, after which variants for other sizes are

_lock = threading.RLock()  # for everything here but `_waiting`, which is all that helpers touch
_unfinished: dict[Address, codegen.Translation] = {}
_waiting: deque[codegen.Translation] = deque()  # for a thread to run them
_helpers: list[threading.Thread] = []
_last_compile: float | None = None


@contextmanager
def _no_collection() -> Iterator[None]:
    """IR is many small objects that die together. Searching them for garbage before that takes a fifth of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Address:
    """Where one variant's machine code lies. `int` of it waits until it does."""

    def __init__(self, kernel: Kernel, variant: tuple[Hashable, ...]) -> None:
        self.name = kernel.emit.__name__
        self.file_name = f"{self.name}-{store.digest((kernel.emit.__module__, variant), 24)}"
        self._kernel, self._variant = kernel, variant
        self._code: bytes | None = None
        self._value = 0

    def start(self, helpers: int) -> None:
        if self._code is None:
            with _lock:
                if self._code is None and self not in _unfinished:
                    self._code = store.read(self.file_name)
                    if self._code is None:
                        _unfinished[self] = codegen.Translation(self.name, self._kernel.text(self._variant))
                        _enqueue(_unfinished[self], helpers)

    def finish(self) -> None:
        _unfinished[self].run()
        self._code = _unfinished.pop(self).result()
        store.write(self.file_name, self._code)

    def __int__(self) -> int:
        if not self._value:
            with _lock:
                self.start(helpers=0)  # again, if Ctrl-C came at a bad time
                _finish_all()
                assert self._code
                self._value = self._value or codegen.load(self._code)
        return self._value


class Kernel:
    """A function `emit(arguments, task, scratch, *variant)` in the kernel language, compiled once for each variant.

    `arguments` arrives as the given NamedTuple, or without one as a pointer to its words. `scratch` is per thread.
    """

    def __init__(self, emit: Callable[..., None], record: type | None) -> None:
        self.emit, self.record = emit, record
        self._addresses: dict[tuple[Hashable, ...], Address] = {}

    def address(self, *variant: Hashable) -> Address:
        found = self._addresses.get(variant) or self._addresses.setdefault(variant, Address(self, variant))
        found.start(helpers=cores.threads if cores.threads > 1 else 0)
        return found

    def prepare(self, *variant: Hashable) -> None:
        """Compile, at leisure, a variant that another input size may need."""
        if variant not in self._addresses:
            address = self._addresses.setdefault(variant, Address(self, variant))
            if not os.path.exists(store.cache_folder() / address.file_name):
                _spares.add(address)

    @_no_collection()
    def text(self, variant: tuple[Hashable, ...]) -> str:
        function = codegen.new_function(dsl.KERNEL_TYPE)
        dsl.builder = Builder(function)
        address, task, scratch = map(dsl.Value, function.args)
        words = address.pointer(dsl.I64)
        self.emit(dsl.read_record(self.record, words) if self.record else words, task, scratch.pointer(), *variant)
        dsl.builder.ret_void()
        dsl.builder = None
        return str(function.module)


def kernel(record: type | None = None) -> Callable[[Callable[..., None]], Kernel]:
    return lambda emit: Kernel(emit, record)


def _enqueue(translation: codegen.Translation, helpers: int) -> None:
    global _last_compile
    if _last_compile is None:
        log.info("Compiling kernels for this CPU. They are kept in %s for later runs.", store.cache_folder().parent)
    _last_compile = time.monotonic()
    _waiting.append(translation)
    _helpers[:] = [helper for helper in _helpers if helper.is_alive()]
    if len(_helpers) < helpers:
        with suppress(RuntimeError):  # where no thread can start, whoever needs the code translates it
            (helper := threading.Thread(target=_translate_waiting, name="caffelite-compile", daemon=True)).start()
            _helpers.append(helper)


def _taken(items: deque[Item]) -> Iterator[Item]:
    """Several threads may be taking them."""
    with suppress(IndexError):
        while True:
            yield items.popleft()


def _translate_waiting() -> None:
    for translation in _taken(_waiting):
        translation.run()


def _finish_all() -> None:
    """Afterwards no other thread is inside LLVM, for as long as the caller holds the lock."""
    _translate_waiting()
    for address in [*_unfinished]:
        address.finish()


class _Spares:
    """Variants that nobody has asked for yet. A process that lives long enough compiles them, one at a time."""

    def __init__(self) -> None:
        self.addresses: deque[Address] = deque()
        self.thread: threading.Thread | None = None
        self.is_closed = False

    def add(self, address: Address) -> None:
        with _lock, suppress(RuntimeError):
            self.addresses.append(address)
            if not (self.thread and self.thread.is_alive()):
                self.thread = threading.Thread(target=self._serve, name="caffelite-prepare", daemon=True)
                self.thread.start()

    def _serve(self) -> None:
        time.sleep(SPARE_DELAY)
        own_last = None
        while True:
            with _lock:
                if self.is_closed or not self.addresses:
                    self.thread = None
                    return
                is_quiet = _last_compile in (None, own_last) or time.monotonic() - (_last_compile or 0) > SPARE_DELAY
                if is_quiet:
                    self.addresses.popleft().start(helpers=0)
                    _finish_all()
                    own_last = _last_compile
            time.sleep(0.05 if is_quiet else SPARE_DELAY)


_spares = _Spares()


def finish_compiling() -> None:
    """Return once all that was asked for or prepared is on disk."""
    with _lock:
        for address in _taken(_spares.addresses):
            address.start(cores.threads)
        _finish_all()


@atexit.register
def _before_exit() -> None:
    """LLVM's own clean-up would crash a thread that is still inside it."""
    with _lock:
        _spares.is_closed = True
        _finish_all()


def _before_fork() -> None:
    """A child must not inherit a compile that is half done."""
    _lock.acquire()
    _finish_all()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock.release)
