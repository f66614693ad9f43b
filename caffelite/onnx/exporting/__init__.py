"""From Caffe to ONNX. Each layer type has a small converter that reads the layer's resolved settings."""
