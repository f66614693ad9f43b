"""OpenCV 4's interface to Caffe models, which OpenCV 5 dropped. `install()` puts it back into `cv2`."""

from caffelite.dnn import constants
from caffelite.dnn.constants import *  # noqa: F403
from caffelite.dnn.custom import registerLayer, unregisterLayer
from caffelite.dnn.installation import install
from caffelite.dnn.layer import Layer
from caffelite.dnn.models import ClassificationModel, DetectionModel, KeypointsModel, Model, SegmentationModel
from caffelite.dnn.net import Net
from caffelite.dnn.reading import readNet, readNetFromCaffe, shrinkCaffeModel
from caffelite.dnn.wechat import WeChatQRCode

__all__ = [
    "ClassificationModel",
    "DetectionModel",
    "KeypointsModel",
    "Layer",
    "Model",
    "Net",
    "SegmentationModel",
    "WeChatQRCode",
    "install",
    "readNet",
    "readNetFromCaffe",
    "registerLayer",
    "shrinkCaffeModel",
    "unregisterLayer",
]
__all__ += constants.__all__
