"""What `install()` and `python -m caffelite.dnn` do to the real OpenCV 5, and what they leave alone."""

import gc
import os
import pickle
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from google.protobuf import text_format
from net_support import layer, source
from opencv_cases import SHAPE, Settings, classifier, conv, detector, fed, files, frame, mapper, randn
from solver_cases import logged

import caffelite
from caffelite import CaffeError, dnn
from caffelite.dnn.net import _say_it_runs_on_the_cpu
from caffelite.support import cores


@pytest.fixture(autouse=True)
def installed():
    dnn.install()
    dnn.install()


@pytest.fixture
def onnx_file():
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, SHAPE) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Neg", ["x"], ["y"])], "negate", [x], [y])
    onnx.save(onnx.helper.make_model(graph), "net.onnx")
    return "net.onnx"


def test_other_formats_go_to_opencv(onnx_file):
    nets = cv2.dnn.readNet(onnx_file, "", "", 0), cv2.dnn.readNet("onnx", np.fromfile(onnx_file, "u1")), cv2.dnn.Net()
    assert all(isinstance(net, cv2.dnn.Net) and not isinstance(net, dnn.Net) for net in nets)
    image = frame(8, 8)
    for model in (cv2.dnn_Model(onnx_file), cv2.dnn.ClassificationModel(nets[0])):
        assert isinstance(model, cv2.dnn.Model) and not isinstance(model, dnn.Model)
        assert np.array_equal(model.setInputSize(8, 8).predict(image)[0], -cv2.dnn.blobFromImage(image))


def test_a_program_may_derive_its_own_model(onnx_file):
    class Best(cv2.dnn_ClassificationModel):
        def __init__(self, *paths):
            super().__init__(*paths)
            self.setInputSize(8, 8)

        def classify(self, image):
            return super().classify(image)[0]

    assert Best(*classifier()).classify(frame()) == dnn.ClassificationModel(*classifier()).classify(frame())[0]
    assert Best(onnx_file).classify(frame(8, 8)) == frame(8, 8).transpose(2, 0, 1).argmin()


