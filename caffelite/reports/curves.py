"""Training curves, read from the logs that caffelite and Caffe write."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from caffelite.errors import require
from caffelite.formats.text import PathLike, iter_lines

LOSS, ACCURACY, OTHER, RATE = "Loss", "Accuracy", "Other outputs", "Learning rate"

_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?(?:e[-+]?\d+)?|nan|inf)"
_ITERATION = re.compile(
    rf"\] Iteration (?P<iteration>\d{{1,18}})(?: \([^)]{{0,200}}\))?, "
    rf"(?:Testing net(?: \(#(?P<net>\d+)\))?|loss = (?P<loss>{_NUMBER})|lr = (?P<rate>{_NUMBER}))"
)
_OUTPUT = re.compile(r"(?:Train|Test) net output #\d+: ")
_VALUE = re.compile(rf" = (?P<value>{_NUMBER})(?: \(\* {_NUMBER} = (?P<weighted>{_NUMBER}) loss\))?\s*$")
ACCURACY_NAME = re.compile(r"acc|detection_eval|top[-_ ]?\d", re.IGNORECASE)


class Key(NamedTuple):
    quantity: str  # LOSS, ACCURACY, OTHER or RATE
    net: str  # "train", "test", or "test #1" and so on for further test nets
    output: str = ""


@dataclass
class Curve:
    iterations: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)

    def add(self, iteration: int, value: float) -> None:
        """A run that resumes from a snapshot replaces what was logged from there on."""
        while self.iterations and self.iterations[-1] >= iteration:
            del self.iterations[-1], self.values[-1]
        self.iterations.append(iteration)
        self.values.append(value)


def read_curves(path: PathLike) -> dict[Key, Curve]:
    """Every curve in a log. A net's loss is its weighted total, and an output with many values gives their mean."""
    curves: dict[Key, Curve] = defaultdict(Curve)
    iteration, net = 0, ""
    totals: dict[Key, tuple[float, int]] = {}  # of the outputs since the last "Iteration" line
    for _, line in iter_lines(path):
        if heading := _ITERATION.search(line):
            iteration, net, totals = int(heading["iteration"]), "train", {}
            if heading["loss"]:
                curves[Key(LOSS, net)].add(iteration, float(heading["loss"]))
            elif heading["rate"]:
                curves[Key(RATE, net)].add(iteration, float(heading["rate"]))
            else:
                net = "test" if heading["net"] in (None, "0") else f"test #{heading['net']}"
        elif net and (start := _OUTPUT.search(line)) and (output := _VALUE.search(line, start.end())):
            name, weighted = line[start.end() : output.start()], output["weighted"]
            if weighted and net == "train":
                continue  # the "Iteration" line has the total, smoothed as the solver asks
            key = Key(LOSS, net) if weighted else Key(ACCURACY if ACCURACY_NAME.search(name) else OTHER, net, name)
            total, count = totals.get(key, (0.0, 0))
            total, count = totals[key] = total + float(weighted or output["value"]), count + 1
            curves[key].add(iteration, total if weighted else total / count)
    require(curves, f'{path}: no line like "Iteration 100, loss = 0.5". Give a training log whose solver sets display.')
    return dict(curves)
