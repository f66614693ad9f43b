"""The messages and enums of proto/caffe.proto, built from its serialised descriptor.

Code that protoc generates is tied to a protobuf version, and claims the name caffe.proto in a pool that the whole
process shares. A private pool lets caffelite live beside any other package that carries Caffe's schema.
"""

from __future__ import annotations

import copyreg
from importlib import resources

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper
from google.protobuf.message import Message

DESCRIPTOR = descriptor_pool.DescriptorPool().AddSerializedFile(
    resources.files("caffelite.proto").joinpath("caffe.binpb").read_bytes()
)


def _unpickle(name: str, wire: bytes) -> Message:
    return globals()[name].FromString(wire)


def _pickle(message: Message) -> tuple[object, ...]:
    return _unpickle, (message.DESCRIPTOR.name, message.SerializePartialToString())


for _name, _descriptor in DESCRIPTOR.message_types_by_name.items():
    _class = globals()[_name] = message_factory.GetMessageClass(_descriptor)
    _class.__module__ = __name__
    copyreg.pickle(_class, _pickle)

Phase = EnumTypeWrapper(DESCRIPTOR.enum_types_by_name["Phase"])
TRAIN = Phase.Value("TRAIN")
TEST = Phase.Value("TEST")
