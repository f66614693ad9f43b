"""The forks' layers for segmentation, faces, hard examples and text."""

from gradient_cases import LABELS, OTHER, PIXEL_LABELS, ROWS, WITHOUT_GRADIENT, X, case, spaced

WITHOUT_GRADIENT |= {"DenseImageData", "ImageSegData", "SegAccuracy", "LabelsequenceAccuracy", "BoxAnnotatorOHEM"}
# Their forks define the parameters' diffs as something other than the gradient. Recordings check those.
WITHOUT_GRADIENT |= {"CenterLoss", "MarginInnerProduct"}

WEIGHTS = "weight_by_label_freqs: true class_weighting: [0.5, 3, 1.5]"
FIXED = "normalization: PRE_FIXED pre_fixed_normalizer: 3"
case("SoftmaxWithLoss", "loss_param", WEIGHTS, WEIGHTS + " ignore_label: 1", constant="t", x=X, t=PIXEL_LABELS)
case("SoftmaxWithLossOHEM", "loss_param", FIXED, constant="t", x=X, t=PIXEL_LABELS)
case("SmoothL1LossOHEM", "loss_param", "", FIXED, constant="w", x=X, t=OTHER, w=X > 0)
case("L1Loss", x=X, t=OTHER)
case("LabelSpecificAdd", "label_specific_add_param", "bias: -0.3", constant="t", x=ROWS, t=LABELS)
for kind in ("WarpCTCLoss", "CtcLoss"):  # the gradient is that of the sum over samples, so there is one
    case(kind, "ctc_loss_param", "", "blank_label: 2 time_step: 5", constant="t", x=spaced(6, 1, 4), t=[[1, 1, 0, 3]])
