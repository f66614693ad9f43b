"""Cases that a fork of Caffe, or another library, records and caffelite replays. Only NumPy is needed to record.

Each module named *_cases.py here has a table `CASES`. Inputs and weights come from a generator that is seeded with the
case's name, so a recording holds only results.
"""

import importlib
import zlib
from pathlib import Path

import numpy as np
from reference.scenarios import draw, load, weights

HERE = Path(__file__).resolve().parent


def layer(kind, bottoms, tops, rest="", name="l"):
    wires = [f'bottom: "{blob}"' for blob in bottoms.split()] + [f'top: "{blob}"' for blob in tops.split()]
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(wires)} {rest} }}\n'


class Cases(dict):
    def add(self, name, shapes, body, gradients="", feeds=(), outputs="y", force=True, **case):
        """Add the case `name`-N, where the name is ORACLE-Type.

        shapes     the inputs' shapes by name
        body       the layers, as text
        gradients  the blobs whose diffs are recorded, after a backward pass from the first of `outputs`
        feeds      by input: a word that `draw` knows, or a function of the generator and the shape
        force      whether gradients come by `force_backward`
        phase      TEST unless given
        fork       what caffelite is told, where the file does not show whose layer it means
        weights    like a feed, for all parameters
        tolerance  a share of each result's largest magnitude
        oracle     for a library without pycaffe: a function from the case, the inputs by name and the parameters to
                   the outputs by name. `blobs` then lists the parameters' shapes
        """
        number = 1 + sum(key.rsplit("-", 1)[0] == name for key in self)
        head = "force_backward: true\n" if gradients and force else ""
        for key, shape in shapes.items():
            head += f'input: "{key}" input_shape {{ {" ".join(f"dim: {size}" for size in shape)} }}\n'
        case.update(net=head + body, shapes=shapes, feeds={**dict.fromkeys(shapes, "normal"), **dict(feeds)})
        self[f"{name}-{number}"] = dict(case, gradients=gradients.split(), outputs=outputs.split())


def all_cases():
    """Every case, by the path of its recording."""
    return {
        HERE / "recorded" / path.stem.removesuffix("_cases") / f"{name}.npz": case
        for path in sorted(HERE.glob("*_cases.py"))
        for name, case in importlib.import_module(f"forks.{path.stem}").CASES.items()
    }


def generator(name):
    return np.random.RandomState(zlib.crc32(name.encode()))


def values(rng, shape, how):
    return np.asarray(how(rng, shape) if callable(how) else draw(rng, shape, how), np.float32).reshape(shape)


def passes(caffe, case, rng):
    """Two passes, so that running statistics and counters show. It asks no more of pycaffe than old forks can do."""
    net, results = load(caffe, case), {}
    parameters = [blob for blobs in net.params.values() for blob in blobs]
    for blob in parameters:
        blob.data[...] = values(rng, blob.data.shape, case.get("weights", "normal"))
    for turn in (1, 2):
        for name, how in case["feeds"].items():
            net.blobs[name].data[...] = values(rng, case["shapes"][name], how)
        net.forward()
        results.update({f"pass {turn}: {name}": net.blobs[name].data.copy() for name in case["outputs"]})
        if case["gradients"]:
            for blob in parameters:
                blob.diff[...] = 0
            top = net.blobs[case["outputs"][0]]
            top.diff[...] = 1 if top.data.size == 1 else draw(rng, top.data.shape)
            net.backward()
            results.update({f"pass {turn}: diff of {name}": net.blobs[name].diff.copy() for name in case["gradients"]})
    return {**results, **weights(net), **(weights(net, "diff") if case["gradients"] else {})}


def oracle_pass(case, rng):
    """What `passes` would give for the first pass's outputs, from the case's own oracle."""
    blobs = [values(rng, shape, case.get("weights", "normal")) for shape in case.get("blobs", [])]
    inputs = {name: values(rng, case["shapes"][name], how) for name, how in case["feeds"].items()}
    return {f"pass 1: {name}": np.asarray(value) for name, value in case["oracle"](case, inputs, blobs).items()}


def _field(number, payload):
    """A length-delimited field of protobuf's wire format."""
    head = bytearray()
    for value in (number << 3 | 2, len(payload)):
        while value > 127:
            head.append(value & 127 | 128)
            value >>= 7
        head.append(value)
    return bytes(head) + payload


def opencv(case, inputs, blobs):
    """The oracle for a net that OpenCV 4 can read. The outputs and any parameters are those of its layer "l"."""
    import cv2

    stored = [_field(7, _field(1, bytes(blob.shape))) + _field(5, blob.tobytes()) for blob in blobs]  # sizes below 128
    model = _field(100, _field(1, b"l") + b"".join(_field(7, blob) for blob in stored))
    net = cv2.dnn.readNetFromCaffe(*(np.frombuffer(each, np.uint8) for each in (case["net"].encode(), model)))
    for name, value in inputs.items():
        net.setInput(value, name)
    return dict(zip(case["outputs"], net.forwardAndRetrieve(["l"])[0]))
