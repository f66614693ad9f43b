"""What an OpenCV user would write for `caffelite predict`. Arguments: the net, the weights, a side, and images."""

import sys

import cv2

BATCH = 16

model, weights, side, *paths = sys.argv[1:]
net = cv2.dnn.readNetFromCaffe(model, weights)
for first in range(0, len(paths), BATCH):
    batch = paths[first : first + BATCH]
    net.setInput(cv2.dnn.blobFromImages([cv2.imread(path) for path in batch], 1, (int(side), int(side))))
    for path, scores in zip(batch, net.forward()):
        print(path, scores.ravel().argsort()[::-1][:5])
