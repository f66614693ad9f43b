"""A ResNet as timm or Transformers saves it: tensors in model.safetensors, and settings in JSON files."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from caffelite.blob import Array
from caffelite.errors import CaffeError, import_extra, require
from caffelite.formats.text import open_input, read_text
from caffelite.preprocessing import Interpolation, Preprocessing

TENSORS, CONFIG, PROCESSOR, CARD = "model.safetensors", "config.json", "preprocessor_config.json", "README.md"
PILLOW_FILTERS: dict[int, Interpolation] = {2: "bilinear", 3: "bicubic"}

Files = Callable[[str], Path]  # gives a file's path for its name, and may download it first


def hub_files(repository: str) -> Files:
    hub = import_extra("huggingface_hub", "pretrained", "Downloading a net")

    def download(name: str) -> Path:
        try:
            return Path(hub.hf_hub_download(repository, name))
        except Exception as error:  # which types it raises depends on its version's HTTP library
            cause = str(error).strip().partition("\n")[0]
            raise CaffeError(
                f"cannot download {name} of {repository} from Hugging Face: {cause}\n"
                f"Without a connection, put its {TENSORS} and {CONFIG} in a folder, and give that as --source."
            ) from error

    return download


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(read_text(path))
    except ValueError as error:
        raise CaffeError(f"{path} is not JSON: {error}") from None
    require(isinstance(config, dict), f"{path} holds no settings")
    return config


def read_tensors(path: Path) -> dict[str, Array]:
    """In float32, under torchvision's and timm's names."""
    safetensors = import_extra("safetensors", "pretrained", "Reading a pretrained net")
    reader = import_extra("safetensors.numpy", "pretrained", "Reading a pretrained net")
    with open_input(path) as file:
        try:
            tensors = reader.load(file.read())
        except safetensors.SafetensorError as error:
            raise CaffeError(f"{path} is damaged, or is no safetensors file: {error}") from None
        except KeyError as error:
            raise CaffeError(f"{path} has tensors of the type {error}; save them as float32 or float16") from None
    return {_usual_name(name): values.astype(np.float32, copy=False) for name, values in tensors.items()}


def _usual_name(name: str) -> str:
    """torchvision's name for one of Transformers'. Others stay as they are."""
    name = re.sub(r"^resnet\.encoder\.stages\.(\d)\.layers", lambda found: f"layer{int(found[1]) + 1}", name)
    name = name.replace("resnet.embedder.embedder", "layer.0").replace("classifier.1", "fc")
    name = name.replace("shortcut.convolution", "downsample.0").replace("shortcut.normalization", "downsample.1")
    short = {"convolution": "conv", "normalization": "bn"}
    return re.sub(
        r"layer\.(\d)\.(convolution|normalization)", lambda found: f"{short[found[2]]}{int(found[1]) + 1}", name
    )


def read_preprocessing(files: Files) -> Preprocessing:
    path = files(CONFIG)
    config = read_config(path)
    try:
        if config.get("model_type") == "resnet":
            require(
                not config.get("downsample_in_bottleneck") and config.get("hidden_act", "relu") == "relu",
                f"{path}: only ResNets with ReLU, and with the stride in the 3 x 3 convolution, can be read",
            )
            own = read_config(path := files(PROCESSOR))
            side = own["size"]["shortest_edge"] if isinstance(own["size"], dict) else own["size"]
            size, mean, deviation, method = (
                (side, side),
                own["image_mean"],
                own["image_std"],
                PILLOW_FILTERS[own["resample"]],
            )
        else:
            own = config["pretrained_cfg"]
            size, mean, deviation, method = own["input_size"][1:], own["mean"], own["std"], own["interpolation"]
        means, scales = [255 * value for value in mean], [1 / (255 * value) for value in deviation]
        return Preprocessing(means, scales, True, int(max(size) / own["crop_pct"]), method, (size[0], size[1]))
    except (LookupError, TypeError, ArithmeticError) as error:
        raise CaffeError(f"{path} does not give the preprocessing as timm or Transformers does: {error!r}") from None


def labels_in(config: dict[str, Any]) -> list[str] | None:
    if names := config.get("id2label"):
        return [str(names.get(str(index), index)) for index in range(len(names))]
    return config.get("label_names")


def licence_in(card: Path) -> str | None:
    """The licence that a model card's header names."""
    found = re.search(r"(?m)^license:[ \t]*(\S+)", read_text(card))
    return found[1].strip("\"'") if found else None
