"""One iteration of a net in each engine: feed a batch, then step or predict."""

import importlib
import io
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

THREADS = len(os.sched_getaffinity(0))
LEARNING_RATE, MOMENTUM, DECAY = 1e-4, 0.9, 5e-4  # as in architectures.solver_text
# BatchNorm's mean, variance and weight, which keep untrained activations finite. Any other mean would outweigh them in
# deep layers and leave only zeros, which caffelite skips.
STATISTICS = (0, 4, 1)


class Work:
    """`layers` has the net's messages as dictionaries, for the engines that read no prototxt."""

    def __init__(self, net_file, solver_file, layers, shape, bf16=False):
        self.net_file, self.solver_file, self.train = net_file, solver_file, solver_file is not None
        self.layers = [layer for layer in layers if layer["type"] not in ("Input", "SoftmaxWithLoss")]
        self.bf16, rng = bf16, np.random.default_rng(0)
        batches = [(rng.standard_normal(shape, dtype=np.float32), rng.integers(0, 10, shape[0])) for _ in range(4)]
        self._batches = itertools.cycle(batches)
        self.advance()

    def advance(self):
        self.x, self.y = next(self._batches)


def job(engine, *description):
    work = Work(*description)
    iterate = ENGINES[engine](work)
    iterate()

    def run():
        work.advance()
        start = time.perf_counter()
        result = iterate()
        seconds = time.perf_counter() - start
        if not np.isfinite(result).all():
            sys.exit("the result is not finite")
        return [seconds]

    return run


def set_statistics(net):
    for name, layer in zip(net._layer_names, net.layers):
        for blob, value in zip(net.params[name], STATISTICS) if layer.type == "BatchNorm" else ():
            blob.data[...] = value


def pycaffe(work, module):
    caffe = importlib.import_module(module)
    options = {"precision": "bf16"} if work.bf16 else {}
    solver = caffe.SGDSolver(work.solver_file, **options) if work.train else None
    net = solver.net if work.train else caffe.Net(work.net_file, caffe.TEST, **options)

    def step():
        net.blobs["data"].data[...] = work.x
        net.blobs["label"].data[...] = work.y
        solver.step(1)
        return net.blobs["loss"].data

    def predict():
        net.blobs["data"].data[...] = work.x
        return net.forward()["prob"]

    if not work.train:
        set_statistics(net)
    return step if work.train else predict


def _torch_net(work):
    import torch
    from torch_net import TorchNet

    torch.set_num_threads(THREADS)
    return torch, TorchNet(work.layers, torch.from_numpy(work.x[:1])).train(work.train)


def pytorch(work, channels_last=False, compiled=False):
    torch, net = _torch_net(work)
    layout = torch.channels_last if channels_last and work.x.ndim == 4 else torch.contiguous_format
    net = net.to(memory_format=layout)
    optimizer = torch.optim.SGD(net.parameters(), LEARNING_RATE, MOMENTUM, weight_decay=DECAY, fused=True)
    if compiled:
        net = torch.compile(net, options={"freezing": not work.train})

    def forward():
        with torch.autocast("cpu", enabled=work.bf16):
            return net(torch.from_numpy(work.x).contiguous(memory_format=layout)).float()

    def step():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(forward(), torch.from_numpy(work.y))
        loss.backward()
        optimizer.step()
        return loss.detach().numpy()

    @torch.no_grad()
    def predict():
        return forward().numpy()

    return step if work.train else predict


def _onnx(work):
    torch, net = _torch_net(work)
    model = io.BytesIO()
    torch.onnx.export(net, (torch.from_numpy(work.x),), model, input_names=["data"], opset_version=17, dynamo=False)
    return model.getvalue()


def onnxruntime(work):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(_onnx(work), options)
    return lambda: session.run(None, {"data": work.x})[0]


def openvino(work):
    sys.modules["openvino_telemetry"] = None  # its import then fails, and OpenVINO sends no usage statistics
    import openvino

    core = openvino.Core()
    precision = "bf16" if work.bf16 else "f32"
    config = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": THREADS, "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(core.read_model(_onnx(work)), "CPU", config).create_infer_request()
    return lambda: request.infer([work.x], share_inputs=True)[0]


def opencv(work):
    import cv2

    net = cv2.dnn.readNetFromONNX(np.frombuffer(_onnx(work), np.uint8))

    def predict():
        net.setInput(work.x)
        return net.forward()

    return predict


def ncnn(work):
    import ncnn
    import pnnx

    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute, net.opt.use_bf16_storage = THREADS, False, False
    net.opt.use_fp16_storage = net.opt.use_fp16_packed = net.opt.use_fp16_arithmetic = False
    with tempfile.TemporaryDirectory() as folder:
        (model := Path(folder, "net.onnx")).write_bytes(_onnx(work))
        subprocess.run([Path(pnnx.__file__).parent / "pnnx", model, "fp16=0"], check=True, capture_output=True)
        if net.load_param(f"{folder}/net.ncnn.param") or net.load_model(f"{folder}/net.ncnn.bin"):
            sys.exit("ncnn cannot load the converted net")

    def predict_one(image):
        with net.create_extractor() as run:
            run.input("in0", ncnn.Mat(image))
            return np.array(run.extract("out0")[1])

    return lambda: [*map(predict_one, work.x)]


ENGINES = {
    "caffelite": lambda work: pycaffe(work, "caffelite"),
    "caffe": lambda work: pycaffe(work, "caffe"),
    "torch": pytorch,
    "torch-nhwc": lambda work: pytorch(work, channels_last=True),
    "torch-compile": lambda work: pytorch(work, channels_last=True, compiled=True),
    "onnxruntime": onnxruntime,
    "openvino": openvino,
    "opencv": opencv,
    "ncnn": ncnn,
}
PREDICT_ONLY = ("onnxruntime", "openvino", "opencv", "ncnn")
WITH_BF16 = ("caffelite", "torch", "torch-nhwc", "torch-compile", "openvino")
