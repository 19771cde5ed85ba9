"""Runs one node of a custom op.

A kernel shows ONNX Runtime's (ORT's) input tensors to the user's function as NumPy or CuPy arrays,
without copying them, and copies the function's results into ORT's outputs. A function that takes
`out` writes into those outputs itself.
"""

import contextlib
import ctypes
import inspect
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from ...device import counters
from ...device.views import host_view
from .. import interrupts
from ..capi import api, values
from ..capi.values import AttributeType
from ..provider_base import ProviderBase, provider_of
from . import RESERVED, CustomOp, OpContext, attributes, parameters, shapes

_PACKAGE_FOLDER = Path(__file__).parents[2]


def check_node(provider: ProviderBase, graph: int, node: int, definition: int) -> None:
    """Raise an error for a node that ORT would accept and then get wrong.

    `definition` is the OrtKernelDef that ORT has matched with the node. This also notes the node's
    attributes in the provider, because its kernel will have no way to list them.
    """
    domain = api.get_text("Node_GetDomain", node)
    op_type = api.get_text("Node_GetOperatorType", node)
    label = f"custom op {domain}::{op_type} (node {api.get_text('Node_GetName', node)!r})"
    _check_value_types(node, label)
    _check_opset(graph, domain, definition, label)
    seen_types = provider.attribute_types.setdefault((domain, op_type), set())
    for name, attribute in values.attributes_of(node).items():
        if name in RESERVED or attribute.type in (AttributeType.UNDEFINED, AttributeType.GRAPH):
            raise TypeError(f"{label}: attribute {name!r} cannot be passed as a keyword")
        seen_types.add((name, attribute.type))


def _check_value_types(node: int, label: str) -> None:
    """Raise `TypeError` if an input or output of the node cannot be shown as an array."""
    node_values = api.get_list("Node_GetInputs", node) + api.get_list("Node_GetOutputs", node)
    for value in filter(None, node_values):
        value_type = values.read_type(api.get("GetValueInfoTypeInfo", value))
        if problem := values.why_not_plain(value_type):
            raise TypeError(f"{label}: {api.get_text('GetValueInfoName', value)!r} is {problem}")


def _check_opset(graph: int, domain: str, definition: int, label: str) -> None:
    """Raise `ValueError` if the model imports a later opset than the op's last one."""
    first, last = ctypes.c_int(), ctypes.c_int()
    api.call("KernelDef_GetSinceVersion", definition, ctypes.byref(first), ctypes.byref(last))
    count = api.get("Graph_GetNumOperatorSets", graph)
    domains, opsets = (ctypes.c_char_p * count)(), (ctypes.c_int64 * count)()
    api.call("Graph_GetOperatorSets", graph, domains, opsets, count)
    opset = dict(zip(domains, opsets, strict=True)).get(domain.encode(), first.value)
    if opset > last.value:
        raise ValueError(f"{label} ends at version {last.value}, but the model imports {opset}")


def _is_user_frame(frame: traceback.FrameSummary) -> bool:
    is_ours = Path(frame.filename).is_relative_to(_PACKAGE_FOLDER)
    return not is_ours and frame.filename != contextlib.__file__


