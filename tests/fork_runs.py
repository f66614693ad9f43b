"""Short training runs with the forks' layers and schedules, for any number of ranks."""

from pathlib import Path

import numpy as np
from google.protobuf import text_format
from mask_cases import write_netpbm
from net_support import conv, dense, layer
from solver_cases import weights_of

import caffelite
from caffelite.data.datum import image_record
from caffelite.data.writer import create_database
from caffelite.proto.caffe_pb2 import DatumLabels

BATCH, RECORDS = 8, 19  # of all ranks together
XAVIER = '{ type: "xavier" }'


def write_data():
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(RECORDS, 3, 8, 8), dtype=np.uint8)
    for name, count in (("faces", 1), ("texts", 2)):
        with create_database(name, "lmdb") as writer:
            for number, image in enumerate(images):
                labels = DatumLabels(label=rng.integers(3, size=count))
                writer.put(b"%02d" % number, image_record(image) + labels.SerializeToString())
    for number, image in enumerate(images):
        write_netpbm(f"{number}.ppm", image.transpose(1, 2, 0))
        write_netpbm(f"{number}.pgm", image[0] // 86)
    Path("pairs.txt").write_text("".join(f"{number}.ppm {number}.pgm\n" for number in range(RECORDS)))


def data(kind, field, settings, transform="crop_size: 6"):
    """BATCH stands for a rank's share of the training batch."""
    common = f"transform_param {{ scale: 0.004 mirror: true {transform} }} {field} {{ shuffle: true {settings}"
    return "".join(
        layer(kind, "", "data label", f"{common} batch_size: {size} }} include {{ phase: {phase} }}")
        for phase, size in (("TRAIN", "BATCH"), ("TEST", 3))
    )


def loss(settings=""):
    return layer("SoftmaxWithLoss", "out label", "loss", f"loss_param {{ {settings} }}")


FEATURES = data("Data", "data_param", 'source: "faces"') + dense("data", "features", 24)
MARGIN = f"num_output: 3 type: QUADRUPLE base: 9 gamma: 0.5 weight_filler {XAVIER}"
ANNEALED = "label_specific_add_param { bias_base: 0 bias_gamma: -0.02 bias_min: -1 }"
NETS = {
    "SphereFace": FEATURES
    + layer("MarginInnerProduct", "features label", "out lambda", f"margin_inner_product_param {{ {MARGIN} }}")
    + loss(),
    "AMSoftmax": FEATURES
    + dense("features", "cosines", 40).replace("num_output", "normalize: true num_output")
    + layer("LabelSpecificAdd", "cosines label", "out", ANNEALED + " include { phase: TRAIN }")
    + layer("Split", "cosines", "out", "include { phase: TEST }")
    + loss(),
    "CenterLoss": FEATURES
    + layer("CenterLoss", "features label", "center", f"center_loss_param {{ num_output: 3 center_filler {XAVIER} }}"),
    "SegNet": data("DenseImageData", "dense_image_data_param", 'source: "pairs.txt" crop_height: 5 crop_width: 6', "")
    + conv("data", "out", 3)
    + loss("weight_by_label_freqs: true class_weighting: [1, 2, 0.5]"),
    "DeepLab": data(
        "ImageSegData",
        "image_data_param",
        'source: "pairs.txt" label_type: PIXEL',
        "crop_size: 6 scale_factors: [0.6, 2]",
    )
    + conv("data", "out", 3)
    + loss("ignore_label: 255 normalization: FULL")
    + layer("SegAccuracy", "out label", "scores", "seg_accuracy_param { ignore_label: 255 reset: false }"),
    "CTC": data("Data", "data_param", 'source: "texts"')
    + conv("data", "out", 3, kernel=1)
    + layer("Reduction", "out", "rows", "reduction_param { axis: 3 operation: MEAN }")
    + layer("Permute", "rows", "steps", "permute_param { order: [2, 0, 1] }")
    + layer("WarpCTCLoss", "steps label", "loss"),
}
BY_BATCH = {"CenterLoss", "CTC"}  # their diffs are not means over samples, so they depend on how a batch is divided
SOLVER = """base_lr: 0.05 momentum: 0.9 warmup_iter: 2 lr_policy: "plateau" gamma: 0.5 plateau_winsize: [1, 2, 1]
    random_seed: 1 solver_mode: CPU snapshot: 5 test_iter: 3 test_interval: 2"""


def whole_and_resumed(name, folder="forks"):
    """The weights, test scores and rate after nine iterations, and those of a run that was resumed after five."""
    net = NETS[name].replace("BATCH", str(BATCH // caffelite.solver_count()))
    text = f'net_param {{ {net} }} {SOLVER} snapshot_prefix: "{folder}/{name}"'
    whole, resumed = (caffelite.get_solver(text_format.Parse(text, caffelite.SolverParameter())) for _ in range(2))
    whole.step(9)
    resumed.restore("latest")
    resumed.step(4)
    return [[*weights_of(each.net), *each.test_scores[0].values(), np.array(each.lr)] for each in (whole, resumed)]
