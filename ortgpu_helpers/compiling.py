"""`compile_model`: machine code for a model's loops, stored through ORT's compile API."""

import mmap
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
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
    runtime = loader.runtime()
    layout = _Destinations.of(output, embed, context_directory, context_name, external_initializers)
    if layout.model and error_if_output_exists and layout.model.exists():
        raise FileExistsError(f"{str(layout.model)!r} already exists")
    archs, source = aot.architectures(arch), io.Source(model)
    inputs = pipeline.files_of(source)
    io.refuse_overwrite(layout.named(layout.weights), inputs)
    used, _ = options.ops_for(source.proto, options.checked_ops(custom_ops))
    staged = pipeline.for_provider(source, optimize=optimize, loops=loops)
    fused = list(filter(stored.is_ours, staged.model.graph.all_nodes()))
    if error_if_no_nodes_compiled and not fused:
        reasons = "; ".join(f"{name!r}: {why}" for name, why in staged.unfused.items())
        raise ValueError(f"no nodes were compiled: {reasons or 'the model has no Loop or Scan'}")
    flags = runtime.OrtCompileApiFlags
    # ORT sees only the main graph's nodes, and only the staging folder's files.
    at_top = any(node.graph is staged.model.graph for node in fused)
    chosen = int(flags.ERROR_IF_NO_NODES_COMPILED) * (error_if_no_nodes_compiled and at_top)
    chosen |= int(flags.ERROR_IF_OUTPUT_FILE_EXISTS) * error_if_output_exists
    weights = layout.weights
    if layout.model and not weights and not initializer_location and _is_huge(staged.model):
        weights = Path(f"{layout.model.name}.data")
        io.refuse_overwrite(layout.named(weights), inputs)

    with ExitStack() as stack:
        stage = stack.enter_context(system.scratch_folder(layout.folder))
        side = (
            None if embed else stored.SideFiles(stage / layout.prefix, layout.stem, layout.prefix)
        )
        for folder in (stage / layout.prefix, (stage / (weights or "none")).parent):
            folder.mkdir(parents=True, exist_ok=True)
        _store_what_ort_skips(staged.model, fused, archs, side)
        kept = _keep_captured(staged.model.graph)
        edited = stack.enter_context(io.for_ort(staged.model))
        session_options = _session_options(edited.config, used)
        compiler = runtime.ModelCompiler(
            session_options,
            edited.data,
            embed_compiled_data_into_model=embed,
            external_initializers_file_path=weights,
            external_initializers_size_threshold=external_initializers_threshold,
            flags=chosen,
            graph_optimization_level=graph_optimization_level
            or runtime.GraphOptimizationLevel.ORT_DISABLE_ALL,
            get_initializer_location_func=initializer_location,
        )
        made, pieces = State("helpers", architectures=archs, side=side), list[bytes]()
        stack.callback(state.pending.reset, state.pending.set(made))

        def compile_it() -> None:
            if layout.model:
                compiler.compile_to_file(stage / layout.model.name)
            elif weights:  # With no output file, ORT would write them beside the source's weights.
                compiler.compile_to_file(spare := stage / f"{stage.name}.onnx")
                pieces.append(spare.read_bytes())
                spare.unlink()
            else:
                if side:
                    _name_location(compiler, stage, layout.stem)
                if output is None:
                    pieces.append(compiler.compile_to_bytes())
                else:
                    compiler.compile_to_stream(pieces.append)

        interrupts.guarded(OrtCall(), made.runs, compile_it)
        # ORT stamps its own newest IR version, which older ones refuse. A later field overrides it.
        stamp = onnx.ModelProto(ir_version=max(staged.model.ir_version, 4))
        pieces.append(stamp.SerializeToString())
        if layout.model:
            with (stage / layout.model.name).open("a+b") as file:
                with mmap.mmap(file.fileno(), 0) as written:
                    wire.demote_outputs(written, kept)
                file.writelines(pieces)
        elif kept:
            with mmap.mmap(-1, sum(map(len, pieces))) as written:
                while pieces:
                    written.write(pieces.pop(0))
                wire.demote_outputs(written, kept)
                pieces.append(written[:])
        if callable(output):
            for piece in pieces:
                output(piece)
        layout.publish(stage)
    return b"".join(pieces) if output is None else None


