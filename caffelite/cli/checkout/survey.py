"""Finds checkouts of Caffe, and reads from their sources what a build would make and which fork they are."""

from __future__ import annotations

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from caffelite.errors import CaffeError, require

SCHEMA = "src/caffe/proto/caffe.proto"
PACKAGE = "python/caffe"
MAX_DEPTH = 4

# Projects that carry a copy of Caffe often leave these sources out, and keep the scripts that call them.
_USUAL_PROGRAMS = (
    "tools/caffe", "tools/compute_image_mean", "tools/convert_imageset", "tools/extract_features",
    "tools/upgrade_net_proto_binary", "tools/upgrade_net_proto_text", "tools/upgrade_solver_proto_text",
    "examples/cifar10/convert_cifar_data", "examples/cpp_classification/classification",
    "examples/mnist/convert_mnist_data", "examples/siamese/convert_mnist_siamese_data",
)  # fmt: skip

# The forks whose nets do not show what they mean, each by a source file and what it holds in that fork alone.
_FORK_SIGNS = {
    "hed": ("src/caffe/layers/crop_layer.cpp", r"coord_map\(\)"),
    "textboxes": ("src/caffe/layers/prior_box_layer.cpp", r"center_y_offset_1"),
    "faceboxes": ("src/caffe/layers/prior_box_layer.cpp", r"min_size_ *== *32"),
    "segnet": (SCHEMA, r"optional BNMode bn_mode"),
    "amsoftmax": (SCHEMA, r"message NormalizeParameter *\{[^}]*\bnormalize_type\b"),
}


@dataclass(frozen=True)
class Checkout:
    root: Path

    def text(self, name: str) -> str:
        """A source file's, or nothing if the checkout lacks it."""
        path = self.root / name
        return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""

    def fork(self) -> str | None:
        return next((fork for fork, (name, sign) in _FORK_SIGNS.items() if re.search(sign, self.text(name))), None)

    def programs(self) -> list[Path]:
        """Their places in a build folder, such as `tools/caffe`."""
        sources = (path for folder in ("tools", "examples") for path in (self.root / folder).rglob("*.cpp"))
        usual = (Path(name) for name in _USUAL_PROGRAMS)
        return sorted(
            {path.relative_to(self.root).with_suffix("") for path in sources}
            | {path for path in usual if path.parent.name == "tools" or (self.root / path.parent).is_dir()}
        )

    def first_import(self) -> str | None:
        """Which half of pycaffe the package loads first, if there is a package."""
        found = re.search(r"(?m)^\s*(?:from|import) [^#\n]*?\b(pycaffe|_caffe)\b", self.text(f"{PACKAGE}/__init__.py"))
        return found[1] if found else None

    def tracked(self) -> set[Path]:
        """The files under version control, also that of a project around the checkout."""
        try:
            listing = subprocess.run(["git", "ls-files", "-z"], cwd=self.root, capture_output=True).stdout
        except FileNotFoundError:  # an unpacked archive needs no git
            return set()
        return {self.root / os.fsdecode(name) for name in listing.split(b"\0") if name}


def compiled_pycaffe(package: Path) -> list[Path]:
    return [path for path in package.glob("_caffe*") if path.suffix in (".so", ".pyd") and path.is_file()]


def find_checkouts(folder: Path) -> list[Checkout]:
    """The folder itself, or else the copies of Caffe that a project keeps below it."""
    require(folder.is_dir(), f"{folder} is not a folder")
    found = []
    for path, subfolders, _ in os.walk(folder):
        root = Path(path)
        is_checkout = (root / SCHEMA).is_file() or (root / PACKAGE / "pycaffe.py").is_file()
        if is_checkout:
            found.append(Checkout(root.resolve()))
        is_last = is_checkout or len(root.relative_to(folder).parts) == MAX_DEPTH
        subfolders[:] = [] if is_last else sorted(name for name in subfolders if not name.startswith("."))
    if not found:
        hint = " If it is a submodule, run: git submodule update --init" if (folder / ".gitmodules").exists() else ""
        raise CaffeError(f"{folder} holds no checkout of Caffe: no folder has {SCHEMA} or {PACKAGE}/pycaffe.py.{hint}")
    return found
