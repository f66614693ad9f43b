import gzip
import os
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest

from caffelite.errors import CaffeError
from caffelite.formats.weights import MAX_MESSAGE_BYTES, read_weights, weights_size, write_weights, write_weights_hdf5
from caffelite.formats.wire import nested
from caffelite.proto.caffe_pb2 import BlobProto, LayerParameter, NetParameter

FILES = Path(__file__).parents[1] / "files"
CAFFEMODEL = (FILES / "SGD_iter_8.caffemodel").read_bytes()
LEGACY_BLOB = {"num": 1, "channels": 1, "height": 1, "width": 2, "data": [1, 2]}


def contents(layers):
    return [(layer.name, [blob.values.tolist() for blob in layer.blobs]) for layer in layers if layer.blobs]


def test_what_caffe_wrote():
    expected = [
        (layer.name, [np.reshape(blob.data, tuple(blob.shape.dim)).tolist() for blob in layer.blobs])
        for layer in NetParameter.FromString(CAFFEMODEL).layer
        if layer.blobs
    ]
    assert contents(read_weights(CAFFEMODEL)) == expected != []


def test_what_caffe_wrote_in_hdf5():
    path = FILES / "SGD_iter_8.caffemodel.h5"
    with h5py.File(path) as file:
        expected = [(name, [blob[()].tolist() for blob in group.values()]) for name, group in file["data"].items()]
    assert contents(read_weights(path)) == contents(read_weights(path.read_bytes())) == [e for e in expected if e[1]]


def test_we_write_the_message_that_caffe_wrote(tmp_path):
    net = NetParameter.FromString(CAFFEMODEL)
    layers = [(a, [blob.values for blob in b.blobs]) for a, b in zip(net.layer, read_weights(CAFFEMODEL))]
    write_weights(tmp_path / "w", net.name, layers)
    assert NetParameter.FromString((tmp_path / "w").read_bytes()).layer == net.layer
    assert weights_size(layers, net_name=net.name) == (tmp_path / "w").stat().st_size


@pytest.mark.parametrize("write", [write_weights, write_weights_hdf5])
def test_awkward_names_keep_their_order(tmp_path, write):
    names = ["z", "conv/3x3", "conv", "twin", "twin", "twin#3", "", ".", "/", "层", "0"]
    layers = [(LayerParameter(name=name), [np.full((2, 1), i), np.float32(-i)]) for i, name in enumerate(names)]
    write(tmp_path / "w", "net", layers, diffs=[arrays for _, arrays in layers])
    assert contents(read_weights(tmp_path / "w")) == [(name, [[[i], [i]], -i]) for i, name in enumerate(names)]


def test_diffs_go_where_caffe_puts_them(tmp_path):
    layers, diffs = [(LayerParameter(name="fc"), [np.ones(2)])], [[np.float32([3, 4])]]
    write_weights(tmp_path / "w", "net", layers, diffs)
    write_weights_hdf5(tmp_path / "h5", "net", layers, diffs)
    assert NetParameter.FromString((tmp_path / "w").read_bytes()).layer[0].blobs[0].diff == [3, 4]
    with h5py.File(tmp_path / "h5") as file:
        assert (file["data/fc/0"][:].tolist(), file["diff/fc/0"][:].tolist()) == ([1, 1], [3, 4])


@pytest.mark.parametrize(
    "old", [{"name": "fc", "blobs": [LEGACY_BLOB]}, {"layer": {"name": "fc", "blobs": [LEGACY_BLOB]}}], ids=["v1", "v0"]
)
def test_old_formats(old):
    layers = read_weights(NetParameter(layers=[old]).SerializeToString())
    assert contents(layers) == [("fc", [[[[[1, 2]]]]])]
    assert layers[0].blobs[0].fits((2,))


def test_a_fork_may_use_the_other_field_numbers_for_anything():
    swish_param_as_text = b"\x9a\x09\x02\xff\xff"
    layer = LayerParameter(name="fc", blobs=[LEGACY_BLOB]).SerializeToString() + swish_param_as_text
    assert contents(read_weights(b"\xa2\x06" + bytes([len(layer)]) + layer)) == [("fc", [[[[[1, 2]]]]])]


def test_hdf5_with_nested_groups_and_a_shared_parameter_left_out(tmp_path):
    with h5py.File(tmp_path / "w", "w") as file:
        file["data/block/fc/1"] = [1.0, 2.0]
    layer = read_weights(tmp_path / "w")[-1]
    assert (contents([layer]), layer.slots) == ([("block/fc", [[1, 2]])], [1])


