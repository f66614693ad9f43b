"""Reads a solver's settings, and refuses at once those that would fail late or train wrongly."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from caffelite.errors import located, require, suggestion
from caffelite.formats.prototxt import read_solver
from caffelite.formats.text import PathLike
from caffelite.formats.upgrade import upgrade_solver
from caffelite.formats.vendors import note_idle_settings
from caffelite.proto.caffe_pb2 import SolverParameter
from caffelite.solvers.rules import RULES
from caffelite.solvers.schedule import check_schedule

_LEAST = {
    **dict.fromkeys(("base_lr", "max_iter", "display", "snapshot", "test_interval", "delta"), 0),
    **dict.fromkeys(("warmup_iter", "warmup_start_lr", "rampup_interval", "rampup_lr", "min_lr"), 0),
    **dict.fromkeys(("patience", "min_improvement"), 0),
    **dict.fromkeys(("iter_size", "average_loss"), 1),
}


@dataclass
class Settings:
    """A solver message of our own, and the file that it came from."""

    message: SolverParameter
    path: Path | None = None
    flags: dict[str, Any] | None = None  # the fields that a command line has set; None if there is no command line

    @property
    def source(self) -> str:
        return str(self.path or "the solver")

    @property
    def snapshot_prefix(self) -> str:
        """With no prefix, or a folder for one, snapshots are named after the solver file."""
        prefix, default = self.message.snapshot_prefix, (self.path or Path("solver")).with_suffix("")
        if prefix.endswith(("/", os.sep)) or os.path.isdir(prefix):
            return os.path.join(prefix, default.name)
        return prefix or str(default)


SolverSource = PathLike | SolverParameter | Settings


def load_settings(source: SolverSource) -> Settings:
    """A message is copied, and may come from any package's copy of the schema."""
    if isinstance(source, Settings):
        return source
    if isinstance(source, (str, bytes, os.PathLike)):
        path = os.fsdecode(source)
        settings = Settings(read_solver(path), Path(path))
    else:
        require(
            type(source).__name__ == "SolverParameter",
            f"a solver is made from a file's path or a SolverParameter, not from {type(source).__name__}",
        )
        settings = Settings(SolverParameter.FromString(source.SerializePartialToString()))
        with located(settings.source):
            upgrade_solver(settings.message)
    note_idle_settings(settings.message, settings.source)
    return settings


def check_settings(message: SolverParameter) -> None:
    kind = message.type
    require(kind in RULES, f'type is "{kind}"; it must be one of {", ".join(RULES)}.{suggestion(kind, RULES)}')
    for field, value in message.ListFields():
        finite = not isinstance(value, float) or math.isfinite(value)
        require(finite or field.name == "clip_gradients", f"{field.name} is {value}; it must be a finite number")
    for name, least in _LEAST.items():
        require(getattr(message, name) >= least, f"{name} is {getattr(message, name):g}; it must be at least {least}")
    check_schedule(message)
    require(
        message.regularization_type in ("L1", "L2") or not message.weight_decay,
        f'regularization_type is "{message.regularization_type}"; it must be "L1" or "L2"',
    )
    require(not message.momentum or "momentum" in RULES[kind].decays, f"{kind} takes no momentum; remove that line")
    for name in RULES[kind].decays:
        value = getattr(message, name)
        require(0 <= value < 1, f"{name} is {value:g}; it must be at least 0 and below 1")
    require("\0" not in message.snapshot_prefix, "snapshot_prefix has a NUL character, which no file name can have")
