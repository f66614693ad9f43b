"""`caffelite pretrained`, on generated weights, against PyTorch's ResNet written out in float64."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import caffelite
from caffelite.cli import main
from caffelite.methods.record import recall

safetensors = pytest.importorskip("safetensors.numpy")

DESIGNS = {"resnet18": ((2, 2, 2, 2), (3, 3)), "resnet50": ((3, 4, 6, 3), (1, 3, 1))}
FILES = "net/deploy.prototxt", "net/weights.caffemodel"
SETTINGS = {
    "input_size": [3, 64, 64],
    "crop_pct": 0.95,
    "interpolation": "bicubic",
    "mean": [0.4] * 3,
    "std": [0.2] * 3,
}


class Reference:
    """A narrow ResNet that draws each tensor when it first needs it."""

    def __init__(self, name):
        self.design, self.tensors, self.generator = DESIGNS[name], {}, np.random.default_rng(0)

    def tensor(self, key, shape, low, high):
        if key not in self.tensors:
            self.tensors[key] = self.generator.uniform(low, high, shape).astype(np.float32)
        return self.tensors[key].astype(np.float64)

    def windows(self, x, kernel, stride, fill=0):
        padded = np.pad(x, [(0, 0)] + [(kernel // 2,) * 2] * 2, constant_values=fill)
        return sliding_window_view(padded, (kernel, kernel), (1, 2))[:, ::stride, ::stride]

    def unit(self, x, convolution, norm, width, kernel, stride):
        limit = (3 / len(x)) ** 0.5 / kernel
        weights = self.tensor(f"{convolution}.weight", (width, len(x), kernel, kernel), -limit, limit)
        y = np.einsum("chwij,ocij->hwo", self.windows(x, kernel, stride), weights)
        mean, bias = (self.tensor(f"{norm}.{key}", width, -0.2, 0.2) for key in ("running_mean", "bias"))
        variance, gain = (self.tensor(f"{norm}.{key}", width, 0.5, 1.5) for key in ("running_var", "weight"))
        self.tensors[f"{norm}.num_batches_tracked"] = np.array(7)
        return ((y - mean) / np.sqrt(variance + 1e-5) * gain + bias).transpose(2, 0, 1)

    def logits(self, x):
        depths, kernels = self.design
        x = self.windows(self.unit(x, "conv1", "bn1", 8, 7, 2).clip(0), 3, 2, -np.inf).max((3, 4))
        for stage, depth in enumerate(depths, 1):
            for index in range(depth):
                key, stride, y = f"layer{stage}.{index}", 2 if stage > 1 and not index else 1, x
                for n, kernel in enumerate(kernels, 1):
                    width, step = 16 if n == 3 else 8, stride if n == len(kernels) - 1 else 1
                    y = self.unit(y.clip(0) if n > 1 else y, f"{key}.conv{n}", f"{key}.bn{n}", width, kernel, step)
                if x.shape != y.shape:
                    x = self.unit(x, f"{key}.downsample.0", f"{key}.downsample.1", len(y), 1, stride)
                x = (x + y).clip(0)
        return self.tensor("fc.weight", (3, len(x)), -1, 1) @ x.mean((1, 2)) + self.tensor("fc.bias", 3, -1, 1)


def write_source(name, config=None, rename=str):
    reference = Reference(name)
    reference.logits(np.zeros((3, 64, 64)))
    Path("source").mkdir()
    safetensors.save_file({rename(key): value for key, value in reference.tensors.items()}, "source/model.safetensors")
    config = config or {"pretrained_cfg": SETTINGS, "label_names": ["a", "b", "c"]}
    Path("source/config.json").write_text(json.dumps(config), "utf-8")
    Path("source/README.md").write_text("---\nlicense: mit\n---\n", "utf-8")
    return reference


def assert_same_logits(reference, size):
    net = caffelite.Net(*FILES, caffelite.TEST, inputs={"data": (1, 3, *size)})
    image = np.random.default_rng(1).normal(size=(3, *size))
    np.testing.assert_allclose(net.forward(["fc"], data=image[None])["fc"][0], reference.logits(image), 1e-4, 1e-4)


@pytest.mark.parametrize(("name", "size"), [("resnet18", (64, 64)), ("resnet18", (57, 70)), ("resnet50", (64, 64))])
def test_the_net_and_its_record(name, size):
    reference = write_source(name)
    assert main(["pretrained", name, "net", "--source", "source"]) == 0
    assert_same_logits(reference, size)
    record = recall(*FILES)
    images = record.preprocessing
    assert (images.mean, images.rgb, images.resize, images.interpolation) == ([102] * 3, True, 67, "bicubic")
    assert images.scale == pytest.approx([1 / 51] * 3)
    assert record.labels == Path("net/labels.txt").read_text("utf-8").split() == ["a", "b", "c"]
    assert "Licence: mit" in Path("net/NOTICE.txt").read_text("utf-8")


def transformers_name(key):
    key = re.sub(r"^(conv|bn)1", r"resnet.embedder.embedder.\1", key)
    key = re.sub(r"^layer(\d)", lambda found: f"resnet.encoder.stages.{int(found[1]) - 1}.layers", key)
    key = re.sub(r"(conv|bn)(\d)", lambda found: f"layer.{int(found[2]) - 1}.{found[1]}", key)
    key = key.replace("downsample.0", "shortcut.conv").replace("downsample.1", "shortcut.bn")
    return key.replace(".conv.", ".convolution.").replace(".bn.", ".normalization.").replace("fc.", "classifier.1.")


def test_transformers_layout():
    config = {"model_type": "resnet", "id2label": {"2": "c", "0": "a", "1": "b"}}
    reference = write_source("resnet50", config, transformers_name)
    processor = {"size": 64, "crop_pct": 0.875, "resample": 3, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    Path("source/preprocessor_config.json").write_text(json.dumps(processor), "utf-8")
    record = caffelite.pretrained("resnet50", "net", source="source").record
    assert (record.labels, record.preprocessing.resize) == (["a", "b", "c"], 73)
    assert_same_logits(reference, (64, 64))


def test_the_hub_gives_the_weights_and_the_class_names(monkeypatch, capsys):
    hub = pytest.importorskip("huggingface_hub")
    write_source("resnet18", {"pretrained_cfg": SETTINGS})
    Path("names.json").write_text('{"id2label": {"0": "x", "1": "y", "2": "z"}}', "utf-8")
    names = {("microsoft/resnet-50", "config.json"): "names.json"}
    monkeypatch.setattr(hub, "hf_hub_download", lambda *asked: names.get(asked, f"source/{asked[1]}"))
    assert main(["pretrained", "resnet18", "net"]) == 0
    assert recall(*FILES).labels == ["x", "y", "z"] and "timm/resnet18.a1_in1k" in capsys.readouterr().out
    assert main(["pretrained", "resnet18", "net"]) == 1 and "--force" in capsys.readouterr().err
    monkeypatch.setattr(hub, "hf_hub_download", lambda *asked: open("absent", "rb"))  # noqa: SIM115
    assert main(["pretrained", "resnet18", "other"]) == 1 and "--source" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "spoilt", "message"),
    [
        ("resnet-18", None, 'Did you mean "resnet18"'),
        ("resnet50", None, "are these the weights of a ResNet-50"),
        ("resnet18", "model.safetensors", "model.safetensors is damaged"),
        ("resnet18", "config.json", "does not give the preprocessing"),
        ("resnet18", "labels.txt", "1 labels for 3 classes"),
    ],
)
def test_bad_input_writes_nothing(capsys, name, spoilt, message):
    write_source("resnet18")
    if spoilt:
        Path("source", spoilt).write_bytes(b"{}")
    assert main(["pretrained", name, "net", "--source", "source"]) == 1
    assert message in capsys.readouterr().err and not Path("net").exists()
