"""The models to time, and inputs of any length for them."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from ortgpu_helpers import symbolic as sym
from ortgpu_helpers.graph import io
from ortgpu_helpers.graph.analysis import Analysis

Feeds = dict[str, NDArray[Any]]
Axis = tuple[str, int]  # of the input with that name


@dataclass(frozen=True)
class Case:
    name: str
    model: Path | bytes
    samples: list[Feeds]
    axis: Axis | None = None  # of time, if it is known

    def resized(self, length: int, batch: int | None = None) -> Feeds | None:
        """The first sample, repeated or cut. `None` if no input's size is the length."""
        feeds, (dynamic, axes) = dict(self.samples[0]), self._time_axes()
        for name, axis in dynamic:
            old = feeds[name].shape[axis]
            size = length + axes[name, axis] if (name, axis) in axes else batch or old
            feeds[name] = np.take(feeds[name], np.arange(size) % old, axis)
        return feeds if axes else None

    def _time_axes(self) -> tuple[list[Axis], dict[Axis, int]]:
        """The dynamic axes; then those that go with a trip count, and by how much they pass it."""
        if self.axis is not None:
            return [self.axis], {self.axis: 0}
        model = io.load(self.model)
        analysis = Analysis(model.opset_imports, assume=lambda *_: None)
        analysis.run(model.graph)
        counted = {sym.of(s) for facts in analysis.loops.values() for s in sym.symbols(facts.trips)}
        sizes = {
            (str(value.name), axis): size
            for value in model.graph.inputs
            for axis, size in enumerate(analysis[value].shape or ())
            if value.name in self.samples[0] and not isinstance(size, int)
        }
        main = next((place for place, size in sizes.items() if size in counted), None)
        if main is None:
            return [], {}
        found = {main: 0}
        for (name, axis), size in sizes.items():
            gaps = {s[name].shape[axis] - s[main[0]].shape[main[1]] for s in self.samples}
            namesake = analysis.label(size) is not None and analysis.label(size) == analysis.label(
                sizes[main]
            )
            if name != main[0] and (namesake or (len(self.samples) > 1 and gaps in ({0}, {1}))):
                found[name, axis] = min(gaps)
        return list(sizes), found


def from_folder(folder: Path) -> Iterator[Case]:
    """Each `model.onnx` under a folder in ONNX's test layout."""
    for path in sorted(folder.glob("**/model.onnx")):
        names = [str(v.name) for v in io.load(path).graph.inputs if not v.is_initializer()]
        samples = [
            {
                name: onnx.numpy_helper.to_array(onnx.load_tensor(sample / f"input_{k}.pb"))
                for k, name in enumerate(names)
            }
            for sample in sorted(path.parent.glob("test_data_set_*"))
        ]
        if samples:
            yield Case(path.parent.name, path, samples)


_TEMPLATE = """<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>
g (float[B, T, 32] x) => (float[16, ?, 32] y)
<int64 o = {{0}}, int64 one = {{1}}, int64[1] a0 = {{0}}, int64[1] a1 = {{1}}, float k = {{0.9}},
 int64[1] back = {{-1}}, int64[1] end = {{9223372036854775807}}, int64 batch = {{16}}> {{
    shape = Shape(x) length = Gather(shape, one) h0 = Gather<axis = 1>(x, o) {nodes} }}"""

_LOOP = """{start}
    h9, s9 = Loop(length, "", h0, s0) <body = b (int64 i, bool c, float[16, 32] h, {kind} s)
        => (bool c2, float[16, 32] h2, {kind} s2) {{
        c2 = Identity(c) {read} old = Mul(h, k) sum = Add(old, row) h2 = Tanh(sum) {store} }}>
    {finish}"""

_SLICED = "all = Slice(x, a0, end, a0) row = Gather<axis = 1>(all, i)"
_TENSOR = {"kind": "float[16, ?, 32]", "read": _SLICED, "finish": "y = Identity(s9)"}
_LIST = {
    "kind": "seq(float[16, 32])",
    "start": "s0 = SequenceEmpty()",
    "read": _SLICED,
    "store": "s2 = SequenceInsert(s, h2)",
    "finish": "y = ConcatFromSequence<axis = 1, new_axis = 1>(s9)",
}
_UNBIND = {
    "start": "s0 = SequenceEmpty() rows = SplitToSequence<axis = 1, keepdims = 0>(x)",
    "read": "row = SequenceAt(rows, i)",
}
_FILL = """rows = Range(o, batch, one) column = Unsqueeze(rows, back) size = Shape(column)
    times = Expand(i, size) at = Concat<axis = 1>(column, times) s2 = ScatterND(s, at, h2)"""
