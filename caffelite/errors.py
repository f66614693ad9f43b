"""The one exception that bad input raises, and the helpers that word it."""

from __future__ import annotations

import difflib
import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

from caffelite.support.escaping import printable


class CaffeError(RuntimeError):
    """A fault in the user's files, arrays or settings. The message says where, what was found and what to do."""

    place: str | None = None

    def __str__(self) -> str:
        return printable(super().__str__())


def require(condition: object, message: str) -> None:
    if not condition:
        raise CaffeError(message)


def place_error(error: CaffeError, place: str) -> None:
    """Put the file, line or layer in front of the message, unless a nearer place is there already."""
    if error.place is None:
        error.place, error.args = place, (f"{place}: {error}",)


@contextmanager
def located(place: str) -> Iterator[None]:
    try:
        yield
    except CaffeError as error:
        place_error(error, place)
        raise


def suggestion(name: str, valid: Iterable[str]) -> str:
    """A sentence to append that offers the nearest valid name, or nothing."""
    by_lower = {candidate.lower(): candidate for candidate in valid}
    nearest = difflib.get_close_matches(name.lower(), by_lower, n=1)
    return f' Did you mean "{by_lower[nearest[0]]}"?' if nearest else ""


def import_extra(module: str, extra: str, purpose: str, package: str = "") -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        raise CaffeError(f'{purpose} needs {package}, from the "{extra}" extra: pip install {package}') from error