MISTAKES = {
    "absent.prototxt does not exist": lambda: cv2.dnn.readNetFromCaffe("absent.prototxt"),
    "needs its .prototxt too": lambda: cv2.dnn_DetectionModel("net.caffemodel"),
    'the layer type "Relu" is unknown': lambda: dnn.readNet(*files(source("x", -1) + layer("Relu", "x", "y"))),
    'add the line input: "other"': lambda: dnn.readNet(*files(source("x", 1) + layer("ReLU", "other", "y"))),
    "weights for none": lambda: dnn.readNet(*files(source("x", -1) + conv("x", "c", 1), z=[randn(1)])),
    r"\(5, 64\), but net.caffemodel has \(5, 36\). Feed the size": lambda: fed(
        classifier((1, 3, 1, 1)), (1, 3, 10, 10)
    ).forward(),
    "has 36 values|the weights take 36": lambda: fed(shape=(1, 3, 10, 10)).forward(),
    r"\(4, 6, 3, 3\), but": lambda: fed(mapper((-1,)), (1, 6, 8, 8)).forward(),
    "none has the index 2": lambda: fed().setParam("c", 2, randn(4)),
    "has blobs of the shapes": lambda: setattr(fed().getLayer("c"), "blobs", [randn(2)]),
    'layer "c" already': lambda: fed().addLayer("c", "ReLU", cv2.CV_32F, {}),
    'no setting "gain"': lambda: fed().addLayerToPrev("t", "Power", cv2.CV_32F, {"gain": 2}),
    "only those that come before": lambda: fed().connect("y", "c"),
    "no 8-bit nets": lambda: fed().quantize([], cv2.CV_32F, cv2.CV_32F),
    "not None": lambda: cv2.dnn.DetectionModel(*detector()).detect(None),
    "ends in a DetectionOutput": lambda: cv2.dnn.DetectionModel(*mapper()).detect(frame()),
    "call setInputSize": lambda: cv2.dnn.Model(*mapper((-1, 3, -1, -1))).predict(frame()),
    "choose one": lambda: cv2.dnn.ClassificationModel(fed()).setOutputNames(["p", "y"]).classify(frame()),
    "not a .caffemodel": lambda: cv2.dnn.shrinkCaffeModel(mapper()[0], "half.caffemodel"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_errors_are_of_both_kinds(message):
    with pytest.raises(cv2.error, match=message) as caught:
        MISTAKES[message]()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert all(isinstance(error, CaffeError) and isinstance(error, cv2.error) for error in (caught.value, copy))
    assert copy.msg == str(caught.value) and "afresh" not in copy.msg


def test_a_first_input_that_does_not_fit_spoils_nothing():
    net = fed(classifier((1, 3, 1, 1)), (1, 3, 10, 10))
    with pytest.raises(CaffeError):
        net.forward()
    net.setInput(randn(*SHAPE))
    assert np.array_equal(net.forward(), fed().forward())


@pytest.mark.parametrize("declared", [SHAPE, (1, 3, 1, 1)])
def test_weights_that_were_set_outlast_a_change_to_the_graph(declared):
    expected, net = fed().forward(), fed(classifier(declared))
    for slot in range(2):
        net.setParam("y", slot, net.getParam("y", slot) * 2)
    net.addLayerToPrev("same", "Identity", cv2.CV_32F, {})
    np.testing.assert_allclose(net.forward(), 2 * expected, rtol=1e-5)


def test_a_net_keeps_no_view_of_its_weights_and_no_cycle():
    net = fed(files(source("x", -1) + conv("x", "c", 640, "kernel_size: 3 bias_term: false"), c=[randn(640, 3, 3, 3)]))
    net.forward()
    assert not any(parameter.blob.values.held for parameter in net._runner.engine.parameters)
    engine = weakref.ref(net._runner.engine)
    gc.disable()
    del net
    is_freed = engine() is None
    gc.enable()
    assert is_freed


def test_a_custom_layer_outlasts_its_registration_and_leaves_no_type_behind():
    types = caffelite.layer_type_list()
    cv2.dnn_registerLayer("ReLU", Settings)
    text = layer("ReLU", "x", "y", 'own { text: "a }" deep { gain: 1e-3 } } relu_param { extra: NONE }')
    net = fed(files(source("x", -1) + text))
    cv2.dnn_unregisterLayer("ReLU")
    assert np.array_equal(net.forward(), -randn(*SHAPE)) and net.getLayer(1).type == "ReLU"
    assert Settings.params == {"text": "a }", "gain": "1e-3", "extra": "NONE"}
    del net
    gc.collect()
    assert caffelite.layer_type_list() == types


def test_another_device_is_declined_once():
    _say_it_runs_on_the_cpu.cache_clear()
    with logged() as lines:
        for backend, target in [(3, 0), (5, 6), (5, 7), (0, 1), (3, 2)]:
            cv2.dnn.Model(net := fed()).setPreferableBackend(backend).setPreferableTarget(target)
    assert [line.split()[0] for line in lines] == ["CUDA", "OpenCL"]
    future = net.forwardAsync()
    assert future.wait_for(0) and np.array_equal(future.get(), fed().forward())


def workers_come_to(count):
    """Those that are no longer wanted end on their own."""
    for _ in range(3000):
        if sum(thread.name.startswith("caffelite-") for thread in threading.enumerate()) == count:
            return True
        time.sleep(0.01)


def test_threads_reach_a_net_that_has_run(monkeypatch):
    monkeypatch.setattr(cores, "CORES", 8)
    net = fed(mapper(), (4, 3, 200, 200))
    expected, before = net.forward(), cores.threads
    try:
        for set_threads, count in ((cv2.setNumThreads, 5), (caffelite.set_threads, 3)):
            set_threads(count)
            np.testing.assert_allclose(net.forward(), expected, atol=1e-4)
            assert workers_come_to(count - 1)
        assert cv2.getNumThreads() == 5
        cv2.setNumThreads(0)
        assert cores.threads == 1
        with pytest.raises(CaffeError, match="whole number"):
            caffelite.set_threads(1.5)
    finally:
        cv2.setNumThreads(-1)
    assert cores.threads == before


def test_dumps_keep_names_as_text():
    name = 'a"] -> \\'
    net = fed(
        files(source("x", 1) + layer("ReLU", "x", "y", name=name.encode("unicode_escape").decode().replace('"', '\\"')))
    )
    net.dumpToFile("net.dot")
    net.dumpToPbtxt("net.pbtxt")
    assert r'layer1 [label="a\"] -> \\\nReLU\noutput: 1 x 3 x 8 x 8"' in Path("net.dot").read_text()
    assert text_format.Parse(Path("net.pbtxt").read_text(), onnx.ModelProto()).graph.node[0].name == name


PROGRAM = """
import multiprocessing, sys
from cv2.dnn import readNetFromCaffe
import beside

def names():
    return readNetFromCaffe("net.prototxt").getLayerNames()

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(names(), pool.apply(names), sys.argv[1:], input())
    sys.exit(3)
"""


def python(*arguments, **settings):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=120, **settings)


def with_path(folder):
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))}


