"""`compile_model`: takes a model, and gives one that holds machine code for its fused loops.

ONNX Runtime's (ORT's) compile API does the writing. All files go to a staging folder first, and
are moved into place only once they are complete.
"""

import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from . import builtin_ops, device, options, pipeline, plugin
from .device import system
from .fuse import aot
from .fuse.context import stored
from .graph import io, ops
from .graph.io import wire
from .graph.io.weights import MAX_EMBEDDED_BYTES
from .moves.plan import variants
from .ort import interrupts, loader, state
from .ort.capi.runs import OrtCall
from .ort.custom import CustomOp
from .ort.state import State, Target

PathLike = str | os.PathLike[str]


def compile_model(
    model: pipeline.Model,
    output: PathLike | Callable[[bytes], object] | None = None,
    *,
    arch: Sequence[str] | str | None = None,
    embed: bool = True,
    context_directory: PathLike | None = None,
    context_name: str | None = None,
    external_initializers: PathLike | None = None,
    external_initializers_threshold: int = 1024,
    initializer_location: Callable[[str, Any, Any], Any] | None = None,
    error_if_no_nodes_compiled: bool = False,
    error_if_output_exists: bool = False,
    graph_optimization_level: Any = None,
    loops: str = "auto",
    optimize: bool = True,
    custom_ops: Sequence[CustomOp] = (),
) -> bytes | None:
    """Write a model whose fused loops are EPContext nodes. It needs NVRTC, but no GPU.

    Args:
        output: a path; a function that takes the model's bytes, in pieces; or None to return them.
        arch: such as ["sm_80", "sm_90"]. By default the GPU present, else a common set.
        embed: False puts the contexts in side files beside the model.
        context_directory, context_name: where side files go, and how their names start.
        external_initializers: a file, relative to the output, for weights from the threshold up.
        initializer_location: ORT's callback that places each weight, in place of that file.
        graph_optimization_level: ORT's own optimisations to store; by default none.
    """
    layout = _Destinations.of(output, embed, context_directory, context_name, external_initializers)
    if layout.model and error_if_output_exists and layout.model.exists():
        raise FileExistsError(f"{str(layout.model)!r} already exists")
    archs, source = aot.architectures(arch), io.Source(model)
    inputs = pipeline.files_of(source)
    io.refuse_overwrite(layout.named_files(), inputs)
    used_ops, _ = options.ops_for(source.proto, options.checked_ops(custom_ops))
    staged = pipeline.for_provider(source, optimize=optimize, loops=loops)
    fused = list(filter(stored.is_ours, staged.model.graph.all_nodes()))
    if error_if_no_nodes_compiled and not fused:
        reasons = "; ".join(f"{name!r}: {why}" for name, why in staged.unfused.items())
        raise ValueError(f"no nodes were compiled: {reasons or 'the model has no Loop or Scan'}")
    if layout.model and not layout.weights and not initializer_location and _is_huge(staged.model):
        layout = replace(layout, weights=Path(f"{layout.model.name}.data"))
        io.refuse_overwrite(layout.named_files(), inputs)

    runtime, flags = loader.runtime(), 0
    # ORT counts only the main graph's nodes.
    if error_if_no_nodes_compiled and any(node.graph is staged.model.graph for node in fused):
        flags |= int(runtime.OrtCompileApiFlags.ERROR_IF_NO_NODES_COMPILED)
    if error_if_output_exists:
        flags |= int(runtime.OrtCompileApiFlags.ERROR_IF_OUTPUT_FILE_EXISTS)

    with ExitStack() as stack:
        stage = stack.enter_context(layout.staging_folder())
        side = None
        if stage and not embed:
            side = stored.SideFiles(stage / layout.prefix, layout.stem, layout.prefix)
        _store_what_ort_skips(staged.model, fused, archs, side)
        extra_outputs = _keep_captured(staged.model.graph)
        edited = stack.enter_context(io.for_ort(staged.model))
        compiler = runtime.ModelCompiler(
            _session_options(edited.config, used_ops),
            edited.data,
            embed_compiled_data_into_model=embed,
            external_initializers_file_path=layout.weights,
            external_initializers_size_threshold=external_initializers_threshold,
            flags=flags,
            graph_optimization_level=graph_optimization_level
            or runtime.GraphOptimizationLevel.ORT_DISABLE_ALL,
            get_initializer_location_func=initializer_location,
        )
        provider_state = State("helpers", architectures=archs, side=side)
        stack.callback(state.pending.reset, state.pending.set(provider_state))
        if stage and side and not layout.model and not layout.weights:
            _name_location(compiler, stage, layout.stem)
        pieces: list[bytes] = []
        run = partial(_run_compiler, compiler, layout, stage, pieces, streamed=callable(output))
        interrupts.guarded(OrtCall(), provider_state.runs, run)

        # ORT stamps its own newest IR version, which older ones refuse. A later field overrides it.
        stamp = onnx.ModelProto(ir_version=max(staged.model.ir_version, 4)).SerializeToString()
        if stage and layout.model:
            _finish_file(stage / layout.model.name, extra_outputs, stamp)
        else:
            _finish_pieces(pieces, extra_outputs, stamp)
        if callable(output):
            for piece in pieces:
                output(piece)
        if stage:
            layout.publish(stage)
    return b"".join(pieces) if output is None else None


