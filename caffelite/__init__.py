"""A Caffe-compatible prototxt interpreter and trainer, with pycaffe's names.

Each name loads its module at first use, so importing the package is instant.
"""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from caffelite.version import VERSION

if TYPE_CHECKING:
    from caffelite import coord_map, draw, io, net_spec, proto
    from caffelite.blob import Blob, BlobVec
    from caffelite.classifier import Classifier
    from caffelite.detector import Detector
    from caffelite.errors import CaffeError
    from caffelite.layers import layer_type_list
    from caffelite.layers.python import Layer
    from caffelite.net import Net
    from caffelite.net_spec import NetSpec, layers, params, to_proto
    from caffelite.proto.caffe_pb2 import TEST, TRAIN, LayerParameter, SolverParameter
    from caffelite.runtime import (
        NCCL,
        Timer,
        has_nccl,
        init_log,
        log,
        set_device,
        set_mode_cpu,
        set_mode_gpu,
        set_multiprocess,
        set_solver_count,
        set_solver_rank,
        solver_count,
        solver_rank,
    )
    from caffelite.seeds import set_random_seed
    from caffelite.solvers import (
        AdaDeltaSolver,
        AdaGradSolver,
        AdamSolver,
        NesterovSolver,
        RMSPropSolver,
        SGDSolver,
        Solver,
        get_solver,
    )

# ruff: noqa: F401

__version__ = VERSION

_EXPORTS = {
    "blob": "Blob BlobVec",
    "classifier": "Classifier",
    "detector": "Detector",
    "errors": "CaffeError",
    "layers": "layer_type_list",
    "layers.python": "Layer",
    "net": "Net",
    "net_spec": "NetSpec layers params to_proto",
    "proto.caffe_pb2": "TEST TRAIN LayerParameter SolverParameter",
    "runtime": "NCCL Timer has_nccl init_log log set_device set_mode_cpu set_mode_gpu set_multiprocess "
    "set_solver_count set_solver_rank solver_count solver_rank",
    "seeds": "set_random_seed",
    "solvers": "Solver SGDSolver NesterovSolver AdaGradSolver RMSPropSolver AdaDeltaSolver AdamSolver get_solver",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
_SUBMODULES = ("classifier", "coord_map", "detector", "dnn", "draw", "io", "net_spec", "proto")
_PYCAFFE_HALVES = ("_caffe", "pycaffe")  # pycaffe's C++ and Python modules, whose names all stand here


def _load(name: str) -> Any:
    if name in _HOMES:
        value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _PYCAFFE_HALVES:
        return sys.modules[__name__]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_SUBMODULES})


class _Package(ModuleType):
    """Keeps `layers` and `log` pycaffe's objects, where importing the submodules of those names would replace them."""

    def __setattr__(self, name: str, value: object) -> None:
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


if not TYPE_CHECKING:  # type checkers go by the imports above, and so still catch a misspelt name
    __getattr__ = _load
    __all__ = [*_HOMES, "io", "proto"]
    sys.modules[__name__].__class__ = _Package
