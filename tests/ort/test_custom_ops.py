"""Each member of OrtCustomOp, as ORT calls it or acts on it."""

import gc
import pickle

import numpy as np
import onnxruntime as ort
import pytest

import ortgpu_helpers as oh
from ortgpu_helpers import OpArg
from ortgpu_helpers.ort.custom.structs import struct_of
from tests.support import assert_same, model, moving_scan, repeat_loop, whole_numbers

X = whole_numbers((2, 3))


@oh.custom_op("my", "Scale", inputs=["float32"], outputs=["float32"])
def scale(x, *, by=2.0):
    return x * by


def op(function=None, inputs=("float32",), outputs=("float32",), **keywords):
    return oh.custom_op("my", "Op", inputs=inputs, outputs=outputs, **keywords)(function)


def session_of(body, *ops, inputs="float[?, ?] x", outputs="float[?, ?] y", my=1, **keywords):
    made = model(f"g ({inputs}) => ({outputs}) {{ {body} }}", my=my, ortgpu=1)
    return oh.InferenceSession(made, custom_ops=ops, **{"device": "emulator", **keywords})


def address(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def test_a_function_with_attributes(any_place):
    session = session_of("t = my.Scale(x)  y = my.Scale <by = 0.5> (t)", scale, **any_place)
    assert_same(session.run(None, {"x": X})[0], X)
    assert_same(scale(X, by=3), 3 * X)


def test_inputs_are_the_device_s_arrays_on_ort_s_stream(any_place):
    seen = {}

    def look(x, context):
        seen.update(module=type(x).__module__, context=context)
        if seen["module"] == "cupy":
            import cupy

            assert cupy.cuda.get_current_stream().ptr == context.stream != 0
        return x

    assert_same(session_of("y = my.Op(x)", op(look), **any_place).run(None, {"x": X})[0], X)
    assert seen["module"] == ("cupy" if any_place["device"] == "cuda" else "numpy")
    assert seen["context"].node == "y" and seen["context"].device.startswith(any_place["device"])


def test_every_kind_of_attribute():
    seen = {}
    body = """y = my.Op <i = -3, f = 0.5, s = "é", ints = [1, 2], floats = [1.5],
        texts = ["a", "bc"], table = int16[2] {4, 5}> (x)"""
    session_of(body, op(lambda x, **given: seen.update(given) or x)).run(None, {"x": X})
    assert_same(seen.pop("table"), np.array([4, 5], "i2"))
    assert seen == {
        "i": -3,
        "f": 0.5,
        "s": "é",
        "ints": [1, 2],
        "floats": [1.5],
        "texts": ["a", "bc"],
    }


def test_an_attribute_that_the_op_lacks_fails_the_session():
    with pytest.raises(RuntimeError, match=r"my::Scale \(node 'y'\).*'typo'"):
        session_of("y = my.Scale <typo = 1.0> (x)", scale)


@pytest.mark.parametrize("loops", ["auto", "helpers"])
def test_inside_loop_and_scan_bodies(any_place, loops):
    keywords = {"custom_ops": [scale], "loops": loops, **any_place}
    loop = oh.InferenceSession(repeat_loop(op="my.Scale", my=1), **keywords)
    assert_same(loop.run(None, {"n": np.array(3), "x": X})[1], np.stack([X, 2 * X, 4 * X]))
    scan = oh.InferenceSession(moving_scan(rank=2, op="my.Scale", my=1), **keywords)
    assert_same(scan.run(None, {"x": X})[0], 2 * X.T)


def test_with_a_shape_function_an_op_writes_ort_s_output(any_place):
    def fill(x, *, out, times):
        assert out.shape == (times, 3)
        out[...] = x[0]

    made = op(fill, shape=lambda x, *, times: (times, x[1]))
    body = "y = my.Op <times = 4> (x)"
    session = session_of(body, made, inputs="float[R, C] x", **any_place)
    assert session.get_outputs()[0].shape == [4, "C"]  # from InferOutputShapeFn
    assert_same(session.run(None, {"x": X})[0], np.stack([X[0]] * 4))


def test_a_shape_function_that_needs_real_sizes_waits_for_the_run():
    made = op(lambda x: x[:1], shape=lambda x: (min(x[0], 1), x[1]))
    session = session_of("y = my.Op(x)", made, inputs="float[R, C] x")
    assert session.get_outputs()[0].shape == [None, None]
    assert_same(session.run(None, {"x": X})[0], X[:1])


@pytest.mark.gpu
def test_a_raw_kernel_writes_ort_s_output():
    import cupy

    kernel = cupy.RawKernel(
        'extern "C" __global__ void k(const float* x, float* y) {'
        "y[threadIdx.x] = -x[threadIdx.x]; }",
        "k",
    )
    made = op(lambda x, out: kernel((1,), (x.size,), (x, out)), shape=lambda x: x)
    assert_same(session_of("y = my.Op(x)", made, device="cuda").run(None, {"x": X})[0], -X)


@pytest.mark.parametrize("kernel_api", [1, 2])
def test_a_class_has_state_for_each_node_and_is_closed(any_place, kernel_api):
    closed = []

    class Counter:
        def __init__(self, step):
            self.step, self.total = step, 0

        def __call__(self, x):
            self.total += self.step
            return x + self.total

        def close(self):
            closed.append(self.step)

    body = "t = my.Op <step = 1> (x)  y = my.Op <step = 10> (t)"
    session = session_of(body, op(Counter, kernel_api=kernel_api), **any_place)
    assert_same(session.run(None, {"x": X})[0], X + 11)
    assert_same(session.run(None, {"x": X})[0], X + 22)
    del session
    gc.collect()
    assert sorted(closed) == [1, 10]


@pytest.mark.parametrize("kernel_api", [1, 2])
def test_an_exception_fails_that_run_with_its_traceback(any_place, kernel_api):
    def picky(x):
        if x.shape[0] == 1:
            raise KeyError("one row")
        return x

    made = op(picky, kernel_api=kernel_api)
    session = session_of("t = my.Op(x)  y = my.Scale(t)", made, scale, **any_place)
    with pytest.raises(Exception, match=r"(?s)my::Op \(node 't'\): KeyError.*one row.*in picky"):
        session.run(None, {"x": X[:1]})
    assert_same(session.run(None, {"x": X})[0], 2 * X)


@pytest.mark.parametrize("kernel_api", [1, 2])
def test_an_exception_in_a_constructor_fails_the_session(kernel_api):
    class Broken:
        def __init__(self):
            raise OSError("no table")

    with pytest.raises(RuntimeError, match=r"my::Op.*no table"):
        session_of("y = my.Op(x)", op(Broken, kernel_api=kernel_api))


@pytest.mark.parametrize(
    ("made", "message"),
    [
        (op(lambda x: x.astype("f8")), r"must be float32 \(2, 3\), but it gave float64"),
        (op(lambda x: x[0], shape=lambda x: x), r"must be float32 \(2, 3\).*float32 \(3,\)"),
        (op(lambda x: None), "gave None for output 0"),
        (op(lambda x: [1.0]), "is a list"),
        (op(lambda x: x, shape=lambda x: 7), "returned 7"),
        (op(lambda x: x.fill(0)), "read-only"),
        (op(lambda x: (x,) * 3, outputs=["float32"] * 2), "gave 3 outputs"),
    ],
)
def test_a_wrong_result_names_the_op(made, message):
    body = "y, z = my.Op(x)" if len(made.outputs) == 2 else "y = my.Op(x)"
    with pytest.raises(Exception, match=rf"my::Op \(node 'y'\).*{message}"):
        session_of(body, made).run(None, {"x": X})


def test_ort_checks_declared_types_and_passes_any_through():
    with pytest.raises(Exception, match=r"tensor\(int32\)|type inferenc"):
        session_of("y = my.Scale(x)", scale, inputs="int32[2] x")
    same, x = op(lambda x: -x, ["any"], ["any"]), whole_numbers(2, dtype="i2")
    session = session_of("y = my.Op(x)", same, inputs="int16[2] x", outputs="int16[2] y")
    assert_same(session.run(None, {"x": x})[0], -x)
    with pytest.raises(TypeError, match="'x' is a string tensor"):
        session_of("y = my.Op(x)", same, inputs="string[2] x", outputs="string[2] y")


def test_one_name_for_two_types():
    wide, x = op(lambda x: x + 64, ["float64"], ["float64"]), X.astype("f8")
    ends = {"inputs": "double[?, ?] x", "outputs": "double[?, ?] y"}
    session = session_of("y = my.Op(x)", op(lambda x: x + 32), wide, **ends)
    assert_same(session.run(None, {"x": x})[0], x + 64)


@pytest.mark.parametrize(
    ("given", "total"), [("x", 1), ("x, x", 3), ('x, "", x', 5), ("x, x, x", 7)]
)
def test_optional_inputs_are_none(any_place, given, total):
    def weigh(a, b, c):
        return a * (1 + 2 * (b is not None) + 4 * (c is not None))

    optional = OpArg("float32", optional=True)
    made = op(weigh, ["float32", optional, optional], shape=lambda a, b, c: a)
    session = session_of(f"y = my.Op({given})", made, **any_place)
    assert_same(session.run(None, {"x": X})[0], total * X)


@pytest.mark.parametrize("outputs", ["y", 'y, ""', "y, unused"])
def test_optional_outputs_may_be_left_out(outputs):
    made = op(lambda x: (x, -x), outputs=["float32", OpArg("float32", optional=True)])
    assert_same(session_of(f"{outputs} = my.Op(x)", made).run(None, {"x": X})[0], X)


def test_required_ends_cannot_be_left_out():
    with pytest.raises(Exception, match="input size 1"):
        session_of("y = my.Op(x)", op(lambda a, b: a, ["float32"] * 2))
    with pytest.raises(Exception, match="output size 1"):
        session_of("y = my.Op(x)", op(lambda a: (a, a), outputs=["float32"] * 2))


def test_variadic_inputs_have_arity_and_homogeneity():
    def total(homogeneous):
        many = OpArg("any", variadic=True, min_arity=2, homogeneous=homogeneous)
        return op(lambda *xs: sum(x.astype("f4") for x in xs), [many])

    assert_same(session_of("y = my.Op(x, x, x)", total(True)).run(None, {"x": X})[0], 3 * X)
    with pytest.raises(Exception, match="input size 1"):
        session_of("y = my.Op(x)", total(True))
    mixed = "k = Cast <to = 6> (x)  y = my.Op(x, k)"
    assert_same(session_of(mixed, total(False)).run(None, {"x": X})[0], 2 * X)
    with pytest.raises(Exception, match="different types"):
        session_of(mixed, total(True))


def test_variadic_outputs_have_arity_and_homogeneity():
    def copies(x, context):
        return [x + i for i in range(context.num_outputs)]

    made = op(copies, outputs=[OpArg("float32", variadic=True, min_arity=2)])
    assert_same(session_of("a, b, y = my.Op(x)", made).run(None, {"x": X})[0], X + 2)
    with pytest.raises(Exception, match="output size 1"):
        session_of("y = my.Op(x)", made)

    def mixed(homogeneous):
        many = OpArg("any", variadic=True, homogeneous=homogeneous)
        made = op(lambda x: (x, x.astype("i4")), ["any"], [many])
        return session_of("y, k = my.Op(x)", made, outputs="float[?, ?] y, int32[?, ?] k")

    assert_same(mixed(False).run(None, {"x": X})[1], X.astype("i4"))
    with pytest.raises(Exception, match="Type Error"):
        mixed(True)


def test_a_host_input_is_numpy_and_can_size_the_output(any_place):
    def head(x, count, *, out):
        assert isinstance(count, np.ndarray)
        out[...] = x[: int(count)]  # In device memory, reading it would end the process.

    made = op(head, ["float32", OpArg("int64", host=True)], shape=lambda x, n: (int(n), x[1]))
    session = session_of("y = my.Op(x, n)", made, inputs="float[?, ?] x, int64 n", **any_place)
    assert_same(session.run(None, {"x": X, "n": np.array(1)})[0], X[:1])


def test_version_ranges():
    old, new = op(lambda x: x + 1, versions=(2, 3)), op(lambda x: x + 2, versions=(4, None))
    for version, added in (2, 1), (3, 1), (4, 2), (9, 2):
        session = session_of("y = my.Op(x)", old, new, my=version)
        assert_same(session.run(None, {"x": X})[0], X + added)
    with pytest.raises(Exception, match=r"my:Op|No Op registered"):
        session_of("y = my.Op(x)", old, my=1)
    with pytest.raises(ValueError, match="ends at version 3, but the model imports 4"):
        session_of("y = my.Op(x)", old, my=4)


@pytest.mark.parametrize(
    ("sharing", "shared"), [("inplace", True), ("aliases", True), (None, False)]
)
def test_ort_shares_memory_as_the_maps_say(any_place, sharing, shared):
    seen = []

    def bump(x, *, out):
        seen.append(address(x) == address(out))
        out[...] = x + (sharing != "aliases")

    made = op(bump, shape=lambda x: x, **({sharing: {0: 0}} if sharing else {}))
    same = oh.custom_op("my", "Same", inputs=["f4"], outputs=["f4"], shape=lambda x: x)(lambda x: x)
    body = "a = my.Same(x)  b = my.Op(a)  y = my.Same(b)"
    ends = {"inputs": "float[2, 3] x", "outputs": "float[2, 3] y"}
    session = session_of(body, made, same, **ends, **any_place)
    assert_same(session.run(None, {"x": X})[0], X + (sharing != "aliases"))
    assert seen == [shared]
    assert not struct_of(made).lent_maps  # ORT called the release slot.


def test_our_own_ops_are_always_there(any_place):
    body = "t = ortgpu.Transpose <perm = [1, 0]> (x)  y = ortgpu.Concat <axis = -1> (t, t)"
    session = session_of(body, inputs="float[R, 3] x", **any_place)
    assert session.get_outputs()[0].shape[0] == 3
    assert_same(session.run(None, {"x": X})[0], np.concatenate([X.T, X.T], 1))
    assert session.report().counts["launches"] == (0 if any_place["device"] == "cpu" else 2)
    with pytest.raises(Exception, match=r"ortgpu::Transpose.*\(0, 0\) is not a permutation"):
        session_of("y = ortgpu.Transpose <perm = [0, 0]> (x)", **any_place).run(None, {"x": X})


def test_our_own_ops_come_with_the_plugin_s_device():
    name, options = oh.register("emulator"), ort.SessionOptions()
    options.add_provider_for_devices([d for d in ort.get_ep_devices() if d.ep_name == name], {})
    made = model("g (float[2, 3] x) => (float[3, 2] y) { y = ortgpu.Transpose(x) }", ortgpu=1)
    assert_same(ort.InferenceSession(made.SerializeToString(), options).run(None, {"x": X})[0], X.T)


def test_the_caller_s_options_serve_again_with_another_op():
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("R", 2)
    for added in 1, 2:
        made = op(lambda x, added=added: x + added)
        session = session_of("y = my.Op(x)", made, inputs="float[R, 3] x", sess_options=options)
        assert session.get_inputs()[0].shape == [2, 3]
        assert_same(session.run(None, {"x": X})[0], X + added)


def test_a_session_with_an_op_pickles():
    session = pickle.loads(pickle.dumps(session_of("y = my.Scale(x)", scale)))
    assert_same(session.run(None, {"x": X})[0], 2 * X)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"inputs": ["flaot32"]}, "'flaot32'"),
        ({"inputs": "float32"}, "must be a list"),
        ({"inputs": [OpArg("f4", variadic=True), "f4"]}, "must be last"),
        ({"outputs": [OpArg("f4", host=True)]}, "not outputs"),
        ({"outputs": []}, "at least one output"),
        ({"outputs": ["any"]}, "there is none"),
        ({"versions": (3, 2)}, r"\(3, 2\)"),
        ({"inplace": {0: 1}}, "no input 0 and output 1"),
        ({"kernel_api": 3}, "1 or 2"),
        ({"function": lambda x, out: None}, "needs a `shape`"),
    ],
)
def test_a_bad_declaration_is_refused(keywords, message):
    with pytest.raises((ValueError, TypeError), match=f"my::Op.*{message}"):
        op(**{"function": abs, **keywords})


def test_an_error_shows_the_user_s_frames_and_none_of_ours():
    @oh.custom_op("my", "Op", inputs=["float32"], outputs=["float32"])
    def divide(x):
        return 1 // 0

    proto = model("g (float[2] x) => (float[2] y) { y = my.Op(x) }", my=1)
    session = oh.InferenceSession(proto, device="cpu", custom_ops=[divide])
    with pytest.raises(Exception, match="ZeroDivisionError") as caught:
        session.run(None, {"x": np.ones(2, "f4")})
    frames = [line for line in str(caught.value).splitlines() if line.startswith("  File ")]
    assert [frame.rpartition(", in ")[2] for frame in frames] == ["divide"]
