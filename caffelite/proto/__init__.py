"""Caffe's protobuf messages."""

from caffelite.proto import caffe_pb2

__all__ = ["caffe_pb2"]
