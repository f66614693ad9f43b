"""Which of a file's layers belong to the net in a given phase, stage and level."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from caffelite.errors import CaffeError, require
from caffelite.proto.caffe_pb2 import TEST, TRAIN, LayerParameter, NetParameter, NetState, NetStateRule


def _meets(state: NetState, rule: NetStateRule) -> bool:
    return (
        (not rule.HasField("phase") or rule.phase == state.phase)
        and (not rule.HasField("min_level") or state.level >= rule.min_level)
        and (not rule.HasField("max_level") or state.level <= rule.max_level)
        and all(stage in state.stage for stage in rule.stage)
        and not any(stage in state.stage for stage in rule.not_stage)
    )


def is_included(layer: LayerParameter, state: NetState) -> bool:
    require(not (layer.include and layer.exclude), "a layer takes include rules or exclude rules, not both")
    if layer.include:
        return any(_meets(state, rule) for rule in layer.include)
    return not any(_meets(state, rule) for rule in layer.exclude)


def net_state(net: NetParameter, phase: Any, level: int | None, stages: Sequence[str] | None) -> NetState:
    """The file's own level and stages, with the caller's level in its place and the caller's stages added."""
    require(phase in (TRAIN, TEST), f"a net needs a phase, caffelite.TRAIN or caffelite.TEST, not {phase!r}")
    added = [stages] if isinstance(stages, str) else stages or ()
    try:
        return NetState(
            phase=phase, level=net.state.level if level is None else level, stage=[*net.state.stage, *added]
        )
    except (TypeError, ValueError):
        raise CaffeError(f"level must be a 32-bit integer and stages strings, not {level!r} and {stages!r}") from None
