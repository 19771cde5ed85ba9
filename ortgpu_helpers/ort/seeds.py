"""Gives a fused loop's random draws a seed that follows `onnxruntime.set_seed`.

ONNX Runtime (ORT) has no call that reads its seed. But each of its random kernels takes that seed
when its session opens, so the numbers of a one-node model stand for it.
"""

import hashlib
from functools import cache

import onnx.parser


@cache
def _drawing_model() -> bytes:
    text = """<ir_version: 8, opset_import: ["": 17]>
        draw () => (double[2] y) { y = RandomUniform <shape = [2], dtype = 11> () }"""
    return onnx.parser.parse_model(text).SerializeToString()


def first_seed(node_name: str) -> int:
    """Return 64 bits that depend only on ORT's present seed and on a node's name."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(_drawing_model(), options, ["CPUExecutionProvider"])
    (numbers,) = session.run(None, {})
    return int.from_bytes(hashlib.sha256(numbers.tobytes() + node_name.encode()).digest()[:8])
