"""The array calls against NumPy, on every device and from other libraries."""

import weakref
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ortgpu_helpers as oh
from ortgpu_helpers import device as devices
from tests.support import assert_same, whole_numbers

DTYPES = ["?", "u1", "f2", ">i4", "f8", "c16", "V3", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]
DTYPES += [ml_dtypes.int4, ml_dtypes.float4_e2m1fn, "M8[s]", "u1,<f4"]
SHAPES = st.lists(st.integers(0, 5), max_size=4).map(tuple)


@st.composite
def views(draw, shape, dtype):
    """Random bytes, with each axis stepped forwards or backwards."""
    steps = [draw(st.sampled_from([1, 1, 2, -1])) for _ in shape]
    whole = [size * abs(step) for size, step in zip(shape, steps, strict=True)]
    data = np.random.default_rng(draw(st.integers(0, 99))).bytes(
        int(np.prod(whole)) * np.dtype(dtype).itemsize
    )
    return np.frombuffer(data, dtype).reshape(whole)[(*(slice(None, None, s) for s in steps), ...)]


@pytest.fixture(scope="module", params=["cpu", "emulator"])
def host(request):
    return request.param


@given(shape=SHAPES, dtype=st.sampled_from(DTYPES), data=st.data())
def test_transpose_is_numpy_s(host, shape, dtype, data):
    x = data.draw(views(shape, dtype))
    axes = data.draw(st.none() | st.permutations(range(-len(shape), 0)))
    got = oh.transpose(x, axes, device=host)
    assert_same(got, x.transpose(axes))
    assert got.flags.c_contiguous and not np.shares_memory(got, x)


@given(shape=SHAPES, dtype=st.sampled_from(DTYPES), data=st.data())
def test_stack_is_numpy_s(host, shape, dtype, data):
    arrays = data.draw(st.lists(views(shape, dtype), min_size=1, max_size=4))
    axis = data.draw(st.integers(-len(shape) - 1, len(shape)))
    assert_same(oh.stack(arrays, axis, device=host), np.stack(arrays, axis, dtype=dtype))


@settings(max_examples=80)
@given(shape=SHAPES.filter(len), dtype=st.sampled_from(DTYPES), data=st.data())
def test_concatenate_is_numpy_s(host, shape, dtype, data):
    at = data.draw(st.integers(0, len(shape) - 1))
    lengths = data.draw(st.lists(st.integers(0, 4), min_size=1, max_size=4))
    arrays = [data.draw(views((*shape[:at], n, *shape[at + 1 :]), dtype)) for n in lengths]
    axis = data.draw(st.sampled_from([at, at - len(shape), None]))
    assert_same(
        oh.concatenate(arrays, axis, device=host), np.concatenate(arrays, axis, dtype=dtype)
    )


class DLPack:
    def __init__(self, array):
        self.array, self.__dlpack_device__, self.streams = array, array.__dlpack_device__, []

    def __dlpack__(self, **keywords):
        self.streams.append(keywords.get("stream"))
        return self.array.__dlpack__(**keywords)


def test_out_lists_and_dlpack_on_the_host():
    x, out = whole_numbers((2, 3)), np.empty((3, 2), "f4")
    assert oh.transpose(DLPack(x[::-1]), out=out) is out
    assert_same(out, x[::-1].T)
    assert_same(oh.stack([[1, 2], [3, 4]], 1), np.array([[1, 3], [2, 4]]))


X = whole_numbers((2, 3))


class OldDLPack(DLPack):
    """Before DLPack 1.0, nothing says whether an array may be written."""

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class Negated(DLPack):
    """As in PyTorch, a flag that DLPack does not carry holds the sign."""

    def is_neg(self):
        return True

    def resolve_neg(self):
        return DLPack(-self.array)


READ_ONLY = np.broadcast_to(X, X.shape)


def test_every_form_of_dlpack_is_read():
    got = oh.stack([DLPack(READ_ONLY), OldDLPack(X), Negated(X)], out=DLPack(np.stack([X] * 3)))
    assert_same(got.array, np.stack([X, X, -X]))


