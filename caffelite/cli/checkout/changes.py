"""Carries what a project has added to pycaffe's modules, or changed in them, over to caffelite's.

`stock.txt` has a fingerprint of each function and method that BVLC's modules ever had. Those are left to caffelite,
since most no longer run on today's Python and NumPy.
"""

from __future__ import annotations

import ast
import functools
import warnings
import zlib
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from caffelite.errors import CaffeError
from caffelite.support.log import log

# In these, a changed definition replaces caffelite's. The others' definitions work only together, so they just gain.
REPLACEABLE = ("classifier", "detector", "io")
EXTENSIBLE = ("coord_map", "draw", "net_spec")

_Definition = ast.FunctionDef | ast.ClassDef
_RESPELT = {
    "as_grey": "as_gray",
    "tostring": "tobytes",
    "fromstring": "frombuffer",
    "xrange": "range",
    "FloorDiv": "Div",
}


def _words(node: Any) -> Iterator[str]:
    """What the code says, without its layout and docstrings, and alike on every version of Python."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return
    if isinstance(node, ast.AST):
        yield type(node).__name__
        for _, value in sorted(ast.iter_fields(node)):
            yield from _words(value)
        yield ")"
    elif isinstance(node, list):
        for item in node:
            yield from _words(item)
    elif node is not None:
        yield str(node)


def _digest(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


def _fingerprints(statement: ast.stmt) -> set[str]:
    parts = statement.body if isinstance(statement, ast.ClassDef) else [statement]
    return {_digest(" ".join(_RESPELT.get(word, word) for word in _words(part))) for part in parts}


def _parse(source: bytes, path: str = "") -> list[ast.stmt]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # old docstrings are full of stray backslashes
        return ast.parse(source, path).body


def fingerprints(source: bytes) -> set[str]:
    """Of each statement and method, or of the whole file if it is Python 2."""
    try:
        return set().union(*map(_fingerprints, _parse(source)))
    except SyntaxError:
        return {_digest(" ".join(source.decode(errors="replace").split()))}


@functools.cache
def _stock() -> set[str]:
    lines = resources.files("caffelite.cli.checkout").joinpath("stock.txt").read_text(encoding="utf-8").splitlines()
    return {word for line in lines if not line.startswith("#") for word in line.split()}


def _names(statement: ast.stmt) -> set[str]:
    """Those that it defines, other than by importing."""
    if isinstance(statement, _Definition):
        return {statement.name}
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return {target.id for target in targets if isinstance(target, ast.Name)}


def _own_names(statements: list[ast.stmt], ours: ModuleType, may_replace: bool) -> set[str]:
    """The names that get the checkout's definition."""
    return {
        name
        for statement in statements
        for name in _names(statement)
        if not hasattr(ours, name) or (may_replace and _fingerprints(statement) - _stock())
    }


def changed_names(path: Path, ours: ModuleType) -> list[str]:
    """What the project has added to this module or changed in it, as far as that takes effect."""
    try:
        statements = _parse(path.read_bytes())
    except SyntaxError:
        return []
    changed = [statement for statement in statements if _fingerprints(statement) - _stock()]
    return sorted(_own_names(changed, ours, path.stem in REPLACEABLE))


class _Absent:
    """Stands for an import that failed, so that only the functions that need it fail."""

    def __init__(self, path: Path, error: ImportError) -> None:
        self._message = f"{path} has code of its own, which needs a package that cannot be imported: {error}"

    def __call__(self, *arguments: object, **settings: object) -> NoReturn:
        raise CaffeError(self._message)

    def __getattr__(self, name: str) -> NoReturn:
        self()


def apply_changes(path: Path, ours: ModuleType, package: str) -> None:
    source = path.read_bytes()
    try:
        statements = _parse(source, str(path))
    except SyntaxError as error:
        if fingerprints(source) - _stock():
            log.warning("%s:%s is not Python 3, so caffelite's module is used in its place.", path, error.lineno)
        return
    own = _own_names(statements, ours, path.stem in REPLACEABLE)
    # Its other names are caffelite's, and caffelite's code in turn calls the definitions that it takes from here.
    scope = {name: getattr(ours, name) for statement in statements for name in _names(statement) - own}
    _run(path, package, statements, [statement for statement in statements if _names(statement) & own], scope)
    vars(ours).update({name: scope[name] for name in own})


def add_net_methods(path: Path, net_class: type, package: str) -> None:
    """`pycaffe.py` defines functions, and ends in lines like `Net.name = function`. Run those for new names."""
    try:
        statements = _parse(path.read_bytes(), str(path))
    except SyntaxError:
        return
    known = {*dir(net_class), "blobs", "params", "inputs", "outputs"}
    additions = [statement for statement in statements if _net_attribute(statement) not in {*known, None}]
    if additions:
        _run(path, package, statements, [*filter(_names, statements), *additions], {"Net": net_class})


def _net_attribute(statement: ast.stmt) -> str | None:
    match statement:
        case ast.Assign(targets=[ast.Attribute(value=ast.Name(id="Net"), attr=name)]):
            return name
    return None


def _run(path: Path, package: str, statements: list[ast.stmt], kept: list[ast.stmt], scope: dict[str, Any]) -> None:
    """The kept statements, and of the imports only those that they need."""
    used = {node.id for statement in kept for node in ast.walk(statement) if isinstance(node, ast.Name)} - set(scope)
    scope |= {"__name__": f"{package}.{path.stem}", "__package__": package, "__file__": str(path)}
    for statement in statements:
        imported = set() if _names(statement) else _imported_names(statement)
        if statement in kept or imported & {*used, "*"}:
            try:
                exec(compile(ast.Module([statement], []), path, "exec", dont_inherit=True), scope)
            except ImportError as error:
                scope |= dict.fromkeys(_names(statement) | (imported & used), _Absent(path, error))


def _imported_names(statement: ast.stmt) -> set[str]:
    aliases = (node for node in ast.walk(statement) if isinstance(node, ast.alias))
    return {alias.asname or alias.name.partition(".")[0] for alias in aliases}
