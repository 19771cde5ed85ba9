"""The ways to run one case. Inputs and outputs stay on the GPU, except for the CPU provider."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime

import ortgpu_helpers as oh
from ortgpu_helpers.cli.compare import NO_TF32

from .models import Case

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


class Absent(Exception):
    """This contender cannot take part."""


@dataclass(frozen=True)
class Contender:
    run: Callable[[], Any]
    """Returns once the work is done."""
    to_host: Callable[[Any], list[Any]] = list
    """From what `run` returns to NumPy arrays."""
    keeps: object = None

    def results(self) -> list[Any]:
        return self.to_host(self.run())


def ours(session: oh.InferenceSession, case: Case) -> Contender:
    if session.report().device == "emulator":
        return Contender(lambda: session.run(None, case.feeds))
    import cupy

    feeds = {name: cupy.asarray(x) for name, x in case.feeds.items()}
    return Contender(lambda: session.run(None, feeds), lambda found: [x.get() for x in found])


def open_ours(case: Case, on: str, loops: str, *, exact: bool) -> oh.InferenceSession:
    """With `exact`, the CUDA provider does without TF32, which no check would pass."""
    guest = exact and on == "cuda" and CUDA in onnxruntime.get_available_providers()
    providers = [(CUDA, NO_TF32)] if guest else None
    session = oh.InferenceSession(case.model, providers=providers, device=on, loops=loops)
    session.warm_up(case.feeds)
    return session


def helpers(case: Case, exact: bool) -> Contender:
    session = open_ours(case, "cuda", "helpers", exact=exact)
    if session.report().mode != "guest":
        raise Absent("without onnxruntime-gpu the body would run on the CPU")
    return ours(session, case)


def stock(case: Case, provider: str, exact: bool = False) -> Contender:
    """The rewritten model on ORT with nothing of ours."""
    if provider not in onnxruntime.get_available_providers():
        raise Absent("onnxruntime-gpu is not installed")
    model = oh.optimize(case.model).SerializeToString()
    providers = [(provider, NO_TF32 if exact and provider == CUDA else {})]
    session = onnxruntime.InferenceSession(model, providers=providers, enable_fallback=False)
    if provider == CPU:
        return Contender(lambda: session.run(None, case.feeds))
    values = {
        name: onnxruntime.OrtValue.ortvalue_from_numpy(x, "cuda") for name, x in case.feeds.items()
    }

    def run() -> Any:
        binding = session.io_binding()
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        for output in session.get_outputs():
            binding.bind_output(output.name, "cuda")
        session.run_with_iobinding(binding)
        return binding

    return Contender(run, lambda binding: binding.copy_outputs_to_cpu())


def _torch() -> Any:
    try:
        import torch
    except ImportError:
        raise Absent("PyTorch is not installed") from None
    if not torch.cuda.is_available():
        raise Absent("PyTorch has no GPU")
    return torch


def in_torch(case: Case, replayed: bool) -> Contender:
    torch = _torch()
    if replayed and not case.replays:
        raise Absent("the steps depend on the data, or are too many for a graph")
    tensors = {name: torch.tensor(x).cuda() for name, x in (case.feeds | case.weights).items()}

    def eager() -> Any:
        return case.in_torch(torch, **tensors)

    queue = eager
    if replayed:
        eager()  # cuBLAS cannot start up during a capture.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = eager()

        def replay() -> Any:
            graph.replay()
            return outputs

        queue = replay

    def run() -> Any:
        results = queue()
        torch.cuda.synchronize()
        return results

    return Contender(run, lambda found: [x.cpu().numpy() for x in found], keeps=tensors)


def as_layer(torch: Any, case: Case, device: str) -> Callable[[], list[Any]]:
    """The same cell as one of PyTorch's own layers."""
    kind = case.model.graph.name.upper()
    if kind not in ("LSTM", "GRU"):
        raise Absent("the loop is no LSTM or GRU")
    given = {name: torch.tensor(x).to(device) for name, x in (case.feeds | case.weights).items()}
    is_lstm, width = kind == "LSTM", given["h0"].shape[1]
    layer = getattr(torch.nn, kind)(width, width, batch_first=is_lstm).to(given["x"])
    matrices = [given[name] if is_lstm else given[name].T for name in "WU"]
    layer.requires_grad_(False)
    for weight, value in zip(
        layer.parameters(), [*matrices, given["bias"], 0 * given["bias"]], strict=True
    ):
        weight.copy_(value)
    start = (given["h0"][None], given["c0"][None]) if is_lstm else given["h0"][None]

    def run() -> list[Any]:
        y, last = layer(given["x"], start)
        return [*(state[0] for state in (last if is_lstm else [last])), y]

    return run


def cudnn(case: Case, exact: bool) -> Contender:
    torch = _torch()
    layer = as_layer(torch, case, "cuda")

    def run() -> Any:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=not exact):
            results = layer()
        torch.cuda.synchronize()
        return results

    return Contender(run, lambda found: [x.cpu().numpy() for x in found])


def copy(nbytes: int) -> Callable[[], object]:
    """A device copy that reads and writes `nbytes` in all."""
    import cupy

    source, to = cupy.zeros(nbytes // 2, np.uint8), cupy.empty(nbytes // 2, np.uint8)

    def run() -> None:
        to.data.copy_from_device_async(source.data, source.nbytes)
        cupy.cuda.get_current_stream().synchronize()

    return run


# Each takes the case, and whether it is to be checked and not timed. PyTorch's default is exact.
PEERS: dict[str, Callable[[Case, bool], Contender]] = {
    "helpers": helpers,
    "ORT CUDA": lambda case, exact: stock(case, CUDA, exact),
    "PyTorch": lambda case, _: in_torch(case, replayed=False),
    "graph replay": lambda case, _: in_torch(case, replayed=True),
    "cuDNN": cudnn,
}
