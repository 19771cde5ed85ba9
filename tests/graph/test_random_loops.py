"""Random loops that collect results, near misses included, before and after the rewrites."""

import itertools
import os
import random

import numpy as np
import pytest

from ortgpu_helpers.graph.rewrite import blocks
from tests.graph.support import END, assert_same, data, made, optimized, parse, session

SEEDS = int(os.environ.get("ORTGPU_RANDOM_LOOPS", "50"))


class Writer:
    """Writes a model that steps a state `h` of shape [B, 2] through `x` of shape [B, T, 2]."""

    def __init__(self, kind, seed):
        self.kind, self.rng = kind, random.Random(seed)
        self.pick = self.rng.choice
        self.opset = self.pick([11, 13, 16, 18] if kind != "list" else [13, 16, 18])
        self.lines, self.serial = [], itertools.count()
        self.type = "seq(float[])" if kind == "list" else "float[?,?,?]"
        self.axis, self.front = self.pick([0, 1, 2]), self.rng.random() < 0.25
        self.miss = self.pick([None] * 6 + ["whole", "ragged", "sparse", "output"])
        self.control = self.pick(["for", "for", "while", "after", "before", "both", "inner"])
        if kind == "list" and self.opset < 16 and self.control == "before":
            self.control = "after"  # Identity takes no sequence yet.

    def op(self, name, *inputs, **attributes):
        output = f"v{next(self.serial)}"
        text = ", ".join(f"{key} = {value}" for key, value in attributes.items())
        self.lines.append(f"{output} = {name} {f'<{text}>' if text else ''} ({', '.join(inputs)})")
        return output

    def int(self, value):
        if isinstance(value, int):
            return self.op("Constant", value=f"int64 {{{value}}}")
        return self.op("Constant", value=f"int64[{len(value)}] {{{str(value)[1:-1]}}}")

    def unsqueeze(self, value, *axes):
        if self.opset < 13:
            return self.op("Unsqueeze", value, axes=list(axes))
        return self.op("Unsqueeze", value, self.int(list(axes)))

    def size(self, value, axis):
        return self.op("Gather", self.op("Shape", value), self.int(axis))

    def graph(self, inputs, types, fill):
        outer, self.lines = self.lines, []
        outputs = ", ".join(f"{kind} {name}" for kind, name in zip(types, fill(), strict=True))
        text, self.lines = "\n".join(self.lines), outer
        return f"g{next(self.serial)} ({inputs}) => ({outputs}) {{ {text} }}"

    def choose(self, condition, then, otherwise):
        then, otherwise = (
            self.graph("", [self.type], lambda f=f: [f()]) for f in (then, otherwise)
        )
        return self.op("If", condition, then_branch=then, else_branch=otherwise)

    def add(self, store, piece, index):
        if self.kind == "list":
            return self.op("SequenceInsert", store, piece, *([self.int(0)] if self.front else []))
        piece = self.unsqueeze(piece, self.axis)
        if self.kind == "concat":
            parts = [piece, piece][: self.width]
            if self.miss == "ragged":
                end = self.op("Add", "i", self.int([1]))
                twice = self.op("Concat", piece, piece, axis=self.axis)
                parts = [self.op("Slice", twice, self.int([0]), end, self.int([self.axis]))]
            return self.op(
                "Concat", *([*parts, store] if self.front else [store, *parts]), axis=self.axis
            )
        if self.style == "elements":
            indices = self.op("Expand", index, self.op("Shape", piece))
            return self.op("ScatterElements", store, indices, piece, axis=self.axis)
        if self.style == "transposed" or self.axis == 0:
            perm = [self.axis, *(k for k in range(3) if k != self.axis)]
            store, piece = (self.op("Transpose", x, perm=perm) for x in (store, piece))
            result = self.op("ScatterND", store, self.unsqueeze(index, 0, 1), piece)
            return self.op("Transpose", result, perm=np.argsort(perm).tolist())
        rank = self.axis + 1
        lead = self.op("Slice", self.op("Shape", piece), self.int([0]), self.int([rank]))
        columns = []
        for k in range(self.axis):
            every = self.op("Range", self.int(0), self.size(store, k), self.int(1))
            if self.miss == "ragged":  # Rows in another order.
                every = self.op("Sub", self.int(-1), every)
            columns.append(self.unsqueeze(every, *(j for j in range(rank) if j != k)))
        columns = [self.unsqueeze(self.op("Expand", c, lead), rank) for c in (*columns, index)]
        return self.op("ScatterND", store, self.op("Concat", *columns, axis=-1), piece)

    def read(self, store, index):
        if self.miss == "whole":
            whole = self.op("ConcatFromSequence", store, axis=0) if self.kind == "list" else store
            return self.op("ReduceSum", whole, keepdims=0)
        back = self.int(self.pick([-1, -1, -2, 0]))
        if self.kind == "list":
            return self.op("SequenceAt", store, back)
        if self.kind == "scatter":
            back = self.op("Add", index, self.int(self.pick([-3, -2, -1, -1, 0, 1, 1, 2])))
        return self.op("Gather", store, back, axis=self.axis)

    def body(self):
        t = self.pick(["i", "k"])
        index = self.op("Add", self.first, self.op("Mul", t, self.int(self.step)))
        whole = self.op("Slice", "x", self.int([0]), self.int([END]), self.int([0]))
        row = self.op("Gather", whole, self.op("Mod", t, self.size("x", 1)), axis=1)
        h = self.op("Add", "h", self.op("Mul", row, self.op("Abs", self.op("Neg", "w"))))
        reads = self.miss == "whole" or self.rng.random() < 0.3
        early = self.rng.random() < 0.7
        if reads and early:
            h = self.op("Sub", h, self.read("s", index))
        piece = h
        if self.miss == "ragged" and self.kind == "list":
            end = self.op("Add", t, self.int([1]))
            piece = self.op("Slice", h, self.int([0]), end, self.int([1]))
        stop = self.op("Greater", self.op("ReduceSum", h, keepdims=0), "limit")
        can_skip = self.kind != "list" or self.opset >= 16
        if self.control == "before" or (self.miss == "sparse" and can_skip):
            s = self.choose(
                stop, lambda: self.op("Identity", "s"), lambda: self.add("s", piece, index)
            )
        elif self.control == "both" and can_skip:
            other = self.op("Neg", piece)
            s = self.choose(
                stop, lambda: self.add("s", other, index), lambda: self.add("s", piece, index)
            )
        elif self.control == "inner":
            inner = self.graph(
                f"int64 j, bool d, {self.type} r",
                ["bool", self.type],
                lambda: [
                    self.op("Identity", "d"),
                    self.add("r", self.op("Add", piece, self.op("Cast", "j", to=1)), index),
                ],
            )
            s = self.op("Loop", self.pick([self.int(2), t, "n"]), '""', "s", body=inner)
        else:
            s = self.add("s", piece, index)
            if self.rng.random() < 0.15:
                s = self.add(s, self.op("Neg", piece), self.op("Add", index, self.int(1)))
        if reads and not early:
            h = self.op("Sub", h, self.read(s, index))
        k = self.op("Add", "k", self.int(1))
        goes_on = {
            "while": lambda: self.op("Less", k, self.trips),
            "after": lambda: self.op("Not", stop),
            "before": lambda: self.op("Not", stop),
        }.get(self.control, lambda: self.op("Identity", "c"))()
        return [goes_on, k, h, s]

    def main(self):
        self.style, self.width = self.pick(["elements", "transposed", "grid"]), self.pick([1, 1, 2])
        length = self.size("x", 1)
        last = self.op("Sub", length, self.int(1))
        self.trips = self.pick([length, length, last, "n"])
        self.first, self.step = self.pick(
            [
                (self.int(a), b)
                for a, b in ((0, 1), (0, 1), (1, 1), (-1, -1), (-2, 1), (0, 2), (0, 0))
            ]
            + [(last, -1), (last, -1), ("n", -1)]
        )
        start = self.pick(
            ["h0", *[self.op("ReduceSum", "x", self.int([1]), keepdims=0)] * 2]
            if self.opset > 11
            else ["h0"]
        )
        perm = [0, 2]
        perm.insert(self.axis, 1)
        store = self.op("Transpose", "x", perm=perm)
        if self.kind == "list":
            store = self.op("SequenceEmpty")
            for _ in range(self.pick([0, 0, 1, 2])):
                store = self.op("SequenceInsert", store, self.op("Neg", "h0"))
        types = ["bool", "int64", "float[?,?]", self.type]
        body = self.graph(
            f"int64 i, bool c, int64 k, float[?,?] h, {self.type} s", types, self.body
        )
        limits = f'{self.trips}, ""'
        if self.control == "while":
            limits = f'"", {self.op("Less", self.int(0), self.trips)}'
        self.lines.append(
            f"k9, h9, s9 = Loop <body = {body}> ({limits}, {self.int(0)}, {start}, {store})"
        )
        result = "s9"
        if self.kind == "list":
            if self.rng.random() < 0.3:
                result = self.op("SequenceInsert", result, "h9")
            new_axis = self.pick([0, 1])
            axis = self.rng.randrange(-2 - new_axis, 2 + new_axis)
            if self.miss == "output":
                result = self.op("SequenceAt", result, self.int(self.pick([-1, 0, 2])))
            else:
                result = self.op("ConcatFromSequence", result, axis=axis, new_axis=new_axis)
        shape = self.op("Shape", result)
        return [self.op("Identity", "h9"), shape, self.op("Flatten", result, axis=0)]

    def model(self):
        inputs = "float[B,T,2] x, float[B,2] h0, float[2] w, float limit, int64 n"
        types = ["float[?,?]", "int64[?]", "float[?,?]"]
        if self.rng.random() < 0.8:
            return parse(self.graph(inputs, types, self.main), self.opset)
        function = self.graph("x, h0, w, limit, n", [""] * 3, self.main)
        call = f"a, b, c = local.{function.split()[0]} (x, h0, w, limit, n)"
        return parse(
            f"main ({inputs}) => (float[?,?] a, int64[?] b, float[?,?] c) {{ {call} }}"
            f'<domain: "local", opset_import: ["": {self.opset}]> {function}',
            self.opset,
        )


