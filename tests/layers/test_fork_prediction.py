"""What the forks' recordings cannot show: training that only a GPU did, batches, and refusals."""

import numpy as np
import pytest
from gradient_check import build, layer, spaced
from net_support import assert_close, noise

import caffelite
from caffelite import CaffeError

X = spaced(2, 6, 5, 4)
PLANE = (0, 2, 3)
YOLO = "num_classes: 1 num_box: 1 biases: [2, 1] mask: 0 anchors_scale: 4 mask_group_num: 1"
PROPOSAL = "proposal_param { ratio: 1 scale: 2 }"


def standardised(x, eps=1e-5):
    return (x - x.mean(PLANE, keepdims=True)) / np.sqrt(x.var(PLANE, keepdims=True) + eps)


def test_segnets_bn_gives_the_statistics_that_fold_into_its_inference_mode():
    learning = build(layer("BN", "x", "y mean variance", "bn_param { scale_filler { value: 2 } }"), x=X)
    y, mean, variance = map(learning.forward().get, ("y", "mean", "variance"))
    assert_close(variance, X.var(PLANE, keepdims=True))
    folded = build(layer("BN", settings="bn_param { bn_mode: INFERENCE }"), x=X)
    scale, shift = folded.params["l"]
    scale.data[...], shift.data[...] = 2 / np.sqrt(variance), -2 * mean / np.sqrt(variance)
    assert_close(folded.forward()["y"], y)


def test_nvidias_batch_norm_keeps_averages_and_intels_keeps_sums():
    first, second = X, noise(X.shape) + 1
    for settings, shares, weight in (("scale_bias: true", (0.75, 0.25), 1), ("use_weight_bias: true", (0.75, 1), 1.75)):
        rest = f"batch_norm_param {{ {settings} moving_average_fraction: 0.75 bias_filler {{ value: 3 }} }}"
        net = build(layer("BatchNorm", settings=rest), x=first)
        assert_close(net.forward()["y"], standardised(first) + 3)
        net.forward(x=second)
        means, variances, total, *_ = (blob.data for blob in net.params["l"])
        assert_close(means, shares[0] * first.mean(PLANE) + shares[1] * second.mean(PLANE))
        assert_close(variances, shares[0] * first.var(PLANE, ddof=1) + shares[1] * second.var(PLANE, ddof=1))
        assert total == weight


@pytest.mark.parametrize(
    ("kind", "settings", "learned"),
    [
        ("BN", "bn_param { slope_filler { value: 1 } momentum: 1 }", [0, 1]),
        ("BN", "bn_param { slope_filler { value: 1 } frozen: true }", []),
        ("BatchNorm", "batch_norm_param { scale_bias: true use_global_stats: true }", [3, 4]),
        ("DenseBlock", "denseblock_param { numTransition: 1 moving_average_fraction: 0 }", [0, 1, 2]),
    ],
)
def test_a_solver_leaves_statistics_alone(kind, settings, learned, tmp_path):
    source = 'layer { name: "x" type: "DummyData" top: "x" dummy_data_param { shape { dim: [2, 3, 2, 2] } } }'
    (tmp_path / "net.prototxt").write_text(source + layer(kind, settings=f"{settings} loss_weight: 0.01"))
    (tmp_path / "solver.prototxt").write_text('net: "net.prototxt" base_lr: 0.1 weight_decay: 1 lr_policy: "fixed"')
    solver = caffelite.get_solver("solver.prototxt")
    for blob in solver.net.params["l"]:
        blob.data[...] = 2
    solver.step(1)
    assert [slot for slot, blob in enumerate(solver.net.params["l"]) if (blob.data != 2).any()] == learned


