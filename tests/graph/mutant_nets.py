"""Builds and runs nets with a few settings changed at random: `python mutant_nets.py FIRST_SEED COUNT`.

It runs as a process of its own, with capped memory and time, and prints each net that ends in a foreign exception.
"""

import random
import resource
import signal
import sys
import traceback
import warnings

import numpy as np
from caffe.proto.caffe_pb2 import NetParameter
from google.protobuf import text_format
from google.protobuf.descriptor import FieldDescriptor as Field

import caffe
from caffelite.support import host

WINDOW = "kernel_size: 3 stride: 2 pad: 1"
LAYERS = [
    ("Convolution", "x", f"convolution_param {{ num_output: 4 group: 2 {WINDOW} weight_filler {{ type: 'msra' }} }}"),
    ("Convolution", "x", "convolution_param { num_output: 4 group: 4 kernel_h: 3 kernel_w: 1 dilation: 1 }"),
    ("Deconvolution", "x", f"convolution_param {{ num_output: 2 {WINDOW} weight_filler {{ type: 'bilinear' }} }}"),
    ("Im2col", "x", f"convolution_param {{ {WINDOW} }}"),
    ("Pooling", "x", f"pooling_param {{ {WINDOW} }}"),
    ("Pooling", "x", f"pooling_param {{ pool: AVE {WINDOW} }}"),
    ("InnerProduct", "x", "inner_product_param { num_output: 3 weight_filler { type: 'gaussian' } }"),
    ("Embed", "label", "embed_param { num_output: 3 input_dim: 4 }"),
    ("SPP", "x", "spp_param { pyramid_height: 2 }"),
    ("Reshape", "x", "reshape_param { shape { dim: [0, -1, 5] } }"),
    ("Tile", "x", "tile_param { tiles: 2 }"),
    ("Permute", "x", "permute_param { order: [0, 2, 3, 1] }"),
    ("Interp", "x", "interp_param { zoom_factor: 2 }"),
    ("PriorBox", "x twin", "prior_box_param { min_size: 2 max_size: 3 aspect_ratio: 2 }"),
    ("ShuffleChannel", "x", "shuffle_channel_param { group: 2 }"),
    ("Normalize", "x", "norm_param {}"),
    ("Slice", "x", "top: 'z' slice_param { slice_point: 1 }"),
    ("BatchReindex", "x label", ""),
    ("Filter", "x label", ""),
    ("Accuracy", "row label", "accuracy_param {}"),
    ("HingeLoss", "row label", "hinge_loss_param {}"),
    ("SoftmaxWithLoss", "row label", "loss_param {} softmax_param {}"),
    ("SigmoidCrossEntropyLoss", "x twin", "loss_param {}"),
    ("EuclideanLoss", "x twin", ""),
    ("ContrastiveLoss", "row row label", "contrastive_loss_param {}"),
    ("LSTM", "x row", "recurrent_param { num_output: 2 }"),
    ("BatchNorm", "x", "batch_norm_param {}"),
    *((kind, "x twin", f"{kind.lower()}_param {{}}") for kind in ("Concat", "Eltwise", "Crop")),
    *((kind, "x", f"{kind.lower()}_param {{}}") for kind in ("LRN", "MVN", "ReLU", "PReLU", "Dropout", "Softmax")),
    *((kind, "x", f"{kind.lower()}_param {{}}") for kind in ("Scale", "Bias", "Power", "Exp", "Log", "ELU")),
    *((kind, "x", f"{kind.lower()}_param {{}}") for kind in ("Flatten", "Reduction", "ArgMax", "Threshold")),
]
INPUTS = {"x": [2, 4, 5, 5], "twin": [2, 4, 5, 5], "row": [2, 4], "label": [2]}
INTEGERS = [0, 0, 1, 1, 2, 2, 3, 4, 5, 7, -1, -1, -2, -5, 33, 65536, 2**31 - 1, -(2**31), 2**32 - 1]
FLOATS = [0, 1, -1, 0.5, 2, 1e-40, 1e30, float("inf"), float("-inf"), float("nan")]


def original(rng):
    kind, bottoms, settings = rng.choice(LAYERS)
    names = list(dict.fromkeys(bottoms.split()))
    shapes = " ".join(f"shape {{ dim: {INPUTS[name]} }}" for name in names)
    return text_format.Parse(
        f"force_backward: true layer {{ name: 'in' type: 'Input' top: {names} input_param {{ {shapes} }} }}"
        f"layer {{ name: 'it' type: '{kind}' bottom: {bottoms.split()} top: 'y' {settings} }}",
        NetParameter(),
    )


def value_for(field, rng):
    if field.enum_type:
        return rng.choice(field.enum_type.values).number
    words = ["x", "y", "", "label", "xavier", "uniform", "bilinear", "positive_unitball"]
    choices = {Field.CPPTYPE_BOOL: [True, False], Field.CPPTYPE_STRING: words, Field.CPPTYPE_FLOAT: FLOATS}
    return rng.choice(choices.get(field.cpp_type, INTEGERS))


def mutate(message, field, rng):
    """Change one value somewhere in this field."""
    value = getattr(message, field.name)
    is_list = hasattr(value, "extend")
    if field.message_type:
        inner = (rng.choice(value) if value else value.add()) if is_list else value
        mutate(inner, rng.choice(list(inner.DESCRIPTOR.fields)), rng)
    elif not is_list:
        setattr(message, field.name, value_for(field, rng))
    elif value and rng.random() < 0.3:
        del value[rng.randrange(len(value)) :]
    elif value and rng.random() < 0.7:
        value[rng.randrange(len(value))] = value_for(field, rng)
    else:
        value.append(value_for(field, rng))


def mutant(rng):
    net = original(rng)
    for _ in range(rng.randint(1, 3)):
        layer = net.layer[rng.random() < 0.7]
        fields = [field for field, _ in layer.ListFields() if field.message_type] * 20
        fields += [layer.DESCRIPTOR.fields_by_name[name] for name in ("top", "bottom", "loss_weight", "param")]
        try:
            mutate(layer, rng.choice(fields), rng)
        except (ValueError, TypeError):  # no prototxt can hold this value
            continue
    return net


def run(message, phase):
    net = caffe.Net(message, phase)
    if max(blob.count for blob in net.blobs.values()) < 10**5:  # larger ones are only slow
        for name in net.inputs:
            net.blobs[name].data[...] = 1
        net.forward()
        net.backward()
        assert all(blob.data.shape == blob.diff.shape == blob.shape for blob in net.blobs.values())


def main(first, count):
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    host.memory_limit = lambda: 1 << 28
    warnings.simplefilter("ignore", RuntimeWarning)
    np.seterr(all="ignore")
    caffe.init_log(3)
    outcomes = {"ran": 0, "refused": 0, "failed": 0}
    for seed in range(first, first + count):
        signal.alarm(60)
        message = mutant(random.Random(seed))
        try:
            run(message, seed % 2)
            outcomes["ran"] += 1
        except caffe.CaffeError:
            outcomes["refused"] += 1
        except Exception:
            outcomes["failed"] += 1
            print(seed, text_format.MessageToString(message, as_one_line=True), traceback.format_exc(-1), flush=True)
    print(*(f"{number} {outcome}" for outcome, number in outcomes.items()), sep=", ")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
