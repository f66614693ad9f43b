"""Looks inside a training net: for the cause of a NaN, for `debug_info`, and for settings that cannot learn."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from caffelite.blob import Array, Blob
from caffelite.errors import CaffeError
from caffelite.execution.trace import GradientUse
from caffelite.graph.wiring import LayerInstance
from caffelite.net import Net
from caffelite.support.log import log

_REMEDY = "Lower base_lr, or set clip_gradients."


class DivergenceError(CaffeError):
    """The loss or the weights are no longer finite."""


def all_finite(array: Array) -> bool:
    return not array.size or (math.isfinite(array.min()) and math.isfinite(array.max()))


def _values(blob: Blob) -> Array:
    return blob.values.read(blob.shape)


def _diff(blob: Blob) -> Array:
    return blob.gradient.read(blob.shape)


def _finite(blobs: Iterable[Blob]) -> bool:
    return all(all_finite(_values(blob)) for blob in blobs)


def _first_fault(instances: list[LayerInstance]) -> str:
    for instance in instances:
        if instance.layer.learns and not _finite(instance.layer.blobs):
            return f"The first at fault is {instance.place}, whose weights are not finite. {_REMEDY}"
        for name, blob in zip(instance.message.top, instance.tops):
            if not _finite([blob]):
                others = [other.message.name for other in instances[instance.index + 1 :] if blob in other.tops]
                in_place = f" (after {', '.join(others)} worked on it in place)" if others else ""
                remedy = _REMEDY if instance.bottoms else "Check the data."
                return f'The first at fault is {instance.place}, whose top "{name}" is not finite{in_place}. {remedy}'
    return _REMEDY


def divergence(net: Net, iteration: int, loss: float) -> DivergenceError:
    """The error for a forward pass that has just given this loss."""
    return DivergenceError(f"the loss is {loss} at iteration {iteration}. {_first_fault(net.engine.instances)}")


def has_finite_weights(net: Net) -> bool:
    return all(_finite(instance.layer.blobs) for instance in net.engine.instances)


def require_finite_weights(net: Net, iteration: int) -> None:
    for instance in net.engine.instances:
        if not _finite(instance.layer.blobs):
            raise DivergenceError(
                f"{instance.place} has weights that are not finite at iteration {iteration}, "
                f"so no snapshot was written. {_REMEDY}"
            )


def warn_of_empty_statistics(net: Net) -> None:
    names = [
        instance.message.name
        for instance in net.engine.instances
        if instance.message.type == "BatchNorm"
        and instance.message.batch_norm_param.use_global_stats
        and not any(_values(blob).any() for blob in instance.layer.blobs)
    ]
    if names:
        log.warning(
            'BatchNorm "%s"%s has use_global_stats: true but no statistics, so it will never normalise. '
            "To train from scratch, remove that setting.",
            names[0],
            f", like {len(names) - 1} more," if names[1:] else "",
        )


def _mean_magnitude(array: Array) -> float:
    return float(np.abs(array).sum(dtype=np.float64)) / max(array.size, 1)


def forward_aloud(net: Net) -> float:
    """A forward pass that logs the mean magnitude of each layer's tops and parameters. Returns the loss."""
    loss = 0.0
    for instance in net.engine.instances:
        loss += net.engine.forward_loss(instance.index, instance.index + 1)
        blobs = [(f"top blob {name}", blob) for name, blob in zip(instance.message.top, instance.tops)]
        for what, blob in blobs + _named_parameters(instance):
            log.info("    [Forward] Layer %s, %s data: %g", instance.message.name, what, _mean_magnitude(_values(blob)))
    return loss


def backward_aloud(net: Net, use: GradientUse) -> None:
    for instance in reversed(net.engine.instances):
        net.engine.backward(instance.index, instance.index + 1, use)
        blobs = [(f"bottom blob {name}", blob) for name, blob in zip(instance.message.bottom, instance.bottoms)]
        for (what, blob), wanted in zip(blobs + _named_parameters(instance), instance.propagates + instance.learning):
            if wanted and instance.needs_backward:
                log.info(
                    "    [Backward] Layer %s, %s diff: %g", instance.message.name, what, _mean_magnitude(_diff(blob))
                )
    parts = [[read(parameter.blob) for parameter in net.engine.parameters] for read in (_values, _diff)]
    log.info(
        "    [Backward] All net params (data, diff): L1 norm = (%g, %g); L2 norm = (%g, %g)",
        *(sum(_mean_magnitude(array) * array.size for array in part) for part in parts),
        *(math.sqrt(sum(np.square(array, dtype=np.float64).sum() for array in part)) for part in parts),
    )


def _named_parameters(instance: LayerInstance) -> list[tuple[str, Blob]]:
    return [(f"param blob {each.spec.name or slot}", each.blob) for slot, each in enumerate(instance.parameters)]
