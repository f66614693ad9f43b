"""Every layer type. Each module here registers its own."""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache

from caffelite.errors import CaffeError, suggestion
from caffelite.formats.forks import missing_layer
from caffelite.layers.base import REGISTRY, BaseLayer


@cache
def _registry() -> dict[str, type[BaseLayer]]:
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    return REGISTRY


def layer_type_list() -> list[str]:
    return sorted(_registry())


def layer_class(type_name: str) -> type[BaseLayer]:
    if type_name not in _registry():
        unknown = f'the layer type "{type_name}" is unknown.{suggestion(type_name, _registry())}'
        raise CaffeError(missing_layer(type_name) or unknown)
    return _registry()[type_name]
