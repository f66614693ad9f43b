"""Scripts that run on BVLC's pycaffe and on ours. Run this file with BVLC's Python to record its answers again."""

import tempfile
from pathlib import Path

import numpy as np

import caffe
from caffe import coord_map
from caffe import layers as L
from caffe import params as P

RECORDING = Path(__file__).parent / "files" / "pycaffe" / "answers.npz"
PREPROCESSING = {"mean": np.array([104.0, 117, 123]), "raw_scale": 255, "channel_swap": (2, 1, 0), "input_scale": 0.02}


def noise(*shape):
    return np.random.RandomState(sum(shape)).rand(*shape).astype(np.float32)


def resizing(shape, size, order):
    return lambda: caffe.io.resize_image(noise(*shape) * 3 - 1, size, order)


def transformer(mean):
    result = caffe.io.Transformer({"data": (1, 3, 6, 7)})
    result.set_transpose("data", (2, 0, 1))
    result.set_channel_swap("data", (1, 2, 0))
    result.set_raw_scale("data", 255)
    result.set_mean("data", mean)
    result.set_input_scale("data", 1 / 128)
    return result


def wire(message):
    return np.frombuffer(message.SerializeToString(), np.uint8)


def named_net():
    n = caffe.NetSpec()
    n.data, n.label = L.Data(source="db", backend=P.Data.LMDB, ntop=2, transform_param={"mean_value": [1, 2, 3]})
    n.conv = L.Convolution(n.data, kernel_size=3, num_output=4, param=[{"lr_mult": 1}, {"lr_mult": 2}], name="other")
    n["relu/1"] = L.ReLU(n.conv, in_place=True)
    n.pool = L.Pooling(L.LRN(n["relu/1"], local_size=3), pool=P.Pooling.AVE, global_pooling=True)
    n.loss = L.SoftmaxWithLoss(n.pool, n.label, loss_weight=0.5, include={"phase": caffe.TRAIN})
    n.quiet = L.Silence(n.label, ntop=0)
    L.Python(n.pool, module="unused")
    n.own = L.Python(n.pool, module="mine", layer="Mine", param_str="{}")
    return n.to_proto()


def unnamed_net():
    left, right = L.Slice(L.Input(shape={"dim": [1, 4, 5, 5]}), ntop=2, slice_point=2)
    total = L.Eltwise(L.ReLU(right, in_place=True), L.ReLU(L.TanH(left)), operation=P.Eltwise.MAX)
    return caffe.to_proto(L.InnerProduct(total, num_output=2), L.Concat(left, total))


def segmentation_net():
    n = caffe.NetSpec()
    n.data = L.Input(shape={"dim": [1, 3, 64, 64]})
    n.conv = L.ReLU(L.Convolution(n.data, num_output=2, kernel_size=[3, 5], pad=20, dilation=2))
    n.fine = L.Pooling(n.conv, kernel_size=2, stride=2)
    n.coarse = L.Convolution(L.Pooling(n.fine, kernel_size=2, stride=2), num_output=2, kernel_size=5)
    doubling = {"num_output": 2, "kernel_size": 4, "stride": 2}
    n.up = L.Deconvolution(n.coarse, convolution_param=doubling)
    n.fused = L.Eltwise(n.up, coord_map.crop(n.fine, n.up))
    n.score = coord_map.crop(L.Deconvolution(n.fused, convolution_param=doubling), n.data)
    return n.to_proto()


def image_net(kind, **options):
    """A Classifier or a Detector whose five scores depend on every pixel of a batch of three 8x8 images."""
    n = caffe.NetSpec()
    n.data = L.Input(shape={"dim": [3, 3, 8, 8]})
    n.score = L.InnerProduct(n.data, num_output=5, bias_term=False)
    net = n.to_proto()
    with tempfile.TemporaryDirectory() as folder:
        model, weights = Path(folder, "deploy.prototxt"), Path(folder, "net.caffemodel")
        model.write_text(str(net))
        net.layer[1].blobs.extend([caffe.io.array_to_blobproto((noise(5, 192) - 0.5) / 8)])
        weights.write_bytes(net.SerializeToString())
        return kind(str(model), str(weights), **PREPROCESSING, **options)


PHOTOS = [noise(20, 15, 3), noise(9, 30, 3), noise(11, 13, 3), noise(5, 5, 3)]
ARRAYS = {
    **{f"shrink, order {order}": resizing((23, 40, 3), (9, 7), order) for order in range(6)},
    **{f"enlarge, order {order}": resizing((4, 5, 1), (11, 8), order) for order in range(6)},
    **{f"four channels, order {order}": resizing((9, 5, 4), (5, 9), order) for order in range(6)},
    "one row": resizing((1, 30, 3), (3, 1), 1),
    "bytes": lambda: caffe.io.resize_image((noise(9, 8, 3) * 255).astype(np.uint8), (5, 11)) / 255,
    "bytes of two channels": lambda: caffe.io.resize_image((noise(3, 3, 2) * 255).astype(np.uint8), (5, 9)),
    "constant": lambda: caffe.io.resize_image(np.full((4, 4, 3), 0.3), (3, 7)),
    "oversample": lambda: caffe.io.oversample([noise(7, 8, 3), noise(7, 8, 3) ** 2], (4, 3)),
    "oversample grey": lambda: caffe.io.oversample([noise(6, 6, 1)], (6, 3)),
    "preprocess": lambda: transformer(np.array([104.5, 117, 123])).preprocess("data", noise(15, 11, 3)),
    "preprocess, mean image": lambda: transformer(noise(3, 6, 7) * 255).preprocess("data", noise(6, 7, 3)),
    "deprocess": lambda: transformer(noise(3, 6, 7) * 255).deprocess("data", noise(1, 3, 6, 7)),
    "blob": lambda: wire(caffe.io.array_to_blobproto(noise(2, 3), noise(2, 3) * 2)),
    "blob back": lambda: caffe.io.blobproto_to_array(caffe.io.array_to_blobproto(noise(2, 3), noise(3, 2)), True),
    "blob vector": lambda: np.frombuffer(caffe.io.arraylist_to_blobprotovector_str([noise(2), noise(1, 3)]), np.uint8),
    "byte datum": lambda: wire(caffe.io.array_to_datum((noise(4, 3, 2) * 255).astype(np.uint8).T, 7)),
    "float datum": lambda: wire(caffe.io.array_to_datum(noise(4, 3, 2).T, 0)),
    "float datum back": lambda: caffe.io.datum_to_array(caffe.io.array_to_datum(noise(2, 3, 4))),
}
NETS = {"named": named_net, "unnamed": unnamed_net, "segmentation": segmentation_net}


def centre_scores():
    return image_net(caffe.Classifier, image_dims=(11, 13)).predict(PHOTOS, oversample=False)


if __name__ == "__main__":
    answers = {name: case() for name, case in ARRAYS.items()}
    answers.update({name: wire(case()) for name, case in NETS.items()}, centre_scores=centre_scores())
    np.savez_compressed(RECORDING, **answers)
