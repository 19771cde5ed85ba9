"""What a report says of a loop that does not fuse, and what lowering decides from a refusal."""

import copy

import numpy as np
import pytest

from ortgpu_helpers import symbolic as sym
from ortgpu_helpers.fuse.refusal import Kind, Name, Refusal, format_refusals, invalid
from tests.fuse.support import normal, parse, wrapped

LOOP = """g (int64 n, float[B, {width}] x) => (float[?, ?] y) {{
  y = Loop(n, "", x) <body=b (int64 t, bool go, float[?, ?] v) => (bool go, float[?, ?] w) {{
    {body} }}> }}"""
CONSTANTS = {"zero": [0], "one": [1], "pads": [0, 1, 0, -1], "ones": np.ones(4, "f4")}
FROM_DATA = "e = Cast <to=7> (v)  f = ReduceMax <keepdims=0> (e)  k = Unsqueeze(f, zero)"


def verdict_of(body, width=4, opset=21, malformed=False, **weights):
    model = parse(LOOP.format(body=body, width=width), opset, **CONSTANTS, **weights)
    return wrapped(model, malformed=malformed)[1][0]


REPORTS = {
    "w = Det(v)": "Det 'w' is not among the operators that fuse: move it out of the loop",
    "w = Add(v, t)": "Add 'w': input 1 cannot be of type INT64: check what it is given",
    "w = Softmax <axis=5> (v)": "Softmax 'w': axis 5 is out of range for rank 2: check what",
    'w = Pad <mode="{odd}"> (v, pads)': "Pad 'w': its mode '{odd}' is not fused: write it with",
    "w = RandomNormalLike <seed=1.0> (v)": "promises ORT's own numbers: remove the seed",
    "w = BatchNormalization <training_mode=1> (v, ones, ones, ones, ones)": "mode: export the",
    "c = Cast <to=8> (v)  w = Identity(v)": "type STRING are not fused: cast it outside the loop",
    f"{FROM_DATA}  w = Tile(v, k)": "Tile 'w': its shape depends on the data: pad to a fixed size",
    f"{FROM_DATA}  w = ReduceSum(v, k)": "ReduceSum's axes depends on the data: pad to a fixed",
    "k = Unsqueeze(t, zero)  w = ReduceSum(v, k)": "axes is not constant: make it a constant",
    "w = CumSum(v, t)": "CumSum 'w': its axis is not constant: make it a constant",
    "w = Unsqueeze(v, zero)": "the state 'v' changes its type or its rank: give it its later rank",
    "w = Concat <axis=1> (v, v)": "the state 'v' changes its shape from [B, 8] to [B, 16], and not"
    " by the same amount in each step: keep it at its largest size",
    """c = Less(t, n)  w = If(c) <then_branch=p () => (a) { a = Identity(v) },
        else_branch=q () => (b) { b = Concat <axis=1> (v, v) }>""": "If 'w': its branches give"
    " different shapes: pad both to one shape",
}


@pytest.mark.parametrize("body", REPORTS, ids=range(len(REPORTS)))
def test_a_report_names_the_node_the_cause_and_the_remedy(body):
    verdict = verdict_of(body)
    assert not verdict.fused and REPORTS[body] in verdict.reason


@pytest.mark.parametrize("name", ["a; b", "it's a sequence, isn't it", "{} {0}", "n0"])
def test_a_node_s_name_changes_nothing_else_in_the_report(name):
    model = parse(LOOP.format(body="w = Add(v, t)", width=4))
    model.graph.node[0].attribute[0].g.node[0].name = name
    expected = f"Add {name!r}: input 1 cannot be of type INT64: {Kind.INVALID.value}"
    assert wrapped(model)[1][0].reason == expected


def test_a_python_error_in_an_operator_is_reported_as_a_malformed_node():
    verdict = verdict_of("w = LpNormalization <p=3> (v)", malformed=True)
    assert verdict.reason.startswith("LpNormalization 'w' is malformed (KeyError(3)): check")


def test_a_growing_size_has_no_symbol_in_a_report():
    body = """c = Slice(v, zero, one, one)  w = Concat <axis=1> (v, c)
        s = Shape(w)  r = Reshape(w, s)  first = Clip(c, r)"""
    assert "a tensor of shape [B, its length + 1] stands" in verdict_of(body).reason


@pytest.mark.parametrize(("extra", "fused"), [("", True), ("r = CumSum(v, t)", False)])
def test_only_invalid_nodes_may_be_blamed_on_a_guessed_size(extra, fused):
    """The width is guessed to be 3, and then cannot be 5. A run may show that it is 1."""
    body = f"a = Add(v, three)  c = Add(v, five)  {extra}  w = Neg(v)"
    assert verdict_of(body, width="?", three=normal(3), five=normal(5)).fused == fused


def test_refusals_fold_only_if_they_differ_in_nothing_but_names():
    def refusal(op_type, name, size):
        return Refusal(Kind.LONG_AXIS, "{} has {}", (Name(name), size), Name(name, op_type))

    alike = [refusal("TopK", name, 1) for name in "aabc"]
    clauses = format_refusals([*alike, refusal("TopK", "d", 2), refusal("CumSum", "e", 1)])
    assert clauses.replace(f": {Kind.LONG_AXIS.value}", "").split("; ") == [
        "TopK 'a': 'a' has 1 (and 2 more like it)",
        "TopK 'd': 'd' has 2",
        "CumSum 'e': 'e' has 1",
    ]


def test_a_long_report_is_cut_short():
    clauses = format_refusals(invalid(f"reason {k}") for k in range(20)).split("; ")
    assert len(clauses) == 13 and clauses[-1] == "and 8 other kinds"


def test_labels_replace_whole_symbols_and_never_the_user_s_text():
    shape = (sym.symbol("n1") + 1, sym.symbol("n10"))
    refusal = copy.copy(invalid("{} is {}", Name("n1"), shape))
    assert refusal.describe({"n1": "B", "n10": "T"}) == "'n1' is [B + 1, T]"
