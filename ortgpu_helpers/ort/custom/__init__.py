"""How users declare a custom op."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import ml_dtypes  # noqa: F401 (It teaches NumPy the names "bfloat16" and "float8_...".)
import numpy as np
import onnx

from ..capi.values import PLAIN_TYPES

ANY = onnx.TensorProto.UNDEFINED
LAST_VERSION = 2**31 - 1
RESERVED = ("out", "context")  # keywords that are not attributes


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
    if isinstance(arg.dtype, str) and arg.dtype == "any":
        return ANY
    try:
        found = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(arg.dtype or "?none"))
    except (TypeError, ValueError, KeyError):
        found = ANY
    if found not in PLAIN_TYPES:
        raise ValueError(f"{arg.dtype!r} is not 'any' or a NumPy type with whole-byte items")
    return found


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
        """The decorator took the function's name, which is how pickle finds a function."""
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
        return len(self.outputs) == 1 and not self.outputs[0].variadic

    def input_at(self, index: int) -> OpArg:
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


def _arguments(side: str, given: Sequence[Any]) -> tuple[OpArg, ...]:
    if isinstance(given, str | OpArg):
        raise TypeError(f"{side} must be a list, such as [{given!r}]")
    args = tuple(arg if isinstance(arg, OpArg) else OpArg(arg) for arg in given)
    for index, arg in enumerate(args):
        element_type(arg)
        if arg.variadic and (index < len(args) - 1 or arg.optional or arg.host):
            raise ValueError(f"{side}[{index}] is variadic, so it must be last, and nothing else")
        if arg.min_arity < 0:
            raise ValueError(f"{side}[{index}] has min_arity={arg.min_arity}")
        if arg.host and side == "outputs":
            raise ValueError("ONNX Runtime can keep inputs on the host, but not outputs")
    return args


def parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # Built-in functions, such as NumPy's, may have none.
        return {}


def _check(op: CustomOp) -> None:
    for text in op.domain, op.name:
        if not isinstance(text, str) or not text or "\0" in text:
            raise ValueError("the domain and the name must be non-empty text")
    if op.domain in ("ai.onnx", "ai.onnx.ml", "com.microsoft"):
        raise ValueError("that domain is ONNX Runtime's own; choose another")
    if not callable(op.function) or not (op.shape is None or callable(op.shape)):
        raise TypeError("the op and its shape function must be callable")
    if not op.outputs:
        raise ValueError("it needs at least one output")
    if not 1 <= op.versions[0] <= op.versions[1] <= LAST_VERSION or op.versions[0] > 1000:
        raise ValueError(f"versions {op.versions} is not a range that starts in 1 to 1000")
    if op.kernel_api not in (1, 2):
        raise ValueError(f"kernel_api must be 1 or 2, not {op.kernel_api!r}")
    open_inputs = sum(element_type(arg) == ANY for arg in op.inputs)
    if not open_inputs and any(element_type(a) == ANY and not a.variadic for a in op.outputs):
        raise ValueError("an 'any' output takes its type from an 'any' input, and there is none")
    for source, to in [*op.inplace.items(), *op.aliases.items()]:
        if not (0 <= source < len(op.inputs) and 0 <= to < len(op.outputs)):
            raise ValueError(f"there is no input {source} and output {to} to share memory")
        if op.inputs[source].host or (
            element_type(op.inputs[source]) != element_type(op.outputs[to])
        ):
            raise ValueError(f"input {source} and output {to} differ in type or place")
    call = op.function.__call__ if inspect.isclass(op.function) else op.function
    out = parameters(call).get("out")
    if out and out.default is out.empty and op.shape is None:
        raise ValueError("it takes `out`, so it needs a `shape` function")
