"""Time every layer of BVLC Caffe at a realistic size, forward and backward. Data layers are in features.py.

Example:
  layers.py Convolution 'Pooling max' '*Loss'
"""

import tempfile
from pathlib import Path
from typing import NamedTuple

import harness
from layer_jobs import NAME

from caffelite import NetSpec
from caffelite import layers as L
from caffelite import params as P


class Values(NamedTuple):
    shape: tuple[int, ...]
    low: float = -1
    high: float = 1
    whole: bool = False


def integers(count, *shape):
    return Values(shape, 0, count, whole=True)


MAPS, DEEP, IMAGES = Values((16, 64, 56, 56)), Values((16, 256, 14, 14)), Values((8, 3, 227, 227))
POSITIVE, FEATURES = MAPS._replace(low=0.1), Values((128, 4096))
SCORES, LABELS = Values((256, 1000)), integers(1000, 256)
PROBABILITIES = SCORES._replace(low=1e-4, high=2e-3)
PIXEL_SCORES, PIXEL_LABELS = Values((2, 21, 128, 128)), integers(21, 2, 1, 128, 128)
SEQUENCE, CONTINUES = Values((20, 32, 256)), Values((20, 32), 1, 2, whole=True)
FILLED = {"weight_filler": {"type": "gaussian", "std": 0.02}}
RECURRENT = {"recurrent_param": {"num_output": 256, **FILLED}}


def window(outputs, kernel, stride=1, pad=0, **more):
    settings = {"num_output": outputs, "kernel_size": kernel, "stride": stride, "pad": pad}
    return {"convolution_param": settings | FILLED | more}


# Each row's first word is the layer's type. It has the bottoms, and the settings as NetSpec takes them.
CASES = {
    **{kind: ([MAPS], {}) for kind in ("AbsVal", "BNLL", "Dropout", "ELU", "Exp", "PReLU", "ReLU", "Sigmoid", "TanH")},
    **{kind: ([MAPS], {}) for kind in ("BatchNorm", "Bias", "Flatten", "MVN", "Threshold")},
    "Accuracy": ([SCORES, LABELS], {"top_k": 5}),
    "ArgMax": ([PIXEL_SCORES], {"argmax_param": {"axis": 1}}),
    "BatchNorm stored": ([MAPS], {"use_global_stats": True}),
    "BatchReindex": ([FEATURES, integers(128, 256)], {}),
    "Concat": ([DEEP] * 4, {}),
    "ContrastiveLoss": ([SCORES, SCORES, integers(2, 256)], {}),
    "Convolution 11x11 first": ([IMAGES], window(96, 11, 4)),
    "Convolution 1x1": ([DEEP], window(256, 1)),
    "Convolution 3x3": ([DEEP], window(256, 3, pad=1)),
    "Convolution 3d": ([Values((2, 16, 8, 28, 28))], window(32, 3, pad=1)),
    "Convolution depthwise": ([DEEP], window(256, 3, pad=1, group=256)),
    "Convolution dilated": ([DEEP], window(128, 3, pad=2, dilation=2)),
    "Convolution grouped": ([DEEP], window(256, 3, pad=1, group=32)),
    "Crop": ([MAPS, Values((16, 64, 48, 48))], {"offset": 4}),
    "Deconvolution": ([DEEP], window(128, 4, 2, 1)),
    "Deconvolution upsampling": ([Values((2, 21, 32, 32))], window(21, 16, 8, 4, group=21)),
    "Eltwise max": ([MAPS, MAPS], {"operation": P.Eltwise.MAX}),
    "Eltwise product": ([MAPS, MAPS], {"operation": P.Eltwise.PROD}),
    "Eltwise sum": ([MAPS, MAPS], {}),
    "Embed": ([integers(10000, 20, 128)], {"input_dim": 10000, "num_output": 512, **FILLED}),
    "EuclideanLoss": ([FEATURES, FEATURES], {}),
    "Filter": ([FEATURES, integers(2, 128)], {}),
    "HingeLoss": ([SCORES, LABELS], {}),
    "Im2col": ([DEEP], {"convolution_param": {"kernel_size": 3, "pad": 1}}),
    "InfogainLoss": ([SCORES, LABELS, Values((1, 1, 1000, 1000), 0)], {}),
    "InnerProduct": ([FEATURES], {"num_output": 1000, **FILLED}),
    "Log": ([POSITIVE], {}),
    "LRN across": ([Values((16, 96, 27, 27))], {"alpha": 1e-4}),
    "LRN within": ([Values((100, 32, 16, 16))], {"local_size": 3, "norm_region": P.LRN.WITHIN_CHANNEL}),
    "LSTM": ([SEQUENCE, CONTINUES], RECURRENT),
    "LSTMUnit": ([Values((1, 128, 512)), Values((1, 128, 2048)), CONTINUES._replace(shape=(1, 128))], {"ntop": 2}),
    "MultinomialLogisticLoss": ([PROBABILITIES, LABELS], {}),
    "Pooling average": ([MAPS], {"pool": P.Pooling.AVE, "kernel_size": 3, "stride": 2}),
    "Pooling global": ([DEEP], {"pool": P.Pooling.AVE, "global_pooling": True}),
    "Pooling max": ([MAPS], {"kernel_size": 3, "stride": 2}),
    "Power": ([POSITIVE], {"power": 0.75, "scale": 2, "shift": 1}),
    "Reduction": ([FEATURES], {"axis": 1, "operation": P.Reduction.SUMSQ}),
    "Reshape": ([MAPS], {"shape": {"dim": [0, 2, -1, 0]}}),
    "RNN": ([SEQUENCE, CONTINUES], RECURRENT),
    "Scale": ([MAPS], {"bias_term": True}),
    "SigmoidCrossEntropyLoss": ([SCORES, integers(2, 256, 1000)], {}),
    "Slice": ([MAPS], {"ntop": 2}),
    "Softmax": ([SCORES], {}),
    "Softmax pixels": ([PIXEL_SCORES], {}),
    "SoftmaxWithLoss": ([SCORES, LABELS], {}),
    "SoftmaxWithLoss pixels": ([PIXEL_SCORES, PIXEL_LABELS], {}),
    "Split": ([MAPS], {"ntop": 2}),
    "SPP": ([DEEP], {"pyramid_height": 3}),
    "Tile": ([DEEP], {"tiles": 4}),
}
FORWARD_ONLY = ("Accuracy", "ArgMax", "Threshold")
UNFORCED = ("BatchReindex", "Embed", "Filter", "InfogainLoss")  # Caffe aborts on these under force_backward