def test_hdf5_that_claims_values_it_does_not_hold(tmp_path):
    with h5py.File(tmp_path / "w", "w") as file:
        file.create_dataset("data/fc/0", shape=(2**30,), dtype="f4")
    with pytest.raises(CaffeError, match="not in the file"):
        read_weights(tmp_path / "w")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\n\n<!DOCTYPE html>\n<html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b'name: "net"\nlayer { }', "--model"),
        (b'net: "net"', "--solver"),
        (CAFFEMODEL[:3000], "cut short"),
        (gzip.compress(CAFFEMODEL), "Unpack"),
        ((FILES / "SGD_iter_8.caffemodel.h5").read_bytes()[:3000], "cut short"),
        ((FILES / "SGD_iter_8.solverstate").read_bytes(), "--snapshot"),
        ((FILES / "SGD_iter_8.solverstate.h5").read_bytes(), "--snapshot"),
        ((FILES / "mean.binaryproto").read_bytes(), "mean_file"),
        ((FILES / "part0.h5").read_bytes(), "HDF5 file, not a weights file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "file",
)
def test_wrong_files(tmp_path, content, message):
    (tmp_path / "w").write_bytes(content)
    with pytest.raises(CaffeError, match=message):
        read_weights(tmp_path / "w")


def test_two_gibibytes_are_refused_before_anything_is_written(tmp_path):
    layers = [(LayerParameter(name="fc"), [np.broadcast_to(np.float32(0), (2**15, 2**14))])]
    assert weights_size(layers) > MAX_MESSAGE_BYTES
    with pytest.raises(CaffeError, match="2 GiB"):
        write_weights(tmp_path / "w", "net", layers)
    assert os.listdir(tmp_path) == []


def test_writing_does_not_copy_the_weights(tmp_path):
    weights = np.ones(2**21, np.float32)
    tracemalloc.start()
    write_weights(tmp_path / "w", "net", [(LayerParameter(name="fc"), [weights])])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weights.nbytes / 4


@pytest.mark.parametrize("write", [write_weights, write_weights_hdf5])
@pytest.mark.parametrize("room", [100, 3000, 30_000])
def test_running_out_of_room_keeps_the_old_file(tmp_path, write, room):
    resource = pytest.importorskip("resource")
    (tmp_path / "w").write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(CaffeError, match="cannot write"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            write(tmp_path / "w", "net", [(LayerParameter(name="fc"), [np.ones(10_000)])])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (os.listdir(tmp_path), (tmp_path / "w").read_bytes()) == (["w"], b"old")


LARGE = np.arange(20_000, dtype=np.float32)


def test_reading_takes_no_more_memory_than_the_weights_and_lets_go_of_the_file(tmp_path):
    weights = np.arange(2**21, dtype=np.float32)
    write_weights(tmp_path / "w", "net", [(LayerParameter(name="fc"), [weights])])
    tracemalloc.start()
    (layer,) = read_weights(tmp_path / "w")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    (tmp_path / "w").write_bytes(b"")
    assert peak < 1.1 * weights.nbytes
    assert np.array_equal(layer.blobs[0].values, weights)


@pytest.mark.parametrize(
    ("more", "values"),
    [(b"", []), (b"\x2d\0\0\x80\x3f", [1]), (BlobProto(data=LARGE).SerializeToString(), LARGE.tolist())],
    ids=["whole", "unpacked", "second block"],
)
def test_large_blobs_in_parts(more, values):
    blob = BlobProto(data=LARGE, diff=-LARGE, shape={"dim": [LARGE.size + len(values)]}).SerializeToString() + more
    layer = [LayerParameter(name="fc").SerializeToString(), *nested(LayerParameter, "blobs", [blob])]
    assert contents(read_weights(b"".join(nested(NetParameter, "layer", layer)))) == [("fc", [[*LARGE, *values]])]


def test_large_blobs_in_old_formats_and_in_damaged_files():
    blob = {"data": LARGE, "shape": {"dim": LARGE.shape}}
    old = NetParameter(layers=[{"name": "a", "blobs": [blob]}, {"layer": {"name": "b", "blobs": [blob]}}])
    assert contents(read_weights(old.SerializeToString())) == [(name, [LARGE.tolist()]) for name in "ab"]
    with pytest.raises(CaffeError, match="cut short"):
        read_weights(old.SerializeToString()[:-100])
    old.layers[0].blobs[0].shape.dim[0] = 4
    with pytest.raises(CaffeError, match="holds 20,000 values"):
        read_weights(old.SerializeToString())
