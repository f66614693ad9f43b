"""LLVM's part: from a module of IR to an object file, and from that to code in memory."""

from __future__ import annotations

import ctypes
import threading
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from llvmlite.binding import ffi

from caffelite.backends.cpu.target import TARGET

ENTRY = "kernel"
# Most nets wait for these kernels. LLVM's whole pipeline more than doubles that wait, and makes them no quicker.
WRITTEN_OUT = {
    *("lead", "follow", "fill_offsets", "fill_runs", "finish_block", "sweep_matrix", "reduce_rows", "reduce_columns"),
    *("pack_panels", "multiply_tiles", "multiply_sparse_tiles", "multiply_blocks", "multiply_streamed_blocks"),
    *("transform_weights", "convolve_tiles", "screen_tile", "convolve_tile_directly"),
}


@cache
def _architecture() -> Any:
    llvm.check_jit_execution()  # a hardened app or SELinux may forbid it, which would be a crash later
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(TARGET.triple)


def _machine() -> Any:
    relocation = "static" if TARGET.is_x86 else "default"
    return _architecture().create_target_machine(TARGET.cpu, TARGET.features, reloc=relocation, jit=True)


def new_function(signature: ir.FunctionType) -> Any:
    """An empty entry point in a module of its own."""
    function = ir.Function(ir.Module(), signature, ENTRY)
    function.attributes.add("nounwind")
    if TARGET.tuning:  # llvmlite's `add` takes only the attributes that have no value
        set.add(function.attributes, f'"tune-cpu"="{TARGET.tuning}"')
    return function


class Translation:
    """It shares nothing in LLVM with any other, so several can run at once, each on its own thread."""

    def __init__(self, name: str, text: str) -> None:
        self._machine, self._context = _machine(), llvm.create_context()
        self._module = llvm.parse_assembly(text, self._context)
        self._module.triple, self._module.data_layout = self._machine.triple, str(self._machine.target_data)
        self._builder = llvm.create_pass_builder(self._machine, llvm.create_pipeline_tuning_options(speed_level=2))
        self._passes = _few_passes() if name in WRITTEN_OUT else self._builder.getModulePassManager()
        self._turn = threading.Lock()
        self._object_file: Any = None
        self._error = ffi.OutputString()

    def run(self) -> None:
        """Does the work, or waits for the thread that is doing it. It needs the GIL only between its two calls."""
        with self._turn:
            if self._object_file is None:
                # llvmlite has one lock around LLVM, since most of its users share a context. `_cfn` is the bare call.
                ffi.lib.LLVMPY_RunNewModulePassManager._cfn(self._passes, self._module, self._builder)
                emit = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
                self._object_file = emit(self._machine, self._module, 1, self._error)

    def result(self) -> bytes:
        """The object file. This is the translation's end."""
        self.run()
        if not (buffer := self._object_file):
            raise RuntimeError(str(self._error))
        code = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
        for each in (self._passes, self._builder, self._module, self._context, self._machine):  # owners last
            each.close()
        return code


def _few_passes() -> Any:
    """Kernels are unrolled and vectorised as they are written, and the code generator hoists and merges the rest."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    return passes


def load(code: bytes) -> int:
    """The address of the object file's entry point."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address: int = engine.get_function_address(ENTRY)
    engine.detach()  # never freed: worker threads may be inside a kernel while the interpreter shuts down
    return address
