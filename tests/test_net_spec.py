import copy

import numpy as np
import pytest
from caffe.proto import caffe_pb2
from pycaffe_cases import NETS, RECORDING

import caffe
from caffe import coord_map
from caffe import layers as L
from caffe import params as P


@pytest.mark.parametrize("name", NETS)
def test_writes_pycaffes_net(name):
    assert NETS[name]() == caffe_pb2.NetParameter.FromString(np.load(RECORDING)[name].tobytes())


def test_deep_nets_with_many_paths():
    top = data = L.Convolution(L.Input(), kernel_size=1)
    for _ in range(2500):
        top = L.Eltwise(top, L.Convolution(top, kernel_size=3, pad=1))
    net = coord_map.crop(top, data).to_proto()
    assert len(net.layer) == 5003
    assert net.layer[-1].crop_param.offset == [0]


def test_takes_numpy_values_tuples_messages_and_enum_names():
    settings = {"kernel_size": np.array([3, 5]), "stride": (2, 2), "num_output": np.int64(4), "pad": 4 / 2}
    top = L.Deconvolution(L.Input(), **settings, bias_term=np.False_, param=[caffe_pb2.ParamSpec(lr_mult=2)], top=[])
    layer = top.to_proto().layer[1]
    expected = caffe_pb2.ConvolutionParameter(kernel_size=[3, 5], stride=[2, 2], num_output=4, pad=[2], bias_term=False)
    assert (layer.convolution_param, layer.param[0].lr_mult) == (expected, 2)
    assert L.Pooling(pool="AVE").to_proto().layer[0].pooling_param.pool == P.Pooling.AVE


def test_a_spec_is_a_mapping_of_tops():
    n = caffe.NetSpec()
    n.update({"a": L.Input(), "b": L.Input()})
    n.c = L.ReLU(n["a"])
    del n["b"]
    assert n.keys() == list(n) == ["a", "c"]
    assert n.vals() == [n.a, n.c]
    assert ("a" in n, hasattr(n, "b")) == (True, False)
    assert copy.deepcopy(n).to_proto() == n.to_proto()


@pytest.mark.parametrize(
    ("top", "words"),
    [
        (
            L.Convolution(num_outputs=3),
            'layer "x": Convolution has no setting "num_outputs". Did you mean "num_output"',
        ),
        (L.Convolution(weight_filler={"typ": "xavier"}), 'no field "typ". Did you mean "type"'),
        (L.Convolution(weight_filler="xavier"), "takes a dict"),
        (L.Convolution(pad=1.5), "pad cannot be 1.5"),
        (L.Pooling(pool="MEAN"), "pool cannot be 'MEAN'"),
        (L.ReLU(in_place=True), "one input for each top"),
        (L.Data(ntop=2), "give each name one top"),
    ],
)
def test_mistakes_name_the_layer_and_the_remedy(top, words):
    n = caffe.NetSpec()
    n.x = top
    with pytest.raises(caffe.CaffeError, match=words):
        n.to_proto()


def test_an_input_must_be_a_top():
    with pytest.raises(TypeError, match=r"Concat input 0 is not a Top .*list"):
        L.Concat([L.Input()])


def test_a_map_sends_a_windows_centre_to_its_output():
    data = L.Input()
    conv = L.Convolution(data, kernel_h=3, kernel_w=7, pad_h=0, pad_w=1)
    pool = L.Pooling(conv, pooling_param={"kernel_size": 3, "stride": 2})
    axis, scale, shift = coord_map.coord_map_from_to(data, pool)
    assert axis == 1
    np.testing.assert_array_equal(scale * np.array([2, 3]) + shift, [0, 0])
    np.testing.assert_array_equal(coord_map.coord_map_from_to(pool, data)[2], [2, 3])


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"kernel_size": 1, "stride": 2}, "scale"), ({"kernel_size": 2}, "between"), ({"kernel_size": 3}, "padding")],
)
def test_impossible_crops(settings, words):
    data = L.Input()
    with pytest.raises(AssertionError, match=words):
        coord_map.crop(L.Convolution(data, **settings), data)


def test_tops_without_a_map():
    data = L.Input()
    for top in (L.InnerProduct(data), L.Pooling(data, global_pooling=True)):
        with pytest.raises(caffe.CaffeError, match="share no ancestor"):
            coord_map.coord_map_from_to(top, data)
    with pytest.raises(coord_map.AxisMismatchException):
        coord_map.coord_map_from_to(L.Convolution(data, kernel_size=1, axis=2), L.Convolution(data, kernel_size=1))


def test_update_changes_a_layers_settings_as_in_ssd():
    n = caffe.NetSpec()
    n.data = L.Input()
    n.conv = L.Convolution(n.data, num_output=2, pad=1)
    n.update("conv", {"pad": 12 / 2, "dilation": 6})
    settings = n.to_proto().layer[1].convolution_param
    assert (settings.num_output, settings.pad, settings.dilation) == (2, [6], [6])
