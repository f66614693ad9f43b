"""Which versions share a folder of kernels, and when a folder is removed."""

import os
import sys
import time
from types import ModuleType, SimpleNamespace

import pytest

from caffelite.backends.cpu.compiler import store

KERNEL = "lead-" + "0" * 24
OLD = "a" * 16


def folder_of(root, name, days, files=(KERNEL,)):
    (folder := root / name).mkdir()
    for file in files:
        (folder / file).touch()
    for path in (*folder.iterdir(), folder):
        os.utime(path, (time.time() - days * 86400,) * 2)
    return folder


def test_a_frozen_app_has_a_version_for_its_bytecode(monkeypatch):
    def version(source, place):
        module = ModuleType(name := f"{store.BACK_END}.frozen")
        module.__file__ = f"{place}/frozen.pyc"
        module.__spec__ = SimpleNamespace(loader=SimpleNamespace(get_code=lambda _: compile(source, place, "exec")))
        monkeypatch.setitem(sys.modules, name, module)
        return store.version.__wrapped__()

    assert version("def rows(): return 6", "here") == version("def rows(): return 6", "there")
    assert version("def rows(): return 6", "here") != version("def rows(): return 8", "here")


def test_the_version_covers_the_whole_back_end():
    root = os.path.dirname(sys.modules[store.BACK_END].__file__)
    files = {os.path.join(folder, name) for folder, _, names in os.walk(root) for name in names if name.endswith(".py")}
    assert files == {module.__file__ for name, module in sys.modules.items() if name.startswith(store.BACK_END)}
    assert store.version() == store.version.__wrapped__()


def test_only_folders_of_kernels_that_nobody_uses_are_removed(tmp_path):
    folder_of(tmp_path, f"znver3-{OLD}", 40)
    kept = {
        folder_of(tmp_path, f"avx2-{OLD}", 20),
        folder_of(tmp_path, f"sse2-{store.version()}", 400),
        folder_of(tmp_path, f"photos-{OLD}", 400, [KERNEL, "cat.jpg"]),
        folder_of(tmp_path, "empty", 400, []),
    }
    store.remove_unused(tmp_path)
    assert set(tmp_path.iterdir()) == kept


@pytest.mark.needs("permissions")
def test_a_folder_that_was_only_read_is_in_use(tmp_path):
    folder = folder_of(tmp_path, f"avx512-{OLD}", 40)
    os.utime(folder / KERNEL, (time.time(), 0))
    store.remove_unused(tmp_path)
    assert folder.exists()


@pytest.mark.parametrize("event", ["upgraded", "removed"])
def test_another_install_keeps_its_folder_however_long_it_rests(tmp_path, monkeypatch, event):
    def use(version):
        with monkeypatch.context() as other:
            other.setattr(store, "__file__", str(install))
            other.setattr(store, "version", lambda: version)
            store._leave_note(tmp_path)

    (install := tmp_path / "store.py").touch()
    folder = folder_of(tmp_path, f"avx2-{OLD}", 400)
    use(OLD)
    store.remove_unused(tmp_path)
    assert folder.exists()
    use("b" * 16) if event == "upgraded" else install.unlink()
    store.remove_unused(tmp_path)
    assert not folder.exists()
