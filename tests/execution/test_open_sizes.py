"""A net that is given other sizes, against nets that are built for each."""

import numpy as np
import pytest
from gradient_check import build
from net_support import FILLERS, assert_close, layer, noise

import caffe
from caffelite.execution import plan_cache

SIZES = [(17, 16), (16, 17), (18, 18), (19, 31), (29, 20), (23, 23), (24, 30), (31, 31)]  # all of one family


def conv(settings, bottom="x", top="y", kind="Convolution"):
    return layer(kind, bottom, top, f"convolution_param {{ {settings} {FILLERS} }}")


def pool(settings, bottom="x", top="y"):
    return layer("Pooling", bottom, top, f"pooling_param {{ {settings} }}")


def head(bottom):
    """One scale of an SSD."""
    return (
        conv("num_output: 4 kernel_size: 3 pad: 1", bottom, f"{bottom}_scores")
        + layer("Permute", f"{bottom}_scores", f"{bottom}_last", "permute_param { order: [0, 2, 3, 1] }")
        + layer("Flatten", f"{bottom}_last", f"{bottom}_flat")
        + layer("PriorBox", f"{bottom} x", f"{bottom}_priors", "prior_box_param { min_size: 3 max_size: 5 clip: true }")
    )


HALVED = "num_output: 20 kernel_size: 3 stride: 2 pad: 1"
NETS = {
    "3x3": conv("num_output: 24 kernel_size: 3 pad: 1"),
    "5x5 in groups": conv("num_output: 32 kernel_size: 5 group: 2"),
    "strided": conv(HALVED, top="a") + conv(HALVED, "a", "b") + conv(HALVED, "b", "c") + conv(HALVED, "c"),
    "strided 7x7": conv("num_output: 64 kernel_size: 7 stride: 2 pad: 3"),
    "strided 1x1": conv("num_output: 8 kernel_size: 1 stride: 2"),
    "dilated": conv("num_output: 8 kernel_size: 3 pad: 2 dilation: 2"),
    "depthwise": conv("num_output: 20 kernel_size: 3 pad: 1 stride: 2 group: 20"),
    "depthwise 5x5": conv("num_output: 20 kernel_size: 5 pad: 2 stride: 2 group: 20"),
    "Im2col": layer("Im2col", "x", "y", "convolution_param { kernel_size: 2 pad: 1 stride: 2 }"),
    "upsampled and cropped": conv(HALVED, top="a")
    + conv("num_output: 20 kernel_size: 2 stride: 2", "a", "b", "Deconvolution")
    + layer("Crop", "b x", "c")
    + layer("Eltwise", "c x", "y"),
    "max pooling": pool("kernel_size: 3 stride: 2", top="y mask"),
    "average pooling": pool("pool: AVE kernel_size: 3 stride: 2 pad: 1"),
    "stochastic pooling": pool("pool: STOCHASTIC kernel_size: 3 stride: 2"),
    "two ways to halve": pool("kernel_size: 2 stride: 2", top="a")
    + conv(HALVED, top="b")
    + layer("Concat", "a b", "y"),
    "squeeze and excite": pool("pool: AVE global_pooling: true", top="a")
    + layer("InnerProduct", "a", "b", f"inner_product_param {{ num_output: 20 {FILLERS} }}")
    + layer("Scale", "x b", "y", "scale_param { axis: 0 }"),
    "SPP": layer("SPP", "x", "y", "spp_param { pyramid_height: 3 pool: AVE }"),
    "BatchNorm": layer("BatchNorm", "x", "y")
    + layer("Scale", "y", "y", "scale_param { bias_term: true }", name="scale")
    + layer("PReLU", "y", "y", name="relu")
    + layer("Dropout", "y", "y", name="dropout"),
    "LRN": layer("LRN", "x", "a") + layer("LRN", "a", "y", "lrn_param { norm_region: WITHIN_CHANNEL }"),
    "norms": layer("MVN", "x", "a") + layer("Normalize", "a", "y", "norm_param { across_spatial: false }"),
    "Interp": layer("Interp", "x", "y", "interp_param { zoom_factor: 2 shrink_factor: 3 }"),
    "Resample": layer("Resample", "x", "a", "resample_param { factor: 2 type: CUBIC }")
    + layer("Resample", "a x", "b", "resample_param { type: NEAREST }")
    + layer("Resample", "b", "y", "resample_param { height: 9 width: 7 antialias: false }"),
    "YOLO": layer("Upsample", "x", "a", "upsample_param { scale: 2 }")
    + layer("Mish", "a", "b")
    + layer("Reorg", "b", "c", "reorg_param { stride: 2 }")
    + layer("Reorg", "c", "y", "reorg_param { stride: 2 reverse: true }"),
    "BN": layer("BN", "x", "a", "bn_param { scale_filler { value: 2 } }")
    + layer("BN", "a", "b", "bn_param { slope_filler { value: 2 } frozen: true }")
    + layer("Normalize", "b", "y norm", "normalize_param { bp_norm: true }"),
    "mirrors": layer("Flip", "x", "a", "flip_param { flip_height: true }")
    + layer("Transpose", "a", "b", "transpose_param { dim: [3, 0, 1, 2] }")
    + layer("Reverse", "b", "y"),
    "Nd": conv("num_output: 4 kernel_shape { dim: [2, 3] }", top="a", kind="NdConvolution")
    + layer("NdPooling", "a", "y", "pooling_param { kernel_shape { dim: [3, 2] } stride_shape { dim: [2, 2] } }"),
    "DenseBlock": layer(
        "DenseBlock",
        "x",
        "y",
        "denseblock_param { numTransition: 2 Filter_Filler { type: 'msra' } BN_Scaler_Filler { value: 1 } }",
    ),
    "moving": layer("Slice", "x", "a b", "slice_param { axis: 3 slice_point: 5 }")
    + layer("Concat", "b a", "c", "concat_param { axis: 3 }")
    + layer("ShuffleChannel", "c", "d", "shuffle_channel_param { group: 4 }")
    + layer("Tile", "d", "y", "tile_param { axis: 2 tiles: 2 }"),
    "per-pixel loss": layer("ArgMax", "x", "label", "argmax_param { axis: 1 }")
    + conv("num_output: 20 kernel_size: 1", top="a")
    + layer("SoftmaxWithLoss", "a label", "y", "loss_param { ignore_label: 3 }")
    + layer("Reduction", "a", "z", "reduction_param { operation: MEAN axis: 2 }"),
    "SSD": conv(HALVED, top="a")
    + head("x")
    + head("a")
    + layer("Concat", "x_flat a_flat", "all")
    + layer("Reshape", "all", "pairs", "reshape_param { shape { dim: [0, -1, 2] } }")
    + layer("Softmax", "pairs", "y", "softmax_param { axis: 2 }")
    + layer("Concat", "x_priors a_priors", "priors", "concat_param { axis: 2 }"),
}


