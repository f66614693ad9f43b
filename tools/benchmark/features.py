"""Time each feature through its interface, on a small input and on one ten times larger, beside Caffe or OpenCV 4.

Two more tables follow: start-up with and without compiled kernels, and training from LMDB against data in memory.

Example:
  features.py data solver 'command predict' 'start-up warm' lmdb
"""

import os
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import architectures as nets
import fixtures
import harness
from harness import OURS

from caffelite import NetSpec
from caffelite import layers as L
from caffelite import params as P
from caffelite.cli import main as run_command

CAFFELITE = [sys.executable, "-m", "caffelite"]
BATCH, SAMPLE, SMALL_IMAGE = 50, (3, 64, 64), (1, 3, 99, 99)
SOLVERS = {"SGD": 0.9, "Nesterov": 0.9, "AdaGrad": 0, "RMSProp": 0, "AdaDelta": 0.95, "Adam": 0.9}  # with momentum


def pycaffe(job, *arguments):
    return {module: (f"feature_jobs.{job}", module, *arguments) for module in (OURS, "caffe")}


def dnn(job, *arguments):
    return {engine: (f"feature_jobs.{job}", name, *arguments) for engine, name in ((OURS, OURS), ("opencv", "cv2"))}


def command(*words, cold=False, **peers):
    """`peers` has the same command's words for them."""
    lines = {OURS: [*CAFFELITE, *words], **peers}
    return {engine: ("feature_jobs.command", list(map(str, line)), cold) for engine, line in lines.items()}


def caffe_tool(name):
    return Path(harness.python_of("caffe") or "python").parent / name


def tool(name, *words):
    return command(name, *words, caffe=[caffe_tool(name), *words])


def net_of(**tops):
    spec = NetSpec()
    for name, top in tops.items():
        spec[name] = top
    return spec.to_proto()


def resnet_of(blocks):
    depths = (3, 8, 36, 3) if blocks == 50 else (1, 1, blocks - 3, 1)
    return fixtures.written(nets.net_message(partial(nets.resnet, depths=depths), (1, 3, 224, 224)))


@cache
def vgg_of(millions):
    return fixtures.model(partial(nets.vgg16, width=round(64 * (millions / 140) ** 0.5)), 1, 3, 224, 224)


def from_database(path, batch, backend=P.Data.LMDB, **transform):
    return L.Data(source=path, backend=backend, batch_size=batch, transform_param=transform, ntop=2)


def data_layer(kind, count):
    augment = {"crop_size": 56, "mirror": True, "mean_value": [104, 117, 123]}
    if kind in ("LMDB", "LevelDB"):  # a database for each engine, since LevelDB admits one process
        backend = getattr(P.Data, kind.upper())
        paths = [fixtures.database.__wrapped__(count, SAMPLE, kind.lower()) for _ in range(2)]
        jobs = [_reading(from_database(path, BATCH, backend, **augment), count) for path in paths]
        return {OURS: jobs[0][OURS], "caffe": jobs[1]["caffe"]}
    if kind == "MemoryData":
        return _reading(L.MemoryData(batch_size=BATCH, channels=3, height=64, width=64, ntop=2), count, count)
    if kind == "HDF5Data":
        return _reading(L.HDF5Data(source=str(fixtures.hdf5_list(count, SAMPLE)), batch_size=BATCH, ntop=2), count)
    if kind == "encoded LMDB":
        path = fixtures.new_path()
        run_command(["convert_imageset", "--minloglevel=2", "--encoded", "/", fixtures.photo_list(count), path])
        return _reading(from_database(str(path), BATCH, **augment), count)
    common = {"batch_size": BATCH, "transform_param": augment, "ntop": 2}
    if kind == "ImageData":
        return _reading(
            L.ImageData(source=str(fixtures.photo_list(count)), new_height=64, new_width=64, **common), count
        )
    return _reading(L.WindowData(source=str(fixtures.window_list(count)), **common), count)


