"""A Caffe-compatible prototxt interpreter and trainer, with pycaffe's names.

Each name loads its module at first use, so importing the package is instant.
"""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from caffelite.version import VERSION

if TYPE_CHECKING:
    from caffelite import coord_map as coord_map
    from caffelite import dnn as dnn
    from caffelite import draw as draw
    from caffelite import io as io
    from caffelite import net_spec as net_spec
    from caffelite import proto as proto
    from caffelite.blob import Blob as Blob
    from caffelite.blob import BlobVec as BlobVec
    from caffelite.classifier import Classifier as Classifier
    from caffelite.detector import Detector as Detector
    from caffelite.errors import CaffeError as CaffeError
    from caffelite.layers import layer_type_list as layer_type_list
    from caffelite.layers.python import Layer as Layer
    from caffelite.methods.dropout.averaging import average_thinned as average_thinned
    from caffelite.methods.dropout.study import study_dropout as study_dropout
    from caffelite.methods.pretrained.conversion import pretrained as pretrained
    from caffelite.methods.transfer.finetuning import finetune as finetune
    from caffelite.methods.transfer.study import study_transfer as study_transfer
    from caffelite.methods.visualize.deconvnet import deconvnet as deconvnet
    from caffelite.methods.visualize.report import visualize as visualize
    from caffelite.net import Net as Net
    from caffelite.net_spec import NetSpec as NetSpec
    from caffelite.net_spec import layers as layers
    from caffelite.net_spec import params as params
    from caffelite.net_spec import to_proto as to_proto
    from caffelite.onnx import export_onnx as export_onnx
    from caffelite.onnx import import_onnx as import_onnx
    from caffelite.proto.caffe_pb2 import TEST as TEST
    from caffelite.proto.caffe_pb2 import TRAIN as TRAIN
    from caffelite.proto.caffe_pb2 import LayerParameter as LayerParameter
    from caffelite.proto.caffe_pb2 import SolverParameter as SolverParameter
    from caffelite.solvers import AdaDeltaSolver as AdaDeltaSolver
    from caffelite.solvers import AdaGradSolver as AdaGradSolver
    from caffelite.solvers import AdamSolver as AdamSolver
    from caffelite.solvers import AdamWSolver as AdamWSolver
    from caffelite.solvers import NesterovSolver as NesterovSolver
    from caffelite.solvers import RMSPropSolver as RMSPropSolver
    from caffelite.solvers import SGDSolver as SGDSolver
    from caffelite.solvers import Solver as Solver
    from caffelite.solvers import get_solver as get_solver
    from caffelite.support.cores import set_threads as set_threads
    from caffelite.support.runtime import NCCL as NCCL
    from caffelite.support.runtime import Timer as Timer
    from caffelite.support.runtime import has_nccl as has_nccl
    from caffelite.support.runtime import init_log as init_log
    from caffelite.support.runtime import log as log
    from caffelite.support.runtime import set_device as set_device
    from caffelite.support.runtime import set_mode_cpu as set_mode_cpu
    from caffelite.support.runtime import set_mode_gpu as set_mode_gpu
    from caffelite.support.runtime import set_multiprocess as set_multiprocess
    from caffelite.support.runtime import set_solver_count as set_solver_count
    from caffelite.support.runtime import set_solver_rank as set_solver_rank
    from caffelite.support.runtime import solver_count as solver_count
    from caffelite.support.runtime import solver_rank as solver_rank
    from caffelite.support.seeds import set_random_seed as set_random_seed

__version__ = VERSION

_EXPORTS = {
    "blob": "Blob BlobVec",
    "classifier": "Classifier",
    "detector": "Detector",
    "errors": "CaffeError",
    "onnx": "export_onnx import_onnx",
    "layers": "layer_type_list",
    "layers.python": "Layer",
    "methods.dropout.averaging": "average_thinned",
    "methods.visualize.deconvnet": "deconvnet",
    "methods.visualize.report": "visualize",
    "methods.dropout.study": "study_dropout",
    "methods.pretrained.conversion": "pretrained",
    "methods.transfer.finetuning": "finetune",
    "methods.transfer.study": "study_transfer",
    "net": "Net",
    "net_spec": "NetSpec layers params to_proto",
    "proto.caffe_pb2": "TEST TRAIN LayerParameter SolverParameter",
    "support.cores": "set_threads",
    "support.runtime": "NCCL Timer has_nccl init_log log set_device set_mode_cpu set_mode_gpu set_multiprocess "
    "set_solver_count set_solver_rank solver_count solver_rank",
    "support.seeds": "set_random_seed",
    "solvers": "Solver SGDSolver NesterovSolver AdaGradSolver RMSPropSolver AdaDeltaSolver AdamSolver "
    "AdamWSolver get_solver",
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
    """Keeps `layers` pycaffe's object, where importing the subpackage of that name would replace it."""

    def __setattr__(self, name: str, value: object) -> None:
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


if not TYPE_CHECKING:  # type checkers go by the imports above, and so still catch a misspelt name
    __getattr__ = _load
    __all__ = [*_HOMES, "io", "proto"]
    sys.modules[__name__].__class__ = _Package
