"""Small models as text, and stock ORT to run them."""

import numpy as np
import onnx
import onnxruntime as ort

from ortgpu_helpers.graph import io
from ortgpu_helpers.graph.repair import repair
from ortgpu_helpers.graph.rewrite import rewrite, rewrite_unfused

END = 2**63 - 1

CONSTANTS = f"""<int64 o = {{0}}, int64 one = {{1}}, int64 two = {{2}}, int64 last = {{-1}},
    int64[1] a0 = {{0}}, int64[1] a1 = {{1}}, int64[1] a2 = {{2}}, int64[1] back = {{-1}},
    int64[1] end = {{{END}}}, int64[1] start = {{{-END}}}, int64[2] a01 = {{0, 1}}>"""


def parse(text, opset=18, ir_version=8):
    domains = f'"": {opset}, "local": 1, "ai.onnx.ml": 1, "com.microsoft": 1'
    header = f"<ir_version: {ir_version}, opset_import: [{domains}]>"
    return onnx.parser.parse_model(header + text)


def carrying(body, inputs="", kind="float[?,?]", before="", go="c", opset=18):
    """`body` makes the state `s2` of `s`, which starts as `y0`."""
    return parse(
        f"""g ({kind} y0, int64 n {inputs}) => ({kind} y) {CONSTANTS} {{ {before}
            y = Loop(n, "", y0) <body = b (int64 i, bool c, {kind} s) => (bool {go}, {kind} s2)
                {{ {body} }}> }}""",
        opset,
        10,
    )


def either(name, condition, then, otherwise, kind="float[?,?]"):
    """Each branch is a node's right side, perhaps after nodes that end in a semicolon."""
    a, b = (text.rpartition(";") for text in (then, otherwise))
    return f"""{name} = If({condition}) <
        then_branch = t () => ({kind} {name}_a) {{ {a[0]} {name}_a = {a[2]} }},
        else_branch = e () => ({kind} {name}_b) {{ {b[0]} {name}_b = {b[2]} }}>"""


def session(model, *, optimise=True, config=()):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for entry in dict(config).items():
        options.add_session_config_entry(*entry)
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run(model, **feeds):
    return session(model).run(None, {name: np.asarray(x) for name, x in feeds.items()})


def optimized(proto, *, speed=True, strict=False):
    """The rewritten model, which must pass ONNX's checker, and the records."""
    model = io.load(proto)
    records = (rewrite(model) + rewrite_unfused(model) if speed else []) + repair(model)
    again = repair(model)
    assert not again, again
    result = io.to_proto(model)
    onnx.checker.check_model(result, full_check=strict)
    return result, records


def agree(proto, *cases):
    """The rewritten model gives what ORT gives with no optimiser at all. Returns the records."""
    model, records = optimized(proto)
    before, after = session(proto, optimise=False), session(model)
    for case in cases:
        feeds = {name: np.asarray(x) for name, x in case.items()}
        assert_same(after.run(None, feeds), before.run(None, feeds))
    return records


def made(records):
    return {record.rule for record in records if record.made}


def refusals(records):
    return " ".join(record.detail for record in records if not record.made)


def body_ops(proto):
    """The operators inside any Loop or Scan."""
    loops = [n for n in io.load(proto).graph.all_nodes() if n.op_type in ("Loop", "Scan")]
    return {n.op_type for loop in loops for n in loop.attributes["body"].value.all_nodes()}


def data(*shape, seed=0):
    """Small whole numbers, on which float32 arithmetic is exact."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float32)


def assert_same(got, want):
    assert len(got) == len(want)
    for a, b in zip(got, want, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)
