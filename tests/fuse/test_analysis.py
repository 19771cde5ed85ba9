"""The analyses that both back ends share: descriptions of products, and the reuse of memory."""

import numpy as np
import pytest
from onnx_ir import DataType

from ortgpu_helpers.fuse.analysis import matmul
from ortgpu_helpers.fuse.analysis.liveness import live_ranges, reuse_buffers
from ortgpu_helpers.fuse.analysis.matmul import Encoding, Granularity
from ortgpu_helpers.fuse.ir.expr import FLOAT, Buffer
from ortgpu_helpers.fuse.ir.program import extents
from tests.fuse.support import normal
from tests.fuse.test_growth import steps_of
from tests.fuse.test_quantised import layer, levels, scales

ABSENT, CHANNEL, BLOCK = Granularity.ABSENT, Granularity.CHANNEL, Granularity.BLOCK


def only_product(model):
    (product,) = filter(None, map(matmul.match, steps_of(model)))
    return product


@pytest.mark.parametrize(
    ("nodes", "weights", "encoding", "block"),
    [
        ("y = MatMul(v, w)", {"w": normal(32, 6)}, Encoding(FLOAT, 32), None),
        (
            "wf = DequantizeLinear(w, s, z)  y = MatMul(v, wf)",
            {"w": levels(32, 6), "s": scales(6), "z": levels(6)},
            Encoding(DataType.INT8, 8, CHANNEL, CHANNEL),
            None,
        ),
        (
            "wf = DequantizeLinear <axis=0, block_size=8> (w, s, z)  y = MatMul(v, wf)",
            {"w": levels(32, 6), "s": scales(4, 6), "z": levels(4, 6)},
            Encoding(DataType.INT8, 8, BLOCK, BLOCK),
            8,
        ),
        (
            "y = ms.MatMulNBits <K=32, N=6, bits=4, block_size=16> (v, w, s)",
            {"w": levels(6, 2, 8, dtype="u1"), "s": scales(6, 2)},
            Encoding(DataType.UINT8, 4, BLOCK, CHANNEL),
            16,
        ),
    ],
)
def test_a_product_tells_how_its_weights_are_stored(nodes, weights, encoding, block):
    product = only_product(layer(nodes, piece="3, 32", **weights))
    assert [extents(axes) for axes in (product.m, product.n, product.k)] == [(3,), (6,), (32,)]
    assert product.left_operand.encoding == Encoding(FLOAT, 32, ABSENT, ABSENT)
    right = product.right_operand
    assert (right.encoding, right.block) == (encoding, block)
    assert right.stored.buffer.nbytes == weights["w"].nbytes


def test_a_product_has_batch_axes_and_several_summed_axes():
    node = 'y = Einsum <equation="bmij,bijn->bmn"> (v, w)'
    model = layer(node, piece="2, 3, 4, 5", w=np.ones((2, 4, 5, 6), "f4"))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    model.graph.node[0].attribute[1].g.output[0].type.tensor_type.ClearField("shape")
    product = only_product(model)
    groups = product.batch, product.m, product.n, product.k
    assert [extents(axes) for axes in groups] == [(2,), (3,), (6,), (4, 5)]


def test_buffers_share_memory_only_if_they_are_alike_and_never_live_together():
    a, b, c, long = (Buffer(f"v{k}", "local", FLOAT, (n,)) for k, n in enumerate((4, 4, 4, 8)))
    ranges = live_ranges([(0, a), (1, a), (1, b), (2, b), (2, long), (2, c)])
    assert reuse_buffers(ranges, lambda buffer: buffer.shape) == {a: a, b: b, long: long, c: a}
