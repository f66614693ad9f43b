"""The nets and files that additions.py works on, beyond those of fixtures.py."""

import json
import os
import struct
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import architectures as nets
import fixtures
import make_shapes
import numpy as np
from PIL import Image
from safetensors.numpy import save_file

import caffelite
from caffelite import NetSpec
from caffelite import layers as L
from caffelite import params as P
from caffelite.cli import main as run_command
from caffelite.onnx import export_onnx

SOURCES = (
    "src/caffe/proto/caffe.proto",
    "examples/mnist/convert_mnist_data.cpp",
    "examples/siamese/convert_mnist_siamese_data.cpp",
    "examples/cifar10/convert_cifar_data.cpp",
)
SSD_BATCH, SSD_CLASSES = 4, 4
AUGMENTED = {
    "mirror": True,
    "distort_param": {"brightness_prob": 0.5, "brightness_delta": 32, "hue_prob": 0.5, "hue_delta": 18},
    "expand_param": {"prob": 0.5, "max_expand_ratio": 4},
    "emit_constraint": {"emit_type": 0},
}
SAMPLERS = [{"max_sample": 1, "max_trials": 1}] + [
    {"sampler": {"min_scale": 0.3}, "sample_constraint": {"min_jaccard_overlap": overlap}, "max_sample": 1}
    for overlap in (0.1, 0.3, 0.5, 0.7, 0.9)
]


def arrays(**values):
    np.savez(path := fixtures.new_path(".npz"), **values)
    return path


@contextmanager
def new_folder():
    """It is the working folder inside the block."""
    home, folder = Path.cwd(), fixtures.new_path()
    folder.mkdir()
    os.chdir(folder)
    yield folder
    os.chdir(home)


@cache
def shapes():
    """A folder with drawn images, their VOC files, a label map, and the database set_lmdb."""
    with new_folder() as folder:
        names = enumerate(["background", *make_shapes.CLASSES])
        Path("labelmap.prototxt").write_text("".join(f'item {{ name: "{name}" label: {n} }}\n' for n, name in names))
        make_shapes.write_set("set", 100, seed=0)
    return folder


