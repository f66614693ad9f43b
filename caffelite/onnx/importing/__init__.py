"""From ONNX to Caffe.

`model` walks the nodes at one input size. Whatever is known then, such as arithmetic on shapes, is computed at once.
For each other node, a converter adds layers to a `Draft`. A converter may look back and read an earlier node's input,
since `tidying` drops the layers that nothing reads. `naming` then writes the prototxt.
"""
