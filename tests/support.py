"""Small models, and a way to run a script in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx.parser

ROOT = Path(__file__).resolve().parent.parent


def model(text, opset=17, **domains):
    """Nodes are named by their first output."""
    imports = "".join(f', "{name.replace("_", ".")}": {v}' for name, v in domains.items())
    made = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{imports}]>{text}')

    def name(graph):
        for node in graph.node:
            node.name = node.output[0]
            for attribute in node.attribute:
                name(attribute.g)

    name(made.graph)
    return made


def repeat_loop(kind="float", op="Identity", opset=17, **domains):
    """Applies `op` n times, and keeps each step's input."""
    return model(
        f"""g (int64 n, {kind}[A, B] x) => ({kind}[A, B] last, {kind}[N, A, B] all) {{
          last, all = Loop(n, "", x) <body = b (int64 i, bool go, {kind}[A, B] v)
              => (bool on, {kind}[A, B] next, {kind}[A, B] kept) {{
            on = Identity(go)  next = {op}(v)  kept = Identity(v) }}> }}""",
        opset,
        **domains,
    )


def moving_scan(kind="float", rank=3, source=1, to=0, op="Identity", opset=17, **domains):
    """Moves an axis by scanning along it."""
    whole, step = (f"{kind}[{','.join('?' * n)}]" if n else kind for n in (rank, rank - 1))
    return model(
        f"""g ({whole} x) => ({whole} y) {{
          y = Scan(x) <num_scan_inputs = 1, scan_input_axes = [{source}],
              scan_output_axes = [{to}], body = b ({step} v) => ({step} w) {{ w = {op}(v) }}> }}""",
        opset,
        **domains,
    )


def running_sum():
    return model(
        """g (float[B, 4] h, float[B, T, 4] x) => (float[B, 4] last, float[B, T, 4] sums) {
          last, sums = Scan(h, x) <num_scan_inputs = 1, scan_input_axes = [1],
              scan_output_axes = [1], body = b (float[B, 4] s, float[B, 4] v)
              => (float[B, 4] next, float[B, 4] kept) {
            next = Add(s, v)  kept = Identity(next) }> }"""
    )


def check_running_sum(session, batch=3, length=5, seed=0):
    x = whole_numbers((batch, length, 4), seed)
    last, sums = session.run(None, {"h": np.zeros((batch, 4), "f4"), "x": x})
    assert_same(sums, x.cumsum(1))
    assert_same(last, x.sum(1))


def endless_loop():
    return model(
        """g (bool start, float[2] x) => (float[2] y) {
          y = Loop("", start, x) <body = b (int64 i, bool go, float[2] v)
              => (bool on, float[2] w) { on = Identity(go)  w = Neg(v) }> }"""
    )


def whole_numbers(shape, seed=0, dtype="f4"):
    """Their sums are exact in any order."""
    return np.random.default_rng(seed).integers(1, 100, shape).astype(dtype)


def assert_same(got, wanted):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    assert got.tobytes() == wanted.tobytes()


def python(code, *args, timeout=120, **env):
    """The script gets `np`, `oh` and `support`."""
    head = (
        "import sys\nimport numpy as np\nimport ortgpu_helpers as oh\nfrom tests import support\n"
    )
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        [sys.executable, "-c", head + textwrap.dedent(code), *map(str, args)],
        capture_output=True,
        text=True,
        timeout=timeout,
        env={**os.environ, "PYTHONPATH": path, **env},
    )


def succeeds(code, *args, **keywords):
    done = python(code, *args, **keywords)
    assert done.returncode == 0, done.stderr
    return done
