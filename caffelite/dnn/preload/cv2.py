"""Imports the real OpenCV in its own place, and installs the Caffe interface in it."""

import importlib.util
import os
import sys

if __name__ == "cv2":
    path, folder = sys.path, os.path.dirname(os.path.realpath(__file__))
    del sys.modules["cv2"]
    sys.path = [entry for entry in path if os.path.realpath(entry) != folder]
    try:
        importlib.import_module("cv2")
    finally:
        sys.path = path  # processes that multiprocessing spawns take it over, and need this folder too
    if importlib.util.find_spec("caffelite"):  # a program may start the Python of another environment
        importlib.import_module("caffelite.dnn").install()
