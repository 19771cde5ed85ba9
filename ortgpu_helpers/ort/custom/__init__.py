"""Lets users declare a Python function or class as an ONNX operator.

`custom_op` checks a declaration, and returns it as a `CustomOp`. `structs` shows that to ONNX
Runtime (ORT), and `kernel` runs it.
"""

import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any

import ml_dtypes  # noqa: F401 (It teaches NumPy the names "bfloat16" and "float8_...".)
import numpy as np
import onnx

from ..capi.values import PLAIN_TYPES

ANY = onnx.TensorProto.UNDEFINED
"""The element type by which ORT knows that any type will do."""
LAST_VERSION = 2**31 - 1
"""The end of a range of opsets that has no end."""
_MAX_FIRST_VERSION = 1000  # ORT takes no later opset of a custom domain.
RESERVED = ("out", "context")
"""The keywords that we pass to an op, which no attribute may therefore have as its name."""


@dataclass(frozen=True)
class OpArg:
    """An input or output of a custom op that needs more than its type.

    `dtype` is a NumPy type or "any". Only the last of either kind may be `variadic`: at least
    `min_arity` values, all of one type if `homogeneous`. A `host` input arrives as a NumPy array.
    """

    dtype: Any
    _: KW_ONLY
    optional: bool = False
    variadic: bool = False
    min_arity: int = 1
    homogeneous: bool = True
    host: bool = False


@dataclass(frozen=True)
class OpContext:
    """What an op gets as `context`, if it has such a parameter."""

    device: str
    stream: int
    node: str
    num_outputs: int


def element_type(arg: OpArg) -> int:
    """Return the ONNX element type of an input or output, or `ANY`."""
    if isinstance(arg.dtype, str) and arg.dtype == "any":
        return ANY
    onnx_type = None
    if arg.dtype:  # NumPy would take None for float64.
        with suppress(TypeError, ValueError, KeyError):
            onnx_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(arg.dtype))
    if onnx_type is None or onnx_type not in PLAIN_TYPES:
        raise ValueError(f"{arg.dtype!r} is not 'any' or a NumPy type with whole-byte items")
    return onnx_type


@dataclass(frozen=True, eq=False)
class CustomOp:
    """What `custom_op` returns. Calling it calls the function or class itself."""

    function: Callable[..., Any]
    domain: str
    name: str
    inputs: tuple[OpArg, ...]
    outputs: tuple[OpArg, ...]
    shape: Callable[..., Any] | None
    versions: tuple[int, int]
    inplace: Mapping[int, int]
    aliases: Mapping[int, int]
    kernel_api: int

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.function(*args, **keywords)

    def __str__(self) -> str:
        return f"custom op {self.domain}::{self.name}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle the op, by its name if possible.

        Pickle finds a function by its name, but a decorated function's name leads to this object.
        """
        module = getattr(self.function, "__module__", "")
        name = getattr(self.function, "__qualname__", "")
        try:
            shadowed = pkgutil.resolve_name(f"{module}:{name}") is self
        except (ValueError, ImportError, AttributeError):
            shadowed = False
        if shadowed and module != "__main__":
            return pkgutil.resolve_name, (f"{module}:{name}",)
        if shadowed:  # A worker may not have this `__main__`, so leave the choice to the pickler.
            self.function.__qualname__ = f"{name}.function"
        return super().__reduce_ex__(protocol)

    @property
    def single_output(self) -> bool:
        """Whether the function returns one array, not a tuple."""
        return len(self.outputs) == 1 and not self.outputs[0].variadic

    def input_at(self, index: int) -> OpArg:
        """Return the declaration of a node's input. A variadic one covers all later positions."""
        return self.inputs[min(index, len(self.inputs) - 1)]