@pytest.mark.parametrize("wrap", [OldDLPack, Negated, lambda x: DLPack(np.broadcast_to(x, (3, 2)))])
def test_dlpack_is_written_only_if_it_allows_that(wrap):
    out = np.zeros((3, 2), "f4")
    with pytest.raises(ValueError, match="read-only"):
        oh.transpose(X, out=wrap(out))
    assert not out.any()


def test_masks_are_kept(host):
    x = np.ma.masked_array(X, [[0, 1, 0], [1, 1, 0]], fill_value=-7)
    for got, want in [
        (oh.transpose(x, device=host), x.T),
        (oh.concatenate([X, x[::-1]], None, device=host), np.ma.concatenate([X, x[::-1]], None)),
        (oh.stack([x, X, np.ma.array(X)], -1, device=host), np.ma.stack([x, X, X], -1)),
        (oh.stack(x, device=host), x),
    ]:
        assert got.tolist() == want.tolist() and got.fill_value == -7
        assert_same(got.data, want.data)


def test_subclasses_that_only_hold_values_are_moved(host, tmp_path):
    mapped = np.memmap(tmp_path / "x", X.dtype, "w+", shape=X.shape)
    assert oh.transpose(X.T.view(np.recarray), out=mapped, device=host) is mapped
    assert_same(oh.stack([mapped, X], device=host), np.stack([X, X]))


class Metres(np.ndarray):
    def __array_function__(self, *arguments):
        return NotImplemented


class HalfDLPack:
    """NumPy would convert it to a copy, and the result would go there."""

    __dlpack__ = None

    def __array__(self, dtype=None, copy=None):
        return np.empty((3, 2), "f4")


