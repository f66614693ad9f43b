"""SSD's training layers."""

import numpy as np
from gradient_check import spaced

from gradient_cases import WITHOUT_GRADIENT, case

WITHOUT_GRADIENT.update({"AnnotatedData", "DetectionEvaluate"})
CORNERS = np.array([[0, 0, 0.5, 0.5], [0.1, 0, 0.6, 0.5], [0.4, 0.5, 1, 1], [0, 0.6, 0.3, 0.9]])
PRIORS = np.array([[CORNERS.ravel(), [0.1, 0.1, 0.2, 0.2] * 4]])
OBJECTS = np.array([[[[0, 1, 0, 0.04, 0, 0.52, 0.45, 0], [1, 2, 0, 0.5, 0.45, 0.9, 0.95, 0]]]])
case(
    "MultiBoxLoss",
    "multibox_loss_param",
    "num_classes: 3 code_type: CENTER_SIZE loc_weight: 2",
    "num_classes: 3 conf_loss_type: LOGISTIC loc_loss_type: L2 mining_type: NONE",
    constant="priors objects",
    offsets=spaced(2, 16),
    scores=spaced(2, 12),
    priors=PRIORS,
    objects=OBJECTS,
)
