"""The jobs of additions.py. As in feature_jobs.py, the first argument names the module to call."""

import resource
import tempfile
import time
from importlib import import_module

import numpy as np
from worker import timed


def _cpu_seconds():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def by_cpu_time(function, *arguments):
    """Another job, timed by what it takes of the processors."""
    module, name = function.split(".")
    job = getattr(import_module(module), name)(*arguments)

    def counted():
        start = _cpu_seconds()
        job()
        return [_cpu_seconds() - start]

    return counted


def _warm(work):
    work()
    return timed(work)


def passes(module, net_file, inputs, backward, options=None):
    caffe = import_module(module)
    net = caffe.Net(net_file, caffe.TRAIN if backward else caffe.TEST, **(options or {}))
    for name, values in np.load(inputs).items():
        net.blobs[name].data[...] = values
    net.forward()
    for name in net.outputs if backward else ():
        net.blobs[name].diff[...] = 1
    return _warm(lambda: (net.forward(), backward and net.backward()))


def steps(module, solver_file, count, options=None):
    """For a net that reads its own data."""
    solver = import_module(module).get_solver(solver_file, **(options or {}))
    return _warm(lambda: solver.step(count))


def torch_adamw(inputs, outputs):
    torch = import_module("torch")
    layer, x, label = torch.nn.Linear(inputs, outputs), torch.randn(1, inputs), torch.tensor([0])
    optimizer = torch.optim.AdamW(layer.parameters(), 1e-4, fused=True)

    def work():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(layer(x), label).backward()
        optimizer.step()

    return _warm(work)


def _cv2(module):
    if module != "cv2":
        import_module(f"{module}.dnn").install()
    return import_module("cv2")


def dnn_pass(module, files, inputs, target="DNN_TARGET_CPU"):
    dnn, arrays = _cv2(module).dnn, dict(np.load(inputs))
    net = dnn.readNetFromCaffe(*files)
    net.setPreferableTarget(getattr(dnn, target))
    return _warm(lambda: ([net.setInput(values, name) for name, values in arrays.items()], net.forward()))


def dnn_model(module, kind, method, files, side):
    model = getattr(_cv2(module).dnn, kind)(*files[::-1])
    model.setInputParams(scale=1 / 128, size=(side, side), mean=(128, 128, 128))
    frame = np.random.default_rng(0).integers(0, 256, (side * 3 // 2, side * 2, 3), np.uint8)
    return _warm(lambda: getattr(model, method)(frame))


def read_qr(module, files, side):
    cv2 = _cv2(module)
    reader, scale = cv2.wechat_qrcode_WeChatQRCode(*files), side // 80
    code = cv2.QRCodeEncoder.create().encode("caffelite").repeat(scale, 0).repeat(scale, 1)
    page = np.full((side, side), 255, np.uint8)
    page[side // 4 :, side // 3 :][: len(code), : len(code)] = code
    assert reader.detectAndDecode(page)[0] == ("caffelite",), "the code was not read"
    return _warm(lambda: reader.detectAndDecode(page))


def convert(function, *inputs):
    """A function of caffelite.onnx, whose last argument is where it writes."""

    def work():
        with tempfile.TemporaryDirectory() as folder:
            getattr(import_module("caffelite.onnx"), function)(*inputs, f"{folder}/converted")

    return timed(work)
