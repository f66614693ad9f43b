import struct
from pathlib import Path

import numpy as np
import pytest

from caffelite.errors import CaffeError
from caffelite.formats.blobs import StoredBlob, array_to_blob, blob_to_array, read_blob, write_blob
from caffelite.proto.caffe_pb2 import BlobProto

MEAN = Path(__file__).parents[1] / "files" / "mean.binaryproto"


def test_a_mean_file_is_read_and_written_as_caffe_does(tmp_path):
    mean, message = read_blob(MEAN), BlobProto.FromString(MEAN.read_bytes())
    assert mean.shape == (1, message.channels, message.height, message.width)
    assert mean.ravel().tolist() == list(message.data)
    write_blob(tmp_path / "mean", mean)
    assert (tmp_path / "mean").read_bytes() == MEAN.read_bytes()


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (2, 3, 4), (1, 2, 3, 4, 5)])
def test_round_trips_of_strided_doubles(tmp_path, shape):
    array = np.random.default_rng(0).normal(size=shape).T
    write_blob(tmp_path / "blob", array)
    message = array_to_blob(array, diff=-array)
    for got in (read_blob(tmp_path / "blob"), blob_to_array(message)):
        np.testing.assert_array_equal(got, array.astype(np.float32), strict=True)
        assert got.flags.writeable
    assert list(message.diff) == (-array).astype(np.float32).ravel().tolist()


@pytest.mark.parametrize(
    "values",
    [
        BlobProto(double_data=[1.5, -2]).SerializeToString(),
        BlobProto(raw_data_type="FLOAT16", raw_data=struct.pack("<2e", 1.5, -2)).SerializeToString(),
        BlobProto(raw_data_type="FLOAT", raw_data=struct.pack("<2f", 1.5, -2)).SerializeToString(),
        BlobProto(data=[1.5]).SerializeToString() + BlobProto(data=[-2]).SerializeToString(),
        b"\x2d" + struct.pack("<f", 1.5) + b"\x2d" + struct.pack("<f", -2),
    ],
    ids=["double", "half", "raw-float", "two-runs", "unpacked"],
)
def test_every_encoding_of_values(tmp_path, values):
    (tmp_path / "blob").write_bytes(BlobProto(shape={"dim": [2]}).SerializeToString() + values)
    np.testing.assert_array_equal(read_blob(tmp_path / "blob"), np.float32([1.5, -2]), strict=True)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"shape": {"dim": [3]}, "data": [1, 2]}, "holds 2 values"),
        ({"shape": {"dim": [-1, -2]}, "data": [1, 2]}, "impossible shape"),
        ({"shape": {"dim": [0, 2**62, 2**62]}}, "impossible shape"),
        ({"raw_data_type": "INT", "raw_data": b"1234"}, "integers"),
        ({"raw_data_type": "FLOAT", "raw_data": b"123"}, "middle of a number"),
    ],
)
def test_bad_blobs(fields, message):
    with pytest.raises(CaffeError, match=message):
        blob_to_array(BlobProto(**fields))


def test_a_legacy_blob_fits_shapes_that_lack_its_leading_ones():
    values = np.zeros((1, 1, 2, 3), np.float32)
    shapes = [(1, 1, 2, 3), (1, 2, 3), (2, 3), (6,), (2, 3, 1, 1), (1, 1, 1, 2, 3)]
    assert [StoredBlob(values, legacy=True).fits(shape) for shape in shapes] == [True] * 3 + [False] * 3
    assert [StoredBlob(values, legacy=False).fits(shape) for shape in shapes] == [True] + [False] * 5