def _run_compiler(
    compiler: Any,
    layout: "_Destinations",
    stage: Path | None,
    pieces: list[bytes],
    *,
    streamed: bool,
) -> None:
    """Have ORT write the model into the staging folder, or into `pieces` if it has no path."""
    if stage and layout.model:
        compiler.compile_to_file(stage / layout.model.name)
    elif stage and layout.weights:
        # With no output file, ORT would write the weights beside those of the source.
        spare = stage / f"{stage.name}.onnx"
        compiler.compile_to_file(spare)
        pieces.append(spare.read_bytes())
        spare.unlink()
    elif streamed:
        compiler.compile_to_stream(pieces.append)
    else:
        pieces.append(compiler.compile_to_bytes())


def _finish_file(path: Path, extra_outputs: set[str], stamp: bytes) -> None:
    """Undo `_keep_captured` in a written model, and append the field with its IR version."""
    with path.open("a+b") as file:
        with mmap.mmap(file.fileno(), 0) as model:
            wire.demote_outputs(model, extra_outputs)
        file.write(stamp)


def _finish_pieces(pieces: list[bytes], extra_outputs: set[str], stamp: bytes) -> None:
    """Do as `_finish_file` to a model in memory. Each piece is freed as soon as it is copied."""
    pieces.append(stamp)
    if extra_outputs:
        with mmap.mmap(-1, sum(map(len, pieces))) as model:
            while pieces:
                model.write(pieces.pop(0))
            wire.demote_outputs(model, extra_outputs)
            pieces.append(model[:])


