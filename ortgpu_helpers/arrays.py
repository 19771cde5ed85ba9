"""Transpose, concatenate and stack on arrays, with NumPy's semantics.

Inputs may be CuPy or NumPy arrays, or anything with DLPack or `__cuda_array_interface__`; none is
copied. The result is `out`, or a new C-contiguous array: CuPy on a GPU, else NumPy, masked if an
input is. On a GPU the work is queued on `stream` (by default CuPy's current one), behind the work
that made the inputs.
"""

import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .device import Device, get, interop, stream_handle
from .device.base import Event
from .device.interop import View
from .moves import dispatch, host, ndarrays

_HOST = None, "auto", "cpu"  # the names under which NumPy arrays stay on the CPU

# Arrays that queued work still uses, each with the event that ends that work. Their own libraries
# know nothing of our stream, and would reuse their memory as soon as the caller dropped them.
_in_flight: deque[tuple[Event, list[View]]] = deque()


def _keep_until(event: Event, views: list[View]) -> None:
    """Keep arrays alive until a later call finds the event done, and release earlier ones."""
    for _ in range(len(_in_flight)):
        with suppress(IndexError):  # Another thread took the last.
            earlier_event, earlier_views = _in_flight.popleft()
            if not earlier_event.done:
                _in_flight.append((earlier_event, earlier_views))
    _in_flight.append((event, views))


class _Arguments:
    """Checks the arguments that the three calls share, and orders the call with other streams."""

    def __init__(self, arrays: list[Any], out: Any, stream: object, device: str | None) -> None:
        if not arrays:
            raise ValueError("arrays is empty: at least one array is needed")
        index = interop.gpu_of(arrays[0])
        others = arrays[1:] if out is None else [*arrays[1:], out]
        for position, array in enumerate(others, 1):
            other = interop.gpu_of(array)
            if other != index:
                what = f"input {position}" if position < len(arrays) else "out"
                raise ValueError(f"{what} is on {_place(other)}, but input 0 is on {_place(index)}")
        self._gpu = gpu = None if index is None else interop.cuda(index)
        self.device: Device = gpu or get("cpu")
        if device not in (None, "auto") and (device != "cuda" or gpu is None):
            self.device = get(device or "")
            if self.device is not gpu and (gpu or self.device.is_cuda):
                raise ValueError(
                    f"device is {device!r}, but the input is on {_place(index)}. Arrays are never "
                    "copied between devices: move it first, or leave `device` out."
                )
        self.stream = gpu.current_stream() if gpu and stream is None else stream_handle(stream)
        self.inputs = [interop.view(array, gpu, self.stream) for array in arrays]
        self.dtype = self.inputs[0].dtype
        for position, view in enumerate(self.inputs):
            if view.dtype != self.dtype:
                raise TypeError(
                    f"input {position} has type {view.dtype}, but input 0 has {self.dtype}. "
                    "Convert them to one type first."
                )
        self.out = out
        self._views = self.inputs  # A given `out` joins them.

    def target(self, shape: tuple[int, ...]) -> int:
        """Check or allocate the output, and return its address.

        On a GPU, this also makes the call's stream wait for the producer of every array.
        """
        gpu = self._gpu
        if self.out is not None:
            out = self._check_out(shape)
            address, self._views = out.address, [*self.inputs, out]
        elif gpu:
            self.out = gpu.empty(shape, self.dtype, self.stream)
            address = self.out.data.ptr
        else:
            self.out = np.empty(shape, self.dtype)
            address = self.out.ctypes.data
        if gpu:
            for producer in {view.producer for view in self._views}:
                if producer is not None and not interop.same_stream(producer, self.stream):
                    gpu.wait(self.stream, gpu.record(producer))
        return address

    def _check_out(self, shape: tuple[int, ...]) -> View:
        """Return the view of `out`, or raise if the result cannot be written there."""
        if not (
            self._gpu or isinstance(self.out, np.ndarray) or hasattr(self.out, "__dlpack_device__")
        ):
            raise TypeError(f"out must be an array, not {type(self.out).__name__}")
        out = interop.view(self.out, self._gpu, self.stream)
        if out.dtype != self.dtype:
            raise TypeError(f"out has type {out.dtype}, but the input has {self.dtype}")
        if out.shape != shape:
            raise ValueError(f"out has shape {out.shape}, but the result has {shape}")
        if out.strides is not None:
            raise ValueError(f"out must be C-contiguous, but has strides {out.strides}")
        if not out.writable:
            raise ValueError("out is read-only, or its library does not say that it may be written")
        return out

    def result(self) -> Any:
        """Return the output, once the work is queued."""
        if self._gpu:
            at_risk = [view for view in self._views if not self._is_freed_in_order(view)]
            if at_risk:
                _keep_until(self._gpu.record(self.stream), at_risk)
        return self.out

    def _is_freed_in_order(self, view: View) -> bool:
        """Return whether an array's memory is sure to be reused only behind our stream's work."""
        if view.producer is None or not interop.is_cupy(view.owner):
            return False
        return interop.same_stream(view.producer, self.stream)

    def join(self, views: list[View], axis: int) -> Any:
        """Concatenate the views along an axis, and return the output."""
        first = views[0].shape
        for position, view in enumerate(views):
            if len(view.shape) != len(first):
                raise ValueError(
                    f"input {position} has shape {view.shape}, but input 0 has {first}. "
                    "All must have the same number of axes."
                )
        total = sum(view.shape[axis] for view in views)
        to = self.target((*first[:axis], total, *first[axis + 1 :]))
        addresses, shapes, strides, *_ = zip(*views, strict=True)
        size = self.dtype.itemsize
        dispatch.concatenate(self.device, addresses, to, shapes, axis, size, strides, self.stream)
        return self.result()


