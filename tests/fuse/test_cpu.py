"""The CPU back end, on every vector width that this machine has."""

import math
import pickle

import numpy as np
import onnxruntime
import pytest

import ortgpu_helpers as oh
from bench.fused import cpu as benchmark
from bench.fused.__main__ import main
from ortgpu_helpers import device
from ortgpu_helpers.fuse import launch, preview
from ortgpu_helpers.fuse.backend import choose
from ortgpu_helpers.fuse.backends import backend_for
from ortgpu_helpers.fuse.cpu import packing, processor
from ortgpu_helpers.fuse.cpu.backend import CpuBackend
from ortgpu_helpers.fuse.cpu.config import TileConfig
from ortgpu_helpers.fuse.loop import parse as parse_loop
from ortgpu_helpers.fuse.runtime import NotFusable
from tests import support
from tests.fuse import models
from tests.fuse import support as fuse_support
from tests.fuse.bodies import random_loop
from tests.fuse.support import Fused, assert_same, normal, parse, stock, wrapped

WIDTHS = [8 * x.vector_bytes for x in processor.available()]
WAYS = ["vectors inside rows", "vectors across row axis 0"]


@pytest.fixture(params=WIDTHS)
def cpu(request, monkeypatch):
    monkeypatch.setenv("ORTGPU_HELPERS_VECTOR_BITS", str(request.param))
    return device.get("cpu")


def session(model, threads=1, **keywords):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return oh.InferenceSession(model, options, device="cpu", **keywords)


def run(opened, *inputs):
    return opened.run(
        None, {x.name: np.asarray(y) for x, y in zip(opened.get_inputs(), inputs, strict=True)}
    )


@pytest.mark.parametrize("seed", range(200, 209))
def test_random_bodies_give_stock_answers(seed, monkeypatch):
    monkeypatch.setenv("ORTGPU_HELPERS_VECTOR_BITS", str(WIDTHS[seed % len(WIDTHS)]))
    monkeypatch.setattr(launch, "SPAN", 2)
    model, feeds = random_loop(seed)
    inputs, ran = feeds(1 + seed * 7 % 40, 7), 0
    for way in WAYS:
        try:
            assert_same(Fused(model, device.get("cpu"), only=way)(*inputs), stock(model, *inputs))
            ran += 1
        except NotFusable:
            continue
    assert ran


@pytest.mark.parametrize("kind", models.KINDS)
def test_each_kind_of_loop_fuses_and_threads_change_no_bit(kind):
    model, feeds = models.KINDS[kind][0]()
    inputs = feeds(150, 300 if kind.startswith("average") else 9)
    alone, shared = (run(session(model, threads), *inputs) for threads in (1, 3))
    assert_same(alone, stock(model, *inputs), rtol=1e-3, atol=1e-4)
    for a, b in zip(alone, shared, strict=True):
        support.assert_same(a, b)


def test_threads_that_share_a_wide_state_update_each_element_once():
    """The maximum ties all elements together, so threads share the Add and not any rows."""
    text = """g (float[500009] start, float[T] x) => (float[500009] last, float[T] tops) {
      last, tops = Scan(start, x) <num_scan_inputs=1, body=b (float[500009] s, float v)
          => (float[500009] next, float top) {
        next = Add(s, v)  top = ReduceMax <keepdims=0> (next) }> }"""
    start, x = np.arange(500_009, dtype="f4"), np.ones(4, "f4")
    got = run(session(parse(text), 3, loops="fused"), start, x)
    assert_same(got, [start + 4, start[-1] + np.cumsum(x)], rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["average", "lstm"])
def test_an_empty_batch_or_length_gives_empty_outputs(kind):
    model, feeds = models.KINDS[kind][0]()
    for sizes in (0, 4), (3, 0):
        assert_same(run(session(model), *feeds(*sizes)), Fused(model)(*feeds(*sizes)))


