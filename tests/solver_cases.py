"""Small nets and solvers for the solvers' tests."""

import logging
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from google.protobuf import text_format
from PIL import Image

import caffelite
from caffelite.support.log import log

FILLER = 'weight_filler { type: "gaussian" std: 0.3 } bias_filler { type: "gaussian" std: 0.3 }'
INPUTS = """
layer { name: "in" type: "Input" top: "data" top: "label"
        input_param { shape { dim: 5 dim: 4 dim: 3 dim: 3 } shape { dim: 5 } } }
"""
LOSS = 'layer { name: "loss" type: "SoftmaxWithLoss" bottom: "out" bottom: "label" top: "loss" }'


def dense(name, bottom, outputs, extra="", settings=""):
    return (
        f'layer {{ name: "{name}" type: "InnerProduct" bottom: "{bottom}" top: "{name}" {extra} '
        f"inner_product_param {{ num_output: {outputs} {settings} {FILLER} }} }}\n"
    )


def two_layers(first="", second=""):
    return INPUTS + dense("hidden", "data", 7, first) + dense("out", "hidden", 3, second) + LOSS


def make_solver(settings="", net=None, **options):
    """A solver on a net with Input layers, which hold one fixed batch."""
    message = caffelite.SolverParameter(base_lr=0.1, lr_policy="fixed", random_seed=1, solver_mode="CPU")
    text_format.Merge(f"net_param {{ {net or two_layers()} }} {settings}", message)
    solver = caffelite.get_solver(message, **options)
    for each in (solver.net, *solver.test_nets):
        rng = np.random.default_rng(0)
        each.blobs["data"].data[...] = rng.normal(size=each.blobs["data"].shape)
        each.blobs["label"].data[...] = rng.integers(3, size=each.blobs["label"].shape)
    return solver


def weights_of(net):
    return [blob.data.copy() for blobs in net.params.values() for blob in blobs]


def assert_same_weights(first, second):
    assert [array.tobytes() for array in weights_of(first)] == [array.tobytes() for array in weights_of(second)]


RANDOM_NET = f"""name: "tiny"
layer {{ name: "data" type: "ImageData" top: "data" top: "label"
        transform_param {{ mirror: true crop_size: 6 scale: 0.004 }}
        image_data_param {{ source: "images.txt" batch_size: 4 shuffle: true }} }}
{dense("hidden", "data", 7)}
layer {{ name: "drop" type: "Dropout" bottom: "hidden" top: "hidden" }}
{dense("out", "hidden", 3)}
layer {{ name: "accuracy" type: "Accuracy" bottom: "out" bottom: "label" top: "accuracy" include {{ phase: TEST }} }}
{LOSS}
"""


def write_run(settings=""):
    """Files in the working folder for a run with dropout, mirrors, crops and shuffling. Returns the solver's name."""
    for index in range(11):
        pixels = (np.arange(8 * 8 * 3).reshape(8, 8, 3) * (index + 3) ** 2) % 251
        Image.fromarray(pixels.astype(np.uint8)).save(f"{index}.png")
    Path("images.txt").write_text("".join(f"{index}.png {index % 3}\n" for index in range(11)))
    Path("net.prototxt").write_text(RANDOM_NET)
    message = text_format.Parse(
        'net: "net.prototxt" base_lr: 0.01 momentum: 0.9 weight_decay: 0.001 lr_policy: "multistep" gamma: 0.5 '
        "stepvalue: 3 stepvalue: 7 max_iter: 12 snapshot: 4 display: 2 average_loss: 5 test_iter: 2 test_interval: 4 "
        'snapshot_prefix: "saved/tiny" random_seed: 3 solver_mode: CPU',
        caffelite.SolverParameter(),
    )
    Path("solver.prototxt").write_text(str(text_format.Merge(settings, message)))
    return "solver.prototxt"


@contextmanager
def logged():
    """The messages that are logged inside the block."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    log.addHandler(handler)
    try:
        yield lines
    finally:
        log.removeHandler(handler)