def test_a_cached_plan_lets_nothing_through():
    out = np.empty((2, 3), "f4")
    oh.transpose(X, (0, 1), out=out)
    with pytest.raises(TypeError, match="sequence of integers"):
        oh.transpose(X, (0, 1.0), out=out)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        oh.transpose(X, (0, 1), out=out)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda **k: oh.transpose(X, (0, 0), **k), r"\(0, 0\) is not a permutation"),
        (lambda **k: oh.transpose(X, (0, 1.0), **k), "sequence of integers"),
        (lambda **k: oh.transpose(X, (0, 1), **k), r"out has shape \(3, 2\).*\(2, 3\)"),
        (lambda **k: oh.transpose(X.astype("i4"), **k), "out has type float32.*int32"),
        (lambda **k: oh.transpose(X.astype(object), **k), "references"),
        (lambda out, **k: oh.transpose(out.reshape(2, 3), out=out, **k), "overlap"),
        (lambda out, **k: oh.transpose(X.T, out=out.T, **k), "C-contiguous"),
        (lambda out, **k: oh.transpose(X, out=[], **k), "out must be an array"),
        (lambda **k: oh.transpose(X, stream="s", **k), "stream must be"),
        (lambda out, **k: oh.transpose(X, out=HalfDLPack(), **k), "out must be an array"),
        (lambda **k: oh.transpose(np.ma.masked_less(X, 0), **k), "masked arrays cannot"),
        (lambda out, **k: oh.transpose(X, out=np.ma.array(out), **k), "masked arrays cannot"),
        (lambda **k: oh.stack([X[:, 0], X[:, 1].view(Metres)], **k), "a Metres gives"),
        (lambda **k: oh.transpose(X.astype("T"), **k), "references"),
        (lambda **k: oh.concatenate([], **k), "at least one"),
        (lambda **k: oh.concatenate([X, X], 2, **k), "axis 2 is out of bounds"),
        (lambda **k: oh.concatenate([X, X.astype("f8")], **k), "input 1 has type float64"),
        (lambda **k: oh.concatenate([X, X[0]], **k), r"input 1 has shape \(3,\)"),
        (lambda **k: oh.concatenate([X.T[:2], X[:1]], **k), r"\(1, 3\).*\(2, 2\)"),
        (lambda **k: oh.stack([X, X.T], **k), r"input 1 has shape \(3, 2\)"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(host, call, message):
    out = np.zeros((3, 2), "f4")
    with pytest.raises((ValueError, TypeError), match=message):
        call(out=out, device=host)
    assert not out.any()


@pytest.mark.gpu
class TestOnAGpu:
    @pytest.fixture
    def cupy(self):
        import cupy

        return cupy

    @pytest.mark.parametrize("dtype", ["u1", "f4", "c16", ml_dtypes.bfloat16])
    def test_cupy_arrays(self, cupy, dtype):
        x = whole_numbers((4, 6, 5), dtype=dtype)
        on_gpu = cupy.asarray(x)
        assert_same(
            oh.transpose(on_gpu[::-1, ::2], (2, 0, 1)).get(), x[::-1, ::2].transpose(2, 0, 1)
        )
        assert_same(
            oh.concatenate([on_gpu, on_gpu[:, :2]], 1).get(), np.concatenate([x, x[:, :2]], 1)
        )
        assert_same(oh.stack([on_gpu] * 3, -1).get(), np.stack([x] * 3, -1))
        assert_same(oh.stack(on_gpu).get(), x)
        assert oh.transpose(on_gpu[:0]).shape == (5, 6, 0)

    def test_each_producer_s_stream_is_honoured(self, cupy, monkeypatch):
        gpu, waits = devices.get("cuda"), []
        record = gpu.record
        monkeypatch.setattr(
            gpu, "wait", lambda stream, event: waits.append(stream) or event.synchronize()
        )
        monkeypatch.setattr(gpu, "record", lambda stream: waits.append(stream) or record(stream))
        producer, ours = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)

        class Interface:
            def __init__(self, array):
                self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__

        class Protocol:
            def __cuda_stream__(self):
                return 0, ours.ptr

        with producer:
            x = cupy.asarray(X)
            results = [oh.transpose(x, stream=ours)]
            described, packed = Interface(x), DLPack(x)
            results.append(oh.transpose(packed, stream=ours.ptr))
        assert waits[:2] == [producer.ptr, ours.ptr] and packed.streams == [ours.ptr]
        waits.clear()
        results.append(oh.transpose(described, stream=Protocol()))
        assert waits[:2] == [producer.ptr, ours.ptr]
        for result in results:
            assert_same(result.get(stream=ours), X.T)

    @pytest.mark.parametrize("role", ["input", "out"])
    @pytest.mark.parametrize("on_default_stream", [True, False])
    def test_a_dlpack_array_lives_until_its_work_is_done(
        self, cupy, monkeypatch, role, on_default_stream
    ):
        event = SimpleNamespace(done=False)
        monkeypatch.setattr(devices.get("cuda"), "record", lambda stream: event)
        stream = cupy.cuda.Stream.null if on_default_stream else cupy.cuda.Stream()
        with stream:
            x, out = cupy.asarray(X), cupy.empty((3, 2), "f4")
            exported = weakref.ref(x if role == "input" else out)
            oh.transpose(DLPack(x), out=out) if role == "input" else oh.transpose(
                x, out=DLPack(out)
            )
            del x, out
            oh.transpose(DLPack(cupy.asarray(X)))
            assert exported() is not None
            stream.synchronize()
            event.done = True
            oh.transpose(DLPack(cupy.asarray(X)))
            assert exported() is None

    def test_devices_do_not_mix(self, cupy):
        with pytest.raises(ValueError, match="input 1 is on the host, but input 0 is on cuda:0"):
            oh.stack([cupy.asarray(X), X])
        with pytest.raises(ValueError, match="'cuda', but the input is on the host"):
            oh.transpose(X, device="cuda")
        with pytest.raises(ValueError, match="'cpu', but the input is on cuda:0"):
            oh.transpose(cupy.asarray(X), device="cpu")
