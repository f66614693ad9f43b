"""Blobs that the caller fills."""

from __future__ import annotations

from caffelite.blob import BlobVec
from caffelite.errors import require
from caffelite.layers.base import MANY, EagerLayer, register


@register("Input")
class Input(EagerLayer):
    bottom_count, top_count = (0, 0), (1, MANY)

    def setup(self, bottom: BlobVec, top: BlobVec) -> None:
        shapes = self.message.input_param.shape
        require(
            len(shapes) in (0, 1, len(top)),
            f"there are {len(shapes)} shapes for {len(top)} tops; give one, or one each",
        )
        for index, blob in enumerate(top if shapes else ()):
            blob.reshape(*shapes[index % len(shapes)].dim)
