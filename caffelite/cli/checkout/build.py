"""The files that stand in for a build: what they hold, and putting them in and taking them out."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from caffelite.cli.checkout.programs import NO_FORK, PROGRAMS
from caffelite.cli.checkout.survey import PACKAGE, Checkout, compiled_pycaffe
from caffelite.errors import CaffeError, require

MARK = "Written by caffelite adopt."
SET_ASIDE = ".before-adopt"
BUILD_FOLDERS = ("build", ".build_release")  # `make` links the first to the second, but links are not for every disk
LONG_AGO = 10**9  # as a file's time, so that a later `make` takes it to be out of date

# Without the working folder on the path, where a project's `random.py` or `numbers.py` would hide Python's.
_START = (
    f"import sys; sys.path[:] = filter(None, sys.path); from {__package__}.programs import start; sys.exit(start())"
)

_ENTRY = """\
# {mark} Python prefers this folder to the module of the same name.
try:
    import caffelite
except ImportError:
    import sys

    raise ImportError(
        "this checkout runs on caffelite, which is not installed for %s. Use %s, or install it there."
        % (sys.executable, {python!a})
    )
from caffelite.cli.checkout.package import take_over

take_over(__name__, fork={fork!r}, overrides_build={overrides_build})
"""


def _launchers(program: str, fork: str | None) -> dict[str, str]:
    """By suffix. They name this very Python, so that its environment need not be active."""
    python, words = sys.executable, f'-c "{_START}" {program} {fork or NO_FORK}'
    script = f'#!/bin/sh\n# {MARK}\nexec {shlex.quote(Path(python).as_posix())} {words} "$@"\n'
    if os.name != "nt":
        return {"": script, ".bin": script}
    as_utf8 = "" if python.isascii() else "@chcp 65001 >nul\r\n"  # or cmd.exe reads on in the console's code page
    batch = f'@rem {MARK}\r\n{as_utf8}@"{python.replace("%", "%%")}" {words} %*\r\n'
    return {"": script, ".bin": script, ".cmd": batch}


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return MARK.encode() in file.read(100)


def _is_foreign(path: Path) -> bool:
    return os.path.lexists(path) and not _is_ours(path)


def _aside(path: Path) -> Path:
    return path.with_name(path.name + SET_ASIDE)


class Build:
    """The stand-ins for one checkout. `files` has their texts, and `left` says why some places got none."""

    def __init__(self, checkout: Checkout, fork: str | None, more_folders: Sequence[str] = ()) -> None:
        self.root, self.package, self.fork = checkout.root, checkout.root / PACKAGE, fork
        self.files: dict[Path, str] = {}
        self.left: dict[Path, str] = {}
        self._tracked = checkout.tracked()
        sources = checkout.programs()
        self.programs = [program for program in sources if program.name in PROGRAMS]
        self.unknown = [program for program in sources if program.name not in PROGRAMS]
        filled = sorted(path.parents[1].name for path in self.root.glob("*/tools/caffe*") if _is_ours(path))
        named = (self.root / name for name in (*BUILD_FOLDERS, *more_folders, *filled))
        self.folders = list(dict.fromkeys(folder.resolve() for folder in named if self._may_enter(folder)))
        for folder in self.folders:
            for program in self.programs:
                for suffix, text in _launchers(program.name, fork).items():
                    self._add(folder / f"{program}{suffix}", text)
        self.entry = None
        if first_import := checkout.first_import():
            self.entry = self.package / first_import / "__init__.py"
            self._add_package(self.entry)

    def _add_package(self, entry: Path) -> None:
        is_built = bool(compiled_pycaffe(self.package))
        self._add(entry, _ENTRY.format(mark=MARK, python=sys.executable, fork=self.fork, overrides_build=is_built))
        # These serve only programs that reach them by their path, so protoc's own may stay.
        for name, code in (("__init__.py", ""), ("caffe_pb2.py", "from caffelite.proto.caffe_pb2 import *\n")):
            if not _is_foreign(path := self.package / "proto" / name):
                self._add(path, f"# {MARK}\n{code}")

    def _may_enter(self, folder: Path) -> bool:
        real = folder.resolve()
        if not real.is_relative_to(self.root) or real == self.root:
            self.left[folder] = f"it leads to {real}, which is not inside the checkout"
        elif real.is_file():
            self.left[folder] = "it is a file"
        return folder not in self.left

    def _add(self, path: Path, text: str) -> None:
        if path in self._tracked:
            self.left[path] = "git tracks it"
        elif self._may_enter(path.parent):
            self.files[path] = text

    def check(self, force: bool) -> None:
        """Refuse to displace a real build unasked, and ever to lose one."""
        real = [path for path in self.files if _is_foreign(path)]
        for path in real:
            require(not os.path.lexists(_aside(path)), f"{path} and {_aside(path)} both exist; remove one of them")
        if self.entry and not _is_ours(self.entry):
            real += compiled_pycaffe(self.package)
        if real and not force:
            raise CaffeError(
                f"{self.root} has a build already, with {real[0].relative_to(self.root)}. Nothing was written. "
                "Pass --force to use caffelite in its place; --undo then brings it back."
            )

    def write(self) -> list[Path]:
        """Returns the files that were set aside."""
        for folder in self._own_folders():
            if not folder.exists():  # so that `git status` stays as it was, whatever the project ignores
                folder.mkdir(parents=True)
                (folder / ".gitignore").write_bytes(f"# {MARK}\n*\n".encode())
        moved = [path.rename(_aside(path)) for path in self.files if _is_foreign(path)]
        for path, text in self.files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(os.fsencode(text))
            if text.startswith("#!"):
                mode = path.stat().st_mode
                path.chmod(mode | (mode & 0o444) >> 2)
            if path.name == "caffe_pb2.py":
                os.utime(path, (LONG_AGO, LONG_AGO))
        return moved

    def remove(self) -> tuple[int, int]:
        """Returns how many files went, and how many came back from being set aside."""
        own = list(filter(_is_ours, (*self.files, *(folder / ".gitignore" for folder in self._own_folders()))))
        for path in own:
            path.unlink()
            shutil.rmtree(path.with_name("__pycache__"), ignore_errors=True)
        back = [path for path in self.files if os.path.lexists(_aside(path)) and not os.path.lexists(path)]
        for path in back:
            _aside(path).rename(path)
        for path in filter(os.path.lexists, map(_aside, self.files)):
            self.left[path] = "a later build has taken its place"
        for folder in sorted({folder for path in own for folder in path.parents}, reverse=True):
            if self.root in folder.parents:
                with suppress(OSError):  # it holds something else
                    folder.rmdir()
        return len(own), len(back)

    def _own_folders(self) -> Iterator[Path]:
        yield from self.folders
        yield from {path.parent for path in self.files if path.suffix == ".py"}
