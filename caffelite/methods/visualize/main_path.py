"""The layers that a report shows, and its method, unless it is told which."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from caffelite.blob import Blob
from caffelite.graph.wiring import LayerInstance
from caffelite.layers.traits import ALIGNED, Trait
from caffelite.net import Net

COUNT = 5


def default_layers(net: Net) -> list[str]:
    """Up to five convolutions, first to last, on the path that has the most. So none is on a shortcut."""
    for kind in (Trait.WEIGHTED | Trait.SLIDING, Trait.WEIGHTED | Trait.WHOLE_IMAGE):
        path = _longest_path(net, kind)
        if results := [_result(path[index:]) for index, each in enumerate(path) if kind in each.layer.traits]:
            # A gate on the channels, as in squeeze and excitation, has convolutions without positions.
            results = [each for each in results if np.prod(_size(each)) > 1 or each is results[-1]]
            stage_ends = [own for own, after in pairwise(results[1:]) if _size(own) != _size(after)]
            chosen = [results[0], *stage_ends, results[-1]] if len(stage_ends) + 2 >= COUNT else results
            return [chosen[round(place)].message.name for place in np.linspace(0, len(chosen) - 1, COUNT)]
    return net.outputs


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


def _result(path: list[LayerInstance]) -> LayerInstance:
    """The layer whose top has the first one's activations: after its normalisation, a residual sum and a rectifier."""
    result = path[0]
    for each in path[1:]:
        traits, goes_on = each.layer.traits, each.tops and each.tops[0].shape == result.tops[0].shape
        if not goes_on or not traits & ALIGNED or traits & (Trait.WEIGHTED | Trait.PROBABILITIES | Trait.GAIN):
            break
        if each.tops[0] is not result.tops[0] and each.message.type != "Split":
            result = each
        if Trait.RECTIFIER in traits:
            break
    return result
