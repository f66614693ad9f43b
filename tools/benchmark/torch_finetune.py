"""Fine-tunes timm's ResNet-18 in PyTorch, as the peer of `finetune.py`. It prints the best validation accuracy.

Each image is decoded once, on all cores, and kept as bytes; a JPEG for training is decoded at a smaller size. A frozen
net runs once for each image, with BatchNorm folded into its convolutions, and the classifier learns from the
standardised features. An unfrozen net learns by fused AdamW, with a warm-up and a cosine, and with BatchNorm in
training mode. All tensors lie channels-last.
"""

import argparse
import copy
import math
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

BATCH, SMALLEST_CROP, WARM_UP, WEIGHT_DECAY = 32, 0.6, 0.1, 0.01
MEAN, DEVIATION = (255 * torch.tensor(each).view(3, 1, 1) for each in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        y += self.downsample(x)
        return y.relu_()


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(64, width // 2), width), Block(width, width)) for width in (64, 128, 256, 512)
        )

    def forward(self, x):
        x = functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        return self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3))


def folded(body):
    """A copy for inference, in which each BatchNorm is part of the convolution before it."""
    body = copy.deepcopy(body).eval()
    for module in list(body.modules()):
        children = list(module.named_children())
        for (conv_name, conv), (name, norm) in pairwise(children):
            if isinstance(norm, nn.BatchNorm2d):
                setattr(module, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(module, name, nn.Identity())
    return body.to(memory_format=torch.channels_last)


class Images:
    def __init__(self, folder, size, resize, drafts):
        self.size, self.resize, classes = size, resize, sorted(Path(folder).iterdir())
        files = [(path, label) for label, each in enumerate(classes) for path in sorted(each.iterdir())]
        self.drafts = drafts
        self.classes, self.labels = len(classes), torch.tensor([label for _, label in files])
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            self.images = list(pool.map(self._read, [path for path, _ in files]))

    def _read(self, path):
        image = Image.open(path)
        size = [side * self.resize // min(image.size) for side in image.size]
        if self.drafts:
            image.draft(None, size)
        return image.convert("RGB").resize(size, Image.BICUBIC)

    def centre(self, image):
        left, top = ((side - self.size) // 2 for side in image.size)
        return image.crop((left, top, left + self.size, top + self.size))

    def augmented(self, image):
        side = min(image.size) * math.sqrt(np.random.uniform(SMALLEST_CROP, 1))
        left, top = (np.random.uniform(0, length - side) for length in image.size)
        image = image.resize((self.size, self.size), Image.BILINEAR, (left, top, left + side, top + side))
        return image.transpose(Image.FLIP_LEFT_RIGHT) if np.random.random() < 0.5 else image

    def batch(self, rows, view):
        pixels = torch.from_numpy(np.stack([view(self.images[row]) for row in rows]))
        return pixels.permute(0, 3, 1, 2).float().sub_(MEAN).div_(DEVIATION)

    @torch.no_grad()
    def features(self, body):
        batches = torch.arange(len(self.labels)).split(BATCH)
        return torch.cat([body(self.batch(rows, self.centre)) for rows in batches])


def fit(model, groups, batch_of, labels, epochs, validate):
    """Train, and return the best epoch's accuracy and weights."""
    steps = math.ceil(len(labels) / BATCH)
    total, rising = epochs * steps, math.ceil(WARM_UP * epochs * steps)
    optimizer = torch.optim.AdamW(groups, weight_decay=WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda n: (n + 1) / rising if n < rising else (1 + math.cos(math.pi * (n - rising) / (total - rising))) / 2,
    )
    best = (-1, None)
    for _ in range(epochs):
        for rows in torch.randperm(len(labels)).tensor_split(steps):
            optimizer.zero_grad()
            functional.cross_entropy(model(batch_of(rows)), labels[rows]).backward()
            optimizer.step()
            schedule.step()
        with torch.no_grad():
            if (accuracy := validate()) >= best[0]:
                best = accuracy, copy.deepcopy(model.state_dict())
    return best


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    for name in ("weights", "train", "validation", "output"):
        flags.add_argument(name)
    for name in ("size", "resize", "epochs", "seed"):
        flags.add_argument(f"--{name}", type=int, required=True)
    flags.add_argument("--unfrozen", action="store_true", help="train all layers, on random crops and flips")
    flags.add_argument("--lr", type=float, default=2e-3, help="of the body")
    flags.add_argument("--classifier_lr", type=float, default=3e-3)
    args = flags.parse_args()
    torch.manual_seed(args.seed)
    np.random.seed(args.seed)
    with torch.device("meta"):
        body = Body()
    kept = {name: values for name, values in load_file(args.weights).items() if not name.startswith("fc.")}
    body.load_state_dict(kept, assign=True)
    train, held = (Images(each, args.size, args.resize, each == args.train) for each in (args.train, args.validation))
    head = nn.Linear(512, train.classes)
    groups = [{"params": head.parameters(), "lr": args.classifier_lr}]

    def accuracy_of(features):
        return (head(features).argmax(1) == held.labels).float().mean().item()

    if args.unfrozen:
        model = nn.Sequential(body.to(memory_format=torch.channels_last), head)
        accuracy, weights = fit(
            model,
            [*groups, {"params": body.parameters(), "lr": args.lr}],
            lambda rows: train.batch(rows, train.augmented),
            train.labels,
            args.epochs,
            lambda: accuracy_of(held.features(folded(body))),
        )
    else:
        frozen = folded(body)
        x, held_x = train.features(frozen), held.features(frozen)
        mean, deviation = x.mean(0), x.std(0) + 0.1 * x.std(0).mean()
        x, held_x = (x - mean) / deviation, (held_x - mean) / deviation
        accuracy, weights = fit(head, groups, x.__getitem__, train.labels, args.epochs, lambda: accuracy_of(held_x))
        weights |= kept | {"mean": mean, "deviation": deviation}
    torch.save(weights, args.output)
    print(f"accuracy {accuracy:.2%}")


if __name__ == "__main__":
    main()
