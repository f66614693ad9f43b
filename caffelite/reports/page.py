"""One self-contained HTML page, with its figures as PNG files and its tables as CSV files beside it."""

from __future__ import annotations

import base64
import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from html import escape
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING

from caffelite.errors import import_extra, require
from caffelite.formats.atomic import atomic_path
from caffelite.formats.text import PathLike
from caffelite.reports import style as figure_style
from caffelite.version import VERSION

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PAGE, MARKER = "index.html", ".caffelite-report"
FORMULA_STARTS = ("=", "+", "-", "@")

STYLE = f"""
body {{ margin: 0 auto; padding: 2.5rem 1.5rem; max-width: 62rem; background: #fff; color: {figure_style.INK};
  font: 16px/1.55 system-ui, sans-serif; overflow-wrap: anywhere; }}
h1 {{ margin: 0 0 1rem; font-size: 2rem; line-height: 1.2; }}
h2 {{ margin: 2.5rem 0 .75rem; padding-top: 1.25rem; font-size: 1.25rem; border-top: 1px solid {figure_style.GRID}; }}
p {{ max-width: 48rem; }}
figure {{ margin: 1.25rem 0; overflow-x: auto; }}
img {{ display: block; max-width: 100%; }}
figcaption, footer {{ margin-top: .5rem; font-size: .875rem; color: {figure_style.MUTED}; }}
footer {{ margin-top: 3rem; }}
table {{ border-collapse: collapse; font-size: .925rem; font-variant-numeric: tabular-nums; }}
th, td {{ padding: .35rem 1.75rem .35rem 0; text-align: left; border-bottom: 1px solid {figure_style.GRID};
  overflow-wrap: break-word; }}
th {{ border-bottom-color: {figure_style.MUTED}; }}
.number {{ text-align: right; }}
svg {{ width: 30rem; max-width: 100%; font-size: 12px; fill: {figure_style.MUTED}; }}
.matrix th, .matrix td {{ padding: .3rem .5rem; border: 1px solid #fff; font-weight: normal; text-align: right;
  white-space: nowrap; }}
.matrix td {{ min-width: 1.75rem; text-align: center; }}
.matrix thead th {{ text-align: center; vertical-align: bottom; }}
.matrix thead span {{ writing-mode: vertical-rl; rotate: 180deg; }}
.gallery {{ display: grid; grid-template-columns: repeat(auto-fill, minmax(9rem, 1fr)); gap: 1.25rem 1rem;
  font-size: .8rem; line-height: 1.35; }}
.gallery img {{ width: 100%; margin-bottom: .3rem; }}
.gallery small {{ color: {figure_style.MUTED}; }}
"""

Row = Sequence[object]


class Report:
    """Collects sections in order, and `save` writes the page. All that callers pass stays text.

    A folder with files in it is refused without `force`, unless it holds a report of this same title and `subject`.
    Files that the report does not write are never touched. A `name` is a file's stem, and must not be users' text.
    """

    def __init__(
        self, folder: PathLike, title: str, *, subject: str = "", force: bool = False, has_figures: bool = True
    ) -> None:
        if has_figures:
            import_extra("matplotlib", "plot", "Writing a report")  # now, and not after hours of training
        self.folder, self.page, self.title = Path(folder), Path(folder, PAGE), title
        self._parts: list[str] = []
        marker, identity = self.folder / MARKER, _encoded(f"{title}\n{subject}\n")
        if self.folder.exists():
            require(self.folder.is_dir(), f"{folder} is a file, and a report needs a folder")
            is_ours = marker.is_file() and marker.read_bytes() == identity
            require(
                force or is_ours or not any(self.folder.iterdir()),
                f"{folder} holds other files or another report; choose another folder, or pass --force to write there",
            )
        self._write(MARKER, identity)

    def heading(self, text: str) -> None:
        self._parts.append(f"<h2>{escape(text)}</h2>")

    def text(self, text: str) -> None:
        self._parts.append(f"<p>{escape(text)}</p>")

    def table(self, header: Sequence[str], rows: Iterable[Row], name: str | None = None) -> None:
        """Show a table, and with a name also write it as `name.csv`."""
        rows = list(rows)
        kinds = [' class="number"' if isinstance(cell, Real) else "" for cell in (rows[0] if rows else header)]

        def line(tag: str, row: Row) -> str:
            return "<tr>" + "".join(f"<{tag}{kind}>{escape(_shown(cell))}</{tag}>" for kind, cell in zip(kinds, row))

        lines = [line("th", header), *(line("td", row) for row in rows)]
        self._parts.append("\n".join(["<figure><table>", *lines, "</table></figure>"]))
        if name is not None:
            self.csv(name, header, rows)

    def csv(self, name: str, header: Sequence[str], rows: Iterable[Row]) -> None:
        """Write `name.csv`, without showing it."""
        text = io.StringIO()
        csv.writer(text).writerows(map(_inert, row) for row in (header, *rows))
        self._write(f"{name}.csv", _encoded(text.getvalue()))

    @contextmanager
    def figure(self, name: str, width: float, height: float, caption: str = "") -> Iterator[Figure]:
        """A Matplotlib figure of this size in inches, which becomes `name.png` and is embedded."""
        path = self.folder / f"{name}.png"
        with figure_style.figure(path, width, height) as drawing:
            yield drawing
        self._embed(path.read_bytes(), caption)

    def image(self, name: str, png: bytes, caption: str = "") -> None:
        """Write a finished picture as `name.png`, and embed it."""
        self._write(f"{name}.png", png)
        self._embed(png, caption)

    def markup(self, html: str, caption: str = "") -> None:
        """Show a part that `reports/inline.py` has made. Unlike all else here, `html` is not escaped."""
        self._parts.append(f"<figure>{html}<figcaption>{escape(caption)}</figcaption></figure>")

    def save(self) -> Path:
        """Write the page, and return its path."""
        title = escape(self.title)
        lines = [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{title}</title>\n<style>{STYLE}</style>\n<h1>{title}</h1>",
            *self._parts,
            f"<footer>Made by caffelite {VERSION}</footer>\n</html>\n",
        ]
        self._write(PAGE, _encoded("\n".join(lines)))
        return self.page

    def _embed(self, png: bytes, caption: str) -> None:
        source, text = f"data:image/png;base64,{base64.b64encode(png).decode()}", escape(caption)
        self._parts.append(f'<figure><img alt="{text}" src="{source}"><figcaption>{text}</figcaption></figure>')

    def _write(self, name: str, content: bytes) -> None:
        with atomic_path(self.folder / name) as temporary:
            temporary.write_bytes(content)


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a file's name need not be valid UTF-8


def _shown(cell: object) -> str:
    return f"{float(cell):.4g}" if isinstance(cell, Real) and not isinstance(cell, Integral) else str(cell)


def _inert(cell: object) -> object:
    """A leading quote keeps a spreadsheet from running text as a formula."""
    if isinstance(cell, Real):
        return cell
    text = str(cell)
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) or text.startswith(("\t", "\r")) else text
