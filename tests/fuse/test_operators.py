"""Operators against NumPy and ONNX's own cases, over types and special values."""

import math
import re
import warnings
from collections import Counter
from functools import cache

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

from ortgpu_helpers import device
from ortgpu_helpers.fuse.ir.expr import DTYPES
from ortgpu_helpers.fuse.lower.functions import is_function
from ortgpu_helpers.fuse.lower.operators import OPERATORS, random
from tests.fuse.support import Fused, assert_same, parse

FLOATS = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
SPECIAL = [0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 3, 20, -30, 1e-40, np.inf, -np.inf, np.nan]


def type_name(dtype):
    return onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).lower()


def check(gpu, a, b, answers, exact=False, **weights):
    """Runs every node in one Scan over the rows of `a` and `b`. Each answer is for all rows."""
    rank = a.ndim - 1
    declared = [f"{type_name(x.dtype)}[{','.join('?' * x.ndim)}]" for x in answers.values()]
    names, piece = (
        [f"y{k}" for k in range(len(answers))],
        f"{type_name(a.dtype)}[{','.join('?' * rank)}]",
    )
    rows = piece.replace("[", "[?,")
    text = f"""g ({rows} A, {rows} B) => ({", ".join(map("{} {}".format, declared, names))}) {{
      {", ".join(names)} = Scan(A, B) <num_scan_inputs=2, body=s ({piece} a, {piece} b)
        => ({", ".join(f"z{name}" for name in names)}) {{
        {" ".join(f"z{name} = {node}" for name, node in zip(names, answers, strict=True))} }}> }}"""
    results = Fused(parse(text, 28, **weights), gpu)(a, b)
    assert_same(
        results,
        answers.values(),
        list(answers),
        rtol=1e-12 if a.itemsize == 8 else 2e-6,
        atol=1e-37,
    )
    for node, got, want in zip(answers, results, answers.values(), strict=True):
        if exact and got.dtype.kind not in "biu":
            numbers = ~np.isnan(want.astype(float))
            assert got[numbers].tobytes() == want[numbers].tobytes(), node


def pairs(values, dtype):
    return [np.ascontiguousarray(x) for x in np.meshgrid(*[np.array(values).astype(dtype)] * 2)]


