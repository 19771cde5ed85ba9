"""Random operators: the distributions, and that no two draws are the same one."""

import math

import numpy as np
import onnxruntime
import pytest

import ortgpu_helpers as oh
from ortgpu_helpers.fuse import launch
from tests.fuse.support import Fused, parse, wrapped


def drawing(nodes, out="float[?]", **weights):
    text = f"""g (int64 n, float[N] x) => ({out.replace("[", "[T, ")} all) {{
      all = Loop(n, "") <body=b (int64 t, bool go) => (bool go, {out} y) {{ {nodes} }}> }}"""
    return parse(text, **weights)


def assert_follows(draws, cumulative):
    """Kolmogorov's test, which a true sample fails once in 10^9 times."""
    shares = np.vectorize(cumulative)(np.sort(draws.ravel()).astype(float))
    assert abs(shares - np.linspace(0, 1, draws.size)).max() < 3.3 / math.sqrt(draws.size)


def assert_unrelated(a, b):
    assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 6 / math.sqrt(a.size)


def test_each_node_step_element_and_run_has_draws_of_its_own(engine, monkeypatch):
    monkeypatch.setattr(launch, "SPAN", 32)
    nodes = """a = RandomUniformLike <low=-1.0, high=3.0> (x)
        c = RandomUniformLike <low=-1.0, high=3.0> (x)
        d = RandomNormalLike <mean=1.0, scale=2.0> (x)  y = Concat <axis=0> (a, c, d)"""
    fused = Fused(drawing(nodes), engine)
    (first,), (second,) = (fused(64, np.zeros(200, "f4")) for _ in range(2))
    a, c, d = np.split(first, 3, 1)
    assert_follows(a, lambda u: (u + 1) / 4)
    assert_follows(d, lambda z: (1 + math.erf((z - 1) / 2 / math.sqrt(2))) / 2)
    pairs = [(a, c), (a, d), (first, second), (a[:32], a[32:])]
    for x in a, d:
        pairs += [(x[1:], x[:-1]), (x[:, 1:], x[:, :-1]), (x[1:, :-1], x[:-1, 1:])]
    for pair in pairs:
        assert_unrelated(*pair)


@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_draws_follow_the_seed_that_ort_had_when_the_session_opened(device):
    model = drawing("y = RandomNormalLike(x)")
    feeds = {"n": np.array(20), "x": np.zeros(50, "f4")}
    sessions = []
    for seed in 7, 7, 8:
        onnxruntime.set_seed(seed)
        sessions.append(oh.InferenceSession(model, device=device, loops="fused"))
    first, again, other = (np.array([s.run(None, feeds) for _ in range(2)]) for s in sessions)
    np.testing.assert_array_equal(first, again)
    assert_unrelated(first, other)
    assert_unrelated(first[0], first[1])


@pytest.mark.parametrize(("kind", "code"), [("double", 11), ("float16", 10)])
def test_draws_of_other_types(kind, code):
    model = drawing(f"y = RandomUniform <shape=[500], dtype={code}> ()", f"{kind}[?]")
    (y,) = Fused(model)(20, np.zeros(1, "f4"))
    assert_follows(y, lambda u: u)
    assert (y != y.astype("f4")).any() == (kind == "double")


def test_a_draw_in_an_inner_loop_is_new_in_each_step_of_both():
    inner = """y = Loop(m, "") <body=c (int64 k, bool on) => (bool on, float u) {
        one = RandomUniform <shape=[1]> ()  u = Squeeze(one) }>"""
    (y,) = Fused(drawing(inner, m=20))(20, np.zeros(1, "f4"))
    assert len(np.unique(y)) > 395


def test_a_draw_before_the_loop_stays_one_draw():
    text = """g (float[T] x) => (bool[1] coin, bool[T, 1] seen) {
      coin = Bernoulli <dtype=9> (half)
      seen = Scan(x) <num_scan_inputs=1,
        body=b (float v) => (bool[1] y) { y = Identity(coin) }> }"""
    loaded, _, (loop,) = wrapped(parse(text, half=np.float32([0.5])))
    assert b"Bernoulli" not in loop and loaded.graph[0].op_type == "Bernoulli"


def test_classes_are_drawn_by_their_shares(engine):
    shares = np.array([[0, 0.5, 0.3, 0.19, 0.01], [0.2, 0.2, 0.6, 0, 0]])
    with np.errstate(divide="ignore"):
        logits = np.log(shares).astype("f4") + 7
    model = drawing("y = Multinomial <sample_size=500, dtype=7> (l)", "int64[?, ?]", l=logits)
    (y,) = Fused(model, engine)(20, np.zeros(1, "f4"))
    counts = np.array([np.bincount(y[:, row].ravel(), minlength=5) for row in (0, 1)])
    assert (abs(counts - shares * 10**4) <= 6 * np.sqrt(shares * 10**4)).all()


def test_dropout_in_training_scales_what_it_keeps():
    nodes = """odd = Mod(t, two)  training = Cast <to=9> (odd)
        kept, mask = Dropout(x, ratio, training)  y = Where(mask, kept, ratio)"""
    model = drawing(nodes, two=2, ratio=np.float32(0.75))
    (y,) = Fused(model)(20, np.ones(1000, "f4"))
    assert (y[::2] == 1).all() and {*y[1::2].flat} == {0.75, 4}
    assert abs((y[1::2] == 4).mean() - 0.25) < 0.03


@pytest.mark.parametrize("op", ["RandomNormalLike", "Bernoulli"])
def test_a_seed_is_left_to_ort(op):
    (verdict,) = wrapped(drawing(f"y = {op} <seed=1.0> (x)"))[1]
    assert verdict.reason.startswith(f"{op} 'y': its seed promises ORT's own numbers: remove")
