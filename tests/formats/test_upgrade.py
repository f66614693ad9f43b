import pytest
from google.protobuf import text_format

from caffelite.errors import CaffeError
from caffelite.formats.prototxt import parse_net
from caffelite.proto.caffe_pb2 import NetParameter

# Each old net, and what BVLC Caffe's upgrade_net_proto_text makes of it.
UPGRADES = {
    "v0": (
        """layers { layer { name: "d" type: "images" source: "list" batchsize: 4 cropsize: 3 meanfile: "m"
                            shuffle_images: true } top: "d" }
           layers { layer { name: "p" type: "padding" pad: 2 } bottom: "d" top: "p" }
           layers { layer { name: "c" type: "conv" num_output: 5 kernelsize: 3 biasterm: false blobs_lr: 2
                            weight_filler { type: "xavier" } } bottom: "p" top: "c" }
           layers { layer { name: "m" type: "pool" pool: AVE kernelsize: 2 alpha: 1 } bottom: "c" top: "m" }
           layers { layer { type: "softmax_loss" } }""",
        """layer { name: "d" type: "ImageData" top: "d" transform_param { crop_size: 3 mean_file: "m" }
                   image_data_param { source: "list" batch_size: 4 shuffle: true } }
           layer { name: "c" type: "Convolution" bottom: "d" top: "c" param { lr_mult: 2 } convolution_param {
                   num_output: 5 bias_term: false pad: 2 kernel_size: 3 weight_filler { type: "xavier" } } }
           layer { name: "m" type: "Pooling" bottom: "c" top: "m" pooling_param { pool: AVE kernel_size: 2 } }
           layer { type: "SoftmaxWithLoss" }""",
    ),
    "v1": (
        """layers { type: DATA data_param { source: "db" scale: 0.5 mirror: true } include { phase: TEST } }
           layers { type: INNER_PRODUCT param: "w" blob_share_mode: PERMISSIVE blobs_lr: [1, 2] weight_decay: 0 }
           layers { type: HDF5_DATA hdf5_data_param { } loss_weight: 3 }""",
        """layer { type: "Data" data_param { source: "db" } transform_param { scale: 0.5 mirror: true }
                   include { phase: TEST } }
           layer { type: "InnerProduct" param { name: "w" share_mode: PERMISSIVE lr_mult: 1 decay_mult: 0 }
                   param { lr_mult: 2 } }
           layer { type: "HDF5Data" hdf5_data_param { } loss_weight: 3 }""",
    ),
    "input_dim": (
        'input: ["a", "b"] input_dim: [1, 2, 3, 4, 5, 6, 7, 8] layer { data_param { scale: 2 } }',
        """layer { name: "input" type: "Input" top: ["a", "b"]
                   input_param { shape { dim: [1, 2, 3, 4] } shape { dim: [5, 6, 7, 8] } } }
           layer { data_param { scale: 2 } }""",
    ),
    "batch_norm": (
        'input: "a" layer { type: "BatchNorm" top: "a" param { name: "mean" lr_mult: 1 } param { } param { } }',
        """layer { type: "BatchNorm" top: "a" param { name: "mean" lr_mult: 0 decay_mult: 0 }
                   param { lr_mult: 0 decay_mult: 0 } param { lr_mult: 0 decay_mult: 0 } }""",
    ),
}


@pytest.mark.parametrize("case", UPGRADES)
def test_upgrades_as_caffe_does(case):
    old, new = UPGRADES[case]
    assert parse_net(old, "net").message == text_format.Parse(new, NetParameter())


def test_a_padding_layer_takes_its_place_with_it():
    assert parse_net(UPGRADES["v0"][0], "net").places == ["net:1", "net:4", "net:6", "net:7"]


def test_an_input_with_no_shape_is_kept_if_nothing_else_makes_it():
    net = parse_net('input: "a" layer { bottom: "a" top: "a" }', "net").message
    assert (net.layer[0].type, net.layer[0].top, len(net.layer[0].input_param.shape)) == ("Input", ["a"], 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("layer { } layers { }", "both"),
        ('\ninput: "a" input_dim: [1, 2]', "net:2: each input needs 4 input_dim"),
        ('input: ["a", "b"] input_shape { }', "2 inputs need"),
        ('layers { layer { type: "convo" } }', 'Did you mean "conv"'),
        (
            'layers { layer { type: "padding" } bottom: "a" top: "b" }\nlayers { layer { type: "relu" } bottom: "b" }',
            "net:2: only a conv or pool layer",
        ),
    ],
)
def test_errors(text, message):
    with pytest.raises(CaffeError, match=message):
        parse_net(text, "net")
