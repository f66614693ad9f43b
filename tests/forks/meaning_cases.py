"""Layers that mean something else in one fork, with nothing in the file to say so. caffelite is told the fork."""

from forks.harness import Cases, layer, opencv

CASES = Cases()
GRID = {"map": (1, 1, 3, 4), "image": (1, 1, 96, 120)}

for fork, settings in (
    ("textboxes", "min_size: 30.5 max_size: 60.5 aspect_ratio: 2 aspect_ratio: 5 flip: false"),
    ("textboxes", "min_size: 50 aspect_ratio: 3 clip: false variance: [0.1, 0.1, 0.2, 0.2]"),
    ("faceboxes", "min_size: [32, 64, 128] step: 32 variance: [0.1, 0.1, 0.2, 0.2]"),
    ("faceboxes", "min_size: 40.5 max_size: 70 aspect_ratio: 2 clip: true"),
):
    body = layer("PriorBox", "map image", "y", f"prior_box_param {{ {settings} }}")
    CASES.add(f"{fork}-PriorBox", GRID, body, fork=fork)

for settings in (
    "min_size: 50.9 aspect_ratio: 2",
    "width: [9, 70] height: [20, 7.5] offset_w: [0.2, 0.5] offset_h: [1, 0.3]",
):
    body = layer("PriorBox", "map image", "y", f"prior_box_param {{ {settings} variance: 0.1 }}")
    CASES.add("opencv-PriorBox", GRID, body, fork="opencv", oracle=opencv)

# The offsets move some boxes out of the image.
body = layer("PriorBox", "map image", "priors", "prior_box_param { min_size: 40 variance: 0.2 }", "priors")
settings = "detection_output_param { num_classes: 2 code_type: CENTER_SIZE nms_param { nms_threshold: 0.3 } }"
body += layer("DetectionOutput", "loc conf priors", "y", settings)
HEADS = {**GRID, "loc": (1, 96), "conf": (1, 48)}
CASES.add("textboxes-DetectionOutput", HEADS, body, feeds={"conf": "unit"}, fork="textboxes")


def convolution(kind, bottom, top, window):
    return layer(kind, bottom, top, f"convolution_param {{ num_output: 2 {window} }}", top)


# Two side outputs, of which the second is cut to the first, which is a crop itself.
for padding in ("pad: 5", "pad_h: 3 pad_w: 6"):
    body = convolution("Convolution", "a", "fine", f"kernel_size: 3 {padding}")
    body += layer("ReLU", "fine", "fine", name="relu") + layer("Crop", "fine a", "side", name="crop")
    body += layer("Pooling", "fine", "coarse", "pooling_param { kernel_size: 2 stride: 2 }", "pool")
    body += convolution("Deconvolution", "coarse", "up", "kernel_size: 4 stride: 2")
    body += layer("Crop", "up side", "y", name="crop")
    CASES.add("hed-Crop", {"a": (2, 3, 9, 8)}, body, "a", outputs="y side", fork="hed")
