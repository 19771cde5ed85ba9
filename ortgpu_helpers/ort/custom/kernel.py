"""One node of a custom op: it shows ORT's memory to the user's function and takes the results."""

import ctypes
import inspect
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np

from ...device import counters
from ...device.views import host_view
from .. import interrupts
from ..capi import api, values
from ..provider_base import ProviderBase, provider_of
from . import RESERVED, CustomOp, OpContext, attributes, parameters, shapes


def check_node(provider: ProviderBase, graph: int, node: int, definition: int) -> None:
    """Refuse a node that ORT would accept and then get wrong, and note its attributes."""
    domain, op_type, name = (
        api.get_text(f"Node_Get{k}", node) for k in ("Domain", "OperatorType", "Name")
    )
    where = f"custom op {domain}::{op_type} (node {name!r})"
    for side in "Inputs", "Outputs":
        for value in filter(None, api.get_list(f"Node_Get{side}", node)):
            kind = values.read_type(api.get("GetValueInfoTypeInfo", value))
            if problem := kind if isinstance(kind, str) else values.unfit_type(kind):
                raise TypeError(
                    f"{where}: {api.get_text('GetValueInfoName', value)!r} is {problem}"
                )
    first, last = ctypes.c_int(), ctypes.c_int()
    api.call("KernelDef_GetSinceVersion", definition, ctypes.byref(first), ctypes.byref(last))
    count = api.get("Graph_GetNumOperatorSets", graph)
    domains, opsets = (ctypes.c_char_p * count)(), (ctypes.c_int64 * count)()
    api.call("Graph_GetOperatorSets", graph, domains, opsets, count)
    opset = dict(zip(domains, opsets, strict=True)).get(domain.encode(), first.value)
    if opset > last.value:
        raise ValueError(f"{where} ends at version {last.value}, but the model imports {opset}")
    # A kernel cannot list its own attributes.
    kinds = {(key, kind) for key, (kind, _) in values.attributes_of(node).items()}
    for key, kind in kinds:
        if key in RESERVED or kind in (0, values.GRAPH):
            raise TypeError(f"{where}: attribute {key!r} cannot be passed as a keyword")
    provider.attribute_kinds.setdefault((domain, op_type), set()).update(kinds)


