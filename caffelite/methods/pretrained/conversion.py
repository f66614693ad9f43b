"""Fetches a pretrained net, and writes it with its preprocessing, class names and credit."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from caffelite.errors import located, require, suggestion
from caffelite.formats.atomic import atomic_path, refuse_existing
from caffelite.formats.text import PathLike
from caffelite.methods.pretrained import checkpoint
from caffelite.methods.pretrained.checkpoint import CARD, CONFIG, TENSORS
from caffelite.methods.pretrained.resnet import DESIGNS, build_resnet
from caffelite.methods.record import Record, read_labels, save_model

DEPLOY, WEIGHTS, LABELS, NOTICE = "deploy.prototxt", "weights.caffemodel", "labels.txt", "NOTICE.txt"
REPOSITORIES = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k"}
CLASS_NAMES = "microsoft/resnet-50"  # timm's repositories have none
HUB = "https://huggingface.co"
APACHE = "apache-2.0 (https://www.apache.org/licenses/LICENSE-2.0)"
TIMM_CREDIT = "Trained on ImageNet-1k for timm, by Ross Wightman, with the recipe of arXiv:2110.00476."


@dataclass(frozen=True)
class Pretrained:
    model: Path
    weights: Path
    record: Record


def pretrained(name: str, output: PathLike, *, source: PathLike | None = None, force: bool = False) -> Pretrained:
    """Write "resnet18" or "resnet50" to the folder `output`, from Hugging Face or from the folder `source`."""
    require(name in DESIGNS, f'there is no net "{name}"; choose {" or ".join(DESIGNS)}.{suggestion(name, DESIGNS)}')
    output = Path(output)
    require(output.is_dir() or not output.exists(), f"{output} is a file; the output must be a folder")
    require(source is None or Path(source).is_dir(), f"{source} is not a folder; give the one that has {TENSORS}")
    for file in (DEPLOY, WEIGHTS, LABELS, NOTICE):
        refuse_existing(output / file, force)
    files = checkpoint.hub_files(REPOSITORIES[name]) if source is None else Path(source).joinpath
    preprocessing, path = checkpoint.read_preprocessing(files), files(TENSORS)
    tensors = checkpoint.read_tensors(path)
    with located(str(path)):
        net = build_resnet(DESIGNS[name], tensors, preprocessing.size or (224, 224))
    labels, credits = _about_hub(name, files) if source is None else _about_folder(Path(source))
    classes = net.blobs["fc"].shape[1]
    require(labels is None or len(labels) == classes, f"there are {len(labels or ())} labels for {classes} classes")
    design = f"{DESIGNS[name].title} (He, Zhang, Ren and Sun, arXiv:1512.03385), converted to Caffe's format."
    record = Record(preprocessing, labels, "\n".join([design, *credits]))
    save_model(net, output / DEPLOY, output / WEIGHTS, record)
    for file, lines in ((LABELS, labels or map(str, range(classes))), (NOTICE, [record.credit])):
        with atomic_path(output / file) as temporary:
            temporary.write_text("".join(f"{line}\n" for line in lines), "utf-8", "backslashreplace")
    return Pretrained(output / DEPLOY, output / WEIGHTS, record)


def _licence(card: Path) -> str:
    name = checkpoint.licence_in(card) if card.exists() else None
    return APACHE if name == "apache-2.0" else name or "not stated there"


def _about_hub(name: str, files: checkpoint.Files) -> tuple[list[str] | None, list[str]]:
    """The class names, and lines of credit."""
    names = checkpoint.hub_files(CLASS_NAMES)
    return checkpoint.labels_in(checkpoint.read_config(names(CONFIG))), [
        f"Weights: {HUB}/{REPOSITORIES[name]}. Licence: {_licence(files(CARD))}.",
        TIMM_CREDIT,
        f"Class names: ImageNet's, from WordNet, as in {HUB}/{CLASS_NAMES}. Licence: {_licence(names(CARD))}.",
    ]


def _about_folder(source: Path) -> tuple[list[str] | None, list[str]]:
    if (source / LABELS).exists():
        labels: list[str] | None = read_labels(source / LABELS)
    else:
        labels = checkpoint.labels_in(checkpoint.read_config(source / CONFIG))
    return labels, [f"Weights: the folder {source.resolve().name}. Licence: {_licence(source / CARD)}."]