@dataclass(frozen=True)
class _Destinations:
    """Where the output's files go."""

    model: Path | None  # None if the model goes to memory or to a function
    folder: Path | None  # what `prefix` and `weights` are relative to; None if there are no files
    prefix: str  # the side files' folder
    stem: str  # how the side files' names start
    weights: Path | None

    @staticmethod
    def of(
        output: object,
        embed: bool,
        directory: PathLike | None,
        name: str | None,
        weights: PathLike | None,
    ) -> "_Destinations":
        """Check the arguments of `compile_model` that name files."""
        if not (output is None or callable(output) or isinstance(output, str | os.PathLike)):
            raise TypeError(f"output must be a path, a function or None, not {output!r}")
        model = Path(output).absolute() if isinstance(output, str | os.PathLike) else None
        side_folder = Path(directory).absolute() if directory is not None else None
        folder = model.parent if model else side_folder
        if folder is None and (weights or not embed):
            raise ValueError("files beside a model that has no path need a `context_directory`")
        if folder and not folder.is_dir():
            raise FileNotFoundError(f"the output's folder {str(folder)!r} does not exist")
        if name is not None and (not name or Path(name).name != name):
            raise ValueError(f"context_name must be a file name with no folder, not {name!r}")

        def inside(path: PathLike, what: str) -> Path:
            assert folder is not None
            resolved, root = (folder / path).resolve(), folder.resolve()
            if not resolved.is_relative_to(root):
                raise ValueError(f"{what} {os.fspath(path)!r} is outside the model's folder {root}")
            return resolved.relative_to(root)

        prefix = inside(side_folder, "context_directory").as_posix() if side_folder else "."
        data = inside(weights, "external_initializers") if weights else None
        if model and data == Path(model.name):
            raise ValueError("external_initializers names the output itself")
        return _Destinations(model, folder, prefix, Path(name or model or "model").stem, data)

    def named_files(self) -> list[Path]:
        """Return the files that could replace an input. Side files are named by their content."""
        return [self.folder / path for path in (self.model, self.weights) if self.folder and path]

    @contextmanager
    def staging_folder(self) -> Iterator[Path | None]:
        """Yield a scratch folder with the subfolders of the output, or None if it has no files."""
        if self.folder is None:
            yield None
            return
        with system.scratch_folder(self.folder) as stage:
            (stage / self.prefix).mkdir(parents=True, exist_ok=True)
            if self.weights:
                (stage / self.weights).parent.mkdir(parents=True, exist_ok=True)
            yield stage

    def publish(self, stage: Path) -> None:
        """Move the files into place, the model last."""
        assert self.folder is not None
        files = [path.relative_to(stage) for path in stage.rglob("*") if path.is_file()]
        last = self.model and Path(self.model.name)
        files.sort(key=lambda path: (path == last, path == self.weights))
        for path in files:
            if (self.folder / path).is_dir():
                raise IsADirectoryError(f"cannot write {str(self.folder / path)!r}: it is a folder")
            (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        for path in files:
            (stage / path).replace(self.folder / path)


def _keep_captured(graph: ir.Graph) -> set[str]:
    """Make outputs of the values that subgraphs read, and return the names of the new outputs.

    ORT would leave out a constant that only subgraphs read.
    """
    captured = dict.fromkeys(value for node in graph for value in ops.captures(node))
    kept = [x for x in captured if not x.is_graph_input() and not x.is_graph_output()]
    graph.outputs.extend(kept)
    return {value.name or "" for value in kept}


def _is_huge(model: ir.Model) -> bool:
    """Return whether the weights are too large to be embedded in one file."""
    graphs = model.graphs()
    tensors = (value.const_value for graph in graphs for value in graph.initializers.values())
    return sum(tensor.nbytes for tensor in tensors if tensor is not None) > MAX_EMBEDDED_BYTES


def _session_options(entries: dict[str, str], used: tuple[CustomOp, ...]) -> Any:
    """Return options with our provider. Compiling touches no device, so it is the host's."""
    runtime = loader.runtime()
    name = plugin.register_target(Target(device.get("cpu"), "host"))
    settings = runtime.SessionOptions()
    options.add(settings, entries, used)
    settings.add_provider_for_devices(
        [d for d in runtime.get_ep_devices() if d.ep_name == name], {}
    )
    return settings


def _name_location(compiler: Any, stage: Path, stem: str) -> None:
    """Tell ORT where the side files of a model with no path go."""
    if not hasattr(compiler, "set_ep_context_binary_information"):
        raise RuntimeError(
            "side files for a model with no path need SetEpContextBinaryInformation, which ONNX "
            f"Runtime's Python has from 1.32; this is {loader.runtime().__version__}"
        )
    compiler.set_ep_context_binary_information(f"{stage}/", f"{stem}.onnx")


def _store_what_ort_skips(
    model: ir.Model, fused: list[ir.Node], archs: list[str], side: stored.SideFiles | None
) -> None:
    """Store the code of fused loops in subgraphs, and the copy kernels. ORT saves neither."""
    for node in fused:
        if node.graph is not model.graph:
            context = aot.with_binaries(stored.read_node(node, None), archs)
            stored.set_attributes(node, stored.store(stored.name_of(node), context, side))
    needed = [(kernel.source, kernel.options) for kernel in _helper_kernels(model)]
    if needed and archs:
        stored.store_kernels(model, {arch: aot.build(needed, arch) for arch in archs}, side)


def _helper_kernels(model: ir.Model) -> list[variants.Variant]:
    """Return the copy kernels that the model's unfused loops and built-in ops may launch."""
    kernels = []
    for node in model.graph.all_nodes():
        kind = node.domain, node.op_type
        axes = [node.attributes.get_ints(f"scan_{end}_axes", ()) for end in ("input", "output")]
        if node.domain == builtin_ops.DOMAIN:
            return variants.all_kernels()
        if kind == ("", "Loop") and len(node.outputs) > len(node.inputs) - 2:
            kernels += variants.for_stack()
        elif kind == ("", "Scan") and any(map(any, axes)):
            body = node.attributes["body"].as_graph()
            types = [value.dtype for value in (*body.inputs, *body.outputs)]
            for size in {max(1, t.bitwidth // 8) if t and not t.is_string() else 1 for t in types}:
                kernels += variants.for_scan_transpose(size)
    return kernels
