"""Transformer decoders of any size, with random weights, that decode greedily from a prompt."""

import numpy as np

from tests.fuse.support import normal, parse

TYPES = {"float32": ("float", 1), "float16": ("float16", 10)}


class Decoder:
    """`groups` query heads share a key. With `int8`, each matrix has a scale for every column."""

    def __init__(
        self,
        layers=2,
        heads=2,
        head=8,
        words=50,
        groups=1,
        rotary=False,
        cross=False,
        int8=False,
        dtype="float32",
        hollow=False,
    ):
        """A `hollow` one takes its matrices as inputs, so that a large one needs no memory."""
        self.__dict__.update(locals())
        self.width, (self.kind, self.code) = heads * head, TYPES[dtype]
        self.weights, self.inputs, self.lines, self.matrix_bytes = {}, [], [], 0

    def constant(self, array):
        self.weights[name := f"w{len(self.weights)}"] = np.asarray(array)
        return name

    def weight(self, *shape, scale=1.0):
        return self.constant(normal(*shape, seed=len(self.weights), scale=scale, dtype=self.dtype))

    def node(self, op, *inputs):
        self.lines.append(f"{(name := f'v{len(self.lines)}')} = {op}({', '.join(inputs)})")
        return name

    def matrix(self, rows, columns, narrow=False):
        self.matrix_bytes += rows * columns * (1 if narrow else np.dtype(self.dtype).itemsize)
        if self.hollow:
            name = f"m{len(self.inputs)}"
            self.inputs.append(f"{'int8' if narrow else self.kind}[{rows}, {columns}] {name}")
            return name
        if narrow:
            return self.constant(
                (normal(rows, columns, seed=len(self.weights)) * 30).clip(-99, 99).astype("i1")
            )
        return self.weight(rows, columns, scale=rows**-0.5)

    def linear(self, x, rows, columns):
        matrix = self.matrix(rows, columns, self.int8)
        if self.int8:
            scales = np.linspace(1, 2, columns, dtype=self.dtype) * rows**-0.5 / 45
            matrix = self.node("DequantizeLinear", matrix, self.constant(scales))
        return self.node("MatMul", x, matrix)

    def norm(self, x):
        return self.node("LayerNormalization", x, self.weight(self.width))

    def split(self, x, heads):
        x = self.node(
            "Reshape",
            self.linear(x, self.width, heads * self.head),
            self.constant([0, 0, heads, self.head]),
        )
        return self.node("Transpose <perm=[0, 2, 1, 3]>", x)

    def rotated(self, x):
        if not self.rotary:
            return x
        half, axis = self.head // 2, self.constant([3])
        low, high = (
            self.node("Slice", x, self.constant([n]), self.constant([n + half]), axis)
            for n in (0, half)
        )
        turned = self.node("Concat <axis=3>", self.node("Neg", high), low)
        return self.node("Add", self.node("Mul", x, "cos"), self.node("Mul", turned, "sin"))

    def repeated(self, x):
        if self.groups == 1:
            return x
        x = self.node(
            "Expand",
            self.node("Unsqueeze", x, self.constant([2])),
            self.constant([self.groups, 1, 1]),
        )
        return self.node("Reshape", x, self.constant([0, self.heads, -1, self.head]))

    def attend(self, x, query, keys, values, mask=None):
        scores = self.node("MatMul", query, self.node("Transpose <perm=[0, 1, 3, 2]>", keys))
        scores = self.node("Mul", scores, self.constant(np.array(self.head**-0.5, self.dtype)))
        shares = self.node("Softmax", self.node("Add", scores, mask) if mask else scores)
        mixed = self.node("Transpose <perm=[0, 2, 1, 3]>", self.node("MatMul", shares, values))
        joined = self.node("Reshape", mixed, self.constant([0, 0, self.width]))
        return self.node("Add", x, self.linear(joined, self.width, self.width))

    def layer(self, x, k):
        y, shared = self.norm(x), self.heads // self.groups
        query, key = self.rotated(self.split(y, self.heads)), self.rotated(self.split(y, shared))
        self.lines.append(f"keys{k}_ = Concat <axis=2> (keys{k}, {key})")
        self.lines.append(f"values{k}_ = Concat <axis=2> (values{k}, {self.split(y, shared)})")
        x = self.attend(x, query, self.repeated(f"keys{k}_"), self.repeated(f"values{k}_"), "mask")
        if self.cross:
            x = self.attend(x, self.split(self.norm(x), self.heads), "source", "source")
        y = self.norm(x)
        gate, up = (self.linear(y, self.width, 4 * self.width) for _ in range(2))
        inner = self.node("Mul", self.node("Mul", gate, self.node("Sigmoid", gate)), up)
        return self.node("Add", x, self.linear(inner, 4 * self.width, self.width))

    def model(self):
        """One with cross-attention starts from one token, as such models do."""
        kind, shared, length = self.kind, self.heads // self.groups, "1" if self.cross else "?"
        caches = [f"{name}{k}" for k in range(self.layers) for name in ("keys", "values")]
        angles = np.arange(512)[:, None] * np.tile(0.5 ** np.arange(self.head // 2), 2)
        cos, sin = (self.constant(f(angles).astype(self.dtype)) for f in (np.cos, np.sin))
        never, none = (self.constant(np.array(x, self.dtype)) for x in (-1e4, 0))
        self.lines += f"""past_ = Shape <start=2, end=3> (keys0)  new = Shape <start=1> (ids)
            end_ = Add(past_, new)  past = Squeeze(past_)  end = Squeeze(end_)
            here = Range(past, end, {(one := self.constant(1))})
            cos = Gather({cos}, here)  sin = Gather({sin}, here)
            all = Range({self.constant(0)}, end, {one})  own = Unsqueeze(here, {self.constant([1])})
            later = Greater(all, own)  mask = Where(later, {never}, {none})""".split("\n")
        x = self.node("Gather", self.matrix(self.words, self.width), "ids")
        self.matrix_bytes = 0
        for k in range(self.layers):
            x = self.layer(x, k)
        last = self.norm(self.node("Gather <axis=1>", x, self.constant(-1)))
        scores = self.linear(last, self.width, self.words)
        cache = f"{kind}[B, {shared}, {{}}, {self.head}] {{}}".format
        source = [f"{kind}[B, {self.heads}, S, {self.head}] source"] * self.cross
        given = ["int64 n", f"int64[B, {length}] prompt", cache(0, "empty"), *source, *self.inputs]
        old, new = (", ".join(cache("?", name + end) for name in caches) for end in ("", "_"))
        text = f"""decoder ({", ".join(given)}) => (int64[T, B] tokens, {kind}[T, B] tops) {{
          {"".join(f"{name}T, " for name in ["ids", *caches])} tokens, tops =
            Loop(n, "", prompt{", empty" * len(caches)}) <body = step (int64 t, bool go,
              int64[B, {length}] ids, {old})
              => (bool go, int64[B, {length}] ids_, {new},
                  int64[B] token, {kind}[B] top) {{
            {chr(10).join(self.lines)}
            token = ArgMax <axis=1, keepdims=0> ({scores})
            top = ReduceMax <keepdims=0> ({scores}, {self.constant([1])})
            ids_ = Unsqueeze(token, {self.constant([1])}) }}> }}"""
        return parse(text, **self.weights)

    def feeds(self, batch, steps, prompt):
        ids = np.arange(batch * prompt).reshape(batch, prompt)[:, : 1 if self.cross else None]
        empty = np.zeros((batch, self.heads // self.groups, 0, self.head), self.dtype)
        source = [normal(batch, self.heads, 11, self.head, dtype=self.dtype)] * self.cross
        return [np.int64(steps), ids % self.words, empty, *source]
