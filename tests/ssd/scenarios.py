"""SSD's data layer, scores and files, as scripts that run on caffelite and on weiliu89/caffe alike.

To record again, run this with the fork's Python, and give it the path of the fork's convert_annoset.
"""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

FILES = Path(__file__).resolve().parent / "files"
RECORDED = FILES.with_name("recorded")
NUMBERS = itertools.count()

# Each database's flags and list. They run in FILES.
DATABASES = {
    "voc": "--anno_type=detection --label_map_file=voc.prototxt --check_label --encode_type=png ./ xml.list",
    "coco": "--anno_type=detection --label_type=json --label_map_file=coco.prototxt --resize_height=9 "
    "--resize_width=12 ./ json.list",
    "text": "--anno_type=detection --label_type=txt --label_map_file=voc.prototxt --gray --min_dim=22 --max_dim=30 "
    "./ txt.list",
    "classes": "--resize_height=5 --resize_width=4 ./ classes.list",
}


def resize(rest="", height=12, width=16):
    return f" resize_param {{ height: {height} width: {width} {rest} }} "


def data_layer(transform, samplers="", batch=4, database="voc"):
    """Each layer has its own name, since the fork would share one reader between namesakes, and hang."""
    return f"""layer {{ name: "data{next(NUMBERS)}" type: "AnnotatedData" top: "data" top: "label"
        transform_param {{ {transform} }}
        data_param {{ source: "{(RECORDED / database).as_posix()}" backend: LMDB batch_size: {batch} }}
        annotated_data_param {{ {samplers} }} }}"""


PAD, SMALL = "resize_mode: FIT_LARGE_SIZE_AND_PAD ", "resize_mode: FIT_SMALL_SIZE "
BATCHES = {
    "as stored": data_layer("", batch=1),
    "raw": data_layer("crop_size: 7", database="coco"),
    "grey": data_layer("force_gray: true " + resize()),
    "classes": data_layer("", database="classes"),
    "linear": data_layer("mean_value: [104, 117, 123] scale: 0.5 " + resize()),
    "nearest": data_layer(resize("interp_mode: NEAREST", 25, 19)),
    "area": data_layer(resize("interp_mode: AREA", 18, 21)),
    "cubic": data_layer(resize("interp_mode: CUBIC", 25, 19)),
    "lanczos": data_layer(resize("interp_mode: LANCZOS4", 25, 19)),
    "pad": data_layer(resize(PAD + "pad_value: [1, 2.6, 300]")),
    "pad mirrored": data_layer(resize(PAD + "pad_mode: MIRRORED")),
    "pad nearest": data_layer(resize(PAD + "pad_mode: REPEAT_NEAREST")),
    "small": data_layer(resize(SMALL), batch=1),
    "small in units": data_layer("crop_h: 11 crop_w: 14 " + resize(SMALL + "height_scale: 8 width_scale: 9"), batch=1),
    "centres": data_layer("crop_size: 8 emit_constraint { emit_type: CENTER } " + resize()),
    "overlaps": data_layer("crop_size: 8 emit_constraint { emit_type: MIN_OVERLAP emit_overlap: 0.6 } " + resize()),
    "Data": f"""layer {{ name: "data" type: "Data" top: "data" top: "label" transform_param {{ {resize(PAD)} }}
        data_param {{ source: "{(FILES.parents[1] / "files/png-lmdb").as_posix()}" backend: LMDB batch_size: 2 }} }}""",
    "ImageData": f"""layer {{ name: "data" type: "ImageData" top: "data" top: "label"
        transform_param {{ crop_h: 5 crop_w: 9 {resize()} }} image_data_param {{ batch_size: 3
        source: "{(FILES / "classes.list").as_posix()}" root_folder: "{FILES.as_posix()}/" }} }}""",
}


def sampler(constraint, rest="max_sample: 1 max_trials: 5"):
    ranges = "min_scale: 0.3 max_scale: 1 min_aspect_ratio: 0.5 max_aspect_ratio: 2"
    return f"batch_sampler {{ sampler {{ {ranges} }} sample_constraint {{ {constraint} }} {rest} }} "


