"""What a fine-tuned net must be, whatever it started from: the layers learn, and the files say what was measured."""

import csv
import logging
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import caffelite
from caffelite.errors import CaffeError
from caffelite.methods.record import Record, recall, save_model
from caffelite.methods.transfer.inputs import Views, balanced_rows
from caffelite.methods.transfer.learning import Training
from caffelite.net import Net
from caffelite.preprocessing import Preprocessing
from caffelite.solvers.diagnosis import DivergenceError

INPUT = 'layer { name: "data" type: "Input" top: "data" input_param { shape { dim: [1, 3, 8, 8] } } }'
CLASSES = ["<b>", "=1+1", "été"] if sys.platform != "win32" else ["&lt", "=1+1", "été"]


def layer(name, kind, bottom, settings=""):
    return f'layer {{ name: "{name}" type: "{kind}" bottom: "{bottom}" top: "{name}" {settings} }}\n'


def dense(name, bottom, outputs):
    return layer(name, "InnerProduct", bottom, f"inner_product_param {{ num_output: {outputs} }}")


FILTERS = "convolution_param { num_output: 16 kernel_size: 3 }"
FIRST = layer("first", "Convolution", "data", FILTERS)


def trained(middle="", end=None):
    """Writes a net with random weights. `middle` leads from "first" to "middle"."""
    middle = middle or layer("middle", "ReLU", "first")
    Path("net.prototxt").write_text(INPUT + FIRST + middle + (end or dense("out", "middle", 5)), encoding="utf-8")
    net, generator = Net("net.prototxt", caffelite.TEST), np.random.default_rng(0)
    for name, blobs in net.params.items():
        for blob in blobs:
            blob.data[...] = generator.uniform(
                -0.2 if blob.data.ndim > 1 and name != "middle" else 0.1, 0.2, blob.shape
            )
    net.save("net.caffemodel")
    return net


def finetune(output="out", **options):
    defaults = {"data": "images", "epochs": 3, "batch_size": 12, "mean": 100, "scale": 0.02}
    return caffelite.finetune("net.prototxt", "net.caffemodel", output=output, **defaults | options)


def params_of(result):
    net = Net(result.model, result.weights, caffelite.TEST)
    return {name: [blob.data.copy() for blob in blobs] for name, blobs in net.params.items()}


def rows_in(path):
    return list(csv.reader(Path(path).read_text(encoding="utf-8").splitlines()))[1:]


@pytest.fixture(autouse=True)
def images(in_empty_folder):
    """Noise of many shapes, with more of one colour in each class."""
    generator = np.random.default_rng(0)
    for index, name in enumerate(CLASSES):
        Path("images", name).mkdir(parents=True)
        for number in range(15):
            pixels = generator.integers(0, 180, (*generator.integers(9, 20, 2), 3), np.uint8)
            pixels[..., index] += 70
            Image.fromarray(pixels).save(f"images/{name}/{number}.png")


@pytest.mark.parametrize(
    ("kind", "settings", "mean_of"),
    [
        ("BatchNorm", "", lambda blobs: blobs[0] / blobs[2]),
        ("BatchNorm", "batch_norm_param { use_global_stats: true }", lambda blobs: blobs[0] / blobs[2]),
        ("BatchNorm", "batch_norm_param { scale_bias: true }", lambda blobs: blobs[0]),
        ("BN", "bn_param { frozen: true momentum: 0.999 }", lambda blobs: blobs[2].ravel()),
    ],
)
def test_statistics_follow_the_new_images(kind, settings, mean_of):
    net = trained(layer("middle", kind, "first", settings))
    for blob in net.params["middle"][:3] if kind == "BatchNorm" else net.params["middle"][2:]:
        blob.data[...] = 1000 if kind == "BatchNorm" else 5
    net.save("net.caffemodel")
    result = finetune(freeze=False, epochs=1, batch_size=45, validation=0, lr=1e-5)
    net = Net(result.model, result.weights, caffelite.TEST)
    batch = np.stack([result.preprocessing.load(path, (3, 8, 8)) for path in Path("images").rglob("*.png")])
    due = net.forward_all(["first"], data=batch)["first"].mean((0, 2, 3))
    np.testing.assert_allclose(mean_of(params_of(result)["middle"]), due, atol=0.03)