def custom_op(
    domain: str,
    name: str,
    *,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    shape: Callable[..., Any] | None = None,
    versions: tuple[int, int | None] = (1, None),
    inplace: Mapping[int, int] | None = None,
    aliases: Mapping[int, int] | None = None,
    kernel_api: int = 2,
) -> Callable[[Callable[..., Any]], CustomOp]:
    """Make an ONNX operator of a function, or of a class whose instances hold a node's state.

    Args:
        inputs, outputs: each a NumPy type, "any", or an `OpArg`.
        shape: maps the inputs' shapes to the outputs'. With it, the op may take `out`.
        versions: the first and last opset of `domain` that this serves; None for no end.
        inplace: inputs whose memory ORT may reuse for an output, by position.
        aliases: inputs whose memory an output always is, by position.
        kernel_api: 1 fills the older `CreateKernel` and `KernelCompute` in place of the V2 slots.
    """

    def decorate(function: Callable[..., Any]) -> CustomOp:
        try:
            op = CustomOp(
                function.function if isinstance(function, CustomOp) else function,
                domain,
                name,
                _arguments("inputs", inputs),
                _arguments("outputs", outputs),
                shape,
                (versions[0], LAST_VERSION if versions[1] is None else versions[1]),
                dict(inplace or {}),
                dict(aliases or {}),
                kernel_api,
            )
            _check(op)
        except (TypeError, ValueError) as error:
            raise type(error)(f"custom op {domain}::{name}: {error}") from None
        return op

    return decorate


def _arguments(side: str, declared: Sequence[Any]) -> tuple[OpArg, ...]:
    """Check the declarations of the "inputs" or the "outputs", and return each as an `OpArg`."""
    if isinstance(declared, str | OpArg):
        raise TypeError(f"{side} must be a list, such as [{declared!r}]")
    args = tuple(arg if isinstance(arg, OpArg) else OpArg(arg) for arg in declared)
    for index, arg in enumerate(args):
        element_type(arg)  # It raises for a type that we cannot take.
        if arg.variadic and (index < len(args) - 1 or arg.optional or arg.host):
            raise ValueError(f"{side}[{index}] is variadic, so it must be last, and nothing else")
        if arg.min_arity < 0:
            raise ValueError(f"{side}[{index}] has min_arity={arg.min_arity}")
        if arg.host and side == "outputs":
            raise ValueError("ONNX Runtime can keep inputs on the host, but not outputs")
    return args


def parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Return a function's parameters by name, or none if it has no signature."""
    try:
        return inspect.signature(function).parameters
    except ValueError:  # Built-in functions, such as NumPy's, may have none.
        return {}


def _check(op: CustomOp) -> None:
    """Raise `TypeError` or `ValueError` if the parts of a declaration do not fit together."""
    for text in op.domain, op.name:
        if not isinstance(text, str) or not text or "\0" in text:
            raise ValueError("the domain and the name must be non-empty text")
    if op.domain in ("ai.onnx", "ai.onnx.ml", "com.microsoft"):
        raise ValueError("that domain is ONNX Runtime's own; choose another")
    if not callable(op.function) or not (op.shape is None or callable(op.shape)):
        raise TypeError("the op and its shape function must be callable")
    if not op.outputs:
        raise ValueError("it needs at least one output")
    first, last = op.versions
    if not 1 <= first <= last <= LAST_VERSION or first > _MAX_FIRST_VERSION:
        raise ValueError(
            f"versions {op.versions} is not a range that starts in 1 to {_MAX_FIRST_VERSION}"
        )
    if op.kernel_api not in (1, 2):
        raise ValueError(f"kernel_api must be 1 or 2, not {op.kernel_api!r}")
    has_any_input = any(element_type(arg) == ANY for arg in op.inputs)
    has_any_output = any(element_type(arg) == ANY and not arg.variadic for arg in op.outputs)
    if has_any_output and not has_any_input:
        raise ValueError("an 'any' output takes its type from an 'any' input, and there is none")
    for input_index, output_index in [*op.inplace.items(), *op.aliases.items()]:
        _check_shared_memory(op, input_index, output_index)
    call = op.function.__call__ if inspect.isclass(op.function) else op.function
    out = parameters(call).get("out")
    if out and out.default is out.empty and op.shape is None:
        raise ValueError("it takes `out`, so it needs a `shape` function")


def _check_shared_memory(op: CustomOp, input_index: int, output_index: int) -> None:
    """Raise `ValueError` unless that input and that output can be the same memory."""
    if not (0 <= input_index < len(op.inputs) and 0 <= output_index < len(op.outputs)):
        raise ValueError(
            f"there is no input {input_index} and output {output_index} to share memory"
        )
    source, target = op.inputs[input_index], op.outputs[output_index]
    if source.host or element_type(source) != element_type(target):
        raise ValueError(f"input {input_index} and output {output_index} differ in type or place")