class OpKernel:
    """The kernel of one node. If the op is a class, the kernel holds an instance of it."""

    def __init__(self, op: CustomOp, info: int) -> None:
        """`info` is the node's OrtKernelInfo. Raise if the function cannot take its arguments."""
        self._op = op
        self._provider = provider_of(info)
        self._gpu = self._provider.target.gpu
        self._node_name = values.node_name(info)
        self._label = f"{op} (node {self._node_name!r})"
        self._input_count = api.get("KernelInfo_GetInputCount", info)
        self._output_is_used = [
            bool(api.get_bytes("KernelInfo_GetOutputName", info, index))
            for index in range(api.get("KernelInfo_GetOutputCount", info))
        ]
        self._is_class = inspect.isclass(op.function)
        attribute_types = self._provider.attribute_types.get((op.domain, op.name), ())
        with self._explaining_errors():
            self._attributes = attributes.read_all(info, attribute_types)
            # A class gets the attributes once, and a function gets them in every call.
            self._function = self._instantiate() if self._is_class else op.function
            self._keywords = {} if self._is_class else self._attributes
            declared = parameters(self._function)
            self._takes_out = "out" in declared and op.shape is not None
            self._takes_context = "context" in declared
            if declared:
                self._check_signature()

    def _instantiate(self) -> Any:
        with self._gpu.using(0) if self._gpu else nullcontext():
            instance = self._op.function(**self._attributes)
        if self._gpu:
            self._gpu.synchronize(0)  # What it has uploaded must be there for any stream.
        return instance

    def _check_signature(self) -> None:
        """Raise `TypeError` now, not in the first run, if the function would refuse its call."""
        keywords = dict(self._keywords)
        if self._takes_out:
            keywords["out"] = None
        if self._takes_context:
            keywords["context"] = None
        inputs = self._pad_inputs([None] * self._input_count)
        inspect.signature(self._function).bind(*inputs, **keywords)

    def close(self) -> None:
        """Call the instance's `close` method, if it has one. ORT is destroying the kernel."""
        if self._is_class and hasattr(self._function, "close"):
            self._function.close()

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """Add the op's name and the user's part of the traceback to an error's message.

        The message is all that passes through ORT.
        """
        try:
            yield
        except Exception as error:
            frames = list(filter(_is_user_frame, traceback.extract_tb(error.__traceback__)))
            trace = "".join(traceback.format_list(frames))
            message = f"{self._label}: {type(error).__name__}: {error}\n{trace}"
            raise RuntimeError(message.rstrip()) from error

    def compute(self, context: int) -> None:
        """Run the node once, given its OrtKernelContext."""
        stream, gpu = values.stream_of(context), self._gpu
        with (
            counters.counting(self._provider.counts),
            self._explaining_errors(),
            self._provider.using_stream(stream),
            self._provider.target.device.trace(self._label),
            gpu.using(stream) if gpu else nullcontext(),
        ):
            self._call_function(context, stream)

    def compute_v1(self, context: int) -> None:
        """Run the node for ORT's older slot, which has no status. An error stops the run."""
        try:
            self.compute(context)
        except BaseException as error:
            for run in self._provider.possible_runs():
                run.error = run.error or error
                run.abandon()
            for index in range(len(self._output_is_used)):  # The next node must find its inputs.
                with suppress(api.OrtError):
                    values.output_of(context, index, (0,))

    def _call_function(self, context: int, stream: int) -> None:
        """Call the user's function, and fill the outputs.

        With a shape function, outputs are allocated before the call, and otherwise after it.
        """
        op, keywords = self._op, dict(self._keywords)
        inputs = self._pad_inputs([self._input(context, k) for k in range(self._input_count)])
        outputs = None
        if op.shape is not None:
            outputs = self._allocate_outputs(context, self._output_shapes(inputs), inputs)
            if self._takes_out:
                keywords["out"] = outputs[0] if op.single_output else tuple(outputs)
        if self._takes_context:
            device, output_count = self._provider.target.device.name, len(self._output_is_used)
            keywords["context"] = OpContext(device, stream, self._node_name, output_count)

        returned = interrupts.user_code(lambda: self._function(*inputs, **keywords))
        if returned is None and self._takes_out:
            return
        results = self._checked_results(returned)
        if outputs is None:
            result_shapes = [None if result is None else result.shape for result in results]
            outputs = self._allocate_outputs(context, result_shapes, inputs)
        if (op.inplace or op.aliases) and len(results) > 1 and not self._takes_out:
            # Writing one output may overwrite the input that another result is a view of.
            results = [None if result is None else result.copy() for result in results]
        for index, (output, result) in enumerate(zip(outputs, results, strict=False)):
            if output is not None and result is not output:
                self._store_result(index, output, result, stream)

    def _pad_inputs(self, inputs: list[Any]) -> list[Any]:
        """Add None for each optional input that the node leaves out at the end."""
        declared = [arg for arg in self._op.inputs if not arg.variadic]
        return inputs + [None] * (len(declared) - len(inputs))

    def _view(self, tensor: values.OrtTensor, *, host: bool = False) -> Any:
        view = self._gpu.view if self._gpu and not host else host_view
        return view(tensor.address, tensor.shape, values.dtype_of(tensor.type), None)

    def _input(self, context: int, index: int) -> Any:
        """Return an input as an array, or None if the node leaves it out."""
        tensor = values.input_of(context, index)
        if tensor is None:
            return None
        array = self._view(tensor, host=self._op.input_at(index).host)
        if isinstance(array, np.ndarray):
            array.flags.writeable = False  # Other nodes, or the caller, may still need it.
        return array

    def _output_shapes(self, inputs: list[Any]) -> list[Any]:
        """Call the shape function. It gets each input's shape, but a host input's values."""
        arguments = [
            array if array is None or self._op.input_at(index).host else array.shape
            for index, array in enumerate(inputs)
        ]
        output_shapes = shapes.at_run_time(self._op, arguments, self._attributes)
        self._check_count(len(output_shapes), "shapes")
        return output_shapes

    def _allocate_outputs(
        self, context: int, output_shapes: Sequence[Sequence[int] | None], inputs: list[Any]
    ) -> list[Any]:
        """Return an array for each output that the node uses, and None for each other."""
        outputs: list[Any] = [None] * len(output_shapes)
        for index, is_used in enumerate(self._output_is_used):
            if not is_used:
                continue
            shape = output_shapes[index]
            if shape is None:
                raise ValueError(f"it gave None for output {index}, which the node uses")
            self._check_aliases(index, tuple(shape), inputs)
            tensor = values.output_of(context, index, tuple(shape))
            outputs[index] = self._view(tensor) if tensor else None
        return outputs

    def _check_aliases(self, index: int, shape: tuple[int, ...], inputs: list[Any]) -> None:
        """Raise `ValueError` if an output must be an input's memory, but has another size."""
        for input_index, output_index in self._op.aliases.items():
            array = inputs[input_index]
            if output_index == index and array is not None and np.prod(shape) != array.size:
                raise ValueError(
                    f"output {index} of shape {shape} cannot alias input {input_index} "
                    f"of shape {array.shape}"
                )

    def _check_count(self, count: int, noun: str) -> None:
        """Raise `ValueError` unless there is one item for each output of the node.

        There may also be items for optional outputs that the node leaves out at the end.
        """
        min_count = len(self._output_is_used)
        max_count = min_count if self._op.outputs[-1].variadic else len(self._op.outputs)
        if not min_count <= count <= max_count:
            raise ValueError(f"it gave {count} {noun}, but the node has {min_count}")

    def _checked_results(self, returned: Any) -> list[Any]:
        """Return what the function returned as a list, with an array or None for each output."""
        if self._op.single_output:
            results = [returned]
        elif isinstance(returned, tuple | list):
            results = list(returned)
        else:
            raise TypeError(f"it must return a tuple of outputs, not {type(returned).__name__}")
        self._check_count(len(results), "outputs")
        for index, result in enumerate(results):
            if result is not None and not isinstance(getattr(result, "dtype", None), np.dtype):
                raise TypeError(
                    f"output {index} is a {type(result).__name__}, not a NumPy or CuPy array"
                )
        return results

    def _store_result(self, index: int, output: Any, result: Any, stream: int) -> None:
        """Copy a result into its output, which must have the same type and shape."""
        if result is None or (result.dtype, result.shape) != (output.dtype, output.shape):
            actual = "None" if result is None else f"{result.dtype} {result.shape}"
            raise TypeError(
                f"output {index} must be {output.dtype} {output.shape}, but it gave {actual}"
            )
        is_host_result = isinstance(result, np.ndarray | np.generic)
        if self._gpu and is_host_result and not isinstance(output, np.ndarray):
            self._gpu.upload(output.data.ptr, np.asarray(result), stream)
        else:
            output[...] = result
