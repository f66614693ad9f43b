"""How far bf16 moves trained models' outputs, and where training ends with it.

A processor without bf16 instructions emulates them, so it shows their errors too.

Examples:
  precision.py models zoo/lenet zoo/retinaface    # folders with deploy.prototxt, weights.caffemodel and reference.npz
  precision.py training fashion-mnist             # the folder with Fashion-MNIST's four .gz files
"""

import argparse
import gzip
from pathlib import Path

import numpy as np

import caffelite
from caffelite import layers as L
from caffelite.backends.cpu import target
from caffelite.support.log import set_level

PRECISIONS = ("float32", "bf16")
BATCH, EPOCHS, SEEDS = 100, 2, (1, 2, 3)


def outputs(folder, precision):
    """On the image in reference.npz, which holds its `pixels`, `mean` and `scale`."""
    image = np.load(folder / "reference.npz")
    x = (image["pixels"].astype(np.float32) - image["mean"]) * image["scale"]
    net = caffelite.Net(folder / "deploy.prototxt", folder / "weights.caffemodel", caffelite.TEST, precision=precision)
    net.blobs[net.inputs[0]].reshape(*x.shape)
    net.blobs[net.inputs[0]].data[...] = x
    return net.forward()


def confident(detections):
    rows = detections.reshape(-1, 7)
    return rows[rows[:, 2] > 0.5]


def compare_model(folder):
    exact, rounded = (outputs(folder, precision) for precision in PRECISIONS)
    for name, want in exact.items():
        got = rounded[name]
        if name.startswith("detection"):
            want, got = confident(want), confident(got)
            moves = np.abs(want[:, None, 3:] - got[:, 3:]).max(2).min(1)
            result = f"{len(got)} of {len(want)} boxes, moved by at most {moves.max():.2%} of the image"
        else:
            result = f"off by at most {np.abs(got - want).max():.2g}, of values up to {np.abs(want).max():.2g}"
            if "prob" in name:
                pairs = (values.reshape(len(values), 2, -1) if values.ndim == 4 else values for values in (got, want))
                same = np.equal(*(values.argmax(1) for values in pairs))
                result += f"; {same.sum()} of {same.size} classes are the same"
        print(f"{folder.name} {name}: {result}")


def fashion_mnist(folder, part):
    images, labels = (
        gzip.decompress((folder / f"{part}-{kind}-ubyte.gz").read_bytes()) for kind in ("images-idx3", "labels-idx1")
    )
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 1, 28, 28)
    return pixels * np.float32(1 / 256), np.frombuffer(labels, np.uint8, offset=8)


def classifier(name):
    spec, filled = caffelite.NetSpec(), {"weight_filler": {"type": "xavier"}}
    spec.data, spec.label = L.MemoryData(batch_size=BATCH, channels=1, height=28, width=28, ntop=2)
    x = spec.data
    if name == "LeNet":
        for outputs in (20, 50):
            x = L.Pooling(L.Convolution(x, num_output=outputs, kernel_size=5, **filled), kernel_size=2, stride=2)
        x = L.ReLU(L.InnerProduct(x, num_output=500, **filled), in_place=True)
    else:
        for outputs, kernel, stride in ((16, 3, 1), (32, 3, 2), (32, 3, 1), (64, 3, 2), (64, 3, 1), (128, 1, 1)):
            x = L.Convolution(x, num_output=outputs, kernel_size=kernel, stride=stride, pad=kernel // 2, **filled)
            x = L.BatchNorm(x, in_place=True, moving_average_fraction=0.95)
            x = L.ReLU(L.Scale(x, bias_term=True, in_place=True), in_place=True)
        x = L.Pooling(x, pool=caffelite.params.Pooling.AVE, global_pooling=True)
    spec.scores = L.InnerProduct(x, num_output=10, **filled)
    spec.loss, spec.accuracy = L.SoftmaxWithLoss(spec.scores, spec.label), L.Accuracy(spec.scores, spec.label)
    return spec.to_proto()


def accuracy(name, precision, seed, train, test):
    steps = EPOCHS * len(train[0]) // BATCH
    schedule = {"base_lr": 0.03, "momentum": 0.9, "lr_policy": "poly", "power": 1, "max_iter": steps}
    settings = caffelite.SolverParameter(net_param=classifier(name), random_seed=seed, solver_mode="CPU", **schedule)
    settings.test_iter[:], settings.test_interval = [len(test[0]) // BATCH], steps + 1
    solver = caffelite.get_solver(settings, observable=False, precision=precision)
    solver.net.set_input_arrays(*train)
    solver.test_nets[0].set_input_arrays(*test)
    solver.step(steps)
    solver.test_all()
    return 100 * float(solver.test_scores[0]["accuracy"][0])


def compare_training(folder):
    data = fashion_mnist(folder, "train"), fashion_mnist(folder, "t10k")
    for name in ("LeNet", "BatchNorm net"):
        for precision in PRECISIONS:
            scores = [accuracy(name, precision, seed, *data) for seed in SEEDS]
            print(f"{name}, {precision}: {np.mean(scores):.2f}% ({', '.join(f'{x:.2f}' for x in scores)})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=["models", "training"])
    parser.add_argument("folders", type=Path, nargs="+")
    args = parser.parse_args()
    set_level(2)
    target.PAIRS_ARE_QUICKER = True
    for folder in args.folders:
        (compare_model if args.check == "models" else compare_training)(folder)
