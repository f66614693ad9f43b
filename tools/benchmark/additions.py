"""Time what came after version 0.1.0 through its interfaces, on a small input and on one ten times larger.

A growth well above 10 is worse than linear. Where no other program has a feature, the peer may be caffelite without it.

Example:
  additions.py layer 'command import' --ssd /path/to/ssd/python --wechat /path/to/opencv_3rdparty
"""

import os
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import addition_fixtures as files
import architectures as nets
import features
import fixtures
import fork_layers
import harness
import numpy as np
from features import BATCH, SAMPLE, SMALL_IMAGE, caffe_tool, command, flags_of
from harness import OURS

from caffelite import layers as L
from caffelite import params as P

WITHOUT = f"{OURS} without"
WECHAT_FILES = ("detect.prototxt", "detect.caffemodel", "sr.prototxt", "sr.caffemodel")


def job(name, *arguments, peers=()):
    modules = {OURS: OURS, "caffe": "caffe", "opencv": "cv2"}
    return {engine: (f"addition_jobs.{name}", modules[engine], *arguments) for engine in (OURS, *peers)}


def alone(jobs):
    return {OURS: jobs[OURS]}


def against(jobs, plain):
    return {OURS: jobs[OURS], WITHOUT: plain[OURS]}


def layer(row, size):
    text, inputs = fork_layers.net_and_inputs(row, size, backward := row in fork_layers.TRAINED)
    peers = ["caffe"] if row in fork_layers.OF_SSD else []
    return job("passes", fixtures.written(text), files.arrays(**inputs), backward, peers=peers)


def dnn_layer(row, size):
    text, inputs = fork_layers.net_and_inputs(row, size, backward=False)
    return job("dnn_pass", [fixtures.written(text)], files.arrays(**inputs), peers=["opencv"])


def reading(tops, batches):
    return features.pycaffe("read_batches", fixtures.written(features.net_of(data=tops[0], label=tops[1])), batches)


