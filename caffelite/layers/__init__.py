"""Every layer type. Each module here registers its own."""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache

from caffelite.errors import CaffeError, suggestion
from caffelite.formats.forks import missing_layer
from caffelite.layers.base import REGISTRY, BaseLayer
from caffelite.layers.traits import Trait
from caffelite.proto.caffe_pb2 import LayerParameter


@cache
def _registry() -> dict[str, type[BaseLayer]]:
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    return REGISTRY


def layer_type_list() -> list[str]:
    return sorted(_registry())


def unknown_type(type_name: str) -> str | None:
    """The reason to refuse a type, or None if it is registered."""
    if type_name in _registry():
        return None
    return missing_layer(type_name) or f'the layer type "{type_name}" is unknown.{suggestion(type_name, _registry())}'


def layer_class(type_name: str) -> type[BaseLayer]:
    if reason := unknown_type(type_name):
        raise CaffeError(reason)
    return _registry()[type_name]


def types_with(traits: Trait) -> list[str]:
    """The types that have one of these traits whatever their settings."""
    return [name for name in layer_type_list() if _registry()[name].traits & traits]


def traits_of(message: LayerParameter) -> Trait:
    """The traits of a layer that is not built. An unknown type is no error, since a net may be about to lose it."""
    if message.type in _registry():
        return _registry()[message.type].traits_for(message)
    return Trait.LOSS if message.type.endswith("Loss") else Trait.OPAQUE if message.bottom else Trait.SOURCE
