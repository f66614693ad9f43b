"""The same net as a PyTorch user would write it: BatchNorm and Scale are one module, and ReLU works in place."""

import torch
from torch import nn
from torch.nn import functional


class _OnnxLrn(torch.autograd.Function):
    @staticmethod
    def forward(context, x, size, alpha, beta):
        return functional.local_response_norm(x, size, alpha, beta)

    @staticmethod
    def symbolic(graph, x, size, alpha, beta):
        return graph.op("LRN", x, size_i=size, alpha_f=alpha, beta_f=beta)


class Lrn(nn.LocalResponseNorm):
    """Exports as ONNX's own LRN, so that the ONNX engines use their tuned kernel."""

    def forward(self, x):
        if torch.onnx.is_in_onnx_export():
            return _OnnxLrn.apply(x, self.size, self.alpha, self.beta)
        return super().forward(x)


class Concat(nn.Module):
    def forward(self, *parts):
        return torch.cat(parts, 1)


class Add(nn.Module):
    def forward(self, first, second):
        return first + second


def _convolution(x, num_output, kernel_size, stride, pad, weight_filler, group=1, bias_term=True):
    module = nn.Conv2d(x.shape[1], num_output, *kernel_size, *stride, *pad, groups=group, bias=bias_term)
    nn.init.kaiming_normal_(module.weight)
    return module


def _pooling(x, pool, kernel_size=None, stride=1, pad=0, global_pooling=False):
    if global_pooling:
        return nn.AdaptiveAvgPool2d(1)
    return (nn.MaxPool2d if pool == "MAX" else nn.AvgPool2d)(kernel_size, stride, pad, ceil_mode=True)


MODULES = {
    "BatchNorm": lambda x: nn.BatchNorm2d(x.shape[1]),
    "Concat": lambda x: Concat(),
    "Convolution": _convolution,
    "Dropout": lambda x, dropout_ratio: nn.Dropout(dropout_ratio),
    "Eltwise": lambda x: Add(),
    "InnerProduct": lambda x, num_output, **_: nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), num_output)),
    "LRN": lambda x, local_size, alpha, beta: Lrn(local_size, alpha, beta),
    "Pooling": _pooling,
    "ReLU": lambda x: nn.ReLU(inplace=True),
    "Scale": lambda x, bias_term: nn.Identity(),
    "Softmax": lambda x: nn.Softmax(1),
}


class TorchNet(nn.Module):
    def __init__(self, layers, example):
        super().__init__()
        self.steps = [(layer["bottom"], layer["top"][0]) for layer in layers]
        self.parts = nn.ModuleList()
        blobs = {"data": example}
        with torch.no_grad():
            for layer, (bottoms, top) in zip(layers, self.steps):
                settings = next((value for name, value in layer.items() if name.endswith("_param")), {})
                self.parts.append(MODULES[layer["type"]](blobs[bottoms[0]], **settings).eval())
                blobs[top] = self.parts[-1](*(blobs[name] for name in bottoms))

    def forward(self, x):
        blobs = {"data": x}
        for part, (bottoms, top) in zip(self.parts, self.steps):
            blobs[top] = part(*(blobs[name] for name in bottoms))
        return blobs[top].flatten(1)
