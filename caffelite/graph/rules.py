"""Which of a file's layers belong to the net in a given phase, stage and level."""

from __future__ import annotations

from caffelite.errors import require
from caffelite.proto.caffe_pb2 import LayerParameter, NetState, NetStateRule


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