@pytest.fixture
def traces(monkeypatch):
    made, trace = [], plan_cache.Trace
    monkeypatch.setattr(plan_cache, "Trace", lambda *arguments: made.append(None) or trace(*arguments))
    return made


def built(text, x):
    caffe.set_random_seed(0)
    return build(text, x=x)


def results(net, x):
    """The outputs and all gradients, from the first random numbers of each layer."""
    for own in net.layers:
        if own.get_state():
            own.set_state([own.get_state()[0], 0])
    net.blobs["x"].reshape(*x.shape)
    net.clear_param_diffs()
    outputs = {name: y.copy() for name, y in net.forward(x=x).items()}
    for name, y in outputs.items():
        net.blobs[name].diff[...] = noise(y.shape)
    gradients = [net.backward()["x"], *(blob.diff for own in net.layers if own.learns for blob in own.blobs)]
    return [*outputs.values(), *(each.copy() for each in gradients)]


@pytest.mark.parametrize("name", NETS)
def test_one_trace_serves_a_family_of_sizes(name, traces):
    net, inputs = (
        built(NETS[name], np.zeros((1, 20, 40, 40))),
        [noise((2 + i % 2, 20, *size)) for i, size in enumerate(SIZES)],
    )
    served = [results(net, x) for x in inputs]
    assert len(traces) == 1
    for x, ours in zip(inputs, served):
        for got, want in zip(ours, results(built(NETS[name], x), x), strict=True):
            assert_close(got, want, f"at {x.shape}")


@pytest.mark.parametrize("name", ["3x3", "strided", "SSD"])
def test_bits_do_not_depend_on_the_sizes_that_came_before(name):
    inputs = [
        noise(shape) for shape in ((1, 20, 9, 70), (1, 20, 26, 25), (5, 20, 40, 33), (1, 20, 3, 2), (1, 20, 40, 40))
    ]
    forwards, backwards = (built(NETS[name], inputs[-1]) for _ in range(2))
    reversed_results = [results(backwards, x) for x in inputs[::-1]][::-1]
    for x, theirs in zip(inputs, reversed_results):
        assert [each.tobytes() for each in results(forwards, x)] == [each.tobytes() for each in theirs]


def test_a_size_that_is_too_small_is_refused_with_its_own_numbers():
    net = built(conv("num_output: 4 kernel_size: 5"), np.zeros((1, 20, 40, 40)))
    results(net, noise((1, 20, 6, 7)))
    with pytest.raises(caffe.CaffeError, match=r"\(1, 20, 4, 9\) is smaller than the kernel"):
        results(net, noise((1, 20, 4, 9)))
    assert results(net, noise((1, 20, 5, 9)))[0].shape == (1, 4, 1, 5)


def test_a_diff_keeps_its_values_over_a_forward_pass_at_another_size():
    net = built(NETS["squeeze and excite"], np.zeros((1, 20, 40, 40)))
    results(net, x := noise((1, 20, 17, 16)))
    want = net.blobs["b"].diff.copy()
    results(net, x)
    net.blobs["x"].reshape(1, 20, 31, 30)
    net.forward()
    assert np.array_equal(net.blobs["b"].diff, want)
