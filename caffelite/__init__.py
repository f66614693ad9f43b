"""A Caffe-compatible prototxt interpreter and trainer."""
