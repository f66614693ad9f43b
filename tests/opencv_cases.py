"""Calls and files that work in OpenCV 4. Run this file under OpenCV 4 to record its answers anew."""

import json
import os
import tempfile
from pathlib import Path

import cv2
import numpy as np
from net_support import layer, source

from caffelite.formats.weights import write_weights
from caffelite.proto.caffe_pb2 import LayerParameter

RECORDING = Path(__file__).resolve().parent / "dnn/opencv4.json"
SHAPE = (1, 3, 8, 8)


def randn(*shape):
    return np.random.RandomState(sum(shape)).randn(*shape).astype("f")


def frame(height=30, width=44):
    return np.random.RandomState(height).randint(256, size=(height, width, 3)).astype("u1")


def files(text, **weights):
    Path("net.prototxt").write_text(text)
    write_weights("net.caffemodel", "", [(LayerParameter(name=name), blobs) for name, blobs in weights.items()])
    return "net.prototxt", "net.caffemodel" if weights else ""


def conv(bottom, top, outputs, settings="kernel_size: 3"):
    return layer("Convolution", bottom, top, f"convolution_param {{ num_output: {outputs} {settings} }}")


def dense(bottom, top, outputs):
    return layer("InnerProduct", bottom, top, f"inner_product_param {{ num_output: {outputs} }}")


def mapper(shape=SHAPE):
    return files(source("x", *shape) + conv("x", "c", 4), c=[randn(4, 3, 3, 3), randn(4)])


def classifier(shape=SHAPE):
    text = source("x", *shape) + conv("x", "c", 4) + layer("ReLU", "c", "c", name="r")
    text += layer("LRN", "c", "n", "lrn_param { local_size: 3 alpha: 0.1 }")
    text += layer("Pooling", "n", "p", "pooling_param { pool: AVE kernel_size: 2 stride: 2 }") + dense("p", "y", 5)
    return files(text, c=[randn(4, 3, 3, 3), randn(4)], y=[randn(5, 36) / 6, randn(1, 1, 1, 5)])


def detector(settings=""):
    text = source("x", *SHAPE)
    for name, outputs in (("loc", 4), ("conf", 3)):
        text += conv("x", name, outputs, "kernel_size: 2 stride: 2")
        text += layer("Permute", name, f"{name}1", "permute_param { order: 0 order: 2 order: 3 order: 1 }")
        text += layer("Flatten", f"{name}1", f"{name}2")
    text += layer("Sigmoid", "conf2", "scores")
    text += layer("PriorBox", "loc x", "priors", "prior_box_param { min_size: 3 variance: 0.2 clip: false }")
    settings = f"num_classes: 3 keep_top_k: 12 code_type: CENTER_SIZE confidence_threshold: 0.3 {settings}"
    settings += " share_location: true background_label_id: 0 nms_param { nms_threshold: 0.4 top_k: 20 }"
    text += layer("DetectionOutput", "loc2 scores priors", "out", f"detection_output_param {{ {settings} }}")
    return files(text, loc=[randn(4, 3, 2, 2), randn(4)], conf=[randn(3, 3, 2, 2), randn(3)])


def two_stages():
    """Faster R-CNN in OpenCV's form, with `im_info` for an input and boxes in pixels."""
    text = source("x", *SHAPE) + source("im_info", 1, 3) + conv("x", "s", 2, "kernel_size: 8 stride: 8")
    text += conv("x", "d", 4, "kernel_size: 8 stride: 8")
    settings = "feat_stride: 8 base_size: 8 min_size: 1 ratio: 1 scale: 2 post_nms_topn: 4"
    text += layer("Proposal", "s d im_info", "rois", f"proposal_param {{ {settings} }}")
    text += layer(
        "ROIPooling", "s rois", "pooled", "roi_pooling_param { pooled_w: 1 pooled_h: 1 spatial_scale: 0.125 }"
    )
    text += dense("pooled", "offsets", 8) + layer("Softmax", "pooled", "scores")
    text += layer("Slice", "rois", "image boxes", "slice_param { slice_point: 1 }") + layer(
        "Silence", "image", "", name="_"
    )
    for name, shape in (("offsets", [1, -1]), ("scores", [1, -1]), ("boxes", [1, 1, -1, 1])):
        text += layer("Reshape", name, f"{name}2", f"reshape_param {{ shape {{ dim: {shape} }} }}")
    settings = "num_classes: 2 share_location: false background_label_id: 0 nms_param { nms_threshold: 0.3 }"
    settings += " code_type: CENTER_SIZE keep_top_k: 5 variance_encoded_in_target: true normalized_bbox: false"
    text += layer("DetectionOutput", "offsets2 scores2 boxes2", "out", f"detection_output_param {{ {settings} }}")
    weights = {"s": [randn(2, 3, 8, 8) / 9], "d": [randn(4, 3, 8, 8) / 99], "offsets": [randn(8, 2) / 9, randn(8) / 9]}
    return files(text, **weights)


