"""Every layer's gradients against finite differences, and every layer on an empty batch."""

import importlib
import pkgutil

import gradient_cases
import pytest
from gradient_cases import CASES, WITHOUT_GRADIENT
from gradient_cases.bvlc import BVLC_CASES
from gradient_check import build, check_gradients, layer

import caffelite
from caffelite.layers import layer_class

for module in pkgutil.iter_modules(gradient_cases.__path__, "gradient_cases."):
    importlib.import_module(module.name)


def test_every_layer_type_has_a_case():
    """Parameter has a test of its own below, and a Python layer's gradient is its author's."""
    covered = {each.id.split()[0] for each in CASES} | {"Parameter", "Python"}
    built_in = {
        kind for kind in caffelite.layer_type_list() if layer_class(kind).__module__.startswith("caffelite.layers")
    }
    assert built_in - covered == WITHOUT_GRADIENT


@pytest.mark.parametrize(("text", "inputs", "constant", "phase"), CASES)
def test_gradients_match_finite_differences(text, inputs, constant, phase):
    check_gradients(text, inputs, constant, phase)


def test_a_parameter_layer_has_its_tops_gradient():
    check_gradients(layer("Parameter", "", "y", "parameter_param { shape { dim: 2 dim: 3 } }"), {})


@pytest.mark.parametrize(("text", "inputs", "constant", "phase"), BVLC_CASES)
def test_an_empty_batch_gives_no_values_and_no_gradient(text, inputs, constant, phase):
    net = build(text, phase, **inputs)
    for name, values in inputs.items():
        axis = int("cont" in inputs and name != "static")
        if name != "gain":
            net.blobs[name].reshape(*values.shape[:axis], 0, *values.shape[axis + 1 :])
    for y in net.forward().values():
        assert y.size == 0 or y == 0
    net.backward()
    assert not any(blob.diff.any() for blob in net.layers[-1].blobs)
