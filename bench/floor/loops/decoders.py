"""Llama-like decoders from `bench.decoders`, with float32, int8 or int4 weights.

The quantised products have the nodes that ORT's quantisers write. A "tokens" case generates from a
prompt of one token, and a "prompt" case takes a single step over a long prompt.
"""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from bench.decoders import models

from ..cases import COARSE_ERROR, ROUNDING_ERROR, Case, Feeds, Loop, Outputs, Sizes, close
from ..graph import MICROSOFT

Replacement = tuple[list[onnx.NodeProto], dict[str, Any]]
Quantiser = Callable[[str, Any, str], Replacement]
"""Takes a product's input, its matrix and its output. Returns new nodes and their weights."""

_BLOCK = 32  # int4 weights that share a scale

_SMALL = models.Case("small", "llama", 4, 4, 2, 768, 2048)
_WIDE = models.Case("wide", "llama", 4, 12, 4, 2048, 8192)  # over 16 MiB, even in int4
_DEEP = models.Case("deep", "llama", 30, 3, 1, 512, 4096)  # over 1,000 nodes
_LONG = models.Case("long", "llama", 120, 2, 1, 256, 1024)  # about 7,000 nodes


def _int8(x: str, matrix: Any, y: str) -> Replacement:
    step = np.abs(matrix).max() / 63  # 7 bits, since ORT's sums of 8-bit products saturate on AVX2
    weights = {
        f"{y}_weights": np.rint(matrix / step).astype("i1"),
        f"{y}_step": np.array(step, "f4"),
        f"{y}_origin": np.array(0, "i1"),
    }
    rounded, scale, zero = f"{y}_rounded", f"{y}_scale", f"{y}_zero"
    operands = [rounded, f"{y}_weights", zero, f"{y}_origin"]
    nodes = [
        helper.make_node("DynamicQuantizeLinear", [x], [rounded, scale, zero]),
        helper.make_node("MatMulInteger", operands, [f"{y}_sums"]),
        helper.make_node("Cast", [f"{y}_sums"], [f"{y}_floats"], to=TensorProto.FLOAT),
        helper.make_node("Mul", [scale, f"{y}_step"], [f"{y}_factor"]),
        helper.make_node("Mul", [f"{y}_floats", f"{y}_factor"], [y]),
    ]
    return nodes, weights


def _int4(x: str, matrix: Any, y: str, level: int = 4) -> Replacement:
    rows, columns = matrix.shape
    blocks = matrix.T.reshape(columns, rows // _BLOCK, _BLOCK)
    steps = np.abs(blocks).max(axis=2, keepdims=True) / 7
    codes = (np.rint(blocks / steps) + 8).astype("u1")
    weights = {
        f"{y}_weights": codes[..., ::2] | codes[..., 1::2] << 4,
        f"{y}_steps": steps[..., 0],
    }
    sizes: dict[str, Any] = {"K": rows, "N": columns, "bits": 4, "block_size": _BLOCK}
    node = helper.make_node(
        "MatMulNBits", [x, *weights], [y], domain=MICROSOFT, accuracy_level=level, **sizes
    )
    return [node], weights


def _quantise(model: onnx.ModelProto, quantiser: Quantiser) -> None:
    """Replace each product by a weight in the body of the model's loop."""
    body = model.graph.node[-1].attribute[0].g
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    nodes = []
    for node in body.node:
        if node.op_type not in ("MatMul", "Gemm") or node.input[1] not in weights:
            nodes.append(node)
            continue
        # The only Gemm is the output layer, whose matrix is also the table of embeddings.
        matrix = weights[node.input[1]].T if node.op_type == "Gemm" else weights.pop(node.input[1])
        new_nodes, new_weights = quantiser(node.input[0], matrix, node.output[0])
        nodes += new_nodes
        weights |= new_weights
    body.CopyFrom(helper.make_graph(nodes, body.name, body.input, body.output))
    del model.graph.initializer[:]
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    model.opset_import.append(helper.make_opsetid(MICROSOFT, 1))


def _stack_scores(model: onnx.ModelProto) -> None:
    """Make the second output the scores after every step, and not only after the last."""
    loop = model.graph.node[-1]
    body, describe = loop.attribute[0].g, helper.make_tensor_value_info
    _condition, _tokens, scores, *_ = body.output
    body.node.append(helper.make_node("Identity", [scores.name], ["step_scores"]))
    body.output.append(describe("step_scores", TensorProto.FLOAT, [None] * 2))
    loop.output.append("scores")
    model.graph.output[1].CopyFrom(describe("scores", TensorProto.FLOAT, [None] * 3))


def _same_search(actual: Outputs, expected: Outputs, error: float) -> bool:
    """Return whether the scores agree up to and including the first step whose tokens differ.

    If they do, that step was a near tie, and the later steps cannot be compared.
    """
    (tokens, scores), (expected_tokens, expected_scores) = actual, expected
    if tokens.shape != expected_tokens.shape:
        return False
    differing = np.flatnonzero((tokens != expected_tokens).any(axis=0))
    steps = differing[0] + 1 if differing.size else tokens.shape[1]
    return close([scores[:steps]], [expected_scores[:steps]], error)


def _build(
    shape: models.Case, quantiser: Quantiser | None, prompt: int, steps: int, quick: bool
) -> Case:
    if quick:
        shape = replace(shape, layers=1, heads=2, cached_heads=1, head=16, inner=64, vocabulary=61)
        prompt, steps = min(prompt, 5), min(steps, 3)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        models.save(shape, path)
        model = onnx.load(path)
    _stack_scores(model)
    if quantiser:
        _quantise(model, quantiser)

    def feeds_for(sizes: Sizes) -> Feeds:
        return replace(shape, prompt=sizes["prompt"], steps=sizes["steps"]).feeds(batch=1)

    agrees = partial(_same_search, error=COARSE_ERROR if quantiser else ROUNDING_ERROR)
    return Case(model, feeds_for, {"prompt": prompt, "steps": steps}, agrees)


def _decoder(
    name: str, shape: models.Case, quantiser: Quantiser | None, prompt: int = 1, steps: int = 1
) -> Loop:
    return Loop(name, partial(_build, shape, quantiser, prompt, steps))


LOOPS = [
    _decoder("float32 decoder, small", _SMALL, None, prompt=32, steps=16).also("cold"),
    _decoder("float32 decoder, wide, tokens", _WIDE, None, steps=8).also("memory"),
    _decoder("float32 decoder, wide, prompt", _WIDE, None, prompt=64),
    _decoder("int4 decoder, small, tokens", _SMALL, _int4, steps=32),
    _decoder("int4 decoder, small, level 0, tokens", _SMALL, partial(_int4, level=0), steps=32),
    _decoder("int4 decoder, wide, tokens", _WIDE, _int4, steps=16).also("warm", "memory"),
    _decoder("int4 decoder, wide, prompt", _WIDE, _int4, prompt=64),
    _decoder("int4 decoder, deep, tokens", _DEEP, _int4, steps=16).also("warm", "memory"),
    _decoder("int4 decoder, deep, prompt", _DEEP, _int4, prompt=64),
    _decoder("int8 decoder, wide, tokens", _WIDE, _int8, steps=16).also("memory"),
    _decoder("int8 decoder, wide, prompt", _WIDE, _int8, prompt=64),
    _decoder("int8 decoder, deep, tokens", _DEEP, _int8, steps=16),
    _decoder("int8 decoder, deep, prompt", _DEEP, _int8, prompt=64),
    replace(_decoder("float32 decoder, 7,000 nodes", _LONG, None, 4, 4), parts=("warm",)),
]
