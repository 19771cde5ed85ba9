"""The ctypes twins of the shim's C structs that `ort/` fills or reads.

The C file that each docstring names explains the members. tests/ort/test_layouts.py checks that
both sides have the same names, offsets and sizes.
"""

import ctypes
from typing import Any


def _words(*names: str) -> tuple[tuple[str, Any], ...]:
    """Return fields that each hold one address or count."""
    return tuple((name, ctypes.c_size_t) for name in names)


class Api(ctypes.Structure):
    """The functions of ONNX Runtime that the shim calls (native/shim.h)."""

    _fields_ = _words(
        "CreateStatus",
        "ReleaseStatus",
        "GetErrorMessage",
        "GetTensorData",
        "GetTensorSizeInBytes",
        "GetTensorElementTypeAndShapeDataReference",
        "KernelContext_GetInput",
        "KernelContext_GetOutput",
        "KernelContext_GetGPUComputeStream",
        "KernelContext_GetAllocator",
        "KernelContext_ParallelFor",
        "AllocatorAlloc",
        "AllocatorFree",
        "ReleaseAllocator",
        "SyncStream_GetHandle",
        "SyncStream_GetSyncId",
        "GetSyncIdForLastWaitOnSyncStream",
        "Value_GetMemoryDevice",
        "MemoryDevice_GetDeviceType",
        "MemoryDevice_GetMemoryType",
        "MemoryDevice_GetVendorId",
        "MemoryDevice_GetDeviceId",
    )


class Tensor(ctypes.Structure):
    """What the shim has read from an OrtValue (native/shim.h)."""

    _fields_ = (*_words("data", "bytes", "rank", "shape"), ("type", ctypes.c_int))


class Copier(ctypes.Structure):
    """The fields of a copy node or a data transfer (native/copies.c)."""

    _fields_ = _words("link", "refuse", "vendor_id", "device_id")


class Node(ctypes.Structure):
    """The fields of a fused node (native/run/node.c)."""

    _fields_ = _words(
        "link",
        "cache",
        "memory_info",
        "slabs",
        "inputs",
        "outputs",
        "positions",
        "plan",
        "take_over",
    )


class Switch(ctypes.Structure):
    """The fields of a switch node (native/run/node.c)."""

    _fields_ = _words("fused_node", "sources")


class Helper(ctypes.Structure):
    """The fields of a Loop's or a Scan's helper (native/run/slots.c)."""

    _fields_ = _words(
        "link", "cache", "plan", "python_slot", "plain_types", "threads", "refuses_host_memory"
    )


class Allocator(ctypes.Structure):
    """The fields of a session's allocator in standalone mode (native/standalone/allocator.c)."""

    _fields_ = _words("link", "retry_allocation", "free_block", "pool")


class Stream(ctypes.Structure):
    """The first fields of a stream. The shim keeps the others (native/standalone/streams.c)."""

    _fields_ = _words("handle", "link", "notification_template", "make_wait")
