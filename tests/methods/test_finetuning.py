import numpy as np
import pytest
from PIL import Image
from shell_words import split_command

import caffelite
from caffelite.cli import main
from caffelite.errors import CaffeError
from caffelite.execution.engine import Engine
from caffelite.formats.weights import read_weights
from caffelite.methods import feeding
from caffelite.methods.image_folder import ImageFolder
from caffelite.net import Net

INPUT = 'layer { name: "data" type: "Input" top: "data" input_param { shape { dim: 1 dim: 3 dim: 8 dim: 8 } } }'
BODY = """
layer { name: "c1" type: "Convolution" bottom: "data" top: "c1" convolution_param { num_output: 16 kernel_size: 3 } }
layer { name: "bn" type: "BatchNorm" bottom: "c1" top: "c1" }
layer { name: "scale" type: "Scale" bottom: "c1" top: "c1" scale_param { bias_term: true } }
layer { name: "c1" type: "ReLU" bottom: "c1" top: "c1" }
layer { name: "c2" type: "Convolution" bottom: "c1" top: "c2" convolution_param { num_output: 16 kernel_size: 1 } }
layer { name: "sum" type: "Eltwise" bottom: "c1" bottom: "c2" top: "sum" }
layer { name: "drop" type: "Dropout" bottom: "sum" top: "sum" dropout_param { dropout_ratio: 0.1 } }
"""
DENSE = 'layer { name: "out" type: "InnerProduct" bottom: "sum" top: "scores" inner_product_param { num_output: 7 } }'
SQUEEZED = """
layer { name: "out" type: "Convolution" bottom: "sum" top: "out" convolution_param { num_output: 7 kernel_size: 1 } }
layer { name: "out_relu" type: "ReLU" bottom: "out" top: "out" }
layer { name: "pool" type: "Pooling" bottom: "out" top: "scores" pooling_param { pool: AVE global_pooling: true } }
"""
SOFTMAX = 'layer { name: "prob" type: "Softmax" bottom: "scores" top: "prob" }'
CLASSES = ["blue", "green things", "red"]
QUICK = {"batch_size": 12, "mean": 100, "scale": 0.01}


@pytest.fixture(autouse=True)
def workplace(tmp_path, in_empty_folder):
    generator = np.random.default_rng(0)
    for index, name in enumerate(CLASSES):
        (tmp_path / "data" / name).mkdir(parents=True)
        for number in range(10):
            pixels = generator.integers(0, 100, (10, 12, 3), np.uint8)
            pixels[..., 2 - index] += 120
            Image.fromarray(pixels).save(tmp_path / "data" / name / f"{number}.PNG")
    (tmp_path / "data/red/notes.txt").write_text("not an image")
    (tmp_path / "data/red/._0.png").write_text("a resource fork")
    (tmp_path / "squeezed.prototxt").write_text(INPUT + BODY + SQUEEZED + SOFTMAX)
    (tmp_path / "dense.prototxt").write_text(INPUT + BODY + DENSE + SOFTMAX)
    net = Net("dense.prototxt", caffelite.TEST)
    for name, blobs in net.params.items():
        for blob in blobs:
            blob.data[...] = generator.uniform(0.5 if name in ("bn", "scale") else -0.5, 0.6, blob.shape)
    net.save("old.caffemodel")


def stored(path):
    return {layer.name: [blob.values.tobytes() for blob in layer.blobs] for layer in read_weights(path) if layer.blobs}


def unchanged(path):
    old, new = stored("old.caffemodel"), stored(path)
    return [name for name in old if old[name] == new.get(name)]


