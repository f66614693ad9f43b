"""Greedy non-maximum suppression. Boxes are arrays of [4 corners, count]."""

from __future__ import annotations

import numpy as np

from caffelite.blob import Array
from caffelite.data.boxes import overlaps

BLOCK = 128  # candidates that are compared with each other at once


def highest(values: Array, count: int) -> Array:
    """A mask of the `count` highest values, with the first ones of those that tie."""
    count = min(count, len(values))
    last = np.partition(values, -count)[-count] if count else np.inf
    mask = values > last
    mask[np.flatnonzero(values == last)[: count - np.count_nonzero(mask)]] = True
    return mask


def _greedy(conflicts: Array) -> list[int]:
    """The rows that conflict with no chosen row before them. Each row becomes the bits of one integer."""
    packed = np.packbits(conflicts, axis=1, bitorder="little")
    rows, width = packed.tobytes(), packed.shape[1]
    chosen, waiting = [], (1 << len(conflicts)) - 1
    while waiting:
        lowest = waiting & -waiting
        chosen.append(row := lowest.bit_length() - 1)
        waiting &= ~(lowest | int.from_bytes(rows[row * width : (row + 1) * width], "little"))
    return chosen


def suppress(
    boxes: Array, labels: Array, overlap: float, wanted: int | None = None, margin: int = 0, eta: float = 1
) -> Array:
    """The places of the first `wanted` boxes that overlap no earlier kept box of their label by more than `overlap`.

    Boxes come sorted by score. Each one that is kept multiplies its label's limit by `eta`, while that is above 0.5.
    """
    wanted = len(labels) if wanted is None else wanted
    limits = np.full(labels.max(initial=0) + 1, overlap, np.float32)
    adapts = eta < 1 and overlap > 0.5

    def conflicts(earlier: Array, later: Array) -> Array:
        shares = overlaps(boxes.take(earlier, 1), boxes.take(later, 1), margin)
        return (shares > limits[labels[later]]) & (labels[earlier, None] == labels[later])

    kept, step = np.empty(0, np.intp), 1 if adapts else BLOCK
    for start in range(0, len(labels), step):
        if len(kept) >= wanted:
            break
        block = np.arange(start, min(start + step, len(labels)))
        if len(kept):
            block = block[~conflicts(kept, block).any(0)]
        if len(block) > 1:
            block = block[_greedy(conflicts(block, block))]
        if adapts and len(block) and limits[labels[start]] > 0.5:
            limits[labels[start]] *= eta
        kept = np.concatenate([kept, block])
    return kept[:wanted]
