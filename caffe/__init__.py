"""Makes `caffe` and its submodules the very same objects as `caffelite` and its submodules.

An adopted checkout anywhere on the path is used instead, since scripts that append theirs expect no other `caffe`.
"""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import TYPE_CHECKING

import caffelite

if TYPE_CHECKING:
    from caffelite import *  # noqa: F403


def _real_name(name: str) -> str:
    return re.sub(r"^caffe(\._caffe$|\.pycaffe$)?", "caffelite", name)


class _Alias(Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.startswith("caffe.") and name != "caffe.__main__" and importlib.util.find_spec(_real_name(name)):
            return ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_real_name(module.__name__))


def _is_adopted(folder: object) -> bool:
    entries = (f"{folder}/caffe/{half}/__init__.py" for half in ("pycaffe", "_caffe"))
    return any(map(os.path.isfile, entries))


if (_spec := PathFinder.find_spec(__name__, list(filter(_is_adopted, sys.path)))) and _spec.loader:
    sys.modules[__name__] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[__name__])
else:
    sys.meta_path.insert(0, _Alias())
    sys.modules[__name__] = caffelite