def _source(spec, name, values, learns, engine):
    """Inside caffelite's nets, feature maps have their channels last. Permute shows such an input without a copy."""
    shape = list(values.shape)
    if engine == harness.OURS and len(shape) == 4 and shape[1] > 3:
        spec[name] = L.Input(shape={"dim": [shape[0], *shape[2:], shape[1]]})
        return L.Permute(spec[name], order=[0, 3, 1, 2])
    spec[name] = (L.Parameter if learns else L.Input)(shape={"dim": shape})
    return spec[name]


def job(row, engine, folder):
    """Write the row's net, and return the engine's job."""
    kind, (bottoms, settings), spec = row.split()[0], CASES[row], NetSpec()
    inputs = {f"input{index}": values for index, values in enumerate(bottoms)}
    sources = [
        _source(spec, name, values, kind in UNFORCED and name == "input0" and not values.whole, engine)
        for name, values in inputs.items()
    ]
    tops = getattr(L, kind)(*sources, name=NAME, **settings)
    for index, top in enumerate(tops if isinstance(tops, tuple) else [tops]):
        spec[f"output{index}"] = top
    if kind in UNFORCED and not kind.endswith("Loss"):
        spec.loss = L.Reduction(tops, operation=P.Reduction.SUMSQ, loss_weight=1)
    message = spec.to_proto()
    message.force_backward = kind not in UNFORCED + FORWARD_ONLY
    net_file = Path(folder, f"{engine}.prototxt")
    net_file.write_text(str(message))
    return (
        f"layer_jobs.{engine}",
        net_file,
        {name: values[1:] for name, values in inputs.items()},
        kind not in FORWARD_ONLY,
    )


def main():
    args = harness.parse(harness.parser(__doc__, rounds=3, seconds=0.05))
    rows, engines, slower = harness.select(sorted(CASES), args.patterns), (harness.OURS, "caffe"), []
    titles = ("forward ms", "Caffe's", "Caffe / caffelite", "backward ms", "Caffe's", "Caffe / caffelite")
    harness.print_header("layer", "first bottom", *titles)
    with tempfile.TemporaryDirectory() as folder, harness.Bench(args) as bench:
        for row in rows:
            figures, cells = bench.measure(row, {engine: job(row, engine, folder) for engine in engines}), []
            for part, direction in enumerate(("forward", "backward")):
                times = {engine: figure.ms[part] for engine, figure in figures.items() if part < len(figure.ms)}
                ratio = harness.lead(times)
                cells += [*map(times.get, engines), ratio]
                slower += [f"{row} {direction}"] if ratio and ratio < 1 else []
            harness.print_row(row, "×".join(map(str, CASES[row][0][0].shape)), *cells)
    print("\nA time of 0 means that the layer only gives a view of its bottom.")
    if slower:
        print(f"Slower than Caffe: {', '.join(slower)}.")


if __name__ == "__main__":
    main()
