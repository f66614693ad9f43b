"""Layers that are added in one file work in every method, or are refused with the trait that they lack."""

import logging

import numpy as np
import pytest

import caffelite
from caffelite import NetSpec, coord_map
from caffelite import layers as L
from caffelite.errors import CaffeError
from caffelite.graph.exactness import mark_exact
from caffelite.layers import layer_class, layer_type_list, traits_of
from caffelite.layers.base import REGISTRY, EagerLayer
from caffelite.layers.inner_product import InnerProduct
from caffelite.layers.planned import PlannedLayer, Pointwise, Stochastic
from caffelite.layers.pooling import pool, pool_gradient
from caffelite.layers.settings import read_window
from caffelite.layers.traits import GEOMETRY, Trait
from caffelite.methods.transfer.adaptation import Adaptation, fixed_prefix
from caffelite.methods.visualize.receptive_field import receptive_box, receptive_fields
from caffelite.net import net_file
from caffelite.proto.caffe_pb2 import LayerParameter, NetState
from caffelite.summary import summarize

ONES = {"num_output": 2, "weight_filler": {"value": 1}}


class Softsign(Pointwise):
    def value(self, x):
        return x / (1 + abs(x))

    def gradient(self, x, y, dy):
        return dy * (1 - abs(y)) * (1 - abs(y))


class Ramp(Pointwise):
    traits = Trait.RECTIFIER

    def value(self, x):
        return (x + abs(x)) / 2

    def gradient(self, x, y, dy):
        return dy * y / (y + 1e-9)


class Blur(PlannedLayer):
    traits = Trait.SLIDING

    @classmethod
    def window_for(cls, message, axes):
        return read_window(message.pooling_param, axes)

    def shapes(self, bottoms):
        self.window = self.window_for(self.message, 2)
        return [bottoms[0][:2] + self.window.output_size(bottoms[0][2:])]

    def forward(self, plan, tensors):
        y, tensors.saved = pool(plan, tensors.bottoms[0], self.window, tensors.top_shapes[0][2:], average=True)
        return [y]

    def backward(self, plan, tensors, diffs):
        return [pool_gradient(plan, diffs[0], self.window, tensors.bottoms[0].shape[2:], True, tensors.saved)]


class Dense(PlannedLayer):
    """InnerProduct's work, by a class that is not derived from it."""

    traits = Trait.WHOLE_IMAGE | Trait.WEIGHTED
    setup, shapes, forward = InnerProduct.setup, InnerProduct.shapes, InnerProduct.forward
    backward, weight_gradient = InnerProduct.backward, InnerProduct.weight_gradient

    def __init__(self, message):
        super().__init__(message)
        self.settings = message.inner_product_param
        self.outputs, self.transposed = self.settings.num_output, False


class Noise(Stochastic):
    traits = Trait.POINTWISE


class Bare(PlannedLayer):
    def forward(self, plan, tensors):
        return [plan.compute(2 * tensors.bottoms[0])]


class BareEager(EagerLayer):
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = 2 * bottom[0].data


class Windowless(Bare):
    traits = Trait.SLIDING


class EagerRamp(BareEager):
    traits = Trait.POINTWISE | Trait.RECTIFIER


class Script(caffelite.Layer):
    reshape = BareEager.reshape


@pytest.fixture
def spec(monkeypatch):
    for kind in (Softsign, Ramp, Blur, Dense, Noise, Bare, BareEager, Windowless, EagerRamp):
        monkeypatch.setitem(REGISTRY, kind.__name__, kind)
    spec = NetSpec()
    spec.data = L.Input(shape={"dim": [1, 1, 12, 12]})
    return spec


def build(spec):
    return caffelite.Net(spec.to_proto(), caffelite.TEST)


def adapted(spec):

    return Adaptation(net_file(spec.to_proto()), NetState(), "unread.caffemodel", {}, classes=3)


def test_every_built_in_type_declares_its_geometry():
    with_tops = [name for name in layer_type_list() if layer_class(name).top_count[1]]
    assert [name for name in with_tops if not traits_of(LayerParameter(type=name)) & GEOMETRY] == []


