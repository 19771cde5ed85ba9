"""The installed ONNX Runtime has each private name, and each error text, that we rely on."""

import numpy as np
import onnxruntime as ort
import pytest

from ortgpu_helpers.ort import compat, fallback
from tests.support import assert_same, model

CPU = "CPUExecutionProvider"
X = np.array([1, 2], "f4")


def one_node(op, kind="float"):
    return model(f"g ({kind}[2] x) => ({kind}[2] y) {{ y = {op}(x) }}")


def open_stock(proto, options=None):
    return ort.InferenceSession(proto.SerializeToString(), options, [CPU])


def error_of(function, *args):
    with pytest.raises(Exception) as caught:
        function(*args)
    return caught.value


def test_a_terminated_run_is_told_from_a_failed_one():
    session, options = open_stock(one_node("Neg")), ort.RunOptions()
    assert not compat.is_terminated(error_of(session.run, None, {"x": X[:1]}, options))
    options.terminate = True
    assert compat.is_terminated(error_of(session.run, None, {"x": X}, options))


def test_a_missing_file_of_weights_is_told_from_another_refusal():
    proto = model("g () => (float[2] w) {}")
    weights = proto.graph.initializer.add(name="w", data_type=1, dims=[2])
    weights.data_location = weights.EXTERNAL
    weights.external_data.add(key="location", value="no such file")
    assert compat.is_missing_weights_file(error_of(open_stock, proto))
    assert not compat.is_missing_weights_file(error_of(open_stock, one_node("NoSuchOp")))


@pytest.mark.parametrize(
    ("proto", "name"),
    [(one_node("NoSuchOp"), "InvalidGraph"), (one_node("Tanh", "bfloat16"), "NotImplemented")],
)
def test_a_model_that_cannot_be_opened_raises_a_type_that_we_know(proto, name):
    error = error_of(open_stock, proto)
    assert type(error) is getattr(compat.error_types(), name)
    assert isinstance(error, fallback.load_error_types())


def test_providers_are_normalised_from_both_of_their_forms():
    available, expected = ["A", "B"], {"B": {"n": "1"}, "A": {}}
    assert compat.normalize_providers([("B", {"n": 1}), "A"], None, available) == expected
    assert compat.normalize_providers(["B", "A"], [{"n": 1}, {}], available) == expected
    assert compat.normalize_providers(None, None, available) == {}


def test_a_copy_of_session_options_is_equal_and_separate():
    options = ort.SessionOptions()
    options.intra_op_num_threads = 3
    options.add_session_config_entry("some.key", "value")
    copy = compat.copy_session_options(options, one_node("Neg").SerializeToString())
    assert (copy.intra_op_num_threads, copy.get_session_config_entry("some.key")) == (3, "value")
    copy.intra_op_num_threads = 1
    assert options.intra_op_num_threads == 3


def test_the_native_session_runs_and_asks_only_for_the_inputs_that_it_needs():
    proto = model("g (float[2] x) => (float[2] y, float[2] w) <float[2] w = {1, 2}> { y = Neg(x) }")
    session = open_stock(proto)  # It owns what `native` runs.
    native = compat.native_session(session)
    assert_same(native.run(["y"], {"x": X}, None)[0], -X)
    passive = open_stock(model("g (float[2] x) => (float[2] w) <float[2] w = {1, 2}> {}"))
    (weights,) = compat.native_session(passive).run_with_ort_values({}, ["w"], None)
    assert_same(weights.numpy(), X)


def test_a_missing_input_is_named():
    session = open_stock(one_node("Neg"))
    compat.require_inputs(session, {"x": X})
    with pytest.raises(ValueError, match=r"\['x'\]"):
        compat.require_inputs(session, {})


@pytest.mark.parametrize("as_path", [False, True])
def test_a_session_opens_again_from_its_recorded_origin(tmp_path, as_path):
    session, options = open_stock(one_node("Identity")), ort.SessionOptions()
    options.logid = "the caller's"
    origin = one_node("Neg").SerializeToString()
    if as_path:
        (tmp_path / "model.onnx").write_bytes(origin)
        origin = tmp_path / "model.onnx"
    compat.record_origin(session, origin, options)
    session.set_providers([CPU])
    assert_same(session.run(None, {"x": X})[0], -X)
    assert session.get_session_options().logid == "the caller's"


def test_a_session_shows_the_options_that_it_is_told_to():
    session, options = open_stock(one_node("Neg")), ort.SessionOptions()
    compat.show_options(session, options)
    assert session.get_session_options() is options
