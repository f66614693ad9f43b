"""`python -m caffelite.dnn` puts this folder on the path, so that `import cv2` finds the module in it first."""