@pytest.mark.parametrize(
    ("kind", "field", "trait", "having", "lacking"),
    [
        ("Clip", "clip_param", Trait.RECTIFIER, {"min": 0}, {"min": -1}),
        ("Pooling", "pooling_param", Trait.RANDOM, {"pool": 2}, {}),
        ("Pooling", "pooling_param", Trait.SLIDING, {}, {"global_pooling": True}),
        ("SPP", "spp_param", Trait.RANDOM, {"pool": 2}, {}),
        ("Power", "power_param", Trait.TELLS_ZEROS, {"power": 0.5}, {"power": 2}),
        ("Power", "power_param", Trait.TELLS_ZEROS, {"power": -1}, {}),
        ("Concat", "concat_param", Trait.KEEPS_POSITIONS, {}, {"concat_dim": 2}),
        ("Slice", "slice_param", Trait.KEEPS_POSITIONS, {}, {"axis": -1}),
        ("Softmax", "softmax_param", Trait.KEEPS_POSITIONS, {}, {"axis": 3}),
    ],
)
def test_traits_that_depend_on_settings(kind, field, trait, having, lacking):
    found = [trait in traits_of(LayerParameter(type=kind, **{field: each})) for each in (having, lacking)]
    assert found == [True, False]


def test_new_layers_have_fields_maps_and_a_summary(spec):
    spec.conv = L.Convolution(spec.data, kernel_size=3, **ONES)
    spec.soft = L.Softsign(spec.conv)
    spec.ramp = L.Ramp(spec.soft)
    spec.blur = L.Blur(spec.ramp, pooling_param={"kernel_h": 2, "kernel_w": 4, "stride": 2})
    spec.dense = L.Dense(spec.blur, inner_product_param=ONES)
    net = build(spec)
    net.forward(data=np.full((1, 1, 12, 12), 0.1))
    fields = receptive_fields(net)
    corner, size = receptive_box(fields["blur"], (1, 2), (12, 12))
    reached = np.argwhere(caffelite.deconvnet(net, "blur", 0, (1, 2))[0, 0] > 1e-4)
    assert [*corner, *(corner + size - 1)] == [*reached.min(0), *reached.max(0)] == [2, 4, 5, 9]
    assert fields["dense"] is None
    _, scale, shift = coord_map.coord_map_from_to(spec.blur, spec.data)
    assert (scale * np.array([1, 2]) + shift).tolist() == [3.5, 6.5]
    last = summarize(spec.to_proto())[-1]
    assert (last.type, last.parameters) == ("Dense", 2 * 2 * 5 * 4 + 2)


def test_a_deconvnet_treats_a_new_rectifier_as_relu(spec):
    spec.ramp, spec.relu = L.Ramp(spec.data), L.ReLU(spec.data)
    spec.new, spec.old = (L.Convolution(top, kernel_size=3, **ONES) for top in (spec.ramp, spec.relu))
    net = build(spec)
    net.forward(data=np.random.default_rng(0).normal(size=(1, 1, 12, 12)))
    new, old = (caffelite.deconvnet(net, blob, 0, (4, 4)) for blob in ("new", "old"))
    np.testing.assert_allclose(new, old, rtol=1e-5)
    assert np.count_nonzero(new) > np.count_nonzero(caffelite.deconvnet(net, "new", 0, (4, 4), "gradient"))


def test_fine_tuning_replaces_and_refills_new_weighted_layers(spec):
    spec.conv = L.Convolution(spec.data, kernel_size=3, **ONES)
    spec.hidden = L.Dense(L.Softsign(spec.conv), inner_product_param={"num_output": 4})
    spec.scores = L.Dense(spec.hidden, inner_product_param=ONES)
    spec.loss = L.SomeForksLoss(spec.scores)
    adaptation = adapted(spec)
    assert (adaptation.groups, adaptation.scores) == ([["conv"], ["hidden"]], "scores_finetuned")
    assert adaptation.for_training(keep=1, frozen=0)[2].inner_product_param.weight_filler.type == "msra"


