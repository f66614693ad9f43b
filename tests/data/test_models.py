from pathlib import Path

import pytest
from google.protobuf import text_format

from caffelite.proto.caffe_pb2 import NetParameter, SolverParameter

ROOT = Path(__file__).parents[2]


def shared_layers(path):
    """The layers that training and prediction have in common, without their training settings."""
    layers = text_format.Parse(path.read_text(), NetParameter()).layer
    for layer in layers:
        layer.ClearField("param")
        for settings in (layer.convolution_param, layer.inner_product_param):
            if settings.num_output:
                settings.ClearField("weight_filler")
                settings.ClearField("bias_filler")
    return [layer for layer in layers if layer.type not in ("Data", "Input", "Accuracy", "Softmax", "SoftmaxWithLoss")]


@pytest.mark.parametrize("model", ["lenet", "cifar10_quick", "alexnet", "caffenet"])
def test_deploy_net_is_the_net_that_the_solver_trains(model):
    solver = text_format.Parse((ROOT / "models" / model / "solver.prototxt").read_text(), SolverParameter())
    assert shared_layers(ROOT / solver.net) == shared_layers(ROOT / "models" / model / "deploy.prototxt")