@dataclass(frozen=True)
class _Destinations:
    """Where the output's files go."""

    model: Path | None
    folder: Path | None  # that the other paths are relative to
    prefix: str
    stem: str
    weights: Path | None

    @staticmethod
    def of(
        output: object,
        embed: bool,
        directory: PathLike | None,
        name: str | None,
        weights: PathLike | None,
    ) -> "_Destinations":
        if not (output is None or callable(output) or isinstance(output, str | os.PathLike)):
            raise TypeError(f"output must be a path, a function or None, not {output!r}")
        model = Path(output).absolute() if isinstance(output, str | os.PathLike) else None
        given = Path(directory).absolute() if directory is not None else None
        folder = model.parent if model else given
        if folder is None and (weights or not embed):
            raise ValueError("files beside a model that has no path need a `context_directory`")
        if folder and not folder.is_dir():
            raise FileNotFoundError(f"the output's folder {str(folder)!r} does not exist")
        if name is not None and (not name or Path(name).name != name):
            raise ValueError(f"context_name must be a file name with no folder, not {name!r}")

        def inside(path: PathLike, what: str) -> Path:
            assert folder is not None
            whole, root = (folder / path).resolve(), folder.resolve()
            if not whole.is_relative_to(root):
                raise ValueError(f"{what} {os.fspath(path)!r} is outside the model's folder {root}")
            return whole.relative_to(root)

        prefix = inside(given, "context_directory").as_posix() if given else "."
        data = inside(weights, "external_initializers") if weights else None
        if model and data == Path(model.name):
            raise ValueError("external_initializers names the output itself")
        return _Destinations(model, folder, prefix, Path(name or model or "model").stem, data)

    def named(self, weights: Path | None) -> list[Path]:
        """All but the side files, which are named by their content and so replace nothing else."""
        return [self.folder / path for path in (self.model, weights) if self.folder and path]

    def publish(self, stage: Path) -> None:
        """Move the files into place, the model last."""
        if self.folder is None:
            return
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
    """ORT would leave out constants that only subgraphs read, so these are outputs for a while."""
    captured = dict.fromkeys(value for node in graph for value in ops.captures(node))
    kept = [x for x in captured if not x.is_graph_input() and not x.is_graph_output()]
    graph.outputs.extend(kept)
    return {value.name or "" for value in kept}


def _is_huge(model: ir.Model) -> bool:
    graphs = model.graphs()
    tensors = (value.const_value for graph in graphs for value in graph.initializers.values())
    return sum(tensor.nbytes for tensor in tensors if tensor is not None) > io.MOST_EMBEDDED


def _session_options(entries: dict[str, str], used: tuple[CustomOp, ...]) -> Any:
    """Compiling touches no device, so the provider is the host's."""
    runtime = loader.runtime()
    name = plugin.register_target(Target(device.get("cpu"), "host"))
    made = runtime.SessionOptions()
    options.add(made, entries, used)
    made.add_provider_for_devices([d for d in runtime.get_ep_devices() if d.ep_name == name], {})
    return made


def _name_location(compiler: Any, stage: Path, stem: str) -> None:
    if not hasattr(compiler, "set_ep_context_binary_information"):
        raise RuntimeError(
            "side files for a model with no path need SetEpContextBinaryInformation, which ONNX "
            f"Runtime's Python has from 1.32; this is {loader.runtime().__version__}"
        )
    compiler.set_ep_context_binary_information(f"{stage}/", f"{stem}.onnx")


def _store_what_ort_skips(
    model: ir.Model, fused: list[ir.Node], archs: list[str], side: stored.SideFiles | None
) -> None:
    """ORT saves only the main graph's contexts, and knows nothing of the helpers' kernels."""
    for node in fused:
        if node.graph is not model.graph:
            context = aot.with_binaries(stored.read_node(node, None), archs)
            stored.set_attributes(node, stored.store(stored.name_of(node), context, side))
    needed = [(kernel.source, kernel.options) for kernel in _helper_kernels(model)]
    if needed and archs:
        stored.store_kernels(model, {arch: aot.build(needed, arch) for arch in archs}, side)


def _helper_kernels(model: ir.Model) -> list[variants.Variant]:
    found = []
    for node in model.graph.all_nodes():
        kind = node.domain, node.op_type
        axes = [node.attributes.get_ints(f"scan_{end}_axes", ()) for end in ("input", "output")]
        if node.domain == builtin_ops.DOMAIN:
            return variants.all_kernels()
        if kind == ("", "Loop") and len(node.outputs) > len(node.inputs) - 2:
            found += variants.for_stack()
        elif kind == ("", "Scan") and any(map(any, axes)):
            body = node.attributes["body"].as_graph()
            types = [value.dtype for value in (*body.inputs, *body.outputs)]
            for size in {max(1, t.bitwidth // 8) if t and not t.is_string() else 1 for t in types}:
                found += variants.for_scan_transpose(size)
    return found