USUAL = "batch_sampler { max_sample: 1 max_trials: 1 } " + "".join(
    map(sampler, ["min_jaccard_overlap: 0.1", "min_jaccard_overlap: 0.5", "max_jaccard_overlap: 1"])
)
EXPAND = "mean_value: [20, 120, 240] expand_param { prob: 0.5 max_expand_ratio: 3 } "
DISTORT = """distort_param { brightness_prob: 0.5 brightness_delta: 60 contrast_prob: 0.5 contrast_lower: 0.5
    contrast_upper: 1.2 hue_prob: 0.5 hue_delta: 18
    saturation_prob: 0.5 saturation_lower: 0.2 saturation_upper: 1.5 }"""
AUGMENTED = {
    "usual": ("mirror: true emit_constraint { emit_type: CENTER } " + EXPAND, USUAL),
    "coverage": ("", sampler("min_object_coverage: 0.9") + sampler("min_sample_coverage: 0.6", "max_trials: 8")),
    "two measures": ("", sampler("min_jaccard_overlap: 0.3 min_object_coverage: 1")),
    "crop": ("crop_size: 8 mirror: true", "batch_sampler { use_original_image: false sampler { min_scale: 0.1 } }"),
    "colour": (DISTORT, ""),
}
SAMPLES = 4000


def load(caffe, text, phase):
    Path("net.prototxt").write_text(text)
    return caffe.Net("net.prototxt", phase)