def dense_unit(x, filters, scale=1, bias=0):
    pad = filters.shape[2] // 2
    active = np.pad(np.maximum(standardised(x) * scale + bias, 0), [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    windows = np.lib.stride_tricks.sliding_window_view(active, filters.shape[2:], (2, 3))
    return np.einsum("nchwij,ocij->nohw", windows, filters[..., ::-1, ::-1])


def test_a_dense_blocks_bottleneck_has_the_gradients_of_a_float64_one():
    """Steps that float32 could resolve would cross the kinks of its two ReLUs."""
    net = build(layer("DenseBlock", settings="denseblock_param { numTransition: 1 growthRate: 2 use_BC: true }"), x=X)
    for seed, blob in enumerate(net.params["l"]):
        blob.data[...] = noise(blob.shape, seed)
    blobs, dy = [*net.params["l"], net.blobs["x"]], noise(net.forward()["y"].shape)
    values = [blob.data.astype(float) for blob in blobs]
    net.backward(y=dy)

    def objective(slot, change):
        *own, x = (each + change if index == slot else each for index, each in enumerate(values))
        return np.sum(dy * np.concatenate([x, dense_unit(dense_unit(x, own[5], *own[1:3]), own[0], *own[6:8])], 1))

    for slot in (0, 1, 2, 5, 6, 7, 11):
        direction = noise(values[slot].shape, 20).astype(float)
        slope = (objective(slot, 1e-7 * direction) - objective(slot, -1e-7 * direction)) / 2e-7
        assert np.sum(blobs[slot].diff * direction) == pytest.approx(slope, rel=1e-3)


def test_a_dense_block_trains_as_its_parts_would_and_then_predicts_alike():
    settings = """denseblock_param { numTransition: 1 growthRate: 2 moving_average_fraction: 1
        Filter_Filler { type: "msra" } BN_Scaler_Filler { value: 1 } }"""
    x = noise((8, 3, 30, 30)) * 3 + 1
    training, testing = (build(layer("DenseBlock", settings=settings), phase, x=x) for phase in (0, 1))
    y = training.forward()["y"]
    assert_close(y, np.concatenate([x, dense_unit(x.astype(float), training.params["l"][0].data)], 1))
    testing.share_with(training)
    np.testing.assert_allclose(testing.forward()["y"], y, atol=1e-3)  # the stored variance is the unbiased one


def test_selus_dropout_keeps_the_mean_and_the_variance():
    x, text = noise((200, 500)), layer("SeLuDropout", settings="selu_dropout_param { dropout_ratio: 0.3 }")
    y = build(text, x=x).forward()["y"]
    assert [y.mean(), y.std(), np.mean(y == np.median(y[y < 0]))] == pytest.approx([0, 1, 0.3], abs=0.02)
    assert np.array_equal(build(text, caffelite.TEST, x=x).forward()["y"], x)


def test_fix_gradient_leaves_out_the_division_by_the_norm():
    def gradient(settings):
        net = build(layer("Normalize", settings=f"normalize_param {{ {settings} }}"), x=X)
        net.forward()
        return net.backward(y=noise(X.shape))["x"]

    assert_close(gradient("fix_gradient: true"), gradient("") * np.linalg.norm(X, axis=1, keepdims=True))


@pytest.mark.parametrize(
    ("kind", "settings", "inputs"),
    [
        ("Yolov3DetectionOutput", f"yolov3_detection_output_param {{ {YOLO} }}", {"x": X}),
        ("Proposal", PROPOSAL, {"x": abs(X[:, :2]), "offsets": X[:, 2:], "info": np.array([[80, 64, 1], [70, 60, 2]])}),
    ],
)
def test_each_image_of_a_batch_gets_its_own_boxes(kind, settings, inputs):
    def rows(images):
        net = build(layer(kind, " ".join(inputs), "y", settings), **{name: x[images] for name, x in inputs.items()})
        y = net.forward()["y"]
        return y.reshape(-1, y.shape[-1])

    first, second = rows([0]), rows([1])
    second[:, 0] = 1
    assert len(first) > 1 and np.array_equal(rows([0, 1]), np.vstack([first, second]))
    assert not len(rows([]))


@pytest.mark.parametrize(
    ("kind", "settings", "bottoms", "message"),
    [
        ("BN", "bn_param { bn_mode: LEARN frozen: true }", "x", "has no frozen"),
        ("BatchNorm", "batch_norm_param { scale_bias: true bias_term: false }", "x", "not both"),
        ("Normalize", "norm_param {} normalize_param {}", "x", "norm_param is SSD's"),
        ("Normalize", 'normalize_param { normalize_type: "L3" }', "x", "L3"),
        ("Upsample", "upsample_param { pad_out_h: true }", "x", "need a pooling mask"),
        ("Interp", "interp_param { use_blob_size: true }", "x", "needs a second bottom"),
        ("Resample", "", "x", "needs a height and a width"),
        ("Resample", "resample_param { factor: 0.1 }", "x", "cannot resize"),
        ("Resample", "resample_param { type: AREA }", "x x", "NEAREST, LINEAR or CUBIC"),
        ("Reorg", "reorg_param { stride: 2 }", "x", "multiple of 4 channels"),
        ("Transpose", "transpose_param { dim: [1, 0] }", "x", "each axis"),
        ("Reverse", "reverse_param { axis: 4 }", "x", "axis is 4"),
        ("Lstm", "lstm_param { num_output: 2 batch_size: 3 }", "x", "batch_size streams"),
        ("Lstm", "lstm_param { num_output: 2 }", "x x", "second bottom"),
        ("DenseBlock", "denseblock_param { filter_H: 5 }", "x", "filter_H can only be 3"),
        ("CTCGreedyDecoder", "", "x", "steps, samples, classes"),
        ("NdPooling", "pooling_param { kernel_size: 2 }", "x", "not kernel_size"),
        ("NdPooling", "pooling_param { kernel_shape { dim: [2, 2, 2] } }", "x", "2 spatial axes"),
        ("Pooling", "pooling_param { kernel_size: 2 stride_shape { dim: [2, 2] } }", "x", "NdPooling"),
        ("PSROIPooling", "psroi_pooling_param { spatial_scale: 1 output_dim: 2 group_size: 2 }", "x r", "8 channels"),
        ("Proposal", PROPOSAL, "x x r", "1 anchors need 2 scores"),
        ("YoloDetectionOutput", "yolo_detection_output_param { biases: [1, 1] }", "x", "biases has 1 anchors"),
        ("Yolov3DetectionOutput", f"yolov3_detection_output_param {{ {YOLO} gaussian_box: true }}", "x", "gaussian"),
        ("Yolov3DetectionOutput", f"yolov3_detection_output_param {{ {YOLO} mask: 1 }}", "x", "mask must name"),
        ("Yolov3DetectionOutput", f"yolov3_detection_output_param {{ {YOLO} }}", "r", "6 channels"),
    ],
)
def test_refusals_name_the_layer(kind, settings, bottoms, message):
    with pytest.raises(CaffeError, match=f'layer "l".*{message}'):
        build(layer(kind, bottoms, "y", settings), x=X, r=np.zeros((1, 5)))


@pytest.mark.parametrize(("width", "limit", "classes"), [(0, 0.5, [2]), (0, 1.5, [2, 3, 1]), (-200, 0.5, [2, 3, 1])])
def test_a_yolo_box_suppresses_its_other_classes_if_it_overlaps_itself(width, limit, classes):
    settings = YOLO.replace("num_classes: 1", f"num_classes: 3 nms_threshold: {limit}")
    text = layer("Yolov3DetectionOutput", settings=f"yolov3_detection_output_param {{ {settings} }}")
    net = build(text, x=np.reshape([0, 0, width, 0, 3, 1, 2, 2], (1, 8, 1, 1)))
    assert net.forward()["y"][0, 0, :, 1].tolist() == classes
