"""Builds a program with PyInstaller's defaults from two versions of the package, and runs both on one kernel cache.

Needs PyInstaller and pip. Each version is this checkout with a number of its own, and a line added to the kernels.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
PROGRAM = """
import caffe
import caffelite.dnn
import numpy as np
from caffe import layers as L
from caffe.proto import caffe_pb2

spec = caffe.NetSpec()
spec.data = L.Input(shape={"dim": [1, 3, 16, 16]})
spec.conv = L.Convolution(spec.data, num_output=8, kernel_size=3, weight_filler={"type": "constant", "value": 0.5})
spec.pool = L.Pooling(L.ReLU(spec.conv), pool=caffe_pb2.PoolingParameter.MAX, kernel_size=2, stride=2)
with open("net.prototxt", "w") as file:
    file.write(str(spec.to_proto()))
image = np.ones((1, 3, 16, 16), np.float32)
net = caffe.Net("net.prototxt", caffe.TEST)
net.save("net.caffemodel")
other = caffelite.dnn.readNetFromCaffe("net.prototxt", "net.caffemodel")
other.setInput(2 * image)
print(caffe.__version__, net.forward(data=image)["pool"].mean(), other.forward().mean())
"""
ANSWERS = ["13.5", "27.0"]


def freeze(folder: Path, version: str) -> Path:
    source, site = folder / "source", folder / "site"
    for name in ("caffe", "caffelite"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    (source / "caffelite/version.py").write_text(f'VERSION = "{version}"\n')
    with open(source / "caffelite/backends/cpu/compiler/dsl.py", "a") as kernel_language:
        kernel_language.write(f"REVISION = {version}\n")
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True)
    (folder / "program.py").write_text(PROGRAM)
    build = [sys.executable, "-m", "PyInstaller", "--log-level=ERROR", "program.py"]
    subprocess.run(build, cwd=folder, env=os.environ | {"PYTHONPATH": str(site)}, check=True)
    shutil.rmtree(site)
    return folder / "dist/program/program"


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        programs = {version: freeze(Path(scratch, version), version) for version in ("1", "2")}
        environment = os.environ | {"CAFFELITE_CACHE": str(Path(scratch, "kernels")), "GLOG_minloglevel": "0"}
        for version, must_compile in [("1", True), ("1", False), ("2", True), ("2", False), ("1", None)]:
            done = subprocess.run([programs[version]], cwd=scratch, env=environment, capture_output=True, text=True)
            compiled = "Compiling" in done.stderr
            print(f"version {version}: status {done.returncode}, compiled {compiled}, printed {done.stdout.strip()}")
            if done.returncode or done.stdout.split() != [version, *ANSWERS] or must_compile not in (compiled, None):
                sys.exit(f"That is wrong.\n{done.stderr}")


if __name__ == "__main__":
    main()
