"""Record a fingerprint of each definition that pycaffe's modules ever had, so that a project's changes show.

usage: python tools/record_stock_pycaffe.py CLONE_OF_BVLC_CAFFE
"""

import subprocess
import sys
import textwrap
from pathlib import Path

from caffelite.cli.checkout import changes

HEADER = "# Checksums of the definitions in the history of BVLC Caffe's python/caffe, by tools/record_stock_pycaffe.py."


def main(clone: str) -> None:
    def git(*words: str) -> bytes:
        return subprocess.run(["git", "-C", clone, *words], capture_output=True, check=True).stdout

    paths = [f"python/caffe/{name}.py" for name in changes.REPLACEABLE + changes.EXTENSIBLE]
    history = git("log", "--all", "--full-history", "-m", "--raw", "--no-abbrev", "--format=", "--", *paths).decode()
    versions = {line.split()[3] for line in history.splitlines() if line.startswith(":")} - {"0" * 40}
    known = set().union(*(changes.fingerprints(git("cat-file", "blob", version)) for version in versions))
    lines = [HEADER, *textwrap.wrap(" ".join(sorted(known)), 120)]
    Path(changes.__file__).with_name("stock.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(f"{len(known)} fingerprints from {len(versions)} files")


if __name__ == "__main__":
    main(*sys.argv[1:])
