"""Seeded random loops. They compute in small integers, so every answer is exact."""

import random

import numpy as np

from tests.fuse.support import parse

WIDTHS = [1, 2, 3, 5, 8, 24, 40, 70]


class Body:
    """Every value is int32 of shape [batch, width]. `widths` holds those in scope."""

    def __init__(self, seed, wide=False):
        self.random, self.wide = random.Random(seed), wide
        self.choices = WIDTHS[: self.random.choice([4, 5, 8])]
        if wide:
            self.choices = self.random.choice([[32], [64, 1], [16, 32, 64], [36, 64, 67, 96]])
        self.mixes_rows = self.random.random() < 0.3
        self.weights, self.lines, self.widths = {}, [], {}
        self.count = self.depth = 0
        self.counters = []

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def constant(self, value, dtype=np.int64):
        self.weights[name := self.name()] = np.array(value, dtype)
        return name

    def weight(self, *shape):
        numbers = np.random.default_rng(self.random.randrange(2**32)).integers(-3, 4, shape)
        return self.constant(numbers, np.int32)

    def node(self, op, *inputs):
        self.lines.append(f"{(name := self.name())} = {op}({', '.join(inputs)})")
        return name

    def wrap(self, x, size=23):
        return self.node("Mod", x, self.constant(size, np.int32))

    def position(self, x, size):
        """Indices from -size to size - 1."""
        shifted = self.node("Sub", self.wrap(x, 2 * size), self.constant(size, np.int32))
        return self.node("Cast <to=7>", shifted)

    def part(self, x, start, end, step=1, axis=1):
        return self.node("Slice", x, *(self.constant([n]) for n in (start, end, axis, step)))

    def pick(self, width=None):
        """A value, lately made ones more often, brought to `width` if one is given."""
        names = list(self.widths)
        x = self.random.choice(names[-3:] if self.random.random() < 0.6 else names)
        have = self.widths[x]
        if width is None or width == have:
            return x, have
        if self.wide and len(self.choices) < 3:
            total = self.wrap(self.node("ReduceSum", x, self.constant([1])))
            return self.wrap(self.node("Mul", total, self.weight(width))), width
        if self.random.random() < 0.6:
            return self.wrap(self.node("MatMul", x, self.weight(have, width))), width
        return self.part(self.node("Tile", x, self.constant([1, width])), 0, width), width

    def graph(self, head, body):
        """A subgraph. `body` makes its nodes and gives the text of its outputs."""
        outer, self.lines, self.widths = (self.lines, self.widths), [], dict(self.widths)
        self.depth += 1
        outputs = body()
        text = f"{self.name()} ({head}) => ({outputs}) {{\n" + "\n".join(self.lines) + "\n}"
        self.lines, self.widths = outer
        self.depth -= 1
        return text

    def result(self, width):
        return f"int32[?, {width}] {self.node('Identity', self.pick(width)[0])}"

    def grow(self, count):
        kinds = [self.arithmetic] * 4 + [self.product] * 2 + [self.reduction, self.choose]
        kinds += [self.shift, self.join, self.reshape, self.gather, self.scatter, self.by_step]
        kinds += [self.across_rows] * 2 * self.mixes_rows
        kinds += [self.branch, self.inner_loop, self.inner_scan] * (self.depth < 2)
        if self.wide and len(self.choices) < 3:  # so that a row's elements seldom mix
            kinds = [self.arithmetic] * 4 + [self.reduction, self.choose, self.by_step, self.branch]
        elif self.wide:
            kinds += [self.gates, self.attention] * 3
        for _ in range(count):
            x, width = self.random.choice(kinds)(*self.pick())
            self.widths[x] = width

    def arithmetic(self, x, width):
        others = [lambda: self.pick(width)[0], lambda: self.pick(1)[0], lambda: self.weight(width)]
        op = self.random.choice(["Add", "Sub", "Mul", "Max", "Min", "BitwiseXor"])
        return self.wrap(self.node(op, x, self.random.choice(others)())), width

    def product(self, x, width):
        new = self.random.choice(self.choices)
        if self.random.random() < 0.5:
            return self.wrap(self.node("MatMul", x, self.weight(width, new))), new
        return self.wrap(
            self.node('Einsum <equation="bk,nk->bn">', x, self.weight(new, width))
        ), new

    def gates(self, x, width):
        new = self.random.choice(self.choices)
        both = self.node("MatMul", x, self.weight(width, 3 * new))
        a, b, c = (self.part(both, k * new, (k + 1) * new) for k in range(3))
        return self.wrap(self.node("Add", self.node("Mul", self.wrap(a), self.wrap(b)), c)), new

    def attention(self, x, width):
        heads = self.random.choice([2, 4])
        query = self.wrap(self.node("MatMul", x, self.weight(width, 64)))
        query = self.node("Reshape", query, self.constant([0, heads, 1, 64 // heads]))
        scores = self.wrap(self.node("MatMul", query, self.weight(heads, 64 // heads, 20)))
        scores = self.node("Sub", scores, self.node("ReduceMax", scores, self.constant([3])))
        return self.wrap(
            self.node("Flatten", self.node("MatMul", scores, self.weight(20, 64 // heads)))
        ), 64

    def reduction(self, x, _):
        op = self.random.choice(["ReduceSum", "ReduceMax", "ReduceMin", "ArgMax", "ArgMin"])
        if op.startswith("Reduce"):
            return self.wrap(self.node(op, x, self.constant([1]))), 1
        last = self.random.randrange(2)
        return self.node("Cast <to=6>", self.node(f"{op} <axis=1, select_last_index={last}>", x)), 1

    def choose(self, x, width):
        other, _ = self.pick(width)
        return self.node("Where", self.node("Less", x, self.pick(1)[0]), x, other), width

    def shift(self, x, width):
        if self.random.random() < 0.3:
            return self.part(x, -1, -1000, -1), width
        mode = self.random.choice(["constant", "edge", "reflect"][: 2 + (width > 1)])
        padded = self.node(f'Pad <mode="{mode}">', x, self.constant([0, 1, 0, 1]))
        start = self.random.choice([0, 2])
        return self.part(padded, start, start + width), width

    def join(self, x, width):
        other, more = self.pick()
        joined = self.node("Concat <axis=1>", x, other)
        return self.part(joined, 1, 1000, 2), (width + more) // 2

    def reshape(self, x, width):
        factor = self.random.choice([n for n in range(1, width + 1) if width % n == 0])
        cube = self.node("Reshape", x, self.constant([0, factor, width // factor]))
        turned = self.node("Transpose <perm=[0, 2, 1]>", cube)
        return self.node("Flatten", turned), width

    def gather(self, x, width):
        new = self.random.choice(self.choices)
        if self.random.random() < 0.5:
            return self.node(
                "GatherElements <axis=1>", x, self.position(self.pick(new)[0], width)
            ), new
        token = self.node("Squeeze", self.position(self.pick(1)[0], 6), self.constant([1]))
        return self.node("Gather", self.weight(6, new), token), new

    def scatter(self, x, width):
        count, fold = self.random.choice([(1, "none"), (3, "add"), (2, "max")])
        places, updates = self.position(self.pick(count)[0], width), self.pick(count)[0]
        op = f'ScatterElements <axis=1, reduction="{fold}">'
        return self.wrap(self.node(op, x, places, updates)), width

    def step_number(self):
        return self.node("Cast <to=6>", self.random.choice(self.counters))

    def by_step(self, x, width):
        row = self.node("Gather", self.weight(4, width), self.position(self.step_number(), 4))
        return self.wrap(self.node("Add", x, row)), width

    def across_rows(self, x, width):
        if self.random.random() < 0.3:
            return self.part(x, -1, -(10**6), -1, axis=0), width
        total = self.node("ReduceSum", x, self.constant(self.random.choice([[0], [0, 1]])))
        return self.wrap(self.node("Add", x, total)), width

    def scalar(self, size):
        """A number below `size` that all rows share."""
        if self.mixes_rows and self.random.random() < 0.7:
            return self.wrap(self.node("ReduceSum <keepdims=0>", self.pick()[0]), size)
        return self.wrap(self.step_number(), size)

    def branch(self, _, width):
        def arm():
            self.grow(self.random.randrange(3))
            return self.result(width)

        condition = self.node("Cast <to=9>", self.scalar(2))
        arms = f"then_branch={self.graph('', arm)}, else_branch={self.graph('', arm)}"
        return self.node(f"If <{arms}>", condition), width

    def inner_loop(self, x, width):
        step, go, state = self.name(), self.name(), self.name()

        def body():
            self.widths[state] = width
            self.counters.append(step)
            self.grow(self.random.randrange(1, 4))
            stops = self.random.random() < 0.3
            more = self.node("Cast <to=9>", self.scalar(3)) if stops else self.node("Identity", go)
            self.counters.pop()
            return f"bool {more}, {self.result(width)}"

        fixed = self.random.random() < 0.5
        count = self.constant(3) if fixed else self.node("Cast <to=7>", self.scalar(4))
        head = f"int64 {step}, bool {go}, int32[?, {width}] {state}"
        return self.node(f"Loop <body={self.graph(head, body)}>", count, "yes", x), width

    def inner_scan(self, x, width):
        total, item, back = self.name(), self.name(), self.random.randrange(2)

        def body():
            new = self.wrap(self.node("Add", total, item))
            return f"int32[?] {new}, int32[?] {self.node('Mul', new, item)}"

        first = self.node("Gather <axis=1>", x, self.constant(0))
        layout = f"scan_input_axes=[1], scan_output_axes=[1], scan_output_directions=[{back}]"
        graph = self.graph(f"int32[?] {total}, int32[?] {item}", body)
        self.lines.append(
            f"{self.name()}, {(y := self.name())} = "
            f"Scan <num_scan_inputs=1, {layout}, body={graph}> ({first}, {x})"
        )
        return self.wrap(y), width


def random_loop(seed, wide=False):
    """A model, and a function from a batch and a length to its inputs."""
    body = Body(seed, wide)
    states = [body.random.choice(body.choices) for _ in range(body.random.choice([0, 1, 1, 2, 3]))]
    width, axis = body.random.choice(body.choices), body.random.randrange(3)
    stacked, backwards = body.random.choice(body.choices), body.random.random() < 0.3
    body.weights["yes"], body.counters = np.array(True), ["t"]

    def step():
        at = body.node("Sub", body.constant(-1), "t") if backwards else "t"
        body.widths = {f"h{k}": size for k, size in enumerate(states)}
        body.widths[body.node(f"Gather <axis={axis}>", "x", at)] = width
        body.grow(body.random.randrange(2, 9))
        stops = body.random.random() < 0.2
        more = body.node("Less", body.scalar(9), body.constant(7, np.int32)) if stops else "go"
        results = [body.result(size) for size in (*states, stacked)]
        return ", ".join([f"bool {body.node('Identity', more)}", *results])

    body.depth = -1
    head = ", ".join(["int64 t", "bool go", *(f"int32[?, {n}] h{k}" for k, n in enumerate(states))])
    graph = body.graph(head, step)
    sizes = ["B", str(width)]
    sizes.insert(axis, "T")
    inputs = [
        f"int32[{', '.join(sizes)}] x",
        *(f"int32[B, {n}] s{k}" for k, n in enumerate(states)),
    ]
    outputs = [*(f"int32[B, {n}] f{k}" for k, n in enumerate(states)), f"int32[N, B, {stacked}] y"]
    numbers = range(len(states))
    text = f"""model ({", ".join(inputs)}) => ({", ".join(outputs)}) {{
        length = Shape <start={axis}, end={axis + 1}> (x)
        count = Squeeze(length)
        {"".join(f"f{k}, " for k in numbers)}y =
            Loop <body={graph}> (count, yes{"".join(f", s{k}" for k in numbers)})
    }}"""

    def feeds(batch, length):
        shapes = [[{"B": batch, "T": length}.get(size, width) for size in sizes]]
        shapes += ([batch, size] for size in states)
        rng = np.random.default_rng(seed)
        return [rng.integers(0, 23, shape, np.int32) for shape in shapes]

    return parse(text, **body.weights), feeds