def outcome(stock, feeds):
    try:
        return stock.run(None, feeds)
    except Exception as error:
        return str(error)


@pytest.mark.parametrize("kind", ["list", "concat", "scatter"])
def test_rewritten_loops_give_the_same_results_and_errors(kind, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", 2)
    rewritten = agreed = refused = 0
    for seed in range(SEEDS):
        writer = Writer(kind, seed)
        proto = writer.model()
        result, records = optimized(proto)
        before, after = session(proto, optimise=False), session(result)
        rewritten += kind in made(records)
        for batch, length, n in ((2, 4, 3), (1, 1, 0), (3, 3, 5), (2, 0, 0), (2, 2, 1), (0, 3, 2)):
            feeds = {
                "x": data(batch, length, 2, seed=seed),
                "h0": data(batch, 2),
                "w": data(2, seed=1),
                "limit": np.array(writer.pick([-20, 0, 4, 99]), np.float32),
                "n": np.array(n),
            }
            want, got = outcome(before, feeds), outcome(after, feeds)
            if not batch and (writer.miss == "ragged" or "indice" in str(got)):
                continue  # For empty tensors ORT checks neither other sizes nor indices.
            where = f"seed {seed}, batch {batch}, length {length}, n {n}"
            if not isinstance(want, str):
                assert not isinstance(got, str), f"{where}: {got}"
                try:
                    assert_same(got, want)
                except AssertionError as error:
                    raise AssertionError(where) from error
                agreed += 1
            elif batch and any(word in want for word in ("bounds", "indice", "sequence index")):
                assert isinstance(got, str), f"{where}: no error in place of {want}"
                refused += 1
    assert SEEDS * 0.25 < rewritten < SEEDS * 0.9, "both patterns and near misses must occur"
    assert agreed > SEEDS * 2
    assert refused > 0