def branches():
    text = source("a", 1, 4, 2, 2) + source("b", 1, 2, 2, 2) + layer("Slice", "a", "p q", name="slice")
    net = cv2.dnn.readNetFromCaffe(*files(text + layer("Eltwise", "p b", "sum") + layer("TanH", "q", "tanh")))
    net.setInput(randn(1, 4, 2, 2), "a")
    net.setInput(randn(1, 2, 2, 2), "b")
    return net


def fed(paths=None, shape=SHAPE):
    net = cv2.dnn.readNetFromCaffe(*(paths or classifier()))
    net.setInput(randn(*shape))
    return net


def one_layer(text, *blobs, declared=SHAPE):
    return fed(files(source("x", *declared) + text, y=list(blobs))).forward()


def model(task, paths, **settings):
    made = getattr(cv2.dnn, f"{task}Model")(*paths[::-1])
    made.setInputParams(**{"scale": 1 / 64, "size": SHAPE[2:], "mean": (120, 130, 110), **settings})
    return made


def shrunk():
    prototxt, weights = classifier()
    cv2.dnn.shrinkCaffeModel(typed(weights), "half.caffemodel", ["Convolution"])
    net = fed((prototxt, "half.caffemodel"))
    return [(net.getParam(name) == net.getParam(name).astype("f2")).all() for name in "cy"], net.forward()


def typed(weights):
    net = cv2.dnn.readNetFromCaffe("net.prototxt", weights)
    layers = [net.getLayer(name) for name in "cy"]
    write_weights(weights, "", [(LayerParameter(name=each.name, type=each.type), each.blobs) for each in layers])
    return weights


class Settings:
    """A custom layer that notes what it is given."""

    def __init__(self, params, blobs):
        Settings.params, Settings.blobs = params, blobs

    def getMemoryShapes(self, inputs):
        return inputs

    def forward(self, inputs):
        return [-inputs[0]]


def custom():
    cv2.dnn_registerLayer("Settings", Settings)
    try:
        text = layer("Settings", "x", "y", "own_param { gain: 2.5 mode: 3 } # }\n crop_param { axis: 1 }")
        result = one_layer(text, randn(2, 3), declared=(-1, 3, -1, -1))[0, 0, 0]
        return result, [Settings.params[name] for name in ("gain", "mode", "axis")], Settings.blobs
    finally:
        cv2.dnn_unregisterLayer("Settings")


