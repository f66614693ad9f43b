"""Follows one test output: which score is the best so far, and whether the patience for a better one has run out."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from caffelite.errors import require, suggestion
from caffelite.layers.traits import Trait
from caffelite.net import Net
from caffelite.proto.caffe_pb2 import SolverParameter
from caffelite.solvers.scores import Scores, Tally


class Criterion(NamedTuple):
    """One value of one test net's output, and the way in which it improves."""

    net: int
    output: str
    position: int
    sign: int  # 1 if higher is better, or else -1

    def score(self, tests: Sequence[Scores]) -> float:
        values = tests[self.net][self.output]
        return float(values[self.position]) if self.position < values.size else math.nan

    def beats(self, score: float, other: float | None, margin: float = 0.0) -> bool:
        return math.isfinite(score) and (other is None or self.sign * (score - other) > margin)


@dataclass
class Standing:
    """How a run's tests have gone. Every snapshot holds it."""

    run: str  # tells this run's best snapshot from that of another with the same prefix
    criterion: Criterion
    score: float | None = None  # the best
    iter: int = 0  # of the best
    mark: float | None = None  # the score of the last test that gained more than min_improvement
    waited: int = 0  # tests since that one

    def __post_init__(self) -> None:
        self.criterion = Criterion(*self.criterion)  # JSON gives a list

    def add(self, iteration: int, score: float, margin: float) -> None:
        if self.criterion.beats(score, self.score):
            self.score, self.iter = score, iteration
        if self.criterion.beats(score, self.mark, margin):
            self.mark, self.waited = score, 0
        else:
            self.waited += 1


def find_criterion(settings: SolverParameter, nets: Sequence[Net]) -> Criterion | None:
    """What `keep_best` names, if anything."""
    name = settings.keep_best
    if not name:
        for field in ("patience", "min_improvement", "best_is", "best_test_net"):
            require(not getattr(settings, field), f"{field} needs keep_best, the name of the test output to follow")
        return None
    require(nets, "keep_best needs a test net; give test_iter and test_interval")
    outputs = list(dict.fromkeys(output for net in nets for output in net.outputs))
    position = None
    if name not in outputs and (match := re.fullmatch(r"(.+)\[([0-9]+)\]", name)):
        name, position = match[1], int(match[2])
    require(
        name in outputs,
        f'keep_best is "{name}", but the test outputs are {", ".join(outputs)}.{suggestion(name, outputs)}',
    )
    index = _test_net(settings, name, [index for index, net in enumerate(nets) if name in net.outputs])
    net = nets[index]
    is_precision = Tally(net, detection=settings.eval_type == "detection").lists_detections(name)
    count = 1 if is_precision else net.blobs[name].count
    require(
        count == 1 if position is None else position < count,
        f'keep_best: "{name}" has {count} values; choose one, from "{name}[0]" to "{name}[{count - 1}]"',
    )
    return Criterion(index, name, position or 0, _sign(settings, net, name, is_precision))


def _test_net(settings: SolverParameter, name: str, having: list[int]) -> int:
    index, choices = having[0], " or ".join(map(str, having))
    if settings.HasField("best_test_net"):
        index = settings.best_test_net
        require(index in having, f'best_test_net is {index}, but "{name}" is an output of test net {choices}')
    else:
        require(len(having) == 1, f'several test nets have the output "{name}"; set best_test_net to {choices}')
    require(settings.test_iter[index], f'keep_best is "{name}", but its test net has test_iter: 0')
    return index


def _sign(settings: SolverParameter, net: Net, name: str, is_precision: bool) -> int:
    if settings.best_is:
        require(
            settings.best_is in ("highest", "lowest"),
            f'best_is is "{settings.best_is}"; it must be "highest" or "lowest"',
        )
        return 1 if settings.best_is == "highest" else -1
    maker = next(each for each in reversed(net.engine.instances) if name in each.message.top)
    if is_precision or maker.message.type.endswith("Accuracy"):
        return 1
    weight = net.blob_loss_weights[name]
    require(
        weight or (Trait.LOSS in maker.layer.traits and name == maker.message.top[0]),
        f'keep_best: "{name}" is neither an accuracy nor a loss; set best_is to "highest" or "lowest"',
    )
    return 1 if weight < 0 else -1
