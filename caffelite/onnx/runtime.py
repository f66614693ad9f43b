"""What both directions check their results with: ONNX Runtime, and one measure of agreement."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import numpy as np

from caffelite.blob import Array
from caffelite.errors import CaffeError, require

Values = dict[str, Array]
Runner = Callable[[Values], Values]
TOLERANCE = 1e-4
REMEDY = "Nothing was written; to convert it all the same, pass --noverify"


def is_installed() -> bool:
    return find_spec("onnxruntime") is not None


def runner(model: str | bytes, optimised: bool = True) -> Runner:
    """A function from the inputs of a model, given as a path or as bytes, to its outputs."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_prepacking", "1")  # which a few passes would not repay
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    with _blaming_the_runtime():
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    def run(feed: Values) -> Values:
        with _blaming_the_runtime():
            return dict(zip(names, session.run(names, feed)))

    return run


@contextmanager
def _blaming_the_runtime() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its errors have no base class of their own
        raise CaffeError(f"ONNX Runtime cannot run the model: {error}. {REMEDY}") from error


def difference(name: str, ours: Array, theirs: Array, outliers: float = 0) -> float:
    """The largest difference as a share of the scale, which must be small. A share of `outliers` may be any size."""
    require(ours.shape == theirs.shape, f'"{name}" is {ours.shape}, but {theirs.shape} in ONNX Runtime. {REMEDY}')
    unequal = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    scale = np.abs(ours[np.isfinite(ours)]).max(initial=np.finfo(np.float32).tiny)
    gaps = np.abs(ours[unequal] - theirs[unequal])
    if spared := int(outliers * ours.size):
        gaps = np.sort(gaps)[:-spared]
    share = float(gaps.max(initial=0)) / float(scale)
    require(share <= TOLERANCE, f'in ONNX Runtime "{name}" is off by {share:.2g} of its scale. {REMEDY}')
    return share
