"""Tells PyInstaller what it cannot see: the data files, and the modules that are imported by name."""

import re
from importlib.util import find_spec
from pathlib import Path

from PyInstaller.utils.hooks import collect_data_files, collect_submodules, get_package_paths

sources = "".join(path.read_text("utf-8") for path in Path(get_package_paths("caffelite")[1]).rglob("*.py"))
extras = set(re.findall(r'import_(?:extra|module)\(\s*"([\w.]+)"', sources))

datas = collect_data_files("caffelite", excludes=["**/*.pyi", "py.typed"])
hiddenimports = [
    "caffe",  # which Python layers import
    *collect_submodules("caffelite", lambda name: not name.startswith("caffelite.support.pyinstaller")),
    *sorted(name for name in extras if find_spec(name.partition(".")[0])),
]
