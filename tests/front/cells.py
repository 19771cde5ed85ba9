"""One small recurrent model, in the forms that the tests of sessions need."""

import numpy as np
import onnx
import onnxruntime as ort

from tests.support import assert_same, model, whole_numbers

WIDTH = 24
EYE = np.eye(WIDTH, dtype="f4")
FEEDS = {"h": whole_numbers((2, WIDTH)), "x": whole_numbers((3, 2, WIDTH), 1)}


def cell(weight=EYE, where="main"):
    """h = h @ w + x[t]. `where` is the place of w: "main", "body" or "constant"."""
    made = model(
        f"""g (float[B, {WIDTH}] h, float[T, B, {WIDTH}] x)
            => (float[B, {WIDTH}] y, float[T, B, {WIDTH}] all) {{
          y, all = Scan(h, x) <num_scan_inputs = 1,
              body = b (float[B, {WIDTH}] s, float[B, {WIDTH}] v)
              => (float[B, {WIDTH}] next, float[B, {WIDTH}] kept) {{
            m = MatMul(s, w)  next = Add(m, v)  kept = Identity(next) }}> }}"""
    )
    tensor, body = onnx.numpy_helper.from_array(weight, "w"), made.graph.node[0].attribute[1].g
    if where == "constant":
        body.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=tensor))
    else:
        (made.graph if where == "main" else body).initializer.append(tensor)
    return made


def check_cell(session, weight=EYE, **more):
    wanted = FEEDS["h"]
    for step in FEEDS["x"]:
        wanted = wanted @ weight + step
    assert_same(session.run(["y"], FEEDS | more)[0], wanted)
    return session


def no_loop(weight=EYE):
    made = model(f"g (float[B, {WIDTH}] h) => (float[B, {WIDTH}] y) {{ y = MatMul(h, w) }}")
    made.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return made


def saved(made, folder, external=True):
    folder.mkdir(exist_ok=True)
    onnx.save(made, folder / "m.onnx", save_as_external_data=external, location="w.bin")
    return folder / "m.onnx"


def options(entries=(), **properties):
    made = ort.SessionOptions()
    for entry in dict(entries).items():
        made.add_session_config_entry(*map(str, entry))
    for name, value in properties.items():
        setattr(made, name, value)
    return made


def paths(session):
    return [node.path for node in session.report().nodes]