def _place(index: int | None) -> str:
    return "the host" if index is None else f"cuda:{index}"


def _has_masks(arrays: list[Any], out: Any) -> bool:
    """Return whether any array is masked.

    Raises `TypeError` for a subclass whose bare values mean something else, such as one with units.
    """
    for kind in {type(array) for array in (*arrays, out) if isinstance(array, np.ndarray)}:
        if kind.__array_function__ is not np.ndarray.__array_function__:
            raise TypeError(
                f"a {kind.__name__} gives NumPy's functions a meaning of its own, which would be "
                "lost. To move its values alone, pass numpy.asarray of it."
            )
    ma = sys.modules.get("numpy.ma")
    masked = ma is not None and any(isinstance(a, ma.MaskedArray) for a in (*arrays, out))
    if masked and out is not None:
        raise TypeError("masked arrays cannot be used with out. Move the data and the mask apart.")
    return masked


def _with_masks(move: Callable[[list[Any]], Any], arrays: list[Any]) -> Any:
    """Move the data and the masks separately, and return a masked array of the results."""
    data = move([np.ma.getdata(array) for array in arrays])
    mask = move([np.ma.getmaskarray(array) for array in arrays])
    first = next(array for array in arrays if isinstance(array, np.ma.MaskedArray))
    fill = None if first is np.ma.masked else first.fill_value
    return np.ma.MaskedArray(data, mask, fill_value=fill)


def permutation(axes: Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """Check NumPy's `axes` argument, and return it with no negative entries."""
    if axes is None:
        return tuple(reversed(range(rank)))
    try:
        given = [operator.index(axis) for axis in axes]
    except TypeError:
        raise TypeError(f"axes must be a sequence of integers, not {axes!r}") from None
    order = tuple([axis + rank if axis < 0 else axis for axis in given])
    if sorted(order) != list(range(rank)):
        raise ValueError(f"axes {tuple(given)} is not a permutation of the input's {rank} axes")
    return order


def transpose(
    a: Any,
    axes: Sequence[int] | None = None,
    *,
    out: Any = None,
    stream: object = None,
    device: str | None = None,
) -> Any:
    """Return `a` with its axes permuted (by default, reversed), as a real copy and never a view."""
    if stream is None and device in _HOST:
        result = host.on_arrays()(ndarrays.transpose, (a,), axes, out)
        if result is not None:
            return result
    if _has_masks([a], out):
        return _with_masks(
            lambda parts: transpose(parts[0], axes, stream=stream, device=device), [a]
        )
    call = _Arguments([a], out, stream, device)
    source = call.inputs[0]
    order = permutation(axes, len(source.shape))
    to = call.target(tuple([source.shape[axis] for axis in order]))
    size = call.dtype.itemsize
    dispatch.transpose(
        call.device, source.address, to, source.shape, order, size, source.strides, call.stream
    )
    return call.result()


def concatenate(
    arrays: Iterable[Any],
    axis: int | None = 0,
    *,
    out: Any = None,
    stream: object = None,
    device: str | None = None,
) -> Any:
    """Join arrays of one type along an axis that they have, or flattened if `axis` is None."""
    arrays = list(arrays)
    if stream is None and device in _HOST:
        result = host.on_arrays()(ndarrays.concatenate, arrays, axis, out)
        if result is not None:
            return result
    if _has_masks(arrays, out):
        return _with_masks(
            lambda parts: concatenate(parts, axis, stream=stream, device=device), arrays
        )
    call = _Arguments(arrays, out, stream, device)
    if axis is not None:
        return call.join(call.inputs, normalize_axis_index(axis, len(call.inputs[0].shape), "axis"))
    if any(view.strides for view in call.inputs):  # Only a dense array can be seen as flat.
        pairs = zip(arrays, call.inputs, strict=True)
        dense = [
            transpose(a, range(len(v.shape)), stream=stream, device=device) if v.strides else a
            for a, v in pairs
        ]
        return concatenate(dense, None, out=out, stream=stream, device=device)
    return call.join([view._replace(shape=(prod(view.shape),)) for view in call.inputs], 0)


def stack(
    arrays: Iterable[Any],
    axis: int = 0,
    *,
    out: Any = None,
    stream: object = None,
    device: str | None = None,
) -> Any:
    """Join arrays of one type and shape along a new axis."""
    arrays = list(arrays)
    if stream is None and device in _HOST:
        result = host.on_arrays()(ndarrays.stack, arrays, axis, out)
        if result is not None:
            return result
    if _has_masks(arrays, out):
        return _with_masks(lambda parts: stack(parts, axis, stream=stream, device=device), arrays)
    call = _Arguments(arrays, out, stream, device)
    views, shape = call.inputs, call.inputs[0].shape
    axis = normalize_axis_index(axis, len(shape) + 1, "axis")
    for position, view in enumerate(views):
        if view.shape != shape:
            raise ValueError(
                f"input {position} has shape {view.shape}, but input 0 has {shape}. "
                "To stack them, all must be the same."
            )
    if axis == 0 and not any(view.strides for view in views):
        to, nbytes = call.target((len(views), *shape)), prod(shape) * call.dtype.itemsize
        dispatch.stack(call.device, [view.address for view in views], to, nbytes, call.stream)
        return call.result()

    def widened(view: View) -> View:
        """Give the view the new axis, with size 1, so that stacking is concatenating."""
        strides = view.strides and (*view.strides[:axis], 0, *view.strides[axis:])
        return view._replace(shape=(*shape[:axis], 1, *shape[axis:]), strides=strides)

    return call.join([widened(view) for view in views], axis)
