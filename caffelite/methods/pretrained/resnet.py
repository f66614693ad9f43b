"""PyTorch's ResNets in BVLC Caffe 1.0's layers. The stride of a bottleneck is in its 3 x 3 convolution ("v1.5")."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from caffelite.blob import Array
from caffelite.errors import require
from caffelite.net import Net
from caffelite.proto.caffe_pb2 import TEST, NetParameter, PoolingParameter

AVERAGE_FRACTION = 0.9  # PyTorch's momentum of 0.1
AVERAGE_COUNT = 10  # where Caffe's count of batches settles with that fraction, so that training goes on as there


class Design(NamedTuple):
    title: str
    depths: tuple[int, ...]  # blocks in each stage
    kernels: tuple[int, ...]  # of a block's convolutions
    expansion: int  # how much wider a block's last convolution is


DESIGNS = {
    "resnet18": Design("ResNet-18", (2, 2, 2, 2), (3, 3), 1),
    "resnet50": Design("ResNet-50", (3, 4, 6, 3), (1, 3, 1), 4),
}


class _Builder:
    """Adds layers, and notes the tensors that their blobs come from, by torchvision's and timm's names."""

    def __init__(self, title: str, tensors: Mapping[str, Array]) -> None:
        self.message, self._unused = NetParameter(name=title), dict(tensors)
        self.blobs: dict[str, list[tuple[str, Array]]] = {}

    def add(self, name: str, kind: str, bottoms: list[str], top: str = "", **settings: Any) -> str:
        self.message.layer.add(name=name, type=kind, bottom=bottoms, top=[top or name], **settings)
        return top or name

    def take(self, layer: str, key: str, factor: int = 1) -> Array:
        require(key in self._unused, f'there is no tensor "{key}"; are these the weights of a {self.message.name}?')
        values = self._unused.pop(key) * factor
        self.blobs.setdefault(layer, []).append((key, values))
        return values

    def require_all_taken(self) -> None:
        left = [key for key in self._unused if not key.endswith("num_batches_tracked")]
        require(not left, f'a {self.message.name} has no place for the tensor "{min(left, default="")}"')

    def convolution(self, name: str, bottom: str, keys: tuple[str, str], kernel: int, stride: int) -> str:
        """With BatchNorm and Scale in place. `keys` name the convolution's tensors and the normalisation's."""
        settings = {
            "num_output": len(self.take(name, f"{keys[0]}.weight")),
            "kernel_size": [kernel],
            "stride": [stride],
            "pad": [kernel // 2],
            "bias_term": False,
            "weight_filler": {"type": "msra"},
        }
        self.add(name, "Convolution", [bottom], convolution_param=settings)
        self.add(
            f"{name}_bn", "BatchNorm", [name], name, batch_norm_param={"moving_average_fraction": AVERAGE_FRACTION}
        )
        self.add(f"{name}_scale", "Scale", [name], name, scale_param={"bias_term": True})
        for key in ("running_mean", "running_var"):
            self.take(f"{name}_bn", f"{keys[1]}.{key}", AVERAGE_COUNT)
        for key in ("weight", "bias"):
            self.take(f"{name}_scale", f"{keys[1]}.{key}")
        return name

    def relu(self, blob: str) -> str:
        return self.add(f"{blob}_relu", "ReLU", [blob], blob)

    def stem(self, image: str) -> str:
        blob = self.relu(self.convolution("conv1", image, ("conv1", "bn1"), 7, 2))
        # Caffe rounds a pooled size up and PyTorch down, so the last row and column are cut off.
        padded = self.add("pool1_padded", "Pooling", [blob], pooling_param={"kernel_size": 3, "stride": 2, "pad": 1})
        size = self.add("pool1_size", "Pooling", [blob], pooling_param={"kernel_size": 2, "stride": 2})
        return self.add("pool1", "Crop", [padded, size])

    def block(self, stage: int, index: int, bottom: str, design: Design) -> str:
        name, key = f"res{stage + 1}{'abcdef'[index]}", f"layer{stage}.{index}"
        stride = 2 if stage > 1 and index == 0 else 1
        blob = shortcut = bottom
        if index == 0 and (stride > 1 or design.expansion > 1):
            keys = f"{key}.downsample.0", f"{key}.downsample.1"
            shortcut = self.convolution(f"{name}_shortcut", bottom, keys, 1, stride)
        for number, kernel in enumerate(design.kernels, 1):
            keys, strided = (f"{key}.conv{number}", f"{key}.bn{number}"), number == design.kernels.index(3) + 1
            blob = self.convolution(f"{name}_conv{number}", blob, keys, kernel, stride if strided else 1)
            if number < len(design.kernels):
                self.relu(blob)
        return self.relu(self.add(name, "Eltwise", [shortcut, blob]))

    def head(self, bottom: str) -> None:
        self.add("pool5", "Pooling", [bottom], pooling_param={"pool": PoolingParameter.AVE, "global_pooling": True})
        settings = {"num_output": len(self.take("fc", "fc.weight")), "weight_filler": {"type": "xavier"}}
        self.take("fc", "fc.bias")
        self.add("prob", "Softmax", [self.add("fc", "InnerProduct", ["pool5"], inner_product_param=settings)])


def build_resnet(design: Design, tensors: Mapping[str, Array], size: tuple[int, int]) -> Net:
    builder = _Builder(design.title, tensors)
    blob = builder.stem(builder.add("data", "Input", [], input_param={"shape": [{"dim": [1, 3, *size]}]}))
    for stage, depth in enumerate(design.depths, 1):
        for index in range(depth):
            blob = builder.block(stage, index, blob, design)
    builder.head(blob)
    builder.require_all_taken()
    net = Net(builder.message, TEST, observable=False)
    for name, sources in builder.blobs.items():
        for own, (key, values) in zip(net.params[name], sources):
            require(
                values.shape == own.shape, f'"{key}" has the shape {values.shape}; a {design.title} needs {own.shape}'
            )
            own.data[...] = values
        if name.endswith("_bn"):
            net.params[name][2].data[...] = AVERAGE_COUNT
    return net