def batches(caffe, name):
    net = load(caffe, BATCHES[name], caffe.TEST)
    results = {"first shapes": np.concatenate([blob.data.shape for blob in net.blobs.values()])}
    for turn in range(4 // len(net.blobs["data"].data)):
        results.update({f"{top} {turn}": values.copy() for top, values in net.forward().items()})
    return results


def statistics(caffe, name):
    """The mean and the deviation of each image's count of boxes, their summed corners and areas, and its colours."""
    transform, samplers = AUGMENTED[name]
    net, features = load(caffe, data_layer(transform + resize(), samplers, 100), caffe.TRAIN), []
    for _ in range(SAMPLES // 100):
        tops = net.forward()
        rows = tops["label"][0, 0]
        sides = rows[:, 5:7] - rows[:, 3:5]
        own = np.column_stack([np.ones(len(rows)), rows[:, 3:], sides.prod(1), sides[:, 0] / sides.sum(1)])
        colours = tops["data"].mean((2, 3))
        features.append(np.hstack([(np.arange(100)[:, None] == rows[:, 0]) @ own, colours, colours**2 / 255]))
    return {"mean": np.vstack(features).mean(0), "deviation": np.vstack(features).std(0)}


def head(name, outputs):
    return f"""
    layer {{ name: "{name}" type: "Convolution" bottom: "data" top: "{name}"
        convolution_param {{ num_output: {outputs} kernel_size: 4 stride: 4 }} }}
    layer {{ name: "{name}_last" type: "Permute" bottom: "{name}" top: "{name}_last"
        permute_param {{ order: [0, 2, 3, 1] }} }}
    layer {{ name: "{name}_flat" type: "Flatten" bottom: "{name}_last" top: "{name}_flat" }}"""


HEADS = f"""{head("offsets", 16)} {head("scores", 16)}
    layer {{ name: "priors" type: "PriorBox" bottom: "offsets" bottom: "data" top: "priors"
        prior_box_param {{ min_size: 6 max_size: 16 aspect_ratio: 2 variance: [0.1, 0.1, 0.2, 0.2] }} }}"""
BOTTOMS = 'bottom: "offsets_flat" bottom: "scores_flat" bottom: "priors"'
PIXELS = "mean_value: 128 scale: 0.01 "
SIZES = f'name_size_file: "{(FILES / "sizes.txt").as_posix()}" '


def training_net(transform="", samplers="", batch=4):
    loss = f"""layer {{ name: "loss" type: "MultiBoxLoss" {BOTTOMS} bottom: "label" top: "loss"
        propagate_down: [true, true, false, false] multibox_loss_param {{ num_classes: 4 code_type: CENTER_SIZE }} }}"""
    return data_layer(transform + resize(), samplers, batch) + HEADS + loss


def testing_net(evaluation="", saving="", resizing="", batch=2):
    return f"""{data_layer(PIXELS + resize(resizing), batch=batch)} {HEADS}
    layer {{ name: "found" type: "DetectionOutput" {BOTTOMS} top: "found" detection_output_param {{ num_classes: 4
        code_type: CENTER_SIZE keep_top_k: 12 nms_param {{ nms_threshold: 0.3 }} save_output_param {{ {saving} }} }} }}
    layer {{ name: "detection_eval" type: "DetectionEvaluate" bottom: "found" bottom: "label" top: "detection_eval"
        detection_evaluate_param {{ num_classes: 4 overlap_threshold: 0.1 {evaluation} }} }}"""


def write_solver(train, test, rest=""):
    Path("train.prototxt").write_text(train)
    Path("test.prototxt").write_text(test)
    Path("solver.prototxt").write_text(f"""train_net: "train.prototxt" test_net: "test.prototxt" test_interval: 5
        base_lr: 0.05 lr_policy: "fixed" solver_mode: CPU eval_type: "detection" {rest}""")
    return "solver.prototxt"


def fill(net):
    random = np.random.RandomState(3)
    for blobs in net.params.values():
        for blob in blobs:
            blob.data[...] = random.normal(0, 0.2, blob.data.shape)


EVALUATIONS = {
    "11point": ("11point", ""),
    "MaxIntegral": ("MaxIntegral", ""),
    "Integral": ("Integral", ""),
    "in pixels": ("Integral", SIZES + "evaluate_difficult_gt: false"),
}


def precisions(caffe, name, read_log):
    """What the log says of each class and of all, before and after 5 iterations."""
    version, evaluation = EVALUATIONS[name]
    rest = f'test_iter: 2 ap_version: "{version}" show_per_class_result: true'
    solver = caffe.SGDSolver(write_solver(training_net(PIXELS), testing_net(evaluation), rest))
    fill(solver.net)
    read_log()
    solver.step(6)
    lines = re.findall(r"\] +(class\d:|Test net output #0: detection_eval =) (\S+)", read_log())
    return {"names": np.array([line[0] for line in lines]), "scores": np.array([float(line[1]) for line in lines])}


SAVINGS = {"VOC": "", "COCO": "", "ILSVRC": SMALL + "height_scale: 200 width_scale: 300", "VOC padded": PAD}


def saving(kind, rest=""):
    names = FILES / ("coco.prototxt" if kind == "COCO" else "voc.prototxt")
    return f"""output_directory: "results" output_name_prefix: "test_" output_format: "{kind}"
        label_map_file: "{names.as_posix()}" {SIZES} {rest}"""


def saved_files(caffe, name):
    """The numbers in each file."""
    kind = name.split()[0]
    net = load(caffe, testing_net(saving=saving(kind, resize(SAVINGS[name]) * bool(SAVINGS[name]))), caffe.TEST)
    fill(net)
    shutil.rmtree("results", ignore_errors=True)
    os.mkdir("results")
    net.forward()
    net.forward()
    if kind != "COCO":
        return {path.name: np.loadtxt(path) for path in Path("results").iterdir()}
    found = json.loads(Path("results/test_.json").read_text())
    return {"json": np.array([[each["image_id"], each["category_id"], each["score"], *each["bbox"]] for each in found])}


def record(convert_annoset):
    import caffe

    shutil.rmtree(RECORDED, ignore_errors=True)
    RECORDED.mkdir()
    for name, flags in DATABASES.items():
        subprocess.run([convert_annoset, *flags.split(), RECORDED / name], cwd=FILES, check=True)
    os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT), 2)
    with open("log") as log:
        results = {f"precisions/{name}": precisions(caffe, name, log.read) for name in EVALUATIONS}
    for scenario, names in ((batches, BATCHES), (statistics, AUGMENTED), (saved_files, SAVINGS)):
        results.update({f"{scenario.__name__}/{name}": scenario(caffe, name) for name in names})
    arrays = {f"{case}/{key}": array for case, own in results.items() for key, array in own.items()}
    np.savez_compressed(RECORDED / "results.npz", **arrays)


if __name__ == "__main__":
    tool = os.path.abspath(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        record(tool)
