"""Makes a whole model, and its data sets, from a seed."""

from onnx import helper

from .edges import EDGES
from .graphs import (
    SETS,
    Graph,
    Model,
    dim,
    onnx_type,
)
from .loops import loop, nest
from .moves import (
    along,
    arithmetic,
    binary,
    cast,
    choose,
    compare,
    cut,
    divide,
    layout,
    logic,
    order,
    pick,
    product,
    ragged,
    reduction,
    scatter,
    unary,
    where,
)

_COMMON = [
    (unary, 3),
    (binary, 5),
    (divide, 1),
    (compare, 1.5),
    (logic, 1),
    (where, 1.5),
    (cast, 1.5),
    (choose, 1),
    (nest, 0.7),
]
_TENSORS = [
    (reduction, 3),
    (order, 1.5),
    (along, 1.5),
    (product, 2),
    (layout, 5),
    (cut, 2.5),
    (pick, 3),
    (scatter, 2),
]
MOVES = {
    "ops": [*_COMMON, *_TENSORS, (arithmetic, 1.5), (ragged, 0.1)],
    "idioms": [
        *_COMMON,
        *((move, weight / 3) for move, weight in _TENSORS),
        (arithmetic, 1),
        (ragged, 0.1),
    ],
    "edges": [*((move, weight / 4) for move, weight in _COMMON + _TENSORS), *EDGES],
    "integers": [
        (arithmetic, 30),
        (choose, 1.5),
        (nest, 1),
        (cut, 1),
        (pick, 1),
        (layout, 1),
        (ragged, 0.5),
        (compare, 1),
        (logic, 1),
    ],
}


def generate(seed, shapes="any", promotes_halves=False):
    """With `promotes_halves`, float16 intermediates may exceed its range, as on the CPU."""
    m = Model(seed, shapes, promotes_halves)
    m.moves = MOVES[m.family]
    g = Graph(m)
    trips = m.pick(
        [
            m.varied(0, 6),
            m.varied(1, 6),
            m.varied(1, 6),
            dim(m.int(1, 5)),
            m.varied(1, 40),
            dim(m.int(0, 2)),
        ]
    )
    outs = loop(g, trips, m.int(*{"idioms": (1, 8), "edges": (1, 5)}.get(m.family, (6, 24))))
    if m.coin(0.15):
        g.vals += [x for x in outs if None not in x.shape and min(trips)]
        outs += loop(g, m.varied(1, 4), m.int(2, 6))
    outs = [x for x in outs if m.coin(0.85)] or outs
    infos = [
        helper.make_tensor_value_info(
            name, onnx_type(x.dtype), [None] * x.rank, m.origins.get(name, "")
        )
        for name, x in {x.name: x for x in outs}.items()
    ]
    graph = helper.make_graph(g.nodes, "fuzz", m.inputs, infos, m.weights)
    model = helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid("", m.opset), helper.make_opsetid("com.microsoft", 1)],
        ir_version=10,
    )
    return model, [{name: sets[k] for name, sets in m.data.items()} for k in range(SETS)], m.family