def data_layer(kind, count):
    if kind == "Data shuffle":
        source = {"source": fixtures.database(count, SAMPLE), "backend": P.Data.LMDB, "batch_size": BATCH, "ntop": 2}
        return against(*(reading(L.Data(shuffle=shuffle, **source), count // BATCH) for shuffle in (True, False)))
    source = {"source": files.mask_list(count), "batch_size": 10, "shuffle": True}
    if kind == "DenseImageData":
        tops = L.DenseImageData(dense_image_data_param=source | {"crop_height": 128, "crop_width": 128}, ntop=2)
    else:
        transform = {"crop_size": 128, "scale_factors": [0.75, 1, 1.5]}
        tops = L.ImageSegData(image_data_param=source | {"label_type": 2}, transform_param=transform, ntop=2)
    return alone(reading(tops, count // 10))


def dense_solver(millions, settings):
    path = fixtures.solver(partial(nets.dense, outputs=1000), (1, 1000 * millions), f"momentum: 0.9 {settings}")
    if "lr_policy" in settings:
        path.write_text(path.read_text().replace('lr_policy: "fixed"', ""))
    return path


def adamw(millions):
    ours = features.pycaffe("step", dense_solver(millions, 'type: "AdamW"'), 1)
    return alone(ours) | {"torch": ("addition_jobs.torch_adamw", 1000 * millions, 1000)}


def setting(settings, plain, steps):
    """On a small net, so that the cost of the setting shows."""
    return against(*(features.pycaffe("step", dense_solver(1, each), steps) for each in (settings, plain)))


def lenet_solver(settings=""):
    source = features.from_database(fixtures.database(2000, (1, 28, 28)), 64, scale=1 / 256)
    return fixtures.solver(nets.lenet, (64,), f"momentum: 0.9 {settings}", source)


def train(steps):
    plain = ("train", "--solver", lenet_solver("test_iter: 2 test_interval: 10 snapshot_prefix: 'run'"))
    flags = ("--type=AdamW", "--lr_policy=cosine", "--warmup_iter=5", "--keep_best=loss", "--patience=99")
    return against(*(command(*plain, f"--max_iter={steps}", *more) for more in (flags, ())))


def bf16(interface, size):
    def jobs(precision):
        if interface == "solver":
            return job("steps", lenet_solver(), size, {"precision": precision})
        if interface == "command":
            return features.on_photos("predict", size, f"--precision={precision}")
        model, inputs = features.squeezenet_of(size), files.arrays(data=np.ones((size, 3, 227, 227), np.float32))
        if interface == "dnn":
            return job("dnn_pass", model, inputs, "DNN_TARGET_CPU_FP16" if precision == "bf16" else "DNN_TARGET_CPU")
        return job("passes", model[0], inputs, False, {"precision": precision})

    return against(jobs("bf16"), jobs("float32"))


def dnn_model(kind, method, body, pixels):
    side = round((1000 * pixels) ** 0.5)
    model = files.deployed(body, side) if body else fixtures.model(nets.squeezenet, 1, 3, side, side)
    return job("dnn_model", kind, method, model, side, peers=["opencv"])


def read_qr(pixels):
    folder = os.environ.get("WECHAT_MODELS")
    paths = [Path(folder, name) for name in WECHAT_FILES] if folder else []
    return job("read_qr", paths, round((1000 * pixels) ** 0.5), peers=["opencv"])


def classify_photos(count, unedited):
    model, (folder, paths) = fixtures.model(nets.squeezenet, *SMALL_IMAGE), fixtures.photos(count)
    script = [harness.HERE / "opencv_predict.py", *model, SMALL_IMAGE[2], *paths]
    jobs = command("predict", *flags_of(model), folder, opencv=[harness.python_of("opencv"), *script])
    return jobs | (program([sys.executable, "-m", "caffelite.dnn", *script]) if unedited else {})


def draw_on_photos(body, count):
    return command("predict", *flags_of(files.deployed(body, 224)), "--output=drawn", fixtures.photos(count)[0])


def program(ours, **peers):
    return command(**{OURS: ours}, **peers)


def adopt_and_undo(count):
    """Undoing lets each turn start from a bare checkout."""
    return program(["sh", "-c", '"$@" && "$@" --undo', "sh", *features.CAFFELITE, "adopt", files.checkout(count)])


def converter(example, name, *words, has_peer=True):
    ours = [files.adopted() / f"build/examples/{example}/{name}.bin", *words]
    return program(ours, **({"caffe": [caffe_tool(name), *words]} if has_peer else {}))


def convert_annoset(count, *flags):
    detection = ("--anno_type=detection", f"--label_map_file={files.shapes() / 'labelmap.prototxt'}", "--encoded")
    return features.tool("convert_annoset", *detection, *flags, f"{files.shapes()}/", files.annotated_list(count), "db")


def test_ssd(batches):
    return command(
        "test", "--model", files.ssd_net(False), "--weights", files.deployed("boxes", 300)[1], f"--iterations={batches}"
    )


def function(name, *inputs):
    return {OURS: ("addition_jobs.convert", name, *inputs)}


def sized(make, row):
    return *fork_layers.LAYERS[row][:2], partial(make, row)


BEST_EACH_STEP = 'test_iter: 1 test_interval: 1 keep_best: "loss"'
# Each has the small input's size, its unit, and a function from a size to the engines' jobs.
ROWS = {
    **{f"layer {row}": sized(layer, row) for row in fork_layers.TRAINED | fork_layers.FORWARD_ONLY},
    "data Data shuffle": (200, "images", partial(data_layer, "Data shuffle")),
    **{f"data {kind}": (50, "images", partial(data_layer, kind)) for kind in ("DenseImageData", "ImageSegData")},
    "solver AdamW": (1, "M weights", adamw),
    "solver cosine": (10, "steps", partial(setting, 'lr_policy: "cosine" warmup_iter: 5', "")),
    "solver plateau": (10, "steps", partial(setting, 'lr_policy: "plateau" gamma: 0.5 plateau_winsize: 9', "")),
    "solver keep_best": (10, "steps", lambda n: alone(setting(BEST_EACH_STEP, "", n))),
    "bf16 pycaffe": (1, "images", partial(bf16, "pycaffe")),
    "bf16 dnn": (1, "images", partial(bf16, "dnn")),
    "bf16 solver": (2, "steps", partial(bf16, "solver")),
    **{f"dnn {row}": sized(dnn_layer, row) for row in ("Mish", "Reorg", "PSROIPooling", "Proposal", "DetectionOutput")},
    "dnn Model": (50, "k pixels", partial(dnn_model, "Model", "predict", "maps")),
    "dnn ClassificationModel": (50, "k pixels", partial(dnn_model, "ClassificationModel", "classify", None)),
    "dnn DetectionModel": (50, "k pixels", partial(dnn_model, "DetectionModel", "detect", "boxes")),
    "dnn SegmentationModel": (50, "k pixels", partial(dnn_model, "SegmentationModel", "segment", "maps")),
    "dnn KeypointsModel": (50, "k pixels", partial(dnn_model, "KeypointsModel", "estimate", "maps")),
    "dnn WeChatQRCode": (200, "k pixels", read_qr),
    "function export_onnx": (5, "blocks", lambda n: function("export_onnx", *files.deep_net(n))),
    "function import_onnx": (5, "blocks", lambda n: function("import_onnx", files.exported(files.deep_net(n)))),
    "command caffelite.dnn": (50, "images", partial(classify_photos, unedited=True)),
    "command train with flags": (20, "steps", train),
    "command predict bf16": (50, "images", partial(bf16, "command")),
    "command predict folder": (50, "images", partial(classify_photos, unedited=False)),
    "command predict boxes": (20, "images", partial(draw_on_photos, "boxes")),
    "command predict masks": (20, "images", partial(draw_on_photos, "masks")),
    "command export": (5, "blocks", lambda n: command("export", *flags_of(files.deep_net(n)), "--output=net.onnx")),
    "command import": (7, "M weights", lambda n: command("import", files.exported(features.vgg_of(n)), "net")),
    "command pretrained": (
        12,
        "M weights",
        lambda n: command("pretrained", "resnet18", "net", "--source", files.checkpoint(n)),
    ),
    "command adopt, then undo": (500, "files", adopt_and_undo),
    "command convert_mnist_data": (
        6000,
        "images",
        lambda n: converter("mnist", "convert_mnist_data", *files.idx_files(n), "db"),
    ),
    "command convert_mnist_siamese_data": (
        6000,
        "images",
        lambda n: converter("siamese", "convert_mnist_siamese_data", *files.idx_files(n), "db"),
    ),
    "command convert_cifar_data": (  # Caffe's reads 60,000 images, however many there are
        6000,
        "images",
        lambda n: converter("cifar10", "convert_cifar_data", files.cifar_folder(n), ".", "lmdb", has_peer=n == 60000),
    ),
}
SSD_ROWS = {  # whose peer is that fork
    **{f"SSD layer {row}": sized(layer, row) for row in fork_layers.OF_SSD},
    "SSD data AnnotatedData": (20, "images", lambda n: reading(files.annotated_data(True), n // files.SSD_BATCH)),
    "SSD solver step": (3, "steps", lambda n: job("steps", files.ssd_solver(), n, peers=["caffe"])),
    "SSD solver test": (3, "batches", lambda n: job("steps", files.ssd_solver(n), 1, peers=["caffe"])),
    "SSD command test": (10, "batches", test_ssd),
    "SSD command convert_annoset": (200, "images", convert_annoset),
    "SSD command convert_annoset resized": (200, "images", lambda n: convert_annoset(n, *features.RESIZE)),
}


def print_rows(table, chosen, args):
    with harness.Bench(args) as bench:
        for row in (row for row in chosen if row in table):
            (small, unit, make_jobs), ours, leads = table[row], [], []
            for size in (small, 10 * small):
                with redirect_stdout(sys.stderr):
                    jobs = make_jobs(size)
                if args.cpu_time:
                    jobs = {engine: ("addition_jobs.by_cpu_time", *call) for engine, call in jobs.items()}
                is_slow = size > small and ("command" in row or "function" in row)  # the small one warmed the caches
                times = features.measure(bench, row, jobs, 1 if is_slow else None)
                ours.append(times.get(OURS))
                leads.append(harness.lead(times))
            peer = next((engine for engine in times if engine != OURS), None)
            growth = ours[1] / ours[0] if all(ours) else None
            harness.print_row(row, f"{small:,} {unit}", *ours, growth, peer, *leads)


def main():
    flags = harness.parser(__doc__, rounds=2, seconds=0.05)
    flags.add_argument("--ssd", type=os.path.abspath, help="a Python with weiliu89/caffe, beside its convert_annoset")
    flags.add_argument("--wechat", type=os.path.abspath, help="a folder with the four files of WeChat's QR reader")
    flags.add_argument("--cpu_time", action="store_true", help="count CPU time, for a busy machine; add --threads 1")
    args = harness.parse(flags)
    chosen = harness.select([*ROWS, *SSD_ROWS], args.patterns)
    os.environ.update(WECHAT_MODELS=args.wechat or "", GLOG_minloglevel="2")
    harness.print_header("feature", "small input", "ms", "ms at 10x", "growth", "peer", "peer / caffelite", "at 10x")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        print_rows(ROWS, chosen, args)
        os.environ["CAFFE_PYTHON"] = args.ssd or ""
        print_rows(SSD_ROWS, chosen, args)


if __name__ == "__main__":
    main()
