"""Layers that many forks share."""

import numpy as np
from gradient_check import spaced

from gradient_cases import WITHOUT_GRADIENT, case

WITHOUT_GRADIENT.update({"DetectionOutput", "PriorBox"})
WIDE = spaced(2, 6, 5, 4)
REGIONS = np.array([[0, 0, 0, 7, 9], [1, 1, 3, 5, 5], [1, 4, 4, 2, 2], [0, -3, 5, 40, 7], [1, 30, 30, 40, 40]])
MASK = np.random.default_rng(0).permuted(np.tile(np.arange(80), (2, 6, 1)), axis=2)[..., :20].reshape(WIDE.shape)
case("Permute", "permute_param", "order: [2, 0]", x=WIDE)
case("ShuffleChannel", "shuffle_channel_param", "group: 2", x=WIDE)
case("CropCenter", "crop_center_param", "crop_size: [0, 1, 2, 1]", x=WIDE)
case("ReLU6", "relu6_param", "negative_slope: 0.2", x=np.arange(-3.5, 9))
case("Normalize", x=WIDE[:, :2, :2])
case("Normalize", "norm_param", "across_spatial: false channel_shared: false", x=WIDE)
case("Axpy", a=spaced(2, 6, 1, 1), x=WIDE, b=WIDE)
case("Interp", "interp_param", "height: 7 width: 2 pad_beg: -1", x=WIDE)
case("Upsample", constant="mask", x=WIDE, mask=MASK)
case(
    "ROIPooling",
    "roi_pooling_param",
    "pooled_h: 3 pooled_w: 2 spatial_scale: 0.5",
    constant="at",
    x=WIDE[:, :1],
    at=REGIONS,
)
case("SmoothL1Loss", x=spaced(3, 4), b=spaced(3, 4, seed=1) * 0.4)
WEIGHTED = {"b": np.zeros((3, 4)), "inner": spaced(3, 4, seed=1), "outer": spaced(3, 4, seed=2)}
case("SmoothL1Loss", "smooth_l1_loss_param", "sigma: 1.5", constant="inner outer", x=spaced(3, 4), **WEIGHTED)
for depthwise in ("ConvolutionDepthwise", "DepthwiseConvolution"):
    case(depthwise, "convolution_param", "num_output: 3 kernel_size: 3 pad: 1")