_GROW = "piece = Unsqueeze(h2, a1) s2 = Concat<axis = 1>(s, piece)"

_SQUEEZED = {"read": "some = Gather<axis = 1>(x, i) row = Squeeze(some)"}
_CONTRIB = {"read": "some = Gather<axis = 1>(x, i) row = com.microsoft.QuickGelu(some)"}
_SOME = {
    "store": """total = ReduceSum<keepdims = 0>(h2) wanted = Greater(total, k)
        s2 = If(wanted) <then_branch = t () => (seq(float[16, 32]) a) { a = SequenceInsert(s, h2) },
            else_branch = e () => (seq(float[16, 32]) z) { z = Identity(s) }>"""
}
_MASKED = """less = Less(h2, s) found = NonZero(less) at = Transpose(found) new = GatherND(h2, at)
    s2 = ScatterND(s, at, new)"""
_LOWEST = {"kind": "float[16, 32]", "start": "s0 = Neg(h0)", "finish": "y = Unsqueeze(s9, a1)"}

_MODELS = {
    "append_and_stack": _LOOP.format(**_LIST),
    "unbind_and_stack": _LOOP.format(**_LIST | _UNBIND),
    "fill_in_place": _LOOP.format(**_TENSOR, start="s0 = Neg(x)", store=_FILL),
    "grow_by_concat": _LOOP.format(**_TENSOR, start="s0 = Unsqueeze(h0, a1)", store=_GROW),
    "squeeze_and_stack": _LOOP.format(**_LIST | _SQUEEZED),
    "contrib_and_stack": _LOOP.format(**_LIST | _CONTRIB),
    "append_some": _LOOP.format(**_LIST | _SOME),
    "assign_by_mask": _LOOP.format(**_LOWEST, read="row = Gather<axis = 1>(x, i)", store=_MASKED),
    "sequence_map": """rows = SplitToSequence<axis = 1, keepdims = 0>(x)
        s = SequenceMap(rows) <body = b (float[16, 32] row) => (float[16, 32] h) { h = Tanh(row) }>
        y = ConcatFromSequence<axis = 1, new_axis = 1>(s)""",
    "transposed_scan": """t = Transpose<perm = [1, 0, 2]>(x)
        h9, u = Scan(h0, t) <num_scan_inputs = 1, body = b (float[16, 32] h, float[16, 32] row)
            => (float[16, 32] h2, float[16, 32] out) {
            old = Mul(h, k) sum = Add(old, row) h2 = Tanh(sum) out = Identity(h2) }>
        y = Transpose<perm = [1, 0, 2]>(u)""",
}


_WIDE = """<ir_version: 8, opset_import: ["": 17]>
g (float[T, 4, 512] x) => (float[4, 512] y) <int64 o = {{0}}> {{ h0 = Gather(x, o) {} }}"""
_SCAN = """{} = Scan({}, x) <num_scan_inputs = 1, body = b (float[4, 512] h, float[4, 512] row)
    => (float[4, 512] h2) {{ {} h2 = Tanh(sum) }}>"""
_STEP = "p = MatMul(h, w) sum = Add(p, row)"
_WEIGHTED = {
    "transposed_weight": _SCAN.format(
        "y", "h0", "u = Transpose(w) " + _STEP.replace("h, w", "h, u")
    ),
    "shared_weight": _SCAN.format("h1", "h0", _STEP) + _SCAN.format(" y", "h1", _STEP),
    "input_product": _SCAN.format("y", "h0", "p = MatMul(h, w) q = MatMul(row, v) sum = Add(p, q)"),
}


def built_in() -> Iterator[Case]:
    """A small recurrence, in each way that exporters write it; then ones with 1 MiB weights."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((16, 64, 32), np.float32)
    for name, nodes in _MODELS.items():
        model = onnx.parser.parse_model(_TEMPLATE.format(nodes=nodes))
        yield Case(name, model.SerializeToString(), [{"x": x}], ("x", 1))
    x = rng.standard_normal((64, 4, 512), np.float32)
    for name, nodes in _WEIGHTED.items():
        model = onnx.parser.parse_model(_WIDE.format(nodes))
        for weight in "wv":
            array = rng.standard_normal((512, 512), np.float32) / 50
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, weight))
        yield Case(name, model.SerializeToString(), [{"x": x}], ("x", 0))
