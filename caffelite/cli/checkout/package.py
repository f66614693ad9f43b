"""Runs a checkout's `caffe` package on caffelite.

The package stays the checkout's: its `__init__.py` runs, and its own modules and data are where they were. Only the
modules that every pycaffe has are caffelite's.
"""

from __future__ import annotations

import importlib
import re
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import caffelite
from caffelite.cli.checkout.changes import add_net_methods, apply_changes
from caffelite.cli.checkout.survey import compiled_pycaffe
from caffelite.errors import CaffeError
from caffelite.formats import forks
from caffelite.support.log import log

_MODULES = ("classifier", "coord_map", "detector", "draw", "io", "net_spec", "proto", "proto.caffe_pb2")


def take_over(caller: str, fork: str | None = None, overrides_build: bool = False) -> None:
    """Called from the first module that the package imports, whose name is `caller`."""
    package: Any = sys.modules[caller.rpartition(".")[0]]
    folder = Path(package.__file__).parent
    if not overrides_build and compiled_pycaffe(folder):
        log.warning("%s has been compiled since, but runs on caffelite until: caffelite adopt --undo", folder)
    if fork:
        forks.assume(fork)
    finder = _Finder(package.__name__, folder)
    sys.meta_path.insert(0, finder)
    package.__getattr__ = finder.attribute
    core = _core(f"{package.__name__}._caffe", folder)
    for half in ("_caffe", "pycaffe"):
        sys.modules[f"{package.__name__}.{half}"] = vars(package)[half] = core
    if (folder / "pycaffe.py").is_file():
        add_net_methods(folder / "pycaffe.py", caffelite.Net, package.__name__)


def _core(name: str, folder: Path) -> ModuleType:
    """pycaffe's compiled half. What a fork added to it can be imported by the package, and fails only if it is used."""
    imported = set(re.findall(r"\b[A-Za-z]\w*", (folder / "__init__.py").read_text("utf-8", "replace")))

    def attribute(wanted: str) -> Any:
        def missing(*arguments: object, **settings: object) -> NoReturn:
            raise CaffeError(f"caffe.{wanted} is part of this fork's C++ code, and caffelite does not have it")

        if wanted in imported and not hasattr(caffelite, wanted):
            return missing
        return getattr(caffelite, wanted)

    core = ModuleType(name)
    vars(core).update(__getattr__=attribute, __file__=str(folder / "_caffe.so"))
    return core


class _Finder(Loader):
    def __init__(self, package: str, folder: Path) -> None:
        self._prefix, self._folder = f"{package}.", folder

    def attribute(self, name: str) -> Any:
        """What the package's `__init__.py` leaves out, such as `set_threads`."""
        if name in _MODULES:
            return importlib.import_module(self._prefix + name)
        is_checkouts = (self._folder / name).is_dir() or (self._folder / f"{name}.py").is_file()
        if is_checkouts or (name.startswith("__") and name != "__version__") or not hasattr(caffelite, name):
            raise AttributeError(f"module {self._prefix[:-1]!r} has no attribute {name!r}")
        return getattr(caffelite, name)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_ours = name.startswith(self._prefix) and name.removeprefix(self._prefix) in _MODULES
        return ModuleSpec(name, self) if is_ours else None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__.removeprefix(self._prefix)
        ours = sys.modules[module.__name__] = importlib.import_module(f"caffelite.{name}")
        if name == "proto":  # a fork may keep more schemas beside Caffe's
            ours.__path__.append(str(self._folder / name))
        elif (source := self._folder / f"{name}.py").is_file():
            apply_changes(source, ours, self._prefix[:-1])
