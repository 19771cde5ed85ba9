"""Reads other libraries' arrays without a copy: CuPy, DLPack, `__cuda_array_interface__`, NumPy."""

import ctypes
import sys
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from . import driver, get, nvrtc
from .views import contiguous_strides

if TYPE_CHECKING:
    from .cuda import Cuda

_CUDA_KINDS = (2, 13)  # DLPack's device and managed memory
_HOST_KINDS = (1, 3)
_SIZED_TYPES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMED_TYPES = dict(
    enumerate(
        """bool float8_e3m4 float8_e4m3 float8_e4m3b11fnuz float8_e4m3fn
    float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu""".split(),
        start=6,
    )
)
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device", c_int32 * 2),
        ("rank", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("offset", c_uint64),
    )


class View(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in bytes; None if C-contiguous
    dtype: np.dtype[Any]
    writable: bool
    owner: object
    producer: int | None = None  # a stream that a reader has yet to wait for


def cuda(index: int) -> "Cuda":
    return cast("Cuda", get(f"cuda:{index}"))


def _is_cupy(array: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def gpu_of(array: Any) -> int | None:
    """The index of the GPU that holds an array, or None for host memory."""
    if isinstance(array, np.ndarray):
        return None
    if _is_cupy(array):
        return int(array.data.device_id)
    if hasattr(array, "__dlpack_device__"):
        kind, index = array.__dlpack_device__()
        if kind not in _CUDA_KINDS + _HOST_KINDS:
            raise TypeError(f"a {type(array).__name__} on DLPack device {kind} is not on CUDA")
        return int(index) if kind in _CUDA_KINDS else None
    if hasattr(array, "__cuda_array_interface__"):
        return cuda(0).index_of(array.__cuda_array_interface__["data"][0])
    return None


def view(array: Any, gpu: "Cuda | None", stream: int) -> View:
    """`gpu` is the one that `gpu_of` named, and `stream` the one that will read the array."""
    if gpu and _is_cupy(array):
        strides = None if array._c_contiguous else array.strides
        producer = gpu.current_stream()
        return View(array.data.ptr, array.shape, strides, array.dtype, True, array, producer)
    if not isinstance(array, np.ndarray) and hasattr(array, "__dlpack_device__"):
        # The producer makes `stream` wait. DLPack calls the default stream 1.
        if gpu is None:
            return _from_capsule(array.__dlpack__())
        with driver.current(gpu.index):  # PyTorch exports only from the current device.
            return _from_capsule(array.__dlpack__(stream=stream or 1))
    if gpu:
        return _from_interface(array)
    array = np.asarray(array)
    if array.dtype.hasobject:
        raise TypeError(f"arrays of type {array.dtype} hold references, which cannot be moved")
    strides = None if array.flags.c_contiguous else array.strides
    address = array.__array_interface__["data"][0]
    return View(address, array.shape, strides, array.dtype, array.flags.writeable, array)


def _unless_dense(strides: Any, shape: tuple[int, ...], itemsize: int) -> tuple[int, ...] | None:
    if strides is None or 0 in shape:
        return None
    axes = zip(strides, contiguous_strides(shape, itemsize), shape, strict=True)
    return None if all(given == dense or n == 1 for given, dense, n in axes) else tuple(strides)


def _from_capsule(capsule: object) -> View:
    """The capsule is never consumed, so dropping it releases the producer's array."""
    import ml_dtypes  # noqa: F401 (It teaches NumPy the names of the narrow floats.)

    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    name = _NAMED_TYPES.get(tensor.code) or f"{_SIZED_TYPES.get(tensor.code)}{tensor.bits}"
    if tensor.lanes != 1 or name not in np.sctypeDict or tensor.bits % 8:
        raise TypeError(
            f"DLPack type {tensor.code} of {tensor.bits} bits x {tensor.lanes} has no NumPy type"
        )
    dtype, shape = np.dtype(name), tuple(tensor.shape[: tensor.rank])
    strides = None
    if tensor.strides:
        strides = [stride * dtype.itemsize for stride in tensor.strides[: tensor.rank]]
    strides_or_none = _unless_dense(strides, shape, dtype.itemsize)
    return View(tensor.data + tensor.offset, shape, strides_or_none, dtype, True, capsule)


def _from_interface(array: Any) -> View:
    given = array.__cuda_array_interface__
    if given.get("mask") is not None:
        raise TypeError("masked arrays are not supported")
    dtype, shape = np.dtype(given["typestr"]), tuple(given["shape"])
    address, read_only = given["data"]
    strides = _unless_dense(given.get("strides"), shape, dtype.itemsize)
    return View(address or 0, shape, strides, dtype, not read_only, array, given.get("stream"))


def same_stream(first: int, second: int) -> bool:
    """0 and 1 both name the default stream."""
    return (first or 1) == (second or 1)


def raw_kernel(source: str, options: tuple[str, ...], entry: str) -> Any:
    """A `cupy.RawKernel`. Where there is a GPU, it is ready to launch on the current one."""
    nvrtc.version()  # Names the package to install, if CuPy is missing.
    from .cuda import raw_kernel

    if driver.probe().absence:
        return raw_kernel(source, options, entry)
    return cuda(cuda(0).index_of(0)).raw_kernel(source, options, entry)
