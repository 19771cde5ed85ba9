"""A second oracle: control flow is done here, and most other nodes by onnx.reference."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator


def _standardised(attributes, x):
    axes, wide = tuple(attributes["axes"]), x.astype(float)
    return ((wide - wide.mean(axes, keepdims=True)) / wide.std(axes, keepdims=True)).astype(x.dtype)


def _of_integers(reduce):
    def run(attributes, x, axes=None):
        if x.dtype.kind != "i":
            return None
        axes = tuple(attributes["axes"] if axes is None else axes)
        return reduce(x.astype(float), axis=axes, keepdims=bool(attributes["keepdims"])).astype(
            x.dtype
        )

    return run


def _block_product(attributes, x, packed, scales):
    levels = np.stack([packed & 15, packed >> 4], -1).reshape(attributes["N"], -1)
    steps = np.repeat(scales.reshape(attributes["N"], -1), attributes["block_size"], 1)
    return x @ ((levels.astype("f4") - 8) * steps)[:, : attributes["K"]].T


# onnx.reference overflows, cancels or has nothing for these. `None` leaves a node to it after all.
_EXACT = {
    "Cast": lambda a, x: x.astype("f4") if a["to"] == onnx.TensorProto.FLOAT16 else None,
    "MatMulNBits": _block_product,
    "MeanVarianceNormalization": _standardised,
    "ReduceL2": _of_integers(lambda x, **options: np.sqrt((x * x).sum(**options))),
    "ReduceMean": _of_integers(np.mean),
}


def evaluate(graph, outer, opset, cache):
    """The second oracle."""
    env = {**{w.name: numpy_helper.to_array(w) for w in graph.initializer}, **outer}

    def call(inner, values):
        return evaluate(
            inner,
            {**env, **dict(zip((x.name for x in inner.input), values, strict=False))},
            opset,
            cache,
        )

    for node in graph.node:
        given = [env[name] if name else None for name in node.input]
        a = {x.name: helper.get_attribute_value(x) for x in node.attribute}
        if node.op_type == "If":
            outs = call(a["then_branch" if given[0] else "else_branch"], [])
        elif node.op_type == "Loop":
            count, go, states, rows = given[0], given[1], given[2:], []
            while go and (count is None or len(rows) < count):
                go, *rest = call(a["body"], [np.array(len(rows)), go, *states])
                states, rows = rest[: len(states)], [*rows, rest[len(states) :]]
            outs = states + (
                [np.stack(column) for column in zip(*rows, strict=False)]
                or [np.zeros(0)] * len(node.output)
            )
        elif node.op_type == "Scan":
            n, rows = len(given) - a["num_scan_inputs"], []
            states = given[:n]
            xs = [
                np.moveaxis(x, axis, 0)[:: 1 - 2 * way]
                for x, axis, way in zip(
                    given[n:], a["scan_input_axes"], a["scan_input_directions"], strict=False
                )
            ]
            for t in range(len(xs[0])):
                rest = call(a["body"], [*states, *(np.asarray(x[t]) for x in xs)])
                states, rows = rest[:n], [*rows, rest[n:]]
            ways = zip(
                zip(*rows, strict=False),
                a.get("scan_output_axes", ()),
                a.get("scan_output_directions", ()),
                strict=False,
            )
            outs = states + [np.stack(column[:: 1 - 2 * way], axis) for column, axis, way in ways]
        elif node.op_type == "SequenceInsert":
            at = len(given[0]) if len(given) < 3 else int(given[2])
            outs = [[*given[0][:at], given[1], *given[0][at:]]]
        elif node.op_type == "ConcatFromSequence":
            outs = [(np.stack if a.get("new_axis") else np.concatenate)(given[0], a["axis"])]
        elif node.op_type == "GatherElements":
            outs = [np.take_along_axis(*given, a["axis"])]
        elif node.op_type in _EXACT and (exact := _EXACT[node.op_type](a, *given)) is not None:
            outs = [exact]
        elif node.op_type == "Identity":
            outs = given
        else:
            if node.output[0] not in cache:
                ends = [
                    [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name]
                    for names in (node.input, node.output)
                ]
                cache[node.output[0]] = ReferenceEvaluator(
                    helper.make_graph([node], "one", *ends), opsets={"": opset}
                )
            outs = cache[node.output[0]].run(
                None, {name: x for name, x in zip(node.input, given, strict=False) if name}
            )
        env.update(
            zip(
                node.output,
                (x if isinstance(x, list) else np.asarray(x) for x in outs),
                strict=False,
            )
        )
    return [env[x.name] for x in graph.output]


def same(got, want, typed=True):
    if want.size == 0:  # After no iterations stock has 0 for every size.
        return got.size == 0 and (not typed or got.dtype == want.dtype)
    if got.shape != want.shape or (typed and got.dtype != want.dtype):
        return False
    if want.dtype.kind != "f":
        return np.array_equal(got, want)
    return np.allclose(got, want, rtol=2e-3, atol=2e-3, equal_nan=True)
