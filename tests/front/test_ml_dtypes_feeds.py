"""Inputs and outputs of the types that NumPy lacks."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ortgpu_helpers as oh
from tests.support import assert_same, model

X = np.float32([[1, 2, 3], [4, 0, 6], [7, 1, 2]])


def narrow(kind):
    number = getattr(onnx.TensorProto, kind.upper())
    return number, onnx.helper.tensor_dtype_to_np_dtype(number)


@pytest.mark.parametrize(
    "kind", ["bfloat16", "float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "int4", "uint4"]
)
def test_each_type_goes_in_and_comes_out(kind):
    number, dtype = narrow(kind)
    into, back = (
        oh.InferenceSession(
            model(f"g ({a}[?, ?] x) => ({b}[?, ?] y) {{ y = Cast <to = {to}> (x) }}", 23),
            device="cpu",
        )
        for a, b, to in (("float", kind, number), (kind, "float", 1))
    )
    for x in X, X.T, X[:0], X[::2, :1]:
        assert_same(into.run(None, {"x": x})[0], x.astype(dtype))
        assert_same(back.run(None, {"x": x.astype(dtype)})[0], x.astype(dtype).astype("f4"))


@pytest.mark.parametrize("kind", ["bfloat16", "float8e4m3fn"])
def test_other_inputs_and_outputs_work_beside_a_narrow_one(kind):
    number, dtype = narrow(kind)
    made = model(
        f"""g (float[3] x, optional(float[3]) o)
            => ({kind}[3] y, seq(float[3]) pair, string[3] text, optional(float[3]) p) {{
          y = Cast <to = {number}> (x)  pair = SequenceConstruct(x, x)
          text = Cast <to = 8> (x)  p = Identity(o) }}""",
        21,
    )
    session, others = oh.InferenceSession(made, device="cpu"), ["pair", "text", "p", "pair"]
    wanted = ort.InferenceSession(made.SerializeToString()).run(others, {"x": X[0]})
    for x in X[0], X[0].tolist():
        *rest, y = session.run([*others, "y"], {"x": x})
        assert_same(y, X[0].astype(dtype))
        assert repr(rest) == repr(session.run(others, {"x": x})) == repr(wanted)


def test_a_narrow_input_beside_strings():
    made = model("""g (bfloat16[3] x, string[1] s) => (float[3] y, string[1] t, bfloat16[3] z) {
      y = Cast <to = 1> (x)  t = Identity(s)  z = Identity(x) }""")
    session = oh.InferenceSession(made, device="cpu")
    feeds = {"x": X[0].astype(narrow("bfloat16")[1]), "s": np.array(["é"], object)}
    assert [x.tolist() for x in session.run(["y", "t"], feeds)] == [[1, 2, 3], ["é"]]
    with pytest.raises(TypeError, match=r"'s' is a tensor\(string\)"):
        session.run(["z"], feeds)
