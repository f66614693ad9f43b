"""Compiles kernels with Numba, and keeps their machine code on disk so that later processes need not import it."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from platformdirs import user_cache_path

from caffelite.backends.cpu.compiler import dsl
from caffelite.backends.cpu.target import TARGET
from caffelite.errors import CaffeError
from caffelite.formats.atomic import atomic_path
from caffelite.support.log import log

DIGEST_SIZE = hashlib.sha256().digest_size

_lock = threading.RLock()
_names: dict[int, str] = {}  # of the kernels, by address
compiled_count = 0  # kernels that this process did not find on disk

if hasattr(os, "register_at_fork"):  # a child must not inherit a compile that is half done
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@cache
def cache_folder() -> Path:
    """One folder for each version of the kernels' sources and each processor."""
    digest = hashlib.sha256(repr((llvmlite.__version__, replace(TARGET, level2=0))).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    root = os.environ.get("CAFFELITE_CACHE") or user_cache_path("caffelite")
    return Path(root, f"{TARGET.cpu}-{digest.hexdigest()[:16]}")


class Kernel:
    """A function `emit(arguments, task, scratch, *variant)` in the kernel language, compiled once for each variant.

    `arguments` arrives as the given NamedTuple, or without one as a pointer to its words. `scratch` is per thread.
    """

    def __init__(self, emit: Callable[..., None], record: type | None) -> None:
        self.emit, self.record = emit, record
        self.addresses: dict[tuple[Hashable, ...], int] = {}
        self.prepared: set[tuple[Hashable, ...]] = set()

    def address(self, *variant: Hashable) -> int:
        found = self.addresses.get(variant)
        if found is None:
            with _lock:
                found = self.addresses[variant] = self.addresses.get(variant) or _link(self._machine_code(variant))
                _names[found] = self.emit.__name__
        return found

    def prepare(self, *variant: Hashable) -> None:
        """Compile a variant that another input size may need, so that a running program never has to wait for it."""
        if variant not in self.prepared and not os.path.exists(self._path(variant)):
            self.address(*variant)
        self.prepared.add(variant)

    def _path(self, variant: tuple[Hashable, ...]) -> Path:
        identity = hashlib.sha256(repr((self.emit.__module__, variant)).encode()).hexdigest()[:24]
        return cache_folder() / f"{self.emit.__name__}-{identity}"

    def _machine_code(self, variant: tuple[Hashable, ...]) -> bytes:
        path = self._path(variant)
        with suppress(OSError):
            stored = path.read_bytes()
            if hashlib.sha256(stored[DIGEST_SIZE:]).digest() == stored[:DIGEST_SIZE]:
                return stored[DIGEST_SIZE:]
        code = self._compile(variant)
        with suppress(OSError, CaffeError):  # without a writable cache, each process compiles for itself
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_path(path) as temporary:
                temporary.write_bytes(hashlib.sha256(code).digest() + code)
        return code

    def _compile(self, variant: tuple[Hashable, ...]) -> bytes:
        """The entry point's name, a zero byte, and an object file."""
        global compiled_count
        if not compiled_count:
            log.info("Compiling kernels for this CPU. They are kept in %s for later runs.", cache_folder().parent)
        compiled_count += 1

        from numba import cfunc, types
        from numba.extending import intrinsic

        signature = types.void(types.int64, types.int64, types.int64)

        def generate(context: Any, builder: Any, _: Any, operands: list[Any]) -> Any:
            dsl.builder = builder
            _compile_for_target(builder.function)
            address, task, scratch = map(dsl.Value, operands)
            words = address.pointer(dsl.I64)
            self.emit(dsl.read_record(self.record, words) if self.record else words, task, scratch.pointer(), *variant)
            return context.get_dummy_value()

        @intrinsic
        def body(typer: Any, arguments: Any, task: Any, scratch: Any) -> Any:
            return signature, generate

        def entry(arguments: int, task: int, scratch: int) -> None:
            body(arguments, task, scratch)  # type: ignore[call-arg]

        entry.__qualname__ = self.emit.__name__
        function: Any = cfunc(signature, error_model="numpy")(entry)
        _, _, (object_file, _) = function._library.serialize_using_object_code()
        return function.native_name.encode() + b"\0" + object_file


def kernel(record: type | None = None) -> Callable[[Callable[..., None]], Kernel]:
    return lambda emit: Kernel(emit, record)


def kernel_name(address: int) -> str:
    return _names[address]


def _compile_for_target(function: Any) -> None:
    """These attributes override Numba's choice of processor, as long as the function stays out of Numba's wrapper."""
    function.attributes.add("noinline")
    # llvmlite's `add` takes only the attributes that have no value.
    set.update(function.attributes, [f'"target-cpu"="{TARGET.cpu}"', f'"target-features"="{TARGET.features}"'])


def _link(code: bytes) -> int:
    name, _, object_file = code.partition(b"\0")
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(TARGET.triple).create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
    engine.finalize_object()
    address: int = engine.get_function_address(name.decode())
    engine.detach()  # never freed: worker threads may be inside a kernel while the interpreter shuts down
    return address
