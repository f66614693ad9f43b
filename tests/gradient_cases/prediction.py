"""The layers of the forks' deploy nets."""

import numpy as np
from gradient_check import spaced

from gradient_cases import CONT, ROWS, SEQUENCE, WITHOUT_GRADIENT, X, case
from gradient_cases.forks import REGIONS

WITHOUT_GRADIENT.update({"ContinuationIndicator", "CTCGreedyDecoder", "Proposal"})
WITHOUT_GRADIENT.update({"YoloDetectionOutput", "Yolov3DetectionOutput"})

for kind in ("Mish", "HardSwish", "SeLu"):
    case(kind, x=np.arange(-7.75, 30, 1.5) / 3)
case("SeLuDropout", "selu_dropout_param", "dropout_ratio: 0.4")
case("BN", "bn_param", "bn_mode: LEARN", "bn_mode: INFERENCE", "momentum: 0.5")
case("BN", "bn_param", "bn_mode: LEARN", x=ROWS)
case("BatchNorm", "batch_norm_param", "scale_bias: true", "use_weight_bias: true", "bias_term: false")
case("Normalize", "normalize_param", "bp_norm: true", 'bp_norm: true normalize_type: "L1"', tops="y norm", x=X * 2)
case("Upsample", "upsample_param", "scale: 3", "scale_h: 1 scale_w: 2")
case("Resample", "resample_param", *(f"type: {kind} height: 9 width: 2" for kind in ("NEAREST", "LINEAR", "CUBIC")))
case("Reorg", "reorg_param", "stride: 2", "stride: 2 reverse: true", x=spaced(2, 8, 2, 4))
case("Transpose", "transpose_param", "dim: [3, 0, 2, 1]")
case("Reverse", "reverse_param", "axis: 1")
case("Flip", "flip_param", "flip_height: true")
case("Lstm", "lstm_param", "num_output: 3", x=SEQUENCE)
case("Lstm", "lstm_param", "num_output: 2", constant="cont", x=SEQUENCE, cont=CONT)
WINDOW = "kernel_shape { dim: [2, 2, 3] } stride_shape { dim: [2, 1, 2] } pad_shape { dim: [0, 1, 1] }"
case("NdConvolution", "convolution_param", f"num_output: 3 {WINDOW}", x=spaced(1, 2, 3, 3, 4))
case("NdPooling", "pooling_param", WINDOW, f"pool: AVE {WINDOW}", "global_pooling: true", x=spaced(1, 2, 3, 3, 4))
POSITIONS = "spatial_scale: 0.5 output_dim: 2 group_size: 2"
case("PSROIPooling", "psroi_pooling_param", POSITIONS, constant="at", x=spaced(2, 8, 5, 4), at=REGIONS)
BLOCK = "numTransition: 2 growthRate: 2"
case("DenseBlock", "denseblock_param", BLOCK, f"{BLOCK} use_dropout: true dropout_amount: 0.3", x=spaced(2, 2, 2, 2))
