"""The two helper structs, called as another provider would call them."""

import ctypes
import gc
import itertools
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ortgpu_helpers as oh
from ortgpu_helpers.ort.capi import native
from tests.support import assert_same, whole_numbers


class Loop(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32),
        ("Release", CFUNCTYPE(None, c_void_p)),
        ("call", CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_void_p, c_size_t, c_void_p, c_size_t)),
    )


class Scan(ctypes.Structure):
    _fields_ = (
        *Loop._fields_[:2],
        ("call", CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_size_t, c_void_p, c_void_p, c_void_p)),
    )


class Api:
    """Makes OrtValues through the wheel's own C library."""

    def __init__(self):
        library = ctypes.CDLL(str(next(Path(ort.__file__).parent.glob("capi/libonnxruntime.*"))))
        library.OrtGetApiBase.restype = POINTER(CFUNCTYPE(POINTER(c_void_p), c_int))
        self.table, self.memory = library.OrtGetApiBase()[0](24), c_void_p()
        assert not self.call(69, 0, 0, byref(self.memory))  # CreateCpuMemoryInfo

    def call(self, index, *args, result=c_void_p):
        return CFUNCTYPE(result, *[c_void_p] * len(args))(self.table[index])(*args)

    def value(self, array):
        kind, out = onnx.helper.np_dtype_to_tensor_dtype(array.dtype), c_void_p()
        data, shape = (array.ctypes.data, array.nbytes), (array.ctypes.shape, array.ndim)
        assert not self.call(49, self.memory, *data, *shape, kind, byref(out))
        return out.value

    def message(self, status):
        return self.call(2, status, result=c_char_p).decode() if status else None


@pytest.fixture(scope="module")
def api():
    return Api()


@pytest.fixture(params=["cpu", "emulator"])
def concat(request, api):
    address = oh.LoopKernelHelper(request.param).address
    gc.collect()

    def call(pieces, out, room=None):
        values = (c_void_p * len(pieces))(*map(api.value, pieces))
        room = out.nbytes if room is None else room
        struct = Loop.from_address(address)
        return api.message(struct.call(address, None, values, len(pieces), out.ctypes.data, room))

    yield call
    Loop.from_address(address).Release(address)


@pytest.fixture(params=["cpu", "emulator"])
def transpose(request, api):
    address = oh.ScanKernelHelper(request.param).address

    def call(x, axes, out):
        order, struct = (c_size_t * len(axes))(*axes), Scan.from_address(address)
        return api.message(
            struct.call(address, order, len(axes), api.value(x), None, api.value(out))
        )

    yield call
    Scan.from_address(address).Release(address)


def test_concat_output_with_a_null_stream(concat):
    pieces, out = [whole_numbers((2, 3), seed) for seed in range(5)], np.zeros((6, 2, 3), "f4")
    assert concat(pieces, out) is None
    assert_same(out, np.stack([*pieces, np.zeros((2, 3), "f4")]))
    assert concat([], out) is None


def test_concat_output_refuses_before_it_writes(concat):
    piece, out = whole_numbers((2, 3)), np.zeros((2, 2, 3), "f4")
    assert "iteration 1 gave float32 (3, 2)" in concat([piece, piece.reshape(3, 2)], out)
    assert "iteration 1 gave int32" in concat([piece, piece.view("i4")], out)
    assert "47 bytes" in concat([piece, piece], out, 47)
    assert "overlap" in concat([piece, out[0]], out)
    assert not out.any()


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "i8"])
def test_transpose_takes_any_permutation(transpose, dtype):
    x = whole_numbers((19, 3, 1, 35), dtype=dtype)
    for axes in itertools.permutations(range(4)):
        out = np.zeros(x.transpose(axes).shape, dtype)
        assert transpose(x, axes, out) is None
        assert_same(out, x.transpose(axes))


def test_transpose_refuses_before_it_writes(transpose):
    x, out = whole_numbers((2, 3)), np.zeros((3, 2), "f4")
    assert "(1, 1) is not a permutation" in transpose(x, (1, 1), out)
    assert "3 axes" in transpose(x, (1, 0, 2), out)
    assert "gives float32 (2, 3)" in transpose(x, (0, 1), out)
    assert "int32" in transpose(x, (1, 0), out.view("i4"))
    assert "overlap" in transpose(out.reshape(2, 3), (1, 0), out)
    assert not out.any()


def test_a_helper_lives_until_it_is_released():
    helper = oh.ScanKernelHelper("cpu")
    struct, before = Scan.from_address(helper.address), native.live_count()
    assert struct.version >= 24
    struct.Release(helper.address)
    assert native.live_count() == before - 1
    with pytest.raises(ValueError, match="released"):
        _ = helper.address


@pytest.mark.gpu
def test_a_gpu_helper_refuses_host_memory(api):
    address = oh.ScanKernelHelper().address
    x, out = whole_numbers((2, 3)), np.zeros((3, 2), "f4")
    order, struct = (c_size_t * 2)(1, 0), Scan.from_address(address)
    status = struct.call(address, order, 2, api.value(x), None, api.value(out))
    assert "host memory" in api.message(status)