@pytest.mark.parametrize("start", [["a folder/program.py"], ["-m", "program"]], ids=["script", "module"])
def test_a_program_and_its_children_run_unedited(start):
    mapper()
    Path("a folder").mkdir()
    Path("a folder/program.py").write_text(PROGRAM)
    Path("a folder/beside.py").touch()
    environment = with_path("a folder") if "-m" in start else None
    done = python("-m", "caffelite.dnn", *start, "--help", "a b", input="typed\n", env=environment)
    assert (done.returncode, done.stdout) == (3, "('c',) ('c',) ['--help', 'a b'] typed\n"), done.stderr


IMPORTERS = """
import importlib.util, os, sys, time
from concurrent.futures import ThreadPoolExecutor

def reader(is_second):
    while is_second and "caffelite" not in sys.modules:  # it comes while the first is installing
        time.sleep(0.001)
    import cv2
    return cv2.dnn.readNetFromCaffe.__name__

sys.path.insert(0, sys.argv[1])
origin = importlib.util.find_spec("cv2").origin
print(origin, set(ThreadPoolExecutor(2).map(reader, [False, True])), os.environ["CUSTOMIZED"])
"""


def test_opencv_may_be_imported_by_threads_and_from_the_front_of_the_path():
    Path("own").mkdir()
    Path("own/sitecustomize.py").write_text("import os; os.environ['CUSTOMIZED'] = 'yes'")
    packages = Path(cv2.__file__).parents[1]
    done = python("-m", "caffelite.dnn", "-c", IMPORTERS, packages, env=with_path("own"))
    assert done.stdout == f"{cv2.__file__} {{'readNetFromCaffe'}} yes\n", done.stderr


def test_without_a_program_the_usage_is_shown():
    done = python("-m", "caffelite.dnn")
    assert done.returncode == 2 and done.stderr.startswith("usage:")


def test_nets_need_no_opencv():
    code = """
import sys; sys.modules["cv2"] = None
from caffelite import CaffeError, dnn
net = dnn.readNetFromCaffe("net.prototxt", "net.caffemodel")
for call in (net.forward, dnn.install):
    try:
        call()
    except CaffeError as error:
        print(error)
"""
    mapper()
    first, second = python("-c", code).stdout.splitlines()
    assert "call setInput" in first and second.endswith("pip install opencv-python-headless")


def test_a_detector_saves_no_files_and_says_nothing():
    paths = detector('visualize: true save_output_param { output_directory: "found" output_format: "VOC" }')
    with logged() as lines:
        assert fed(paths).forward()[0, 0, 0, 2] > 0
    assert not [line for line in lines if "kernels" not in line] and not Path("found").exists()