class OpKernel:
    def __init__(self, op: CustomOp, info: int) -> None:
        self._op, self._provider = op, provider_of(info)
        self._gpu = self._provider.target.gpu
        self._name = api.get_bytes("KernelInfo_GetNodeName", info).decode(errors="replace")
        self._where = f"{op} (node {self._name!r})"
        self._inputs = api.get("KernelInfo_GetInputCount", info)
        self._wanted = [
            bool(api.get_bytes("KernelInfo_GetOutputName", info, index))
            for index in range(api.get("KernelInfo_GetOutputCount", info))
        ]
        kinds = self._provider.attribute_kinds.get((op.domain, op.name), ())
        self._stateful = inspect.isclass(op.function)
        with self._explained():
            self._attributes = attributes.read_all(info, kinds)
            self._call = self._instantiate() if self._stateful else op.function
            self._keywords = {} if self._stateful else self._attributes
            taken = parameters(self._call)
            self._takes_out = "out" in taken and op.shape is not None
            self._takes_context = "context" in taken
            if taken:
                extra = {"out": self._takes_out, "context": self._takes_context}
                given = {**self._keywords, **{key: None for key in extra if extra[key]}}
                inspect.signature(self._call).bind(*self._padded([None] * self._inputs), **given)

    def _instantiate(self) -> Any:
        with self._gpu.using(0) if self._gpu else nullcontext():
            instance = self._op.function(**self._attributes)
        if self._gpu:
            self._gpu.synchronize(0)  # What it uploaded must be there for any stream.
        return instance

    def close(self) -> None:
        if self._stateful and hasattr(self._call, "close"):
            self._call.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Name the op, and show the frames that are the user's."""
        try:
            yield
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            theirs = [f for f in frames if "ortgpu_helpers" not in f.filename.split("/")[-3:-1]]
            shown = "".join(
                traceback.format_list([f for f in theirs if "/contextlib" not in f.filename])
            )
            message = f"{self._where}: {type(error).__name__}: {error}"
            raise RuntimeError(f"{message}\n{shown}".rstrip()) from error

    def _padded(self, inputs: list[Any]) -> list[Any]:
        fixed = sum(not arg.variadic for arg in self._op.inputs)
        return inputs + [None] * (fixed - len(inputs))

    def _view(self, tensor: values.OrtTensor, *, host: bool = False) -> Any:
        view = self._gpu.view if self._gpu and not host else host_view
        return view(tensor.address, tensor.shape, values.dtype_of(tensor.type), None)

    def _input(self, context: int, index: int) -> Any:
        tensor, op = values.input_of(context, index), self._op
        if tensor is None:
            return None
        array = self._view(tensor, host=op.input_at(index).host)
        if isinstance(array, np.ndarray):
            array.flags.writeable = False  # Other nodes, or the caller, may still need it.
        return array

    def _allocate(
        self, context: int, index: int, shape: Sequence[int] | None, inputs: list[Any]
    ) -> Any:
        if index >= len(self._wanted) or not self._wanted[index]:
            return None
        if shape is None:
            raise ValueError(f"it gave None for output {index}, which the node uses")
        for source, to in self._op.aliases.items():
            if to == index and inputs[source] is not None and np.prod(shape) != inputs[source].size:
                raise ValueError(
                    f"output {index} of shape {tuple(shape)} cannot alias input {source} "
                    f"of shape {inputs[source].shape}"
                )
        made = values.output_of(context, index, tuple(shape))
        return self._view(made) if made else None

    def compute(self, context: int) -> None:
        stream, gpu = values.stream_of(context), self._gpu
        with (
            counters.counting(self._provider.counts),
            self._explained(),
            self._provider.working(stream),
            self._provider.target.device.trace(self._where),
            gpu.using(stream) if gpu else nullcontext(),
        ):
            self._compute(context, stream)

    def compute_v1(self, context: int) -> None:
        """There is no status to return, so the error goes to the run, which is then stopped."""
        try:
            self.compute(context)
        except BaseException as error:
            for run in self._provider.runs_served():
                run.error = run.error or error
                run.abandon()
            for index in range(len(self._wanted)):  # The next node must find something there.
                with suppress(api.OrtError):
                    values.output_of(context, index, (0,))

    def _compute(self, context: int, stream: int) -> None:
        op, keywords = self._op, dict(self._keywords)
        inputs = self._padded([self._input(context, index) for index in range(self._inputs)])
        outputs = None
        if op.shape is not None:
            facts = [
                x if x is None or op.input_at(i).host else x.shape for i, x in enumerate(inputs)
            ]
            sizes = self._counted(shapes.at_run_time(op, facts, self._attributes), "shapes")
            outputs = [self._allocate(context, i, s, inputs) for i, s in enumerate(sizes)]
            if self._takes_out:
                keywords["out"] = outputs[0] if op.single_output else tuple(outputs)
        if self._takes_context:
            device = self._provider.target.device.name
            keywords["context"] = OpContext(device, stream, self._name, len(self._wanted))
        returned = interrupts.user_code(lambda: self._call(*inputs, **keywords))
        if returned is None and self._takes_out:
            return
        if not op.single_output and not isinstance(returned, tuple | list):
            raise TypeError(f"it must return a tuple of outputs, not {type(returned).__name__}")
        results = self._counted([returned] if op.single_output else list(returned), "outputs")
        for index, result in enumerate(results):
            if result is not None and not isinstance(getattr(result, "dtype", None), np.dtype):
                raise TypeError(
                    f"output {index} is a {type(result).__name__}, not a NumPy or CuPy array"
                )
        if outputs is None:
            sizes = [None if result is None else result.shape for result in results]
            outputs = [self._allocate(context, i, s, inputs) for i, s in enumerate(sizes)]
        if (op.inplace or op.aliases) and len(results) > 1 and not self._takes_out:
            # Writing one output may overwrite the input that another result is a view of.
            results = [None if result is None else result.copy() for result in results]
        for index, (to, result) in enumerate(zip(outputs, results, strict=False)):
            if to is not None and result is not to:
                self._deliver(index, to, result, stream)

    def _counted(self, items: list[Any], what: str) -> list[Any]:
        most = len(self._wanted) if self._op.outputs[-1].variadic else len(self._op.outputs)
        if not len(self._wanted) <= len(items) <= most:
            raise ValueError(f"it gave {len(items)} {what}, but the node has {len(self._wanted)}")
        return items

    def _deliver(self, index: int, to: Any, result: Any, stream: int) -> None:
        if result is None or (result.dtype, result.shape) != (to.dtype, to.shape):
            gave = "None" if result is None else f"{result.dtype} {result.shape}"
            raise TypeError(f"output {index} must be {to.dtype} {to.shape}, but it gave {gave}")
        if (
            self._gpu
            and isinstance(result, np.ndarray | np.generic)
            and not isinstance(to, np.ndarray)
        ):
            self._gpu.upload(to.data.ptr, np.asarray(result), stream)
        else:
            to[...] = result