FUNCTIONS = {
    "Exp": np.exp,
    "Log": np.log,
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Erf": np.vectorize(lambda x: np.longdouble(math.erf(x))),
    "Sin": np.sin,
    "Cos": np.cos,
    "Sqrt": np.sqrt,
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Softplus": lambda x: np.logaddexp(x, 0),
}


@pytest.mark.parametrize(("kind", "dtype"), [("float", "f4"), ("double", "f8")])
def test_functions_are_within_4_units_in_the_last_place(cpu, kind, dtype):
    names, outputs = ", ".join(FUNCTIONS), ", ".join(f"{kind}[N] {name}_" for name in FUNCTIONS)
    text = f"""g ({kind}[T, N] x) => ({", ".join(f"{kind}[T, N] {name}" for name in FUNCTIONS)}) {{
      {names} = Scan(x) <num_scan_inputs=1, body=b ({kind}[N] v) => ({outputs}) {{
        {"  ".join(f"{name}_ = {name}(v)" for name in FUNCTIONS)} }}> }}"""
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    anything = np.frombuffer(random.bytes(20_000 * limits.bits // 8), dtype)
    special = [0, -0.0, np.inf, -np.inf, np.nan, limits.max, limits.smallest_subnormal, 1, -1]
    usual = (random.uniform(-size, size, 10_000) for size in (1, 12, 110, 750, 9000))
    x = np.concatenate([anything, special, np.arange(1, 99) * np.pi / 2, *usual], dtype=dtype)
    for name, got in zip(FUNCTIONS, Fused(parse(text), cpu)(x[None]), strict=True):
        with np.errstate(all="ignore"):
            exact = FUNCTIONS[name](x.astype(np.longdouble))
            near, least = exact.astype(dtype), limits.tiny if name == "Sigmoid" else 0
            close = abs(got[0] - exact) <= 4 * np.maximum(abs(np.spacing(near)), least)
        right = close | (got[0] == near) | (np.isnan(got[0]) & np.isnan(near))
        assert right.all(), (name, x[~right][:5], got[0][~right][:5], near[~right][:5])


PRODUCTS = """g ({0}[T, M, {1}] x, {0}[{1}, {2}] fed, {0}[{2}, {1}] turned)
    => ({0}[T, M, {2}] a, {0}[T, M, {2}] b, {0}[T, M, {2}] c) {{
  a, b, c = Scan(x) <num_scan_inputs=1, body=s ({0}[M, {1}] v)
      => ({0}[M, {2}] p, {0}[M, {2}] q, {0}[M, {2}] r) {{
    p = MatMul(v, fixed)  q = MatMul(v, fed)  r = Gemm <transB=1> (v, turned) }}> }}"""


@pytest.mark.parametrize(
    ("kind", "dtype", "k", "n"), [("float", "f4", 531, 790), ("float16", "f2", 40, 21)]
)
def test_products_of_every_layout_and_ragged_size(cpu, kind, dtype, k, n):
    def integers(*shape):
        return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)

    weights = integers(k, n)
    opened = session(parse(PRODUCTS.format(kind, k, n), fixed=weights), 2, loops="fused")
    for steps, rows in (1, 1), (1, 13), (1, 17), (3, 23), (1, 33), (2, 200):
        x = integers(steps, rows, k)
        assert_same(run(opened, x, weights, weights.T.copy()), [x @ weights] * 3, rtol=0, atol=0)


def test_only_constant_weights_that_are_few_are_packed(monkeypatch):
    (loop,) = wrapped(models.lstm()[0])[2]

    def kinds(constants):
        schedule = str(preview.candidates(loop, backend_for(device.get("cpu")), constants)[-1])
        return [line.split()[-1] for line in schedule.splitlines() if "a product" in line]

    assert kinds(set(range(9))) == ["packed", "packed"] and "packed" not in kinds(set())
    monkeypatch.setattr(packing, "_MAX_PACKED_BYTES", 100)
    assert "packed" not in kinds(set(range(9)))


def lstm_candidate(backend, size):
    """Return the choice for an LSTM whose open sizes are all `size`, and the values of its run."""
    lowered = parse_loop(wrapped(models.lstm()[0])[2][0]).declared
    sizes = lowered.usual(size)
    return choose(backend, lowered, sizes, set(range(9)), force=True), lowered.for_estimates(sizes)


@pytest.mark.parametrize(("size", "tasks"), [(1, 1), (300, 3)])
def test_a_pickled_kernel_plans_its_launch_without_its_schedule(size, tasks):
    candidate, values = lstm_candidate(CpuBackend(processor.best(), 3), size)
    for kernel in candidate.kernels:
        pickled = pickle.dumps(kernel.geometry)
        assert len(pickled) < 4000 and b"fuse.ir" not in pickled and b"schedule" not in pickled
        planned = pickle.loads(pickle.dumps(kernel)).geometry(values, 1)
        assert planned == kernel.geometry(values, 1)
        assert (planned.values["tasks"], planned.values["packs"]) == (tasks, kernel.once)


def test_another_config_gives_other_code_and_tiles_but_the_same_results(monkeypatch):
    config = TileConfig(l1_bytes=1024, product_rows=5, max_uncut_extent=1, max_panel_vectors=1)
    backend = CpuBackend(processor.best(), 1, config)
    small, values = lstm_candidate(backend, 64)
    usual, _ = lstm_candidate(CpuBackend(processor.best(), 1), 64)
    assert small.config == config and "product_rows=5," in str(small)
    assert small.kernels[-1].text != usual.kernels[-1].text
    rows = [x.kernels[-1].geometry(values, 1).values["tile0"] for x in (small, usual)]
    assert rows[0] < rows[1]

    monkeypatch.setattr(fuse_support, "backend_for", lambda _: backend)
    model, feeds = models.lstm()
    inputs = feeds(53, 7)
    assert_same(Fused(model, device.get("cpu"))(*inputs), stock(model, *inputs))


@pytest.mark.parametrize("sizes", [{"product_rows": 0}, {"max_panel_vectors": 3}])
def test_a_config_names_the_size_that_it_cannot_take(sizes):
    with pytest.raises(ValueError, match=f"{next(iter(sizes))} must be"):
        TileConfig(**sizes)


def test_layers_that_are_alike_share_their_code():
    def functions(layers):
        nodes = "".join(
            f"p{k} = MatMul(v{k}, w{k})  v{k + 1} = Softmax(p{k})  " for k in range(layers)
        )
        text = f"""g (int64 n, float[B, 40] x) => (float[B, 40] y) {{ y = Loop(n, "", x)
          <body=b (int64 t, bool go, float[B, 40] v0) => (bool go, float[B, 40] v{layers})
          {{ {nodes} }}> }}"""
        (loop,) = wrapped(parse(text, **{f"w{k}": normal(40, 40, seed=k) for k in range(layers)}))[
            2
        ]
        return preview.kernels(loop, backend_for(device.get("cpu")))[0].text.count(" void stage")

    assert functions(12) == functions(24)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_working_compiler_it_runs_step_by_step_and_says_why(compiler, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(device.get("cpu"), "_kernels", {})
    opened = session(support.running_sum())
    support.check_running_sum(opened)
    (node,) = opened.report().nodes
    assert node.path == "helpers" and "Install g++" in node.reason
    with pytest.raises(ValueError, match="Install g"):
        session(support.running_sum(), loops="fused")


def test_the_benchmark_checks_its_results(capsys, monkeypatch):
    monkeypatch.setattr(benchmark, "find_spec", lambda _: None)
    monkeypatch.setattr(benchmark.os, "sched_setaffinity", lambda *_: None)
    assert main(["--quick", "--device", "cpu", "--number", "2", "7"]) == 0
    assert "ORT's node" in capsys.readouterr().out


@pytest.mark.parametrize("rows", [1, 37])
def test_pieces_go_straight_to_where_later_nodes_would_move_them(engine, rows):
    text = """g (float[T] steps, float[B, 1, 3] x) => (float[B, 3, T] y) {
      n = Size(steps)  last, all = Loop(n, "", x) <body=b (int64 t, bool go, float[B, 1, 3] v)
          => (bool go, float[B, 1, 3] w, float[B, 1, 3] kept) { w = Add(v, x)  kept = Neg(w) }>
      flat = Squeeze(all, two)  back = Slice(flat, minus, lowest, zero, minus)
      y = Transpose <perm=[1, 2, 0]> (back) }"""
    model, x = parse(text, two=[2], minus=[-1], lowest=[-(2**62)], zero=[0]), normal(rows, 1, 3)
    assert wrapped(model)[0].graph[-1].op_type == "EPContext"
    steps = normal(150)
    assert_same(Fused(model, engine)(steps, x), stock(model, steps, x))


@pytest.mark.parametrize(
    ("kind", "dtype"), [("uint8", "u1"), ("float16", "f2"), ("float", "f4"), ("int64", "i8")]
)
def test_time_as_the_last_axis_is_turned_in_blocks(kind, dtype):
    text = f"""g ({kind}[R] start, {kind}[R, T] x) => ({kind}[R, T] y) {{
      last, y = Scan(start, x) <num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1],
        body=b ({kind}[R] s, {kind}[R] v) => ({kind}[R] next, {kind}[R] kept) {{
          next = Max(s, v)  kept = Identity(next) }}> }}"""
    x = (np.random.default_rng(0).integers(0, 40, (77, 203)) + np.arange(203)).astype(dtype)
    got = Fused(parse(text), device.get("cpu"), only=WAYS[1])(x[:, 0].copy(), x)
    assert_same(got, [np.maximum.accumulate(x, 1)], rtol=0, atol=0)


@pytest.mark.parametrize("way", WAYS)
def test_lanes_past_the_end_never_win_a_reduction(cpu, way):
    """Those lanes load as 0, which is above all of `x` and below all of `-x`."""
    model = parse(
        """g (float[T, B, N] x) => (int64[T, B] a, int64[T, B] b, float[T, B] c) {
      a, b, c = Scan(x) <num_scan_inputs=1, body=s (float[B, N] v)
          => (int64[B] high, int64[B] low, float[B] top) {
        high = ArgMax <axis=1, keepdims=0> (v)  top = ReduceMax <keepdims=0> (v, one)
        minus = Neg(v)  low = ArgMin <axis=1, keepdims=0> (minus) }> }""",
        one=[1],
    )
    x = -1 - abs(normal(2, 5, 37))
    x[0, 0, -1] = x[0, 1, 19] = x[0, 1, 34] = -0.5  # the very last, and the first of a tie
    got = Fused(model, cpu, only=way)(x)
    assert_same(got, [x.argmax(2), x.argmax(2), x.max(2)], rtol=0, atol=0)


@pytest.mark.parametrize("bits", ["avx2", "-256"])
def test_a_bad_cap_on_the_width_names_its_variable(bits, monkeypatch):
    monkeypatch.setenv("ORTGPU_HELPERS_VECTOR_BITS", bits)
    with pytest.raises(ValueError, match=f"ORTGPU_HELPERS_VECTOR_BITS must be .* not '{bits}'"):
        backend_for(device.get("cpu"))
    monkeypatch.setenv("ORTGPU_HELPERS_VECTOR_BITS", "")
    assert processor.best() == processor.available()[0]


def test_a_sum_of_reversed_pairs_counts_each_once(cpu):
    model = parse(
        """g (float[T, N, 2] x) => (float[T] y) {
      y = Scan(x) <num_scan_inputs=1, body=b (float[N, 2] v) => (float w) {
        back = Slice(v, minus, lowest, minus, minus)  w = ReduceSum <keepdims=0> (back) }> }""",
        minus=[-1],
        lowest=[-(2**62)],
    )
    for rows in 1, 2, 3, 5:
        x = support.whole_numbers((3, rows, 2))
        assert_same(Fused(model, cpu, only=WAYS[0])(x), [x.sum((1, 2))])