def test_a_tiny_batch_leaves_the_statistics_alone_and_trains_the_rest():
    old = trained(layer("middle", "BatchNorm", "first")).params
    new = params_of(finetune(freeze=False, batch_size=2, epochs=1))
    assert all(np.array_equal(before.data, after) for before, after in zip(old["middle"], new["middle"]))
    assert not np.array_equal(old["first"][0].data, new["first"][0])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ConvolutionDepthwise", FILTERS),
        ("Deconvolution", FILTERS),
        ("Convolution", 'convolution_param { num_output: 8 kernel_size: 1 weight_filler { type: "constant" } }'),
        ("DenseBlock", "denseblock_param { numTransition: 1 growthRate: 4 }"),
    ],
)
@pytest.mark.parametrize("norm", ["", "bn_param { eps: 1e-5 }", "bn_param { bn_mode: LEARN }"])
def test_fresh_layers_learn(kind, settings, norm):
    after = layer("middle", "BN", "fresh", norm) if norm else layer("middle", "Power", "fresh")
    trained(layer("fresh", kind, "first", settings) + after + layer("relu", "ReLU", "middle"), dense("out", "relu", 5))
    result = finetune(keep=1, epochs=4)
    assert params_of(result)["fresh"][0].std() > 0.02
    assert result.history[-1].train_loss < 0.5


@pytest.mark.parametrize("is_shuffle", [True, False])
def test_of_fixed_layers_only_those_that_were_never_learned_stay_fixed(is_shuffle):
    settings = "param { lr_mult: 0 } convolution_param { num_output: 16 kernel_size: 1 bias_term: false }"
    net = trained(layer("middle", "Convolution", "first", settings))
    if is_shuffle:
        net.params["middle"][0].data[..., 0, 0] = np.eye(16)[::-1]
        net.save("net.caffemodel")
    new = params_of(finetune(freeze=False))["middle"][0]
    assert np.array_equal(new, net.params["middle"][0].data) == is_shuffle


def test_a_kept_layer_changes_by_the_same_share_whatever_its_size():
    changes = []
    for gain in (1, 100):
        net = trained()
        for blob in net.params["first"]:
            blob.data[...] *= gain
        net.save("net.caffemodel")
        new = params_of(finetune(f"out{gain}", freeze=False, validation=0))["first"][0]
        changes.append((new - net.params["first"][0].data).std() / gain)
    assert changes[0] > 1e-4
    assert changes[1] == pytest.approx(changes[0], rel=0.05)


@pytest.mark.parametrize("options", [{"mirror": True}, {"crop": True}])
def test_augmenting_leaves_the_classifiers_rate(options):
    trained()
    finetune("plain", epochs=1)
    finetune("varied", epochs=1, **options)
    nets = [caffelite.get_solver(f"{name}/solver.prototxt").net for name in ("plain", "varied")]
    plain, varied = (net.engine.parameters[-2].spec.lr_mult for net in nets)
    assert plain > 5
    assert varied == pytest.approx(plain, rel=0.4)


def test_weight_decay_shrinks_filters_and_spares_biases():
    old = trained().params["first"]
    # With one step the new classifier is still zero, so that decay is all that acts on the other layers.
    new = params_of(finetune(freeze=False, epochs=1, batch_size=45, weight_decay=100))["first"]
    np.testing.assert_allclose(new[0], 0.9 * old[0].data, rtol=2e-3)
    np.testing.assert_array_equal(new[1], old[1].data)


