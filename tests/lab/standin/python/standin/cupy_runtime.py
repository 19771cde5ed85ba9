"""Replacements for the functions of `cupy.cuda.runtime`, which call the stand-in libcudart."""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_ssize_t
from typing import Any

import standin

# CuPy's `fooBar` is `cudaFooBar`. These have no result, and those below return it through
# their first parameter.
ACTIONS = """setDevice deviceSynchronize free freeHost memcpy memcpyAsync memcpy2DAsync memset
    memsetAsync streamDestroy streamSynchronize eventDestroy eventRecord eventSynchronize"""
QUERIES: dict[Any, str] = {
    c_int: "driverGetVersion runtimeGetVersion getDevice getDeviceCount deviceGetAttribute",
    c_ssize_t: """malloc hostAlloc streamCreate streamCreateWithFlags streamCreateWithPriority
        eventCreate eventCreateWithFlags""",
    c_float: "eventElapsedTime",
}
# Keys of `getDeviceProperties`, with their cudaDeviceAttr.
PROPERTIES = {
    "major": 75,
    "minor": 76,
    "multiProcessorCount": 16,
    "warpSize": 10,
    "maxThreadsPerBlock": 1,
    "regsPerBlock": 12,
    "sharedMemPerBlock": 8,
    "sharedMemPerBlockOptin": 97,
    "sharedMemPerMultiprocessor": 81,
    "l2CacheSize": 38,
    "maxThreadsPerMultiProcessor": 39,
    "memoryClockRate": 36,
    "memoryBusWidth": 37,
    "cooperativeLaunch": 95,
}


def functions(runtime: Any) -> dict[str, Callable[..., Any]]:
    """Return the replacements by name. `runtime` is CuPy's own module, which has its classes."""
    cudart = standin.library("libcudart.so.13")
    cudart.cudaGetErrorString.restype = ctypes.c_char_p
    error_type, word = runtime.CUDARuntimeError, c_ssize_t  # Globals vanish before CuPy's frees.

    def check(status: int) -> None:
        if status:
            cudart.cudaGetLastError()
            # Its constructor would ask the runtime inside CuPy for the text.
            error = error_type.__new__(error_type, cudart.cudaGetErrorString(status).decode())
            error.status = status
            raise error

    def call(name: str, *args: Any) -> int:
        function = getattr(cudart, f"cuda{name[0].upper()}{name[1:]}")
        return int(function(*(word(a) if hasattr(a, "__index__") else a for a in args)))

    def action(name: str) -> Callable[..., None]:
        return lambda *args: check(call(name, *args))

    def query(name: str, result: Any) -> Callable[..., Any]:
        def ask(*args: int) -> Any:
            check(call(name, byref(out := result()), *args))
            return out.value

        return ask

    def host_function(stream: int, function: Callable[[Any], object], argument: Any) -> None:
        check(call("streamQuery", stream))
        function(argument)

    def memory_info() -> tuple[int, int]:
        check(call("memGetInfo", byref(free := word()), byref(total := word())))
        return free.value, total.value

    def pointer_attributes(pointer: int) -> Any:
        check(call("pointerGetAttributes", out := (word * 11)(), pointer))
        kind, device = (c_int * 2).from_buffer(out)
        return runtime.PointerAttributes(device, out[1], out[2], kind)

    def properties(device: int) -> dict[str, Any]:
        attributes = {
            key: replacements["deviceGetAttribute"](a, device) for key, a in PROPERTIES.items()
        }
        return {"name": b"standin", "totalGlobalMem": memory_info()[1], **attributes}

    replacements: dict[str, Callable[..., Any]] = {name: action(name) for name in ACTIONS.split()}
    replacements |= {name: query(name, t) for t, names in QUERIES.items() for name in names.split()}
    replacements |= {
        "check_status": check,
        "memGetInfo": memory_info,
        "_ensure_context": memory_info,
        "_getCUDAMajorVersion": lambda: replacements["runtimeGetVersion"]() // 1000,
        "_getLocalRuntimeVersion": replacements["runtimeGetVersion"],
        "getDeviceProperties": properties,
        "deviceGetPCIBusId": lambda device: "0000:00:00.0",
        "pointerGetAttributes": pointer_attributes,
        "pointerGetMemoryType": lambda pointer: pointer_attributes(pointer).type,
        "streamQuery": lambda stream: call("streamQuery", stream),
        "eventQuery": lambda event: call("eventQuery", event),
        "streamIsCapturing": lambda stream: False,
        "streamWaitEvent": lambda s, e, flags=0: check(call("streamWaitEvent", s, e, flags)),
        "launchHostFunc": host_function,
    }
    return replacements
