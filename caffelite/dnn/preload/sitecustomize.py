"""Makes `install()` the last step of importing `cv2`, which other threads that import it then wait for."""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


class _OpenCVFinder:
    is_loading = False  # OpenCV's package imports its binary module, which has the same name

    def find_spec(self, name: str, *others: object) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "cv2" and not self.is_loading else None
        if spec is None or spec.loader is None:
            return None
        load = spec.loader.exec_module

        def load_and_install(module: ModuleType) -> None:
            self.is_loading = True
            try:
                load(module)
            finally:
                self.is_loading = False
            if importlib.util.find_spec("caffelite"):  # a program may start the Python of another environment
                importlib.import_module("caffelite.dnn").install()

        spec.loader.exec_module = load_and_install  # type: ignore[method-assign]
        return spec


def _run_the_hidden_sitecustomize() -> None:
    folder = os.path.dirname(os.path.realpath(__file__))
    spec = PathFinder.find_spec(__name__, [entry for entry in sys.path if os.path.realpath(entry) != folder])
    if spec and spec.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _OpenCVFinder())
    _run_the_hidden_sitecustomize()