def _reading(tops, count, in_memory=0):
    return pycaffe("read_batches", fixtures.written(net_of(data=tops[0], label=tops[1])), count // BATCH, in_memory)


def update(kind, millions):
    settings = f'type: "{kind}" momentum: {SOLVERS[kind]}'
    return pycaffe("step", fixtures.solver(partial(nets.dense, outputs=1000), (1, 1000 * millions), settings), 1)


def test_phase(batches):
    return pycaffe("step", fixtures.solver(nets.lenet, (100, 1, 28, 28), f"test_interval: 1 test_iter: {batches}"), 1)


def python_layers(batch):
    tops = {"data": L.Input(shape={"dim": [batch, 16, 28, 28]})}
    tops["doubled"] = L.Python(nets.same(tops["data"], 16, 1), module="python_layer", layer="Double")
    message = net_of(**tops, output=nets.same(tops["doubled"], 16, 1))
    message.force_backward = True
    return pycaffe("forward_backward", fixtures.written(message))


def extract_features(count):
    source = from_database(fixtures.database(count, (3, 32, 32)), BATCH)
    net_file = fixtures.written(nets.net_message(nets.cifar_quick, (BATCH,), source=source))
    weights = fixtures.model(nets.cifar_quick, 1, 3, 32, 32)[1]
    return tool("extract_features", weights, net_file, "scores", "features", count // BATCH, "lmdb")


def flags_of(model):
    return "--model", model[0], "--weights", model[1]


def predict(body, shape, count, cold=False):
    model, paths = fixtures.model(body, *shape), fixtures.photos(count)[1]
    script = [harness.python_of("opencv"), harness.HERE / "opencv_predict.py", *model, shape[2], *paths]
    return command("predict", *flags_of(model), *paths, cold=cold, opencv=script)


def on_photos(name, count, *words):
    """The words end where the folder of photos goes."""
    return command(name, *flags_of(fixtures.model(nets.squeezenet, *SMALL_IMAGE)), *words, fixtures.photos(count)[0])


def first_step(cold):
    solver = fixtures.solver(nets.resnet, (2, 3, 224, 224))
    solver.write_text(solver.read_text().replace("max_iter: 1000000", "max_iter: 1"))
    return command("train", "--solver", solver, cold=cold, caffe=[caffe_tool("caffe"), "train", "--solver", solver])


def squeezenet_of(batch):
    return fixtures.model(nets.squeezenet, batch, 3, 227, 227)


DATA_LAYERS = ("LMDB", "LevelDB", "encoded LMDB", "ImageData", "WindowData", "HDF5Data", "MemoryData")
RESIZE = ("--resize_height", 64, "--resize_width", 64)

# Each has the small input's size, its unit, and a function from a size to the engines' jobs.
FEATURES = {
    "pycaffe build ResNet": (5, "blocks", lambda n: pycaffe("build", resnet_of(n))),
    "pycaffe load VGG": (14, "M weights", lambda n: pycaffe("build", *vgg_of(n))),
    "pycaffe save VGG": (14, "M weights", lambda n: pycaffe("save", *vgg_of(n))),
    "pycaffe test phase": (5, "batches", test_phase),
    "pycaffe read every blob": (1, "images", lambda n: pycaffe("read_blobs", squeezenet_of(n)[0])),
    "pycaffe Python layer": (10, "images", python_layers),
    "pycaffe Transformer": (100, "k pixels", lambda n: pycaffe("transformer", round((1000 * n) ** 0.5))),
    **{f"data {kind}": (200, "images", partial(data_layer, kind)) for kind in DATA_LAYERS},
    **{f"solver {kind}": (1, "M weights", partial(update, kind)) for kind in SOLVERS},
    "dnn load VGG": (14, "M weights", lambda n: dnn("dnn_load", *vgg_of(n))),
    "dnn forward": (1, "images", lambda n: dnn("dnn_forward", *squeezenet_of(n), (n, 3, 227, 227))),
    "command convert_imageset": (
        200,
        "images",
        lambda n: tool("convert_imageset", *RESIZE, "/", fixtures.photo_list(n), "db"),
    ),
    "command compute_image_mean": (
        2000,
        "images",
        lambda n: tool("compute_image_mean", fixtures.database(n, SAMPLE), "mean"),
    ),
    "command extract_features": (200, "images", extract_features),
    "command predict": (200, "images", partial(predict, nets.squeezenet, SMALL_IMAGE)),
    "command finetune": (200, "images", lambda n: on_photos("finetune", n, "--data")),
    "command visualize": (200, "images", lambda n: on_photos("visualize", n, "--channels", 12)),
    "command export": (14, "M weights", lambda n: command("export", *flags_of(vgg_of(n)), "--output", "net.onnx")),
}
START_UP = {
    "start-up warm --help": lambda: command("--help", caffe=[caffe_tool("caffe"), "--version"]),
    "start-up warm small prediction": lambda: predict(nets.face_net, (1, 3, 48, 48), 1),
    "start-up warm ResNet-50 prediction": lambda: predict(nets.resnet, (1, 3, 224, 224), 1),
    "start-up warm ResNet-50 step": lambda: first_step(cold=False),
    "start-up cold ResNet-50 prediction": lambda: predict(nets.resnet, (1, 3, 224, 224), 1, cold=True),
    "start-up cold ResNet-50 step": lambda: first_step(cold=True),
}
FED = {"lmdb lenet": 64, "lmdb cifar-quick": 100}  # with the batch size


def measure(bench, row, jobs, rounds=None):
    return {engine: figure.ms[0] for engine, figure in bench.measure(row, jobs, rounds).items()}


def print_features(bench, rows, sizes):
    titles = ("input", "peer", "caffelite ms", "peer ms", "growth", "peer / caffelite")
    harness.print_header("feature", *titles)
    for row in rows:
        (small, unit, make_jobs), before = FEATURES[row], None
        for size in (small, 10 * small)[:sizes]:
            jobs = make_jobs(size)
            once = size > small and row.startswith("command")  # the small input has warmed the caches
            times = measure(bench, row, jobs, 1 if once else None)
            peer, ours = next((engine for engine in jobs if engine != OURS), None), times.get(OURS)
            growth, before = ours / before if ours and before else None, ours
            harness.print_row(row, f"{size:,} {unit}", peer, ours, times.get(peer), growth, harness.lead(times))


def print_start_up(bench, rows):
    harness.print_header("new process", "caffelite ms", "caffe ms", "opencv ms")
    for row in rows:
        times = measure(bench, row, START_UP[row](), 1 if " cold " in row else None)
        harness.print_row(row, *map(times.get, (OURS, "caffe", "opencv")))


def print_feeding(bench, rows, rounds, steps=30):
    harness.print_header("ms per step", "from LMDB", "in memory", "in memory / from LMDB")
    for row in rows:
        (body, sample), batch = nets.NETS[row.split()[1]], FED[row]
        source = from_database(fixtures.database(10000, sample), batch, scale=1 / 74, mean_value=[128])
        sources = {OURS: source, f"{OURS} in memory": None}
        solvers = {engine: fixtures.solver(body, (batch, *sample), source=tops) for engine, tops in sources.items()}
        jobs = {engine: ("feature_jobs.step", OURS, solver, steps) for engine, solver in solvers.items()}
        times = {engine: ms / steps for engine, ms in measure(bench, row, jobs, rounds).items()}
        harness.print_row(row, *map(times.get, jobs), harness.lead(times))


def main():
    flags = harness.parser(__doc__, rounds=2, seconds=0.15)
    flags.add_argument("--small", action="store_true", help="leave out the larger inputs")
    args = harness.parse(flags)
    chosen = harness.select([*FEATURES, *START_UP, *FED], args.patterns)
    with tempfile.TemporaryDirectory() as folder, harness.Bench(args) as bench:
        os.chdir(folder)
        for table, show in (
            (FEATURES, partial(print_features, sizes=1 if args.small else 2)),
            (START_UP, print_start_up),
            (FED, partial(print_feeding, rounds=2 * args.rounds)),
        ):
            if rows := [row for row in chosen if row in table]:
                show(bench, rows)


if __name__ == "__main__":
    main()