@pytest.mark.parametrize(
    ("tail", "options"), [("", {"keep": 2}), ("", {"keep": "all"}), (layer("unit", "Normalize", "embedding"), {})]
)
def test_an_embedding_is_kept(tail, options):
    old, told = trained(end=dense("embedding", "middle", 32) + tail).params, []
    result = finetune(tell=told.append, **options)
    assert result.replaced is None
    assert 'Keeping every layer, up to "embedding"' in told[0]
    np.testing.assert_array_equal(params_of(result)["embedding"][0], old["embedding"][0].data)
    assert params_of(result)["classifier_finetuned"][0].shape == (3, 32)


def test_replacing_a_layer_that_no_softmax_reads_says_how_to_keep_it():
    trained()
    told = []
    assert finetune(tell=told.append).replaced == "out"
    assert "--keep all" in told[0]


def test_a_reshape_to_a_batch_of_one_takes_any_batch():
    trained(layer("middle", "Reshape", "first", "reshape_param { shape { dim: [1, -1] } }"))
    assert finetune().best.validation_accuracy > 0.8


@pytest.mark.parametrize(
    "options",
    [
        {"resize": 10},
        {"resize": (9, 12), "crop": True, "mirror": True},
        {"interpolation": "bicubic", "rgb": True, "scale": [0.01, 0.02, 0.03], "mean": [60, 100, 140]},
        {"resize": 10, "crop": True, "scale": [0.01, 0.02, 0.03], "freeze": False},
        {"mean": "mean.npy", "rgb": True},
        {"mean": "mean.npy", "resize": 10, "crop": True},
    ],
)
def test_the_written_solver_scores_as_finetune_did_and_goes_on(options):
    np.save("mean.npy", np.random.default_rng(0).uniform(0, 200, (3, 10, 10)))
    trained(layer("middle", "BatchNorm", "first"))
    result = finetune(lr=1e-4, **options)
    solver = caffelite.get_solver("out/solver.prototxt")
    solver.net.copy_from(result.weights)
    solver.test_all()
    assert solver.test_scores[0]["loss"][0] == pytest.approx(result.best.validation_loss, rel=1e-3)
    solver.step(2)


def test_large_training_images_are_stored_compressed():
    trained(layer("middle", "Pooling", "first", "pooling_param { pool: AVE global_pooling: true }"))
    finetune(inputs={"data": (1, 3, 130, 130)}, resize=140, crop=True, epochs=1, rgb=True)
    assert Path("out/train_lmdb/data.mdb").stat().st_size < 36 * 3 * 140 * 140
    net = Net("out/train_val.prototxt", "out/weights.caffemodel", caffelite.TRAIN)
    net.forward()
    assert net.blobs["data"].data.mean((2, 3)).argmax(1).tolist() == net.blobs["label"].data.tolist()


def test_the_record_is_read_and_passed_on_with_the_new_labels(caplog):
    images = Preprocessing([60, 100, 140], [0.01, 0.02, 0.03], True, 10, "bilinear", (8, 8))
    save_model(trained(), "net.prototxt", "net.caffemodel", Record(images, list("abcde"), "By someone"))
    result = finetune(mean=None, scale=None)
    record = recall(result.model, result.weights)
    assert record == Record(images, CLASSES, "By someone")
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]


def test_a_model_that_remembers_nothing_gets_a_warning(caplog):
    trained()
    finetune(mean=None, scale=None, epochs=1)
    assert "--mean" in caplog.text


@pytest.mark.parametrize("stop", [None, KeyboardInterrupt, DivergenceError])
def test_the_best_epoch_is_written(monkeypatch, stop):
    trained()
    run, solvers = Training.run, []
    monkeypatch.setattr(Training, "run", lambda self, call: solvers.append(self._solver) or run(self, call))
    history = []

    def spoil(epoch):
        history.append(epoch)
        if epoch.number == 2:
            solvers[0].net.params["out_finetuned"][0].data[...] *= -100
        if epoch.number == 3 and stop:
            raise stop("stopped")

    if stop:
        with pytest.raises(stop):
            finetune(epochs=4, resize=10, after_epoch=spoil)
    else:
        assert finetune(epochs=4, resize=10, after_epoch=spoil).best == history[1]
    assert history[-1].validation_accuracy < 0.5 < history[1].validation_accuracy
    solver = caffelite.get_solver("out/solver.prototxt")
    solver.net.copy_from("out/weights.caffemodel")
    solver.test_all()
    assert solver.test_scores[0]["loss"][0] == pytest.approx(history[1].validation_loss, rel=1e-3)
    assert ("stopped after 3 of 4" in Path("out/report/index.html").read_text(encoding="utf-8")) == bool(stop)


