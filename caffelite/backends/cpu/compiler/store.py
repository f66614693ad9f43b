"""The kernels' machine code on disk: a folder for each instruction set and each version of the back end.

Several installs may share the folders' root. Each leaves a note there of the version that it has, and a folder is
removed only once no install has its version and nobody has used it for a month.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import llvmlite
from platformdirs import user_cache_path

from caffelite.backends.cpu.target import TARGET
from caffelite.version import VERSION

BACK_END = "caffelite.backends.cpu"
CHECKSUM_SIZE = hashlib.sha256().digest_size
KEPT_SECONDS = 30 * 24 * 3600
NOTES = "installs"
FOLDER_NAME, FILE_NAME = re.compile(r"[\w.-]+-([0-9a-f]{16})"), re.compile(r"\.?\w+-[0-9a-f]{24}(\.\w+\.partial)?")


def digest(value: object, length: int) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:length]


@cache
def version() -> str:
    """Changes with the code of any module of the back end, all of which must have been imported."""
    modules = [sys.modules[name] for name in sorted(sys.modules) if name.startswith(BACK_END + ".")]
    return digest((VERSION, llvmlite.__version__, TARGET.triple, [*map(_fingerprint, modules)]), 16)


def _fingerprint(module: ModuleType) -> object:
    with suppress(OSError, AttributeError, TypeError):
        return hashlib.sha256(Path(module.__file__).read_bytes()).hexdigest()  # type: ignore[arg-type]
    # A frozen app has bytecode in an archive. One that was compiled to C has neither, which leaves VERSION.
    with suppress(AttributeError, ImportError):
        return _meaning(module.__spec__.loader.get_code(module.__name__))  # type: ignore[union-attr]
    return None


def _meaning(constant: Any) -> object:
    """Without paths, and in an order that is the same in every process."""
    if isinstance(constant, CodeType):
        return constant.co_code, constant.co_names, constant.co_varnames, [*map(_meaning, constant.co_consts)]
    return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


@cache
def cache_folder() -> Path:
    root = Path(os.environ.get("CAFFELITE_CACHE") or user_cache_path("caffelite")).absolute()
    folder = root / f"{TARGET.label}-{version()}"
    with suppress(OSError):
        os.utime(folder)
        _leave_note(root)
    return folder


def read(name: str) -> bytes | None:
    with suppress(OSError):
        stored = (cache_folder() / name).read_bytes()
        if hashlib.sha256(stored[CHECKSUM_SIZE:]).digest() == stored[:CHECKSUM_SIZE]:
            return stored[CHECKSUM_SIZE:]
    return None


def write(name: str, code: bytes) -> None:
    """Without a writable cache, each process compiles for itself."""
    folder = cache_folder()
    with suppress(OSError):
        if not folder.is_dir():
            folder.mkdir(parents=True, exist_ok=True)
            _leave_note(folder.parent)
            remove_unused(folder.parent)
    with suppress(OSError):
        _replace(folder / name, hashlib.sha256(code).digest() + code)


def _replace(path: Path, content: bytes) -> None:
    """It does not wait for the disk, since the checksum tells a file that a crash has spoilt."""
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _leave_note(root: Path) -> None:
    place = sys.executable if getattr(sys, "frozen", False) else __file__
    note, content = root / NOTES / digest((place, sys.executable), 24), version().encode() + b" " + os.fsencode(place)
    if not (note.exists() and note.read_bytes() == content):
        note.parent.mkdir(exist_ok=True)
        _replace(note, content)


def remove_unused(root: Path) -> None:
    """The root may be any folder of the user's, so only one with nothing but kernels in it is ever removed."""
    notes = [os.fsdecode(note.read_bytes()).partition(" ") for note in (root / NOTES).glob("[0-9a-f]" * 24)]
    installed = {version(), *(own for own, _, place in notes if os.path.exists(place))}
    for folder in root.iterdir():
        name = FOLDER_NAME.fullmatch(folder.name)
        if name and name[1] not in installed:
            with suppress(OSError):
                files = list(folder.iterdir())
                # Those who may only read the cache leave the time of that on its files. On Windows, scanners do.
                read_times = [] if os.name == "nt" else [file.stat().st_atime for file in files]
                last_use = max([folder.stat().st_mtime, *read_times])
                if time.time() - last_use > KEPT_SECONDS and all(FILE_NAME.fullmatch(file.name) for file in files):
                    shutil.rmtree(folder)
