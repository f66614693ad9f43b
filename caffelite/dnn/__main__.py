"""`python -m caffelite.dnn program.py ...` runs a program, and any Python that it starts, with `install()` done."""

import os
import subprocess
import sys
from pathlib import Path

USAGE = """usage: python -m caffelite.dnn program.py [argument ...]
       python -m caffelite.dnn -m module [argument ...]

Runs Python with these arguments. Wherever it imports cv2, that has OpenCV 4's interface to Caffe models."""


def main(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(USAGE, file=sys.stdout if arguments else sys.stderr)
        return 0 if arguments else 2
    folders = [str(Path(__file__).with_name("preload")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    if os.name == "nt":  # where exec would hand the prompt back while the program runs
        return subprocess.call([sys.executable, *arguments])
    os.execv(sys.executable, [sys.executable, *arguments])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
