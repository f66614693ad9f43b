"""The layers that a report shows, and its method, unless it is told which."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from caffelite.blob import Blob
from caffelite.graph.wiring import LayerInstance
from caffelite.layers.traits import ALIGNED, Trait
from caffelite.net import Net

COUNT = 5


class _Step(NamedTuple):
    result: LayerInstance  # whose top has a weighted layer's activations
    ends_block: bool  # whether a shortcut has joined by then


def default_layers(net: Net) -> list[str]:
    """Up to five convolutions, first to last, on the path that has the most. So none is on a shortcut."""
    for kind in (Trait.WEIGHTED | Trait.SLIDING, Trait.WEIGHTED | Trait.WHOLE_IMAGE):
        path = _longest_path(net, kind)
        if steps := [_step(path[index:]) for index, each in enumerate(path) if kind in each.layer.traits]:
            # A classifier, or a gate on the channels, may be a convolution that has no positions.
            chosen = _landmarks([step for step in steps if np.prod(_size(step.result)) > 1] or steps)
            return [chosen[round(place)].message.name for place in np.linspace(0, len(chosen) - 1, COUNT)]
    return net.outputs


def _landmarks(steps: list[_Step]) -> list[LayerInstance]:
    """The ends of stages, or else of blocks, or else all, whichever are enough. The first and last are among them."""
    results = [step.result for step in steps]
    blocks = [step.result for step in steps if step.ends_block or step in (steps[0], steps[-1])]
    results = blocks if len(blocks) >= COUNT else results
    ends = [own for own, after in pairwise(results) if _size(own) not in (_size(after), _size(results[0]))]
    return [results[0], *ends, results[-1]] if len(ends) + 2 >= COUNT else results


def default_method(net: Net) -> str:
    """A deconvnet knows the image only by max pooling's switches. Where strides replace them, it draws noise."""
    filtering = Trait.WEIGHTED | Trait.SLIDING
    later = [each for each in _longest_path(net, filtering) if filtering in each.layer.traits][1:]
    strides = (stride for each in later for stride in each.layer.window_for(each.message, len(_size(each))).stride)
    return "guided" if max(strides, default=1) > 1 else "deconvnet"


def _size(instance: LayerInstance) -> tuple[int, ...]:
    return instance.tops[0].shape[2:]


def _longest_path(net: Net, kind: Trait) -> list[LayerInstance]:
    """The chain of layers from the input that has the most of this kind, and then the most of any."""

    def length(path: list[LayerInstance]) -> tuple[int, int]:
        return sum(kind in each.layer.traits for each in path), len(path)

    paths: dict[Blob, list[LayerInstance]] = {net.blobs[name]: [] for name in net.inputs}
    for instance in net.engine.instances:
        if before := [paths[blob] for blob in instance.bottoms if blob in paths]:
            paths.update({top: [*max(before, key=length), instance] for top in instance.tops})
    return max(paths.values(), key=length)


def _step(path: list[LayerInstance]) -> _Step:
    """Follows the first layer through its normalisation, a residual sum and a rectifier."""
    result, ends_block = path[0], False
    for each in path[1:]:
        traits, goes_on = each.layer.traits, each.tops and each.tops[0].shape == result.tops[0].shape
        if not goes_on or not traits & ALIGNED or traits & (Trait.WEIGHTED | Trait.PROBABILITIES | Trait.GAIN):
            break
        ends_block |= len(each.bottoms) > 1
        if each.tops[0] is not result.tops[0] and each.message.type != "Split":
            result = each
        if Trait.RECTIFIER in traits:
            break
    return _Step(result, ends_block)