def annotated_list(count):
    return fixtures.written((shapes() / "set.txt").read_text() * (count // 100))


def annotated_data(augmented):
    transform = {
        "scale": 1 / 128,
        "mean_value": [128],
        "resize_param": {"height": 300, "width": 300, "interp_mode": [1]},
    }
    return L.AnnotatedData(
        name=fixtures.new_path().name,  # SSD's layers of one name and source share a reader
        data_param={"source": str(shapes() / "set_lmdb"), "backend": P.Data.LMDB, "batch_size": SSD_BATCH},
        transform_param=transform | (AUGMENTED if augmented else {}),
        annotated_data_param={"batch_sampler": SAMPLERS} if augmented else {},
        ntop=2,
    )


def _trunk(x):
    for channels in (16, 32, 64, 64):
        x = nets.same(x, channels, 3, 2)
    return x


def _heads(data):
    """A small SSD's offsets, scores and priors."""
    features = _trunk(data)
    heads = (nets.conv(features, 4 * values, 3, pad=1) for values in (4, SSD_CLASSES))
    flat = [L.Flatten(L.Permute(head, order=[0, 2, 3, 1])) for head in heads]
    boxes = {"min_size": [90], "max_size": [150], "aspect_ratio": [2], "variance": [0.1, 0.1, 0.2, 0.2], "clip": False}
    return *flat, L.PriorBox(features, data, prior_box_param=boxes)


def _detections(data):
    offsets, scores, priors = _heads(data)
    scores = L.Flatten(L.Softmax(L.Reshape(scores, shape={"dim": [0, -1, SSD_CLASSES]}), axis=2))
    settings = {"num_classes": SSD_CLASSES, "code_type": P.PriorBox.CENTER_SIZE, "keep_top_k": 100}
    settings |= {"share_location": True, "background_label_id": 0}  # OpenCV has no defaults
    suppression = {"confidence_threshold": 0.25, "nms_param": {"nms_threshold": 0.45, "top_k": 100}}
    return L.DetectionOutput(offsets, scores, priors, detection_output_param=settings | suppression)


def _maps(data):
    return nets.conv(nets.same(nets.same(data, 16, 3, 2), 32, 3), 19, 1)


def _masks(data):
    return L.Interp(_maps(data), zoom_factor=2)


BODIES = {"boxes": _detections, "maps": _maps, "masks": _masks}


@cache
def deployed(kind, side):
    spec = NetSpec()
    spec.data = L.Input(shape={"dim": [1, 3, side, side]})
    spec.output = BODIES[kind](spec.data)
    net_file, weights = fixtures.written(spec.to_proto()), fixtures.new_path(".caffemodel")
    caffelite.set_random_seed(0)
    caffelite.Net(net_file, caffelite.TEST).save(weights)
    return net_file, weights


def ssd_net(train):
    spec = NetSpec()
    spec.data, spec.label = annotated_data(train)
    if train:
        settings = {"num_classes": SSD_CLASSES, "code_type": P.PriorBox.CENTER_SIZE}
        spec.loss = L.MultiBoxLoss(
            *_heads(spec.data), spec.label, multibox_loss_param=settings, propagate_down=[True, True, False, False]
        )
    else:
        spec.detection_eval = L.DetectionEvaluate(_detections(spec.data), spec.label, num_classes=SSD_CLASSES)
    return fixtures.written(spec.to_proto())


def ssd_solver(test_batches=0):
    text = nets.solver_text(ssd_net(True)).replace("net:", "train_net:")
    tests = f' test_net: "{ssd_net(False)}" test_iter: {test_batches} test_interval: 1 eval_type: "detection"'
    return fixtures.written(text + (tests if test_batches else ""))


@cache
def mask_list(count):
    mask = np.arange(fixtures.PHOTO_HEIGHT * fixtures.PHOTO_WIDTH).reshape(fixtures.PHOTO_HEIGHT, -1) // 4000
    Image.fromarray(mask.astype(np.uint8)).save(path := fixtures.new_path(".png"))
    return str(fixtures.written("".join(f"{photo} {path}\n" for photo in fixtures.photos(count)[1])))


def deep_net(blocks):
    return fixtures.model(_resnet(blocks), 1, 3, 64, 64)


@cache
def _resnet(blocks):
    return partial(nets.resnet, depths=(blocks - 3, 1, 1, 1), bottleneck=False)


@cache
def exported(model):
    export_onnx(*model, path := fixtures.new_path(".onnx"), verify=False)
    return path


def checkpoint(millions):
    """A folder with a ResNet-18 in timm's form, whose classifier brings it to so many weights."""
    tensors, random = {}, np.random.default_rng(0)

    def add(convolution, norm, *shape):
        tensors[f"{convolution}.weight"] = 0.05 * random.standard_normal(shape, np.float32)
        for name in ("weight", "bias", "running_mean", "running_var"):
            tensors[f"{norm}.{name}"] = np.ones(shape[0], np.float32)

    add("conv1", "bn1", 64, 3, 7, 7)
    for stage, (before, width) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        for block, inputs in ((f"layer{stage}.0", before), (f"layer{stage}.1", width)):
            add(f"{block}.conv1", f"{block}.bn1", width, inputs, 3, 3)
            add(f"{block}.conv2", f"{block}.bn2", width, width, 3, 3)
            if inputs != width:
                add(f"{block}.downsample.0", f"{block}.downsample.1", width, inputs, 1, 1)
    classes = (millions * 10**6 - sum(each.size for each in tensors.values())) // 512
    tensors |= {"fc.weight": np.ones((classes, 512), np.float32), "fc.bias": np.ones(classes, np.float32)}
    settings = {"input_size": [3, 224, 224], "mean": [0.5] * 3, "std": [0.25] * 3, "crop_pct": 0.95}
    with new_folder() as folder:
        save_file(tensors, "model.safetensors")
        Path("config.json").write_text(json.dumps({"pretrained_cfg": settings | {"interpolation": "bicubic"}}))
    return folder


def checkout(files):
    """What `adopt` knows a checkout by, among so many other files."""
    with new_folder() as folder:
        for name in (*SOURCES, *(f"examples/{n // 20}/{n}.sh" for n in range(files))):
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text("")
    return folder


@cache
def adopted():
    run_command(["adopt", str(folder := checkout(0))])
    return folder


def idx_files(count):
    pixels, labels = fixtures.new_path(), fixtures.new_path()
    pixels.write_bytes(struct.pack(">4i", 2051, count, 28, 28) + np.random.default_rng(0).bytes(count * 28 * 28))
    labels.write_bytes(struct.pack(">2i", 2049, count) + bytes(range(10)) * (count // 10))
    return pixels, labels


def cifar_folder(count):
    rows = np.random.default_rng(0).integers(10, size=(count // 6, 3073), dtype=np.uint8)
    with new_folder() as folder:
        for name in ("test_batch", *(f"data_batch_{number}" for number in range(1, 6))):
            rows.tofile(f"{name}.bin")
    return folder