@pytest.mark.parametrize(("kind", "fixed"), [("Softsign", 2), ("Noise", 1), ("Bare", 1), ("Python", 1)])
def test_features_are_cached_only_through_layers_known_to_repeat(spec, kind, fixed):
    layers = [LayerParameter(name=each, type=each, bottom=["x"]) for each in ("ReLU", kind, "Dense")]
    assert fixed_prefix(layers, {"Dense"}) == fixed


@pytest.mark.parametrize("kind", ["Bare", "BareEager"])
def test_a_layer_without_traits_runs_and_methods_ask_for_them(spec, kind):
    spec.conv = L.Convolution(spec.data, kernel_size=3, **ONES)
    spec.mine = getattr(L, kind)(spec.conv)
    net = build(spec)
    np.testing.assert_allclose(net.forward(data=np.ones((1, 1, 12, 12)))["mine"], 18, rtol=1e-5)
    with pytest.raises(CaffeError, match=r'"mine".*Trait\.POINTWISE'):
        receptive_fields(net)
    with pytest.raises(CaffeError, match=rf'"{kind}".*Trait\.POINTWISE'):
        coord_map.crop(spec.data, spec.mine)
    with pytest.raises(CaffeError, match=r'"mine".*Trait\.WEIGHTED'):
        adapted(spec)


def test_traits_that_a_class_cannot_back_are_refused(spec):
    spec.eager = L.EagerRamp(L.Convolution(spec.data, kernel_size=3, **ONES))
    spec.mine = L.Windowless(spec.eager)
    with pytest.raises(CaffeError, match=r'"mine".*window_for'):
        receptive_fields(build(spec))
    with pytest.raises(CaffeError, match=r'"eager".*PlannedLayer'):
        caffelite.deconvnet(build(spec), "eager", 0)


def test_a_python_layer_gets_the_whole_image_with_a_warning(spec, monkeypatch):
    spec.mine = L.Python(spec.data, module=__name__, layer="Script")
    net, warnings = build(spec), []
    monkeypatch.setattr(logging.Logger, "warning", lambda _, text, *values: warnings.append(text % values))
    assert receptive_fields(net)["mine"] is None
    assert '"mine"' in warnings[0]


def test_scripts_can_add_to_pycaffes_list(monkeypatch):
    assert {"ReLU", "LRN", "Split"} <= set(coord_map.PASS_THROUGH_LAYERS)
    assert {"Pooling", "Concat"}.isdisjoint(coord_map.PASS_THROUGH_LAYERS)
    monkeypatch.setattr(coord_map, "PASS_THROUGH_LAYERS", [*coord_map.PASS_THROUGH_LAYERS, "Python"])
    assert coord_map.coord_map(L.Python(L.Input()).fn) == coord_map.IDENTITY


def exact_layers(spec):
    instances = build(spec).engine.instances
    mark_exact(instances)
    return {instance.layer.name for instance in instances if instance.exact and instance.layer.type != "Split"}


@pytest.mark.parametrize(
    ("kind", "settings", "passes"),
    [
        ("ReLU", {"in_place": True}, True),
        ("LRN", {}, True),
        ("Flatten", {}, True),
        ("Tile", {"tiles": 2}, True),
        ("Pooling", {"kernel_size": 2}, True),
        ("Deconvolution", {"kernel_size": 2, **ONES}, True),
        ("Bare", {}, True),
        ("Pooling", {"global_pooling": True}, False),
        ("InnerProduct", ONES, False),
        ("Softmax", {"in_place": True}, False),
    ],
)
def test_exactness_reaches_back_through_layers_that_keep_zeros(spec, kind, settings, passes):
    spec.conv = L.Convolution(spec.data, kernel_size=3, **ONES)
    spec.between = getattr(L, kind)(spec.conv, **settings)
    spec.root = L.Power(spec.between, power=0.5)
    assert exact_layers(spec) == ({"data", "conv", "between"} if passes else {"between"})


def test_exactness_leaves_other_branches_and_later_layers_alone(spec):
    spec.conv, spec.other = (L.Convolution(spec.data, kernel_size=3, **ONES) for _ in range(2))
    spec.step = L.Threshold(spec.conv, in_place=True)
    spec.after = L.ReLU(spec.step, in_place=True)
    spec.sum = L.Eltwise(spec.after, spec.other)
    assert exact_layers(spec) == {"data", "conv"}