CASES = {
    "layer 0": lambda: (
        [(first := branches().getLayer(0)).name, first.type, first.blobs, first.preferableTarget],
        [first.outputNameToIndex(name) for name in ("a", "b", "im_info")],
        [branches().getLayerId("_input"), branches().getLayer(1).outputNameToIndex("q")],
    ),
    "types": lambda: ((net := fed()).getLayerTypes(), [net.getLayersCount(kind) for kind in ("ReLU", "Input")]),
    "names before any size": lambda: (
        (net := cv2.dnn.readNet(*classifier((1, 3, 1, 1)))).getLayerNames(),
        (net.getUnconnectedOutLayers(), net.getUnconnectedOutLayersNames(), net.getParam("y", 1)),
    ),
    "shapes": lambda: fed().getLayersShapes((2, 3, 8, 8)),
    "shapes of branches": lambda: branches().getLayersShapes(netInputShapes=[(3, 4, 1, 2), (3, 2, 1, 2)]),
    "shapes of a detector": lambda: fed(detector()).getLayersShapes([(2, 3, 10, 6)])[2],
    "operations": lambda: [(net := fed()).getFLOPS(SHAPE), *(net.getFLOPS(number, [SHAPE]) for number in range(6))],
    "operations of a detector": lambda: fed(detector()).getFLOPS(netInputShape=SHAPE),
    "memory": lambda: [(net := fed()).getMemoryConsumption(SHAPE), net.getMemoryConsumption(5, SHAPE)],
    "every forward": lambda: [
        (net := branches()).forward(),
        net.forward(outputName="sum"),
        net.forward(["slice", "sum"]),
        net.forward(outBlobNames=["tanh"]),
        net.forward(None, "slice"),
        net.forward(outputBlobs=None, outputName="sum"),
        net.forwardAndRetrieve(["slice"]),
        net.forwardAndRetrieve(["sum", "tanh"]),
    ],
    "UMat": lambda: ((net := fed()).setInput(cv2.UMat(-randn(*SHAPE)), "x", 2, (1, 2, 3)), net.forward()),
    "setParam": lambda: ((net := fed()).setParam("c", 0, net.getParam(layerName="c") * 2), net.forward()),
    "setParam before any size": lambda: (
        (net := fed(classifier((1, 3, 1, 1)))).setParam(1, 1, np.ones((4, 1), "f")),
        (net.getParam(1, 1), net.getParam("y", 1)),
    ),
    "setInputsNames": lambda: (
        (net := branches()).setInputsNames(["b", "a"]),
        (net.setInput(-randn(1, 4, 2, 2), "b"), net.forward("sum"), net.getLayer(0).outputNameToIndex("a")),
    ),
    "addLayerToPrev": lambda: (
        ((net := fed()).forward().shape, net.addLayerToPrev("t", "Power", cv2.CV_32F, {"scale": 2.0, "shift": 1.0})),
        (net.getLayerNames(), net.setInput(randn(2, 3, 8, 8)), net.forward()),
    ),
    "addLayer's own spellings and defaults": lambda: (
        (net := fed(mapper())).addLayerToPrev("p", "Pooling", cv2.CV_32F, {"pool": "ave", "kernel_size": 5}),
        (net.addLayerToPrev("s", "Softmax", cv2.CV_32F, {}), net.forward()),
    ),
    "a Model starts at the size that its net was fed": lambda: [
        each.shape for each in cv2.dnn.Model(fed(mapper(), (1, 3, 5, 11))).predict(frame())
    ],
    "a list for a buffer": lambda: cv2.dnn.readNetFromCaffe(list(Path(mapper()[0]).read_bytes())).getLayerNames(),
    "the classes' family": lambda: (
        issubclass(cv2.dnn.DetectionModel, cv2.dnn.Model),
        issubclass(cv2.dnn.Model, cv2.dnn.DetectionModel),
        issubclass(type("Own", (cv2.dnn.DetectionModel,), {}), cv2.dnn.Model),
        issubclass(type(fed()), cv2.dnn.Net),
        isinstance(cv2.dnn.DetectionModel, cv2.dnn.Model),
    ),
    "connect": lambda: (
        ((net := fed()).addLayer("t", "TanH", cv2.CV_32F, {}), net.connect("p", "t")),
        (net.getUnconnectedOutLayersNames(), net.forward()),
    ),
    "registerOutput": lambda: (
        ((net := branches()).registerOutput("second", 1, 1), net.getLayer("second").type),
        (net.getUnconnectedOutLayersNames(), net.forward("second")),
    ),
    "Layer.run": lambda: (
        (net := fed(mapper())).forward().shape,
        net.getLayer("c").run([-randn(*SHAPE)], [], [np.zeros((1, 4, 6, 6), "f")]),
    ),
    "classes": lambda: [
        [isinstance(net := fed(), cv2.dnn.Net), isinstance(net, cv2.dnn_Net), isinstance(net, cv2.dnn.Layer)],
        [isinstance(net.getLayer(1), cv2.dnn_Layer), isinstance(cv2.dnn.DetectionModel(net), cv2.dnn.Model)],
    ],
    "constants": lambda: [
        getattr(cv2.dnn, name) for name in ("DNN_BACKEND_HALIDE", "DNN_LAYOUT_NHWC", "DNN_LAYOUT_NCHW")
    ],
    "shrinkCaffeModel": shrunk,
    "custom settings": custom,
    "predict": lambda: model("", mapper(), size=(7, 5), swapRB=True, crop=True).predict(frame()),
    "predict at the declared size": lambda: cv2.dnn_Model(fed()).setInputScale(0.01).predict(frame()),
    "predict after each setter": lambda: (
        cv2.dnn.Model(*classifier((1, 3, 1, 1)))
        .setInputSize(8, 8)
        .setInputMean((9, 8, 7))
        .setInputScale((0.01, 0.02, 0.03))
        .setInputSwapRB(True)
        .setInputCrop(True)
        .setOutputNames(["p", "y"])
        .setPreferableBackend(cv2.dnn.DNN_BACKEND_OPENCV)
        .setPreferableTarget(cv2.dnn.DNN_TARGET_CPU)
        .enableWinograd(False)
        .predict(frame())
    ),
    "predict a UMat": lambda: model("", classifier()).predict(cv2.UMat(frame()))[0].get(),
    "classify": lambda: model("Classification", classifier()).classify(frame()),
    "classify with softmax": lambda: (
        (made := model("Classification", classifier())).setEnableSoftmaxPostProcessing(True).classify(frame()),
        made.getEnableSoftmaxPostProcessing(),
    ),
    "detect": lambda: model("Detection", detector()).detect(frame(), confThreshold=0.7, nmsThreshold=0.1),
    "detect in two stages": lambda: (
        (made := model("Detection", two_stages(), size=(48, 32))).setOutputNames(["out"]) and None,
        made.detect(frame(), 0.01),
    ),
    "detect nothing": lambda: model("Detection", detector()).setNmsAcrossClasses(True).detect(frame(), 1.1),
    "segment": lambda: model("Segmentation", mapper(), size=(9, 7)).segment(frame()),
    "estimate": lambda: [model("Keypoints", mapper(), size=(9, 7)).estimate(frame(), least) for least in (0, 8, 99)],
    "estimate rows": lambda: model(
        "Keypoints",
        files(source("x", *SHAPE) + layer("Reshape", "x", "y", "reshape_param { shape { dim: 1 dim: -1 dim: 2 } }")),
        size=(2, 1),
    ).estimate(frame()),
    "placeholder size": lambda: fed(classifier((1, 3, 1, 1))).forward(),
    "zero size": lambda: fed(classifier((0, 3, 0, 0))).forward(),
    "negative size": lambda: fed(classifier((-1, 3, -1, -1)), (2, 3, 8, 8)).forward(),
    "other size": lambda: fed(classifier((1, 3, 20, 20))).forward(),
    "other channels": lambda: fed(classifier((1, 1, 8, 8))).forward(),
    "Scale in 4 axes": lambda: one_layer(layer("Scale", "x", "y"), randn(1, 3, 1, 1))[0, :, 0],
    "Scale by one number": lambda: one_layer(layer("Scale", "x", "y"), randn(1))[0, :, 0],
    "PReLU in 3 axes": lambda: one_layer(layer("PReLU", "x", "y"), randn(3, 1, 1))[0, :, 0],
    "PReLU of one slope": lambda: one_layer(layer("PReLU", "x", "y"), randn(1))[0, :, 0],
    "BatchNorm of two blobs": lambda: one_layer(layer("BatchNorm", "x", "y"), randn(3), abs(randn(3)))[0, :, 0],
    "InnerProduct of filters": lambda: one_layer(dense("x", "y", 2), randn(2, 3, 8, 8), randn(2, 1)),
    "no stored bias": lambda: one_layer(conv("x", "y", 2, "kernel_size: 7"), randn(2, 3, 7, 7)),
    "a stored bias": lambda: one_layer(
        conv("x", "y", 2, "kernel_size: 7 bias_term: false"), randn(2, 3, 7, 7), randn(2)
    ),
    "groups from the weights": lambda: fed(
        files(
            source("x", *SHAPE) + conv("x", "c", 4) + conv("c", "y", 4, "kernel_size: 5"),
            c=[randn(4, 3, 3, 3), randn(4)],
            y=[randn(4, 1, 5, 5), randn(4)],
        )
    ).forward(),
    "Deconvolution's groups from the weights": lambda: one_layer(
        layer("Deconvolution", "x", "y", "convolution_param { num_output: 3 kernel_size: 2 }"), randn(3, 1, 2, 2)
    )[0, :, 0],
    "Normalize with no scale": lambda: one_layer(layer("Normalize", "x", "y"))[0, :, 0],
    "settings for training": lambda: one_layer(
        layer("Scale", "x", "y", "param {} param {} loss_weight: [1, 2] propagate_down: [0, 0]"), randn(3)
    )[0, :, 0],
    "a fork's filler": lambda: one_layer(
        conv("x", "y", 2, 'kernel_size: 8 weight_filler { type: "other" }'), randn(2, 3, 8, 8)
    ),
    "PriorBox clips by default": lambda: one_layer(
        layer("PriorBox", "x x", "y", "prior_box_param { min_size: 3.5 variance: 0.1 }")
    )[0, 0, :8],
    "OpenCV's own types": lambda: fed(
        files(source("x", 1, 3) + layer("Identity", "x", "i") + layer("SoftMax", "i", "y")), (2, 3)
    ).forward(),
}


def described(value):
    """JSON that keeps what a program can tell apart: tuples from arrays, and arrays' types and shapes."""
    if isinstance(value, np.ndarray):
        return {f"{value.dtype} {value.shape}": [described(each) for each in value.ravel().tolist()]}
    if isinstance(value, (tuple, list)):
        return {type(value).__name__: [described(each) for each in value]}
    value = value.item() if isinstance(value, np.bool_) else value
    return float(f"{value:.7g}") if isinstance(value, float) else value


if __name__ == "__main__":
    assert cv2.__version__.startswith("4.")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        lines = [f"{json.dumps(name)}: {json.dumps(described(case()))}" for name, case in CASES.items()]
    RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n")
