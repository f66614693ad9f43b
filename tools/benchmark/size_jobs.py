"""A detector through OpenCV's interface, on frames that each have a size of their own."""

import time

import numpy as np

FRAMES = 25  # in one timed batch, so that an occasional new plan counts
MEAN = np.float32([104, 117, 123])[:, None, None]


def sizes(side, seed=0):
    """Every height and width within a quarter of `side`, shuffled."""
    lengths = range(side * 3 // 4, side * 5 // 4 + 1)
    pairs = [(height, width) for height in lengths for width in lengths]
    return [pairs[index] for index in np.random.default_rng(seed).permutation(len(pairs))]


def job(engine, prototxt, weights, photo, side, scale, fixed, frames=FRAMES):
    """Returns the mean time of a frame. `fixed` keeps to one size. After the last new size, they come round again."""
    if engine == "opencv":
        from cv2 import dnn
    else:
        from caffelite import dnn
    net, picture = dnn.readNetFromCaffe(prototxt, weights), (np.load(photo) - MEAN) * np.float32(scale)
    outputs, upcoming, done = net.getUnconnectedOutLayersNames(), [fixed] if fixed else sizes(side), 0

    def frame(height, width):
        rows, columns = (np.arange(new) * old // new for new, old in zip((height, width), picture.shape[1:]))
        blob = np.ascontiguousarray(picture[None, :, rows][..., columns])
        start = time.perf_counter()
        net.setInput(blob)
        net.forward(outputs)
        return time.perf_counter() - start

    def run():
        nonlocal done
        done += frames
        return [np.mean([frame(*upcoming[index % len(upcoming)]) for index in range(done - frames, done)])]

    frame(side * 5 // 4 + 1, side * 5 // 4 + 1)  # loads the kernels and packs the weights
    return run
