"""What a layer declares about itself, so that code outside the layers needs no lists of type names."""

from __future__ import annotations

from enum import Flag, auto

from caffelite.proto.caffe_pb2 import LayerParameter


class Trait(Flag):
    NONE = 0

    # Geometry: which values of the bottoms a value of the top comes from. Every layer needs one of these.
    POINTWISE = auto()  # those at the same index
    KEEPS_POSITIONS = auto()  # any channels at the same position, and perhaps a statistic of other positions
    SLIDING = auto()  # those in a window that slides over the bottom; the class also defines `window_for`
    TRANSPOSED = auto()  # the same, but the window slides over the top, as in Deconvolution
    MOVES_VALUES = auto()  # one or a few from elsewhere, copied or interpolated
    WHOLE_IMAGE = auto()  # any of them
    OPAQUE = auto()  # unknown, since a script's code computes it, which may also differ from pass to pass
    SOURCE = auto()  # none: it brings data into the net. A layer that does without bottoms need not declare this
    LOSS = auto()  # all of them. Its first top is added if missing, and has loss weight 1 by default

    CLASS_LOSS = auto()  # a loss whose bottoms are the scores of classes, and labels
    PROBABILITIES = auto()  # turns the scores of classes into probabilities
    WEIGHTED = auto()  # its first blob has a row of incoming weights for each unit
    NORMALISING = auto()  # divides by a statistic of its input
    RECTIFIER = auto()  # suppresses negative values, so a deconvnet rectifies what it sends back
    GAIN = auto()  # multiplies each value by a factor that is not learned, and that a deconvnet leaves out
    RANDOM = auto()  # draws random numbers while training
    SHOWS_BOTTOM = auto()  # its tops share the bottom's values, so a script's write to the bottom shows in them
    TELLS_ZEROS = auto()  # its forward result for an exact 0 is far from that for rounding noise near 0


ALIGNED = Trait.POINTWISE | Trait.KEEPS_POSITIONS
WINDOWED = Trait.SLIDING | Trait.TRANSPOSED
GEOMETRY = ALIGNED | WINDOWED | Trait.MOVES_VALUES | Trait.WHOLE_IMAGE | Trait.OPAQUE | Trait.SOURCE | Trait.LOSS


def is_spatial(axis: int) -> bool:
    """Whether an axis comes after the channels. A negative one is taken to count from the end of [N, C, H, W]."""
    return axis not in (0, 1, -3, -4)


def missing_geometry(message: LayerParameter) -> str:
    """The error for a layer that declares none of `GEOMETRY`."""
    return (
        f'the layer type "{message.type}" does not say where its top comes from. Set `traits` in its class to '
        "Trait.POINTWISE, KEEPS_POSITIONS, SLIDING, TRANSPOSED, MOVES_VALUES or WHOLE_IMAGE"
    )
