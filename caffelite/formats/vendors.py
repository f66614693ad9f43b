"""Settings that only tune a vendor's build of Caffe: engines, math types, caches, memory plans, quantisation hints."""

from __future__ import annotations

from collections.abc import Iterator

from google.protobuf.message import Message

from caffelite.proto.caffe_pb2 import BlobProto, NetParameter, ReLUParameter
from caffelite.support.log import log

FIRST_IDLE_NUMBER = 6001  # the schema numbers them from here up
_INTEL_ENGINES = (ReLUParameter.MKL2017, ReLUParameter.MKLDNN)  # every Engine enum has these numbers


def _idle_names(message: Message) -> Iterator[str]:
    """A net inside a solver is left out, since it has its own line when it is built."""
    for field, value in message.ListFields():
        if field.number >= FIRST_IDLE_NUMBER or (field.name == "engine" and value in _INTEL_ENGINES):
            yield field.name
        elif field.message_type not in (None, BlobProto.DESCRIPTOR, NetParameter.DESCRIPTOR):
            for inner in [value] if isinstance(value, Message) else value:
                yield from _idle_names(inner)


def spell_out_engines(net: NetParameter) -> None:
    """The one engine setting with an effect: under Intel's engines, a BatchNorm has its own scale and bias."""
    for layer in net.layer:
        settings = layer.batch_norm_param
        if layer.type == "BatchNorm" and not settings.HasField("use_weight_bias"):
            named = (layer.engine or net.engine).startswith("MKL")
            if settings.engine in _INTEL_ENGINES if settings.engine else named:
                settings.use_weight_bias = True


def note_idle_settings(message: Message, source: str) -> None:
    """One log line for all such settings of a net or a solver."""
    if names := sorted(set(_idle_names(message))):
        log.warning("%s: these settings only tune a vendor's build, and have no effect: %s", source, ", ".join(names))
