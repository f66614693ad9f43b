"""Layers that read images with a label for each pixel: SegNet's DenseImageData and DeepLab's ImageSegData."""

from __future__ import annotations

import copy
import math
from typing import Any

import numpy as np

from caffelite.blob import Array
from caffelite.data.lists import FileList, ImageList, read_pairs
from caffelite.data.stream import Source
from caffelite.data.transform import Transform
from caffelite.errors import require
from caffelite.layers.base import register
from caffelite.layers.sources.files import TRANSFORM_FIELDS, FileLayer
from caffelite.proto.caffe_pb2 import TRAIN, ImageDataParameter, LayerParameter

VALUE_FIELDS = ("scale", "mean_file", "mean_value")  # of transform_param; these leave the mask alone
PLACE_FIELDS = ("mirror", "crop_size", "crop_height", "crop_width", "scale_factors")


class _MaskLayer(FileLayer):
    def source_of(
        self,
        images: FileList,
        masks: FileList | Array,
        crop: tuple[int, int] = (0, 0),
        mirror: bool = False,
        **own: Any,
    ) -> Source:
        """`crop` and `mirror` are those from outside transform_param. `own` are further MaskSettings."""
        from caffelite.data.image_source import size_setting
        from caffelite.data.mask_source import MaskSettings, MaskSource

        settings, transform = self.settings, self.message.transform_param
        require(all(0 < scale < math.inf for scale in transform.scale_factors), "scale_factors must be above 0")
        crops = [crop, size_setting(transform, "crop"), (transform.crop_size, transform.crop_size)]
        require(sum(map(any, crops)) < 2, "give the crop once: crop_size, or crop_height and crop_width")
        chosen = MaskSettings(
            color=settings.is_color,
            shuffle=settings.shuffle,
            rand_skip=settings.rand_skip,
            size=size_setting(settings, "new"),
            crop=max(crops),
            random_crop=any(crop) or self.phase == TRAIN,
            mirror=mirror or transform.mirror,
            scales=tuple(transform.scale_factors),
            **own,
        )
        require(
            chosen.mask_divisor == 1 or not (any(chosen.crop) or chosen.scales),
            "label_divide_factor does not go with a crop or scale_factors",
        )
        values = copy.deepcopy(transform)
        for field in PLACE_FIELDS:
            values.ClearField(field)
        return MaskSource(images, masks, chosen, Transform(values, self.phase, VALUE_FIELDS))


@register("DenseImageData")
class DenseImageData(_MaskLayer):
    """Its own crop is random in both phases, as in SegNet."""

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message, message.dense_image_data_param)

    def open_source(self) -> Source:
        from caffelite.data.image_source import size_setting

        settings = self.settings
        self.warn_of_ignored(settings, ["mean_file"], "transform_param")
        require(settings.label_divide_factor > 0, "label_divide_factor must be above 0")
        return self.source_of(
            *read_pairs(settings.source, settings.root_folder, has_masks=True),
            crop=size_setting(settings, "crop"),
            mirror=settings.mirror,
            mask_divisor=settings.label_divide_factor,
        )


@register("ImageSegData")
class ImageSegData(_MaskLayer):
    """An image that is smaller than the crop is padded. A third top gives each image's height and width."""

    top_count = (1, 3)

    def __init__(self, message: LayerParameter) -> None:
        super().__init__(message, message.image_data_param)

    def open_source(self) -> Source:
        settings = self.settings
        self.warn_of_ignored(settings, TRANSFORM_FIELDS, "transform_param")
        if settings.label_type == ImageDataParameter.IMAGE:
            listed = ImageList(settings.source, settings.root_folder)
            return self.source_of(listed, listed.labels, padding_label=settings.ignore_label)
        has_masks = settings.label_type == ImageDataParameter.PIXEL
        images, masks = read_pairs(settings.source, settings.root_folder, has_masks)
        labels = masks if has_masks else np.full(len(images), settings.ignore_label)
        return self.source_of(images, labels, padding_label=settings.ignore_label)
