"""Small ONNX models, written in ONNX's text syntax."""

import numpy as np
import onnx
import onnx.parser


def model(body, inputs=None, opset=17, outputs="y", **constants):
    """`body` lists the nodes. A constant is an array, a list, or a tuple for random values of that shape."""
    random = np.random.default_rng(0)
    declared = ", ".join(f"float[{shape}] {name}" for name, shape in (inputs or {"x": "N,4,9,8"}).items())
    results = ", ".join(f"float {name}" for name in outputs.split())
    nodes = body.replace(";", "\n")
    proto = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : {opset}]> net ({declared}) => ({results}) {{ {nodes} }}'
    )
    for output in proto.graph.output:
        output.ClearField("type")
    for name, values in constants.items():
        array = np.asarray(random.uniform(-1, 1, values) if isinstance(values, tuple) else values)
        proto.graph.initializer.append(
            onnx.numpy_helper.from_array(array.astype(np.float32) if array.dtype.kind == "f" else array, name)
        )
    return proto
