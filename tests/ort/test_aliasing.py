"""An output may be bound onto the memory of an input, wholly or in part."""

import numpy as np
import onnxruntime as ort
import pytest

import ortgpu_helpers as oh
from ortgpu_helpers import device as devices
from ortgpu_helpers.fuse.backends import backend_for
from ortgpu_helpers.fuse.runtime import FusedLoop
from ortgpu_helpers.fuse.runtime.replay import replay
from tests.fuse.support import wrapped
from tests.support import assert_same, model, moving_scan, repeat_loop, whole_numbers

# Each model has the input x, and gives y of the same size.
REVERSED = model("""g (float[T, 20] x) => (float[T, 20] y) {
  y = Scan(x) <num_scan_inputs = 1, scan_input_directions = [1],
      body = b (float[20] v) => (float[20] w) { w = Identity(v) }> }""")
DIFFERENCES = model("""g (float[9, 20] x) => (float[9, 20] y) <int64 n = {9}, int64 one = {1}> {
  y = Loop(n, "") <body = b (int64 i, bool go) => (bool go, float[20] change) {
    j = Sub(i, one)  now = Gather(x, i)  before = Gather(x, j)  change = Sub(now, before) }> }""")
X = whole_numbers((9, 20))
CASES = {
    "reversed": (REVERSED, X, X[::-1]),
    "transposed": (moving_scan(rank=2), X, X.T),
    "differences": (DIFFERENCES, X, X - np.roll(X, 1, 0)),
}
SHIFTS = [0, 1, -1, 20, -44, 179]  # of the output from the input, in elements
MARGIN = 256


class Buffer:
    """Floats on a device, or on the host, with `x` in their middle."""

    def __init__(self, device, x):
        self.device, self.before = device, np.zeros(x.size + 2 * MARGIN, "f4")
        self.before[MARGIN:-MARGIN] = x.ravel()
        self._memory = device.allocate(self.before.nbytes, 0)
        device.copy(self._memory.ptr, self.before.ctypes.data, self.before.nbytes, 0)
        device.synchronize(0)

    def address(self, shift):
        return self._memory.ptr + 4 * (MARGIN + shift)

    def assert_holds(self, *writes):
        """Each write is a shift and an array. Nothing else may have changed."""
        expected, contents = self.before.copy(), np.empty_like(self.before)
        for shift, array in writes:
            expected[MARGIN + shift :][: array.size] = array.ravel()
        self.device.download(contents, self._memory.ptr, 0)
        assert_same(contents, expected)


def check_bound(session, binding_of, x, y):
    kind = "cuda" if session.report().device.startswith("cuda") else "cpu"
    for shift in SHIFTS:
        buffer, binding = Buffer(devices.get(kind), x), binding_of(session)
        binding.bind_input("x", kind, 0, np.float32, x.shape, buffer.address(0))
        binding.bind_output("y", kind, 0, np.float32, y.shape, buffer.address(shift))
        session.run_with_iobinding(binding)
        buffer.assert_holds((shift, y))
        assert binding.get_outputs()[0].data_ptr() == buffer.address(shift)


@pytest.mark.parametrize("loops", ["fused", "helpers"])
@pytest.mark.parametrize("case", ["reversed", "transposed"])
def test_any_overlap_on_any_path(any_place, loops, case):
    made, x, y = CASES[case]
    session = oh.InferenceSession(made, loops=loops, **any_place)
    check_bound(session, oh.InferenceSession.io_binding, x, y)


@pytest.mark.parametrize("case", CASES)
def test_a_fused_node_sees_to_it_where_the_binding_is_ort_s_own(any_place, case):
    made, x, y = CASES[case]
    check_bound(oh.InferenceSession(made, loops="fused", **any_place), ort.IOBinding, x, y)


def test_the_slots_take_an_output_on_a_state_s_first_value(any_place):
    made = repeat_loop()
    made.graph.initializer.append(model("g () => () <int64 n = {3}> {}").graph.initializer[0])
    made.graph.node[0].output[1] = made.graph.output[1].name = "y"
    del made.graph.input[0], made.graph.output[0]
    session = oh.InferenceSession(made, loops="helpers", optimize=False, **any_place)
    for binding_of in oh.InferenceSession.io_binding, ort.IOBinding:
        check_bound(session, binding_of, X[:2, :10], np.stack([X[:2, :10]] * 3))


@pytest.mark.parametrize("shift", [0, 3, -3])
def test_two_states_that_pass_through_may_change_places(device, shift):
    text = """g (float[N] a, float[N] b, float[T] x) => (float[N] c, float[N] d, float[T] y) {
      c, d, y = Scan(a, b, x) <num_scan_inputs = 1, body = s (float[N] p, float[N] q, float v)
          => (float[N] p, float[N] q, float w) { w = Neg(v) }> }"""
    gpu, (a, b, x) = devices.get(device), X[:3]
    loop = FusedLoop(wrapped(model(text))[2][0], gpu, backend_for(gpu), force=True)
    buffer, shifts = Buffer(gpu, X[:3]), [20 + shift, shift, 40 + shift]
    inputs = [(buffer.address(20 * k), (20,)) for k in range(3)]
    replay(loop, 0, inputs, 3, lambda k, _: buffer.address(shifts[k]))
    buffer.assert_holds(*zip(shifts, (a, b, -x), strict=True))


@pytest.mark.parametrize("loops", ["auto", "helpers"])
def test_a_run_s_output_may_be_the_next_one_s_input(any_place, loops):
    session = oh.InferenceSession(REVERSED, loops=loops, **any_place)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y", "cuda" if any_place["device"] == "cuda" else "cpu")
    for expected in X[::-1], X, X[::-1]:
        session.run_with_iobinding(binding)
        assert_same(binding.copy_outputs_to_cpu()[0], expected)
        binding.bind_ortvalue_input("x", binding.get_outputs()[0])


def test_a_run_that_fails_leaves_the_binding_and_the_input_as_they_were():
    session, x = oh.InferenceSession(REVERSED, device="cpu"), X.copy()
    binding = session.io_binding()
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(x))
    binding.bind_cpu_input("x", x[:5])
    with pytest.raises(RuntimeError, match=r"(?i)shape"):
        session.run_with_iobinding(binding)
    assert_same(x, X)
    binding.bind_cpu_input("x", x)
    session.run_with_iobinding(binding)
    assert_same(x, X[::-1])
