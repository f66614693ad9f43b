"""The runtimes that exported files are for. Each opens a file, and gives a function from a feed to the outputs."""

import numpy as np
import onnxruntime
import pytest


def onnx_runtime(path):
    session = onnxruntime.InferenceSession(path)
    return lambda feed, names: session.run(names, feed)


def openvino(path):
    model = pytest.importorskip("openvino").compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda feed, names: list(map(model(feed).__getitem__, names))


def opencv(path):
    net = pytest.importorskip("cv2", minversion="5").dnn.readNetFromONNX(str(path))

    def run(feed, names):
        for name, values in feed.items():
            net.setInput(values, name)
        return list(map(np.array, net.forward(names)))

    return run


RUNTIMES = [onnx_runtime, opencv, openvino]
