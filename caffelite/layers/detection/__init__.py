"""The layers of SSD and Fast R-CNN."""
