"""Seeded random nets for compare_with_caffe.py, made of whatever BVLC Caffe computes correctly.

Layers work in place only where Caffe gives the out-of-place result. Each layer is tried on both input sizes, and left
out if it does not fit them.
"""

import math
import random

import caffelite
from caffelite.errors import CaffeError
from caffelite.formats.prototxt import parse_net

CHANNELS = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 32, 33, 48, 64, 70)
MOST_VALUES = 150_000
# Without the param blocks, Caffe computes diffs that nothing needs.
BATCH_NORM = "param { lr_mult: 0 } " * 3 + "batch_norm_param { eps: 0.01 }"
SAFE_CHAINS = ("", "", "ReLU", "ReLU", "BatchNorm Scale ReLU", "BatchNorm Scale", "Scale ReLU", "Bias TanH", "PReLU",
               "BatchNorm ReLU", "Sigmoid", "ELU")  # fmt: skip


class RandomNet:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        channels, self.phase = rng.choice(CHANNELS), rng.choice(["TRAIN", "TEST"])
        self.sizes = [(rng.randint(1, 5), channels, rng.randint(3, 20), rng.randint(3, 20)) for _ in range(2)]
        if rng.random() < 0.5:
            self.sizes[1] = self.sizes[0]
        self.forced = rng.random() < 0.7
        self.layers, self.shapes, self.labels = [], {"data": self.sizes}, {}
        steps = [self.convolution] * 7 + [self.pooling, self.pointwise, self.eltwise, self.concat] * 2
        steps += [self.inner_product, self.normalization, self.shaping, self.slice, self.crop, self.gate]
        steps += [self.recurrent, self.broadcast]
        wanted = rng.randint(3, 16)
        for _ in range(100):
            if len(self.layers) < wanted:
                rng.choice(steps)(self.pick())
        for _ in range(rng.randint(not self.forced, 2)):
            self.loss(self.pick())

    def inputs(self, turn):
        return {"data": self.sizes[turn], **{name: shapes[turn] for name, (shapes, _) in self.labels.items()}}

    def text(self, turn=0, more=()):
        shapes = {name: " ".join(f"dim: {size}" for size in shape) for name, shape in self.inputs(turn).items()}
        inputs = [
            f'layer {{ name: "{name}" type: "Input" top: "{name}" input_param {{ shape {{ {dims} }} }} }}'
            for name, dims in shapes.items()
        ]
        return "\n".join([f"force_backward: {str(self.forced).lower()}", *inputs, *self.layers, *more])

    def case(self):
        """What compare_with_caffe.py needs to run the net."""
        classes = {name: count for name, (_, count) in self.labels.items()}
        return {
            "net": self.text(),
            "phase": self.phase,
            "forced": self.forced,
            "inputs": [self.inputs(0), self.inputs(1)],
            "classes": classes,
        }

    def pick(self):
        names = list(self.shapes)
        return names[-1] if self.rng.random() < 0.7 else self.rng.choice(names)

    def choose(self, *options):
        return self.rng.choice(options)

    def add(self, kind, bottoms, settings="", tops=1, in_place=False):
        """Append the layer if it fits, and return its first top."""
        if None in bottoms:
            return None
        name = f"{kind.lower()}{len(self.layers)}"
        names = bottoms[:1] if in_place else [name + "'" * index for index in range(tops)]
        wires = [f'bottom: "{blob}"' for blob in bottoms] + [f'top: "{blob}"' for blob in names]
        line = f'layer {{ name: "{name}" type: "{kind}" {" ".join(wires)} {settings} }}'
        try:
            nets = [caffelite.Net(parse_net(self.text(turn, [line]), name), caffelite.TEST) for turn in range(2)]
        except CaffeError:
            return None
        first, second = ([blob.shape for layer in net.layers for blob in layer.blobs] for net in nets)
        if first != second or not all(0 < net.blobs[top].count <= MOST_VALUES for net in nets for top in names):
            return None
        self.layers.append(line)
        self.shapes.update({top: [net.blobs[top].shape for net in nets] for top in names if nets[0].blobs[top].shape})
        return names[0]

    def chain(self, x):
        """In-place layers on a blob that nothing has read yet."""
        for kind in self.rng.choice(SAFE_CHAINS).split() if x else ():
            if kind != "BatchNorm" or self.has_spread(x):
                settings = {"Scale": "scale_param { bias_term: true }", "BatchNorm": BATCH_NORM}
                self.add(kind, [x], settings.get(kind, ""), in_place=True)
        return x

    def has_spread(self, x):
        """Whether each channel has enough values for its variance to be well conditioned."""
        return all(len(shape) == 4 and shape[2] * shape[3] >= 6 for shape in self.shapes[x])

    def channels(self, x):
        return (*self.shapes[x][0], 1)[1]

    def convolution(self, x, same=False):
        if len(self.shapes[x][0]) != 4:
            return None
        channels, kernel, dilation = self.channels(x), self.choose(1, 1, 3, 3, 3, 5), self.choose(1, 1, 1, 1, 2)
        group = self.choose(1, 1, 1, 1, channels, *[size for size in (2, 3, 4) if channels % size == 0])
        outputs = channels if same else group * max(self.rng.choice(CHANNELS) // group, 1)
        window = f"kernel_size: {kernel} pad: {kernel // 2 * dilation}"
        if not same and self.rng.random() < 0.5:
            window = " ".join(
                f"kernel_{axis}: {self.choose(kernel, kernel, 2, 4, 7)} pad_{axis}: {self.choose(0, 1, 2)} "
                f"stride_{axis}: {self.choose(1, 1, 2, 2, 3)}"
                for axis in "hw"
            )
        settings = f"num_output: {outputs} group: {group} {window} dilation: {dilation}"
        settings += self.choose("", "", " bias_term: false")
        frozen = self.choose("", "", "", "", "param { lr_mult: 0 } ")
        kind = self.choose(*["Convolution"] * 5, "Deconvolution")
        return self.chain(self.add(kind, [x], f"{frozen}convolution_param {{ {settings} }}"))

    def pooling(self, x):
        window = f"kernel_size: {self.choose(2, 3, 3, 4)} stride: {self.choose(1, 2, 2)} pad: {self.choose(0, 0, 1)}"
        settings = f"pool: {self.choose('MAX', 'AVE')} {self.choose(*[window] * 5, 'global_pooling: true')}"
        if self.rng.random() < 0.1:
            self.add("SPP", [x], f"spp_param {{ pyramid_height: 2 pool: {self.choose('MAX', 'AVE')} }}")
        else:
            self.add("Pooling", [x], f"pooling_param {{ {settings} }}")

    def pointwise(self, x):
        options = {
            "ReLU": self.choose("", "relu_param { negative_slope: 0.1 }"),
            "PReLU": self.choose("", "prelu_param { channel_shared: true }"),
            "Power": self.choose("power_param { scale: -0.5 shift: 1 }", "power_param { power: 2 scale: 0.3 }"),
            "Exp": "exp_param { scale: 0.1 base: 2 }",
            **dict.fromkeys(["Sigmoid", "TanH", "AbsVal", "BNLL", "ELU"], ""),
        }
        kind = self.choose(*options)
        self.add(kind, [x], options[kind])

    def partner(self, x):
        """Another blob of the same shape."""
        others = [name for name, shapes in self.shapes.items() if shapes == self.shapes[x] and name != x]
        return self.choose(*others) if others and self.rng.random() < 0.5 else self.convolution(x, same=True)

    def eltwise(self, x):
        settings = self.choose("", "", "coeff: 0.5 coeff: -1", "operation: PROD", "operation: MAX")
        self.chain(self.add("Eltwise", [x, self.partner(x)], f"eltwise_param {{ {settings} }}"))

    def concat(self, x):
        parts = [x, self.partner(x), *self.choose([], [self.pick()])]
        self.rng.shuffle(parts)
        self.chain(self.add("Concat", parts, f"concat_param {{ axis: {self.choose(1, 1, 1, 0, 2, -1)} }}"))

    def inner_product(self, x):
        settings = self.choose("", "", "transpose: true", "axis: -1", "bias_term: false")
        self.chain(
            self.add("InnerProduct", [x], f"inner_product_param {{ num_output: {self.choose(*CHANNELS)} {settings} }}")
        )

    def normalization(self, x):
        options = {"Softmax": f"softmax_param {{ axis: {self.choose(1, 1, -1, 0)} }}"}
        if self.has_spread(x):
            region = self.choose("ACROSS_CHANNELS", "WITHIN_CHANNEL")
            options["LRN"] = f"lrn_param {{ local_size: {self.choose(3, 5)} alpha: 0.3 norm_region: {region} }}"
            options["BatchNorm"] = BATCH_NORM
            options["MVN"] = (
                f"mvn_param {{ eps: 0.01 {self.choose('across_channels: true', 'normalize_variance: false')} }}"
            )
        kind = self.choose(*options)
        self.add(kind, [x], options[kind])

    def shaping(self, x):
        dims = f"dim: 0 dim: {self.choose(0, 1, 2)} dim: -1 dim: {self.choose(0, 1)}"
        operation = self.choose("MEAN", "ASUM", "SUMSQ")
        options = {
            "Flatten": f"flatten_param {{ axis: {self.choose(0, 1, 2)} end_axis: {self.choose(-1, 2)} }}",
            "Reshape": f"reshape_param {{ shape {{ {dims} }} }}",
            "Tile": f"tile_param {{ axis: {self.choose(0, 1, 2, -1)} tiles: {self.choose(2, 3)} }}",
            "Reduction": f"reduction_param {{ axis: {self.choose(2, 3)} operation: {operation} coeff: 0.1 }}",
        }
        kind = self.choose(*options)
        self.add(kind, [x], options[kind])

    def slice(self, x):
        axis = self.rng.randrange(len(self.shapes[x][0]))
        length = min(shape[axis] for shape in self.shapes[x])
        if length > 1:
            settings = f"slice_param {{ axis: {axis} slice_point: {self.rng.randrange(1, length)} }}"
            self.chain(self.add("Slice", [x], settings, tops=2))

    def crop(self, x):
        self.add("Crop", [x, self.pick()], f"crop_param {{ axis: {self.choose(1, 2)} offset: {self.choose(0, 1)} }}")

    def gate(self, x):
        """Squeeze and excitation."""
        mean = self.add("Pooling", [x], "pooling_param { pool: AVE global_pooling: true }")
        gate = self.add("InnerProduct", [mean], f"inner_product_param {{ num_output: {self.channels(x)} }}")
        self.add("Scale", [x, self.add("Sigmoid", [gate])], "scale_param { axis: 0 }")

    def broadcast(self, x):
        kind, axes = self.choose("Scale", "Bias"), self.choose("", "num_axes: 0", "axis: -1", "axis: 1 num_axes: 2")
        self.add(kind, [x], f"{kind.lower()}_param {{ {axes} }}")

    def labelled(self, kind, x, shapes, classes, settings=""):
        label = f"label{len(self.layers)}"
        self.labels[label] = shapes, classes
        if self.add(kind, [x, label], settings) is None:
            del self.labels[label]

    def recurrent(self, x):
        first, second = self.shapes[x]
        if len(first) >= 3 and first == second:  # Caffe cannot change the number of steps
            settings = f"recurrent_param {{ num_output: {self.choose(*CHANNELS)} }}"
            self.labelled(self.choose("LSTM", "RNN"), x, [first[:2]] * 2, 2, settings)

    def loss(self, x):
        kind, shapes = self.choose(*["SoftmaxWithLoss"] * 3, "SigmoidCrossEntropyLoss", "HingeLoss"), self.shapes[x]
        weight = f"loss_weight: {self.choose(1, 0.3)}"
        if kind == "SigmoidCrossEntropyLoss":
            if max(map(math.prod, shapes)) < 20_000:  # beyond this, Caffe's running float32 sum drifts
                self.labelled(kind, x, shapes, 2, weight)
        elif len(shapes[0]) > 1:
            classes, pixels = min(shape[1] for shape in shapes), kind == "SoftmaxWithLoss"
            labels = [shape[:1] + shape[2:] * pixels for shape in shapes]
            self.labelled(kind, x, labels, classes, weight + self.choose("", " loss_param { ignore_label: 0 }"))
