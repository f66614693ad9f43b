"""Spells out what two forks' normalisations mean, where only the rest of the net shows it."""

from __future__ import annotations

import itertools

from caffelite.proto.caffe_pb2 import LayerParameter, NetParameter

INTELS_FIELDS = ("use_weight_bias", "bias_term", "filler")  # of batch_norm_param


def scales_top_of(scale: LayerParameter, norm: LayerParameter) -> bool:
    """Whether these are a BatchNorm and its Scale, which Intel's engines merge into one layer."""
    return (norm.type, scale.type) == ("BatchNorm", "Scale") and scale.bottom == norm.top


def _is_amsoftmaxs(layer: LayerParameter) -> bool:
    return layer.HasField("normalize_param") or layer.inner_product_param.normalize or layer.type == "LabelSpecificAdd"


def spell_out_normalisations(net: NetParameter) -> None:
    """Intel's fillers start the Scale that follows, and in AMSoftmax's nets a bare Normalize learns no scale."""
    for norm, scale in itertools.pairwise(net.layer):
        settings = norm.batch_norm_param
        if scales_top_of(scale, norm) and any(map(settings.HasField, INTELS_FIELDS)):
            for field in ("filler", "bias_filler"):
                if settings.HasField(field):
                    getattr(scale.scale_param, field).CopyFrom(getattr(settings, field))
            for field in (*INTELS_FIELDS, "bias_filler"):
                settings.ClearField(field)
    if any(map(_is_amsoftmaxs, net.layer)):
        for layer in net.layer:
            if layer.type == "Normalize" and not layer.HasField("norm_param"):
                layer.normalize_param.SetInParent()
