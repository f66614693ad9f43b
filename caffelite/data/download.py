"""Downloading a file whose checksum is known."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from urllib.error import URLError
from urllib.request import urlopen

from caffelite.errors import CaffeError, require
from caffelite.formats.atomic import atomic_path
from caffelite.support.log import log
from caffelite.support.progress import progress_bar

TIMEOUT_SECONDS = 30
CHUNK_BYTES = 2**16
MAX_BYTES = 2**28


def download(mirrors: Sequence[str], md5: str, path: Path) -> None:
    """Fetch the file of `path`'s name from the first mirror that has it intact. The data sets publish only MD5 sums."""
    failures = []
    for mirror in mirrors:
        url = f"{mirror.rstrip('/')}/{path.name}"
        log.info(f"Downloading {url}")
        try:
            return _fetch(url, md5, path)
        except (OSError, HTTPException, ValueError, CaffeError) as error:
            failures.append(f"\n  {url}: {error.reason if type(error) is URLError else error}")
    raise CaffeError(f"cannot download {path.name}; get it another way and pass --from FOLDER:{''.join(failures)}")


def _fetch(url: str, md5: str, path: Path) -> None:
    digest = hashlib.md5(usedforsecurity=False)
    with urlopen(url, timeout=TIMEOUT_SECONDS) as response, atomic_path(path) as partial, partial.open("wb") as file:
        size = response.headers.get("Content-Length")
        with progress_bar(path.name, int(size) if size else None) as advance:
            while chunk := response.read(CHUNK_BYTES):
                digest.update(chunk)
                advance(file.write(chunk))
                require(file.tell() <= MAX_BYTES, f"it is over {MAX_BYTES >> 20} MiB, which no archive is")
        require(digest.hexdigest() == md5, f"its MD5 checksum is {digest.hexdigest()}, not {md5}")
