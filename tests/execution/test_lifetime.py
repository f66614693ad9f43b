"""Dropping the last reference to a net frees its memory and files at once, with no help from the cycle collector."""

import gc
import tracemalloc
from contextlib import suppress
from pathlib import Path

import lmdb
import numpy as np
import pytest
from data_layers import random_images, write_records
from net_support import assert_close, build, conv, dense, layer, noise, python, source

import caffe
from caffelite import dnn
from caffelite.data.datum import image_record

WEIGHTS = 4 * 8 * 2**15  # bytes in the layer "wide"
BODY = "".join(
    [
        conv("x", "c", 8, 3),
        layer("BatchNorm", "c", "c", name="bn"),
        layer("Scale", "c", "c", name="scale"),
        layer("ReLU", "c", "c", name="relu"),
        layer("Pooling", "c", "p", "pooling_param { global_pooling: true }"),
        layer("Dropout", "p", "p", name="drop"),
        dense("p", "wide", 2**15),
    ]
)
DEPLOY = source("x", 1, 3, 6, 5) + BODY
LOSS = layer("SoftmaxWithLoss", "wide label", "loss")
READER = layer("Data", "", "x label", 'data_param { source: "db" backend: LMDB batch_size: 2 }')


def solver(text, settings="", **options):
    Path("net.prototxt").write_text(text)
    Path("solver.prototxt").write_text(f'net: "net.prototxt" base_lr: 0.001 lr_policy: "fixed" {settings}')
    return caffe.get_solver("solver.prototxt", **options)


def deployed():
    Path("deploy.prototxt").write_text(DEPLOY)
    build(DEPLOY).save("w.caffemodel")
    return "deploy.prototxt", "w.caffemodel"


def both_ways_at_many_sizes():
    net = build("force_backward: true ", DEPLOY)
    for side in (5, 9, 30):
        net.blobs["x"].reshape(2, 3, side, side)
        net.forward(end="relu")
        net.forward()
        net.backward()
    net.engine.describe()


def with_callbacks_and_python_layers():
    net = build(READER, BODY, python("Squash", "wide", "wide", name="squash"), LOSS, phase=caffe.TRAIN)
    net.after_forward(abs)
    net.before_backward(abs)
    net.forward()
    net.backward()


def with_sparse_gradients():
    net = build(
        source("ids", 2),
        layer("Embed", "ids", "y", f"embed_param {{ input_dim: 8 num_output: {2**15} }}"),
        "force_backward: true",
    )
    net.forward()
    net.backward()


def after_errors():
    net = build(source("label", 1), DEPLOY, LOSS)
    net.blobs["label"].data[...] = -5
    for shape in ((1, 3, 6, 5), (1, 4, 6, 5), (1, 3, 1, 1)):
        net.blobs["x"].reshape(*shape)
        for call in (net.forward, net.backward, net.reshape, lambda: net.copy_from("absent")):
            with suppress(caffe.CaffeError):
                call()


def that_could_not_be_built():
    with suppress(caffe.CaffeError):
        build(READER, BODY, layer("Eltwise", "wide x", "y"))
    with suppress(caffe.CaffeError):
        build(READER, BODY, weights="absent")


def training():
    run = solver(READER + BODY + LOSS, "test_iter: 1 test_interval: 2 snapshot: 2 max_iter: 3 display: 1")
    run.solve()
    run.restore("latest")
    run.add_callback(int, int)
    run.step(1)
    run.apply_update()


def training_that_diverges():
    run = solver(READER + BODY + LOSS, 'type: "Adam" clip_gradients: 1 iter_size: 2', observable=False)
    run.step(1)
    run.net.params["wide"][0].data[...] = np.nan
    with suppress(caffe.CaffeError):
        run.step(1)


def classifying():
    caffe.Classifier(*deployed(), image_dims=(8, 8)).predict([noise((9, 9, 3))])


def as_in_opencv():
    net = dnn.readNetFromCaffe(*deployed())
    for side in (6, 12, 1):
        net.setInput(noise((1, 3, side, side)))
        with suppress(caffe.CaffeError):
            net.forward()
            net.getPerfProfile()
    net.getLayer("wide").blobs = net.getLayer("wide").blobs


def projecting_and_averaging():
    net = build(DEPLOY)
    net.forward(x=noise((1, 3, 6, 5)))
    caffe.deconvnet(net, "wide", 0)
    caffe.average_thinned(net, 2)


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    tracemalloc.stop()
    gc.enable()


@pytest.mark.parametrize(
    "use",
    [
        both_ways_at_many_sizes,
        with_callbacks_and_python_layers,
        with_sparse_gradients,
        after_errors,
        that_could_not_be_built,
        training,
        training_that_diverges,
        classifying,
        as_in_opencv,
        projecting_and_averaging,
    ],
)
def test_a_dropped_net_is_freed_at_once(use, request):
    write_records("db", [image_record(image) for image in random_images(4)])
    use()  # compiling kernels leaves garbage, which is Numba's
    request.getfixturevalue("no_collector")
    tracemalloc.start()
    use()
    arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
    assert sum(trace.size for trace in arrays.traces) < WEIGHTS / 16
    lmdb.open("db").close()  # the library refuses a database that this process has open


@pytest.mark.parametrize("observable", [True, False])
def test_a_blob_that_outlives_its_net_gives_its_values(observable, no_collector):
    net = build(
        source("x", 2, 3), dense("x", "h", 4), layer("ReLU", "h", "r"), dense("r", "y", 2), observable=observable
    )
    x, (weights, bias) = noise((2, 3)), (blob.data.copy() for blob in net.params["h"])
    net.forward(x=x)
    hidden = net.blobs["h"]
    del net
    assert_close(hidden.data, x @ weights.T + bias)