@pytest.mark.parametrize("model", ["dense.prototxt", "squeezed.prototxt"])
def test_the_printed_command_predicts_the_new_classes(model, capsys):
    flags = "--weights old.caffemodel --data data --mean 100 --scale 0.01 --batch_size 12"
    assert main(["finetune", "--model", model, *flags.split()]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == 'Replacing "out", which has 7 outputs, by "out_finetuned", with 3 classes.'
    assert lines[-4].endswith("accuracy 100.0%")
    assert "--mean" not in lines[-1]
    assert unchanged("finetuned/weights.caffemodel") == ["c1", "bn", "scale", "c2"]
    assert main([*split_command(lines[-1])[1:-1], "--top", "1", "data/green things/3.PNG"]) == 0
    assert capsys.readouterr().out.rstrip().endswith("  green things")


@pytest.mark.parametrize(
    ("options", "fixed"),
    [
        ({"freeze": 1}, ["c1", "bn", "scale"]),
        ({"keep": 1}, ["c1", "bn", "scale"]),
        ({"freeze": False}, []),
        ({"mirror": True}, ["c1", "bn", "scale", "c2"]),
        ({"crop": True}, ["c1", "bn", "scale", "c2"]),
    ],
)
def test_exactly_the_frozen_layers_stay_bit_identical(options, fixed):
    result = caffelite.finetune("dense.prototxt", "old.caffemodel", "data", epochs=2, **QUICK, **options)
    assert unchanged(result.weights) == fixed


def test_layers_past_keep_start_afresh_and_the_others_from_their_weights():
    old = Net("dense.prototxt", "old.caffemodel", caffelite.TEST).params
    options = {"keep": 1, "freeze": 0, "epochs": 1, "lr": 1e-6}
    result = caffelite.finetune("dense.prototxt", "old.caffemodel", "data", **QUICK, **options)
    new = Net(result.model, result.weights, caffelite.TEST).params
    np.testing.assert_allclose(new["c1"][0].data, old["c1"][0].data, atol=1e-5)
    assert np.abs(new["c2"][0].data - old["c2"][0].data).mean() > 0.1
    assert new["c2"][0].data.std() > 0.1


@pytest.mark.parametrize("mirror", [False, True])
def test_the_frozen_prefix_sees_each_view_once(monkeypatch, mirror):
    seen, run = [], Engine.forward

    def counting(engine, *layers):
        seen.extend([engine.blobs["data"].num] if "c1" in engine.layer_names else [])
        run(engine, *layers)

    monkeypatch.setattr(Engine, "forward", counting)
    caffelite.finetune("squeezed.prototxt", "old.caffemodel", "data", epochs=3, mirror=mirror, **QUICK)
    assert sum(seen) == 30 + 24 * mirror


@pytest.mark.parametrize("model", ["dense.prototxt", "squeezed.prototxt"])  # features too large to store, and small
def test_little_memory_gives_the_same_weights(monkeypatch, model):
    first = caffelite.finetune(model, "old.caffemodel", "data", "a", epochs=2, mirror=True, **QUICK)
    monkeypatch.setattr(feeding, "MEMORY_BYTES", 1)
    second = caffelite.finetune(model, "old.caffemodel", "data", "b", epochs=2, mirror=True, **QUICK)
    assert stored(first.weights) == stored(second.weights)


def test_a_train_prototxt_needs_no_data_and_the_written_solver_agrees(tmp_path):
    (tmp_path / "train.prototxt").write_text(
        'layer { name: "d" type: "Data" top: "data" top: "label" data_param { source: "gone" batch_size: 4 }'
        "  transform_param { crop_size: 8 mean_value: 100 scale: 0.01 } }"
        + BODY
        + DENSE
        + 'layer { name: "loss" type: "SoftmaxWithLoss" bottom: "scores" bottom: "label" top: "loss" }'
    )
    result = caffelite.finetune("train.prototxt", "old.caffemodel", "data", epochs=2, batch_size=12, lr=1e-4)
    assert result.preprocessing.mean == [100]
    solver = caffelite.get_solver("finetuned/solver.prototxt")
    solver.net.copy_from(result.weights)
    solver.test_all()
    assert solver.test_scores[0]["loss"][0] == pytest.approx(result.history[-1].validation_loss, rel=1e-4)
    solver.step(2)
    solver.net.save("further.caffemodel")
    assert unchanged("further.caffemodel") == ["c1", "bn", "scale", "c2"]


def test_the_written_solver_feeds_rgb_to_a_net_that_takes_it():
    options = QUICK | {"rgb": True, "mean": [60, 100, 140]}
    result = caffelite.finetune("dense.prototxt", "old.caffemodel", "data", epochs=1, lr=1e-4, **options)
    net = Net("finetuned/train_val.prototxt", caffelite.TEST, weights=result.weights)
    losses = [float(net.forward()["loss"]) for _ in range(6)]
    assert np.mean(losses) == pytest.approx(result.history[-1].validation_loss, rel=1e-4)


def test_the_split_takes_a_share_of_each_class():
    folder = ImageFolder.read("data")
    train, held = folder.split(0.2, seed=3)
    assert folder.classes == CLASSES
    assert sorted([*train, *held]) == list(range(30))
    assert np.bincount(folder.labels[held]).tolist() == [2, 2, 2]
    assert len(folder.split(0.99, seed=3)[0]) == 3
    assert len(folder.split(0, seed=3)[1]) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": 4}, "from 1 to 2"),
        ({"keep": 1, "freeze": 2}, "from 0 to 1"),
        ({"validation": 1}, "below 1"),
        ({"validation": "data"}, "both a training and a validation image"),
        ({"validation": "absent"}, "absent is not a folder"),
        ({"weight_decay": -1}, "at least 0"),
        ({"data": "data/red"}, "0 subfolders"),
        ({"output": "taken"}, "--force"),
        ({"model": "renamed.prototxt"}, '"other" has no weights'),
    ],
)
def test_refusals(options, message, tmp_path):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/labels.txt").write_text("mine")
    (tmp_path / "renamed.prototxt").write_text(INPUT + BODY.replace('name: "c2"', 'name: "other"') + DENSE)
    with pytest.raises(CaffeError, match=message):
        caffelite.finetune(**{"model": "dense.prototxt", "weights": "old.caffemodel", "data": "data", **options})


def test_a_damaged_image_is_named(tmp_path):
    (tmp_path / "data/blue/bad.jpg").write_bytes(b"<html>")
    with pytest.raises(CaffeError, match=r"bad\.jpg"):
        caffelite.finetune("dense.prototxt", "old.caffemodel", "data")
