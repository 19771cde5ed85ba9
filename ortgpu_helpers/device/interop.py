"""Takes another library's array and gives a `View` of its memory, without a copy.

It reads CuPy and NumPy arrays, and anything with DLPack or `__cuda_array_interface__`. The library
that made an array is its producer.
"""

import ctypes
import sys
from ctypes import POINTER, c_int, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from . import driver, get, nvrtc
from .views import contiguous_strides

if TYPE_CHECKING:
    from .cuda import Cuda

# These are constants of DLPack's header.
_VERSION = 1, 0
_CUDA_KINDS = 2, 13  # device memory, and managed memory
_HOST_KINDS = 1, 3  # pageable memory, and pinned memory
_READ_ONLY, _IS_COPIED = 1, 2
_DEFAULT_STREAM = 1
_SIZED_TYPES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMED_TYPES = {
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}

_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_capsule_has_name = ctypes.PYFUNCTYPE(c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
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


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _DLTensor),
    )


class View(NamedTuple):
    """Where an array's elements lie. The memory lasts for as long as `owner` does."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in bytes; None if C-contiguous
    dtype: np.dtype[Any]
    writable: bool
    owner: object
    producer: int | None = None  # a stream that a reader has yet to wait for


def cuda(index: int) -> "Cuda":
    """Return the GPU with this index."""
    return cast("Cuda", get(f"cuda:{index}"))


def is_cupy(array: object) -> bool:
    """Return whether this is a CuPy array, without importing CuPy."""
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def gpu_of(array: Any) -> int | None:
    """Return the index of the GPU that holds an array, or None for host memory."""
    if isinstance(array, np.ndarray):
        return None
    if is_cupy(array):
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
    """Describe an array. `gpu` is the one that `gpu_of` named, and `stream` will read the array."""
    if gpu and is_cupy(array):
        strides = None if array._c_contiguous else array.strides
        producer = gpu.current_stream()
        return View(array.data.ptr, array.shape, strides, array.dtype, True, array, producer)
    if not isinstance(array, np.ndarray) and hasattr(array, "__dlpack_device__"):
        if gpu is None:
            return _from_dlpack(array)
        with driver.current(gpu.index):  # PyTorch exports only from the current device.
            return _from_dlpack(array, stream=stream or _DEFAULT_STREAM)
    if gpu:
        return _from_interface(array)
    array = np.asarray(array)
    if array.dtype.hasobject:
        raise TypeError(f"arrays of type {array.dtype} hold references, which cannot be moved")
    strides = None if array.flags.c_contiguous else array.strides
    address = array.__array_interface__["data"][0]
    return View(address, array.shape, strides, array.dtype, array.flags.writeable, array)


def _unless_dense(strides: Any, shape: tuple[int, ...], itemsize: int) -> tuple[int, ...] | None:
    """Return the strides, or None if they are those of a C-contiguous array."""
    if strides is None or 0 in shape:
        return None
    axes = zip(strides, contiguous_strides(shape, itemsize), shape, strict=True)
    if all(stride == dense or size == 1 for stride, dense, size in axes):
        return None
    return tuple(strides)


def _from_dlpack(array: Any, **keywords: int) -> View:
    """Export an array. Given a `stream`, the producer makes that wait for the array's contents.

    The capsule is never consumed, so dropping it releases the producer's memory.
    """
    # PyTorch may keep a negation as a flag, which it leaves out of what it exports.
    is_negated = hasattr(array, "resolve_neg") and array.is_neg()
    if is_negated:
        array = array.resolve_neg()
    try:
        capsule = array.__dlpack__(max_version=_VERSION, **keywords)
    except TypeError:  # The producer is older than DLPack 1.0.
        capsule = array.__dlpack__(**keywords)
    if _capsule_has_name(capsule, b"dltensor_versioned"):
        address = _capsule_pointer(capsule, b"dltensor_versioned")
        managed = _DLManagedTensorVersioned.from_address(address)
        if managed.major != _VERSION[0]:
            raise BufferError(f"DLPack {managed.major}.{managed.minor} is not supported")
        tensor, writable = managed.tensor, not managed.flags & (_READ_ONLY | _IS_COPIED)
    else:
        tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
        writable = _is_known_to_be_mutable(array)
    dtype, shape = _dtype_of(tensor), tuple(tensor.shape[: tensor.rank])
    strides = None
    if tensor.strides:
        strides = [stride * dtype.itemsize for stride in tensor.strides[: tensor.rank]]
    return View(
        tensor.data + tensor.offset,
        shape,
        _unless_dense(strides, shape, dtype.itemsize),
        dtype,
        writable and not is_negated,
        (capsule, array),
    )


def _is_known_to_be_mutable(array: Any) -> bool:
    """Stand in for the flag that DLPack lacked before 1.0. JAX's arrays must never change."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        return True
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is None:
        return False
    _, read_only = interface["data"]
    return not read_only


def _dtype_of(tensor: _DLTensor) -> np.dtype[Any]:
    import ml_dtypes  # noqa: F401 (It teaches NumPy the names of bfloat16 and the 8-bit floats.)

    name = _NAMED_TYPES.get(tensor.code) or f"{_SIZED_TYPES.get(tensor.code)}{tensor.bits}"
    if tensor.lanes != 1 or name not in np.sctypeDict or tensor.bits % 8:
        raise TypeError(
            f"DLPack type {tensor.code} of {tensor.bits} bits x {tensor.lanes} has no NumPy type"
        )
    return np.dtype(name)


def _from_interface(array: Any) -> View:
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("masked arrays are not supported")
    dtype, shape = np.dtype(interface["typestr"]), tuple(interface["shape"])
    address, read_only = interface["data"]
    strides = _unless_dense(interface.get("strides"), shape, dtype.itemsize)
    return View(address or 0, shape, strides, dtype, not read_only, array, interface.get("stream"))


def same_stream(first: int, second: int) -> bool:
    """Return whether two handles name one stream. Both 0 and 1 name the default stream."""
    return (first or _DEFAULT_STREAM) == (second or _DEFAULT_STREAM)


def raw_kernel(source: str, options: tuple[str, ...], entry: str) -> Any:
    """Return a `cupy.RawKernel`. Where there is a GPU, it is ready to launch on the current one."""
    nvrtc.version()  # Names the package to install, if CuPy is missing.
    from .cuda import raw_kernel

    if driver.probe().absence:
        return raw_kernel(source, options, entry)
    current_gpu = cuda(cuda(0).index_of(0))
    return current_gpu.raw_kernel(source, options, entry)