def comparisons(x, y):
    return {
        "Equal(a, b)": x == y,
        "Less(a, b)": x < y,
        "LessOrEqual(a, b)": x <= y,
        "Greater(a, b)": x > y,
        "GreaterOrEqual(a, b)": x >= y,
    }


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_arithmetic_rounds_as_ieee_says(gpu, dtype):
    a, b = pairs(SPECIAL, dtype)
    x, y = (v.astype(np.result_type(np.float32, dtype)) for v in (a, b))
    numbers = {
        "Add(a, b)": x + y,
        "Sub(a, b)": x - y,
        "Mul(a, b)": x * y,
        "Div(a, b)": x / y,
        "Neg(a)": -x,
        "Abs(a)": abs(x),
        "Sqrt(a)": np.sqrt(x),
        "Reciprocal(a)": 1 / x,
        "Floor(a)": np.floor(x),
        "Ceil(a)": np.ceil(x),
        "Round(a)": np.rint(x),
    }
    truths = comparisons(x, y) | {
        "IsNaN(a)": np.isnan(x),
        "IsInf <detect_positive=0> (a)": np.isneginf(x),
        "Cast <to=9> (a)": x != 0,
    }
    check(gpu, a, b, {node: v.astype(dtype) for node, v in numbers.items()} | truths, exact=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_functions_keep_nan_and_infinities(gpu, dtype):
    a, b = pairs([v for v in SPECIAL if v != 1e-40], dtype)
    x, y = a.astype(float), b.astype(float)
    library = "Exp Log Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Sign".split()
    answers = {f"{name}(a)": getattr(np, name.lower())(x) for name in library} | {
        "Erf(a)": np.vectorize(math.erf)(x),
        "Pow(a, b)": x**y,
        "Mod <fmod=1> (a, b)": np.fmod(x, y),
        "Mod(a, b)": np.mod(x, y),
        "Min(a, b)": np.minimum(x, y),
        "Max(a, b, a)": np.maximum(x, y),
        "Relu(a)": np.maximum(x, 0),
        "Clip(a, low, high)": np.clip(x, -1, 2),
        "Sigmoid(a)": 1 / (1 + np.exp(-x)),
        "Softplus(a)": np.logaddexp(x, 0),
        "Elu <alpha=2.0> (a)": np.where(x < 0, 2 * np.expm1(x), x),
        "LeakyRelu <alpha=0.25> (a)": np.where(x < 0, x / 4, x),
        "Add(a, odd)": x + np.resize([np.inf, np.nan, -1], len(x)),
    }
    weights = {"low": -1, "high": 2, "odd": np.resize([np.inf, np.nan, -1], len(x))}
    weights = {name: np.array(v).astype(dtype) for name, v in weights.items()}
    check(gpu, a, b, {node: v.astype(dtype) for node, v in answers.items()}, **weights)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_round_and_divide_towards_zero(gpu, dtype):
    info = np.iinfo(dtype)
    edges = [info.max, info.max - 1, info.min or 4, 1, 2, 3, 7, 8, 63, 64]
    if info.min < 0:
        edges += [-1, -2, -7]
    a, b = pairs(np.array(edges, dtype), dtype)
    truncated = np.vectorize(
        lambda p, q: abs(p) // abs(q) * (1 if (p < 0) == (q < 0) else -1) % 2**64, "L"
    )
    answers = comparisons(a, b) | {
        "Add(a, b)": a + b,
        "Sub(a, b)": a - b,
        "Mul(a, b)": a * b,
        "Div(a, b)": truncated(a.astype(object), b.astype(object)).astype(dtype),
        "Mod(a, b)": np.mod(a, b),
        "Mod <fmod=1> (a, b)": np.fmod(a, b),
        "Abs(a)": abs(a),
        "Sign(a)": np.sign(a),
        "Max(a, b)": np.maximum(a, b),
        "BitwiseAnd(a, b)": a & b,
        "BitwiseOr(a, b)": a | b,
        "BitwiseXor(a, b)": a ^ b,
        "BitwiseNot(a)": ~a,
        'BitShift <direction="LEFT"> (a, b)': a << b,
        'BitShift <direction="RIGHT"> (a, b)': a >> b,
        "ArgMax <keepdims=0> (a)": a.argmax(1),
    }
    for other in (*INTEGERS, *FLOATS[:3], bool):
        answers[f"Cast <to={helper.np_dtype_to_tensor_dtype(np.dtype(other))}> (a)"] = a.astype(
            other
        )
    check(gpu, a, b, answers, exact=True)


def test_truth_values(gpu):
    a, b = pairs([False, True], bool)
    answers = {"And(a, b)": a & b, "Or(a, b)": a | b, "Xor(a, b)": a ^ b, "Not(a)": ~a}
    answers |= {"ReduceMax <keepdims=0> (b)": b.any(1), "Cast <to=10> (a)": a.astype(np.float16)}
    check(gpu, a, b, answers | {"Where(a, b, a)": a & b, "Equal(a, b)": a == b})


def test_casts_to_half_precision_round_once(gpu):
    halves = np.arange(0, 0x7C00, 61, dtype=np.uint16).view(np.float16)
    ties = (halves.astype(float) + np.nextafter(halves, np.float16(np.inf))) / 2
    ties = np.concatenate([ties, [65519.99, 65520, 1e300, 1e-300]])
    a = np.stack([ties, np.nextafter(ties, 0), -np.nextafter(ties, np.inf)])
    answers = {"Cast <to=10> (a)": a.astype(np.float16), "Cast <to=1> (a)": a.astype(np.float32)}
    check(gpu, a, a, answers, exact=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_reductions_keep_nan_and_accumulate_in_float32(gpu, dtype):
    a = np.random.default_rng(0).integers(1, 9, (3, 4, 700)).astype(dtype)
    a[0, 0, 300], a[0, 1], a[1, 2, 9], a[1, 3, 600] = np.nan, -np.inf, np.inf, 2000
    x = a.astype(float)
    top = np.nan_to_num(x.max(2, keepdims=True), posinf=0, neginf=0)
    answers = {
        "ReduceSum <keepdims=0> (a, last)": x.sum(2),
        "ReduceMean <keepdims=0> (a, last)": x.mean(2),
        "ReduceMin <keepdims=0> (a)": x.min((1, 2)),
        "ReduceMax(a, first)": x.max(1, keepdims=True),
        "ReduceL2 <keepdims=0> (a, last)": np.linalg.norm(x, axis=2),
        "ReduceLogSumExp(a, last)": np.log(np.exp(x - top).sum(2, keepdims=True)) + top,
        'Einsum <equation="ik,jk"> (a, b)': x @ x.transpose(0, 2, 1),
    }
    positions = {
        "ArgMax <axis=1, keepdims=0> (a)": x.argmax(2),
        "ArgMin <axis=1, keepdims=0, select_last_index=1> (a)": 699 - x[..., ::-1].argmin(2),
    }
    answers = {node: v.astype(dtype) for node, v in answers.items()} | positions
    check(gpu, a, a, answers, first=[0], last=[-1])


@cache
def onnx_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def arrays(values):
    return [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def in_a_loop(case):
    """The case's node as a body that runs once. Integers that give shapes become constants."""
    graph, (node,) = case.model.graph, case.model.graph.node
    inputs = dict(
        zip((value.name for value in graph.input), arrays(case.data_sets[0][0]), strict=True)
    )
    first = "BlackmanWindow ConstantOfShape HammingWindow HannWindow Range"
    second = """AffineGrid CenterCropPad CumProd CumSum Dropout Expand LogCumSumExp OneHot Pad
        Reshape Slice Split Squeeze Tile TopK Unpack Unsqueeze"""
    fixed = 0 if node.op_type in first.split() else None
    if node.op_type in second.split() or node.op_type.startswith("Reduce"):
        fixed = 1
    constants = [name for name in node.input[fixed:] if name] if fixed is not None else []
    go, step = (helper.make_tensor_value_info(*pair, []) for pair in (("go", 9), ("step", 7)))
    body = helper.make_graph([node], "body", [step, go], [go, *graph.output])
    names = [f"all_{value.name}" for value in graph.output]
    types = [value.type.tensor_type.elem_type for value in graph.output]
    weights = {name: inputs.pop(name) for name in constants} | {"once": np.array(1)}
    outer = helper.make_graph(
        [helper.make_node("Loop", ["once", ""], names, body=body)],
        "outer",
        [value for value in graph.input if value.name in inputs],
        [helper.make_tensor_value_info(*pair, None) for pair in zip(names, types, strict=True)],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items()],
    )
    opset = helper.make_opsetid("", max(case.model.opset_import[0].version, 11))
    return helper.make_model(outer, opset_imports=[opset]), list(inputs.values())


def fusable(case):
    """All but random cases, other types, masked layers, and forms that only opset 29 has."""
    values = (*case.model.graph.input, *case.model.graph.output)
    late = any(
        part in case.name
        for part in ("gemm_linear", "gemm_high_rank", "scatter_elements_mean", "scatternd_mean")
    )
    typed = all(value.type.tensor_type.elem_type in DTYPES for value in values)
    masked = "sequence_lens" in case.model.graph.node[0].input
    return typed and not late and not masked and not re.search("training|bernoulli", case.name)


def test_every_operator_passes_onnx_s_own_cases():
    met = Counter()
    for case in onnx_cases():
        nodes = case.model.graph.node if case.model else ()
        if len(nodes) != 1 or not fusable(case):
            continue
        op, opset = nodes[0].op_type, case.model.opset_import[0].version
        node = ir.Node(nodes[0].domain, op, [])
        if op in OPERATORS or (is_function(node, opset) and met[op] < 3):
            model, inputs = in_a_loop(case)
            expected = [np.asarray(x)[None] for x in arrays(case.data_sets[0][1])]
            assert_same(Fused(model)(*inputs), expected, [case.name] * len(expected), 1e-3)
            met[op] += 1
    assert met.keys() >= {name for name in OPERATORS if onnx.defs.has(name)} - {*random.OPERATORS}
    assert met.keys() >= {"GroupNormalization", "MeanVarianceNormalization", "RotaryEmbedding"}


def test_linear_attention_passes_onnx_s_own_cases():
    chosen = [c for c in onnx_cases() if "linear_attention" in c.name and "expanded" in c.name]
    if not chosen:
        pytest.skip("this onnx has no LinearAttention")
    for case in chosen:
        inputs, expected = map(arrays, case.data_sets[0])
        results = Fused(case.model, device.get("emulator"))(*inputs)
        assert_same(results, expected, [case.name] * len(expected), 1e-3)