def test_a_validation_folder_may_lack_classes_and_its_mistakes_are_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    trained()
    Path("held/été").mkdir(parents=True)
    for name, source in [("right", "été/0"), ("also right", "été/1"), ("&wrong", "=1+1/0")]:
        shutil.copy(f"images/{source}.png", f"held/été/{name}.png")
    result = finetune(validation="held")
    assert result.best.validation_accuracy == pytest.approx(2 / 3)
    assert len(Path("out/train.txt").read_bytes().splitlines()) == 45
    assert rows_in("out/report/classes.csv")[0] == ["été", "15", "3", "66.7", "100.0"]
    assert [row[1:3] for row in rows_in("out/report/predictions.csv")] == [["été", "'=1+1"], *[["été", "été"]] * 2]
    page = result.report.read_text(encoding="utf-8")
    assert page.count("data:image/jpeg") == 1
    assert "<small>&amp;wrong.png</small>" in page
    assert f">{CLASSES[0]}<" not in page


def test_an_unknown_validation_class_is_named():
    trained()
    shutil.copytree("images/été", "held/étè")
    with pytest.raises(CaffeError, match="étè is no class"):
        finetune(validation="held")


def test_the_parts_of_a_set_are_not_taken_for_classes():
    trained()
    for part in ("test", "train", "val"):
        shutil.copytree("images", f"set/{part}")
    with pytest.raises(CaffeError, match=r"--data set.train --validation set.val"):
        finetune(data="set")


def test_balanced_batches_show_each_class_equally_and_each_row_in_turn():
    labels = np.repeat([0, 1, 2], [20, 4, 2])
    batches = balanced_rows(labels, 6, seed=1)
    rows = np.concatenate([next(batches) for _ in range(10)])
    assert np.bincount(rows).tolist() == [1] * 20 + [5] * 4 + [10] * 2


def test_balancing_removes_the_lean_to_the_larger_class():
    trained()
    for name, count in (("few", 3), ("many", 27)):
        Path("same", name).mkdir(parents=True)
        for number in range(count):
            shutil.copy("images/été/0.png", f"same/{name}/{number}.png")
    for balance, due in ((False, 0.1), (True, 0.5)):
        result = finetune(f"out{balance}", data="same", validation=0, balance=balance, epochs=100, batch_size=30)
        image = result.preprocessing.load("images/été/0.png", (3, 8, 8))
        probabilities = Net(result.model, result.weights, caffelite.TEST).forward(data=image[None])["prob"]
        assert probabilities[0, 0] == pytest.approx(due, abs=0.05)


def test_crops_reach_each_edge_and_keep_the_shape_of_things():
    rows, columns = np.mgrid[:100, :200].astype(np.uint8)
    views = Views(Preprocessing(), (3, 20, 20), crop=True)
    crops = np.array([[1, 0, 0], [1, 1, 1], [0, 0.5, 0.5]])
    left, right, small = views.batch([np.dstack([rows, columns, rows])] * 3, [False, True, False], crops)
    np.testing.assert_allclose(
        [left[1, 0, 0], left[1, 0, -1], right[1, 0, 0], right[1, 0, -1]], [2, 97, 197, 102], atol=1
    )
    np.testing.assert_allclose([np.ptp(small[0]), np.ptp(small[1])], 95 * 0.6**0.5, atol=1)
