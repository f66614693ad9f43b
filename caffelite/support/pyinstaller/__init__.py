"""PyInstaller finds the hook in this folder through the package's `pyinstaller40` entry point."""

import os


def hook_folders() -> list[str]:
    return [os.path.dirname(__file__)]
