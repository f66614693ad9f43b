"""The benchmarks' nets. Each function takes the input's top, and returns that of the class scores."""

from caffelite import NetSpec
from caffelite import layers as L
from caffelite import params as P

MAX, AVE = P.Pooling.MAX, P.Pooling.AVE


def conv(x, outputs, kernel, stride=1, pad=0, **settings):
    filler = {"type": "msra"}
    return L.Convolution(
        x, num_output=outputs, kernel_size=kernel, stride=stride, pad=pad, weight_filler=filler, **settings
    )


def relu(x):
    return L.ReLU(x, in_place=True)


def same(x, outputs, kernel, stride=1, **settings):
    return relu(conv(x, outputs, kernel, stride, kernel // 2, **settings))


def normalized(x, outputs, kernel, stride=1, bias_term=False, **settings):
    x = conv(x, outputs, kernel, stride, kernel // 2, bias_term=bias_term, **settings)
    return L.Scale(L.BatchNorm(x, in_place=True), bias_term=True, in_place=True)


def pool(x, kernel=3, stride=2, method=MAX, pad=0):
    return L.Pooling(x, pool=method, kernel_size=kernel, stride=stride, pad=pad)


def average(x):
    return L.Pooling(x, pool=AVE, global_pooling=True)


def lrn(x):
    return L.LRN(x, local_size=5, alpha=1e-4, beta=0.75)


def dense(x, outputs):
    return L.InnerProduct(x, num_output=outputs, weight_filler={"type": "xavier"})


def dropout(x, ratio=0.5):
    return L.Dropout(x, dropout_ratio=ratio, in_place=True)


def fc_head(x, width=4096, classes=1000):
    for _ in range(2):
        x = dropout(relu(dense(x, width)))
    return dense(x, classes)


def mlp(x):
    return fc_head(x, 800, 10)


def lenet(x):
    for outputs in (20, 50):
        x = pool(conv(x, outputs, 5), 2)
    return dense(relu(dense(x, 500)), 10)


def cifar_quick(x):
    x = relu(pool(conv(x, 32, 5, pad=2)))
    for outputs in (32, 64):
        x = pool(same(x, outputs, 5), method=AVE)
    return dense(dense(x, 64), 10)


def alexnet(x):
    x = pool(lrn(relu(conv(x, 96, 11, 4))))
    x = pool(lrn(same(x, 256, 5, group=2)))
    return fc_head(pool(same(same(same(x, 384, 3), 384, 3, group=2), 256, 3, group=2)))


def vgg16(x, width=64):
    for factor, depth in ((1, 2), (2, 2), (4, 3), (8, 3), (8, 3)):
        for _ in range(depth):
            x = same(x, factor * width, 3)
        x = pool(x, 2)
    return fc_head(x, 64 * width)


INCEPTION_STAGES = (
    [(64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)],
    [
        (192, 96, 208, 16, 48, 64),
        (160, 112, 224, 24, 64, 64),
        (128, 128, 256, 24, 64, 64),
        (112, 144, 288, 32, 64, 64),
        (256, 160, 320, 32, 128, 128),
    ],
    [(256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)],
)


def googlenet(x):
    x = lrn(same(same(lrn(pool(same(x, 64, 7, 2))), 64, 1), 192, 3))
    for stage in INCEPTION_STAGES:
        x = pool(x)
        for ones, before_threes, threes, before_fives, fives, pooled in stage:
            x = L.Concat(
                same(x, ones, 1),
                same(same(x, before_threes, 1), threes, 3),
                same(same(x, before_fives, 1), fives, 5),
                same(pool(x, 3, 1, pad=1), pooled, 1),
            )
    return dense(dropout(average(x), 0.4), 1000)


def squeezenet(x):
    x = relu(conv(x, 64, 3, 2))
    for stage in ((16, 16), (32, 32), (48, 48, 64, 64)):
        x = pool(x)
        for width in stage:
            x = same(x, width, 1)
            x = L.Concat(same(x, 4 * width, 1), same(x, 4 * width, 3))
    return average(same(dropout(x), 1000, 1))


def resnet(x, depths=(3, 4, 6, 3), bottleneck=True):
    x = pool(relu(normalized(x, 64, 7, 2, bias_term=True)))
    for stage, depth in enumerate(depths):
        width = 64 << stage
        outputs = 4 * width if bottleneck else width
        for block in range(depth):
            stride = 2 if stage and not block else 1
            shortcut = normalized(x, outputs, 1, stride) if not block and (stage or bottleneck) else x
            if bottleneck:
                x = normalized(relu(normalized(relu(normalized(x, width, 1, stride)), width, 3)), outputs, 1)
            else:
                x = normalized(relu(normalized(x, width, 3, stride)), outputs, 3)
            x = relu(L.Eltwise(shortcut, x))
    return dense(average(x), 1000)


def resnet18(x):
    return resnet(x, (2, 2, 2, 2), bottleneck=False)


def mobilenet(x):
    x, channels = relu(normalized(x, 32, 3, 2)), 32
    for outputs in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        x = relu(normalized(x, channels, 3, 2 if outputs > channels > 32 else 1, group=channels))
        x, channels = relu(normalized(x, outputs, 1)), outputs
    return conv(average(x), 1000, 1)


def mobilenet_v2(x):
    """With ReLU for ReLU6, which BVLC Caffe lacks."""
    x, channels = relu(normalized(x, 32, 3, 2)), 32
    for outputs, depth, stride in (
        (16, 1, 1),
        (24, 2, 2),
        (32, 3, 2),
        (64, 4, 2),
        (96, 3, 1),
        (160, 3, 2),
        (320, 1, 1),
    ):
        for block in range(depth):
            width = channels if outputs == 16 else 6 * channels
            y = x if width == channels else relu(normalized(x, width, 1))
            y = normalized(relu(normalized(y, width, 3, 1 if block else stride, group=width)), outputs, 1)
            x, channels = L.Eltwise(x, y) if block else y, outputs
    return conv(average(relu(normalized(x, 1280, 1))), 1000, 1)


def nin(x):
    for outputs, kernel, stride, pad in ((96, 11, 4, 0), (256, 5, 1, 2), (384, 3, 1, 1)):
        x = pool(same(same(relu(conv(x, outputs, kernel, stride, pad)), outputs, 1), outputs, 1))
    return average(same(same(same(dropout(x), 1024, 3), 1024, 1), 1000, 1))


def face_net(x):
    """The shape of MTCNN's third net, with one of its heads."""
    for outputs, window in ((32, 3), (64, 3), (64, 2)):
        x = pool(L.PReLU(conv(x, outputs, 3), in_place=True), window)
    return dense(L.PReLU(dropout(dense(L.PReLU(conv(x, 128, 2), in_place=True), 256), 0.25), in_place=True), 2)


NETS = {
    "fc-head": (fc_head, (256, 6, 6)),
    "mlp": (mlp, (784,)),
    "lenet": (lenet, (1, 28, 28)),
    "cifar-quick": (cifar_quick, (3, 32, 32)),
    "alexnet": (alexnet, (3, 227, 227)),
    "googlenet": (googlenet, (3, 224, 224)),
    "squeezenet": (squeezenet, (3, 227, 227)),
    "mobilenet": (mobilenet, (3, 224, 224)),
    "resnet50": (resnet, (3, 224, 224)),
    "vgg16": (vgg16, (3, 224, 224)),
    "resnet18": (resnet18, (3, 224, 224)),
    "nin": (nin, (3, 224, 224)),
    "mobilenet-v2": (mobilenet_v2, (3, 224, 224)),
}


def net_message(body, shape, train=False, source=None):
    """From "data" to "prob", or with "label" to "loss". `source` has the two tops of a data layer, to replace Input."""
    spec = NetSpec()
    spec.data, label = source or (L.Input(shape={"dim": list(shape)}), L.Input(shape={"dim": [shape[0]]}))
    spec.scores = body(spec.data)
    if train or source:
        spec.label = label
        spec.loss = L.SoftmaxWithLoss(spec.scores, spec.label)
    else:
        spec.prob = L.Softmax(spec.scores)
    return spec.to_proto()


def solver_text(net_file, settings="momentum: 0.9"):
    return (
        f'net: "{net_file}" base_lr: 1e-4 weight_decay: 5e-4 lr_policy: "fixed" max_iter: 1000000 '
        f"snapshot_after_train: false solver_mode: CPU {settings}"
    )
