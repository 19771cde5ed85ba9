"""Builds small models, and runs their fused nodes on a device or in the interpreter."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from ortgpu_helpers.device.base import Gpu, Limits
from ortgpu_helpers.fuse import preview
from ortgpu_helpers.fuse.backend import choose, offers
from ortgpu_helpers.fuse.backends import backend_for
from ortgpu_helpers.fuse.context import stored
from ortgpu_helpers.fuse.context.sizing import input_shapes
from ortgpu_helpers.fuse.context.wrap import wrap
from ortgpu_helpers.fuse.cuda.backend import CudaBackend
from ortgpu_helpers.fuse.loop import StoredLoop
from ortgpu_helpers.fuse.loop import parse as parse_loop
from ortgpu_helpers.fuse.lower.blockers import MALFORMED
from ortgpu_helpers.fuse.runtime import FusedLoop
from ortgpu_helpers.fuse.runtime.replay import replay
from ortgpu_helpers.graph import io
from tests import support
from tests.fuse.interpreter import interpret
from tests.unmapped import between_unmapped_pages

GUARD = 256
SIDES = itertools.cycle([True, True, False])
LARGE = Limits("sm_90", 132, 227 * 1024)


def parse(text, opset=21, **weights):
    model = support.model(text, opset)
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def normal(*shape, seed=0, scale=1.0, dtype=np.float32):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(dtype)


def wrapped(model, force=True, malformed=False):
    """The model with its loops wrapped, their verdicts, and the stored ONNX of each fused node."""
    loaded = io.load(model) if isinstance(model, onnx.ModelProto) else model
    verdicts = wrap(loaded, force, CudaBackend(LARGE))
    # A bug in lowering would look like a malformed model.
    assert malformed or not any(MALFORMED in verdict.reason for verdict in verdicts), verdicts
    nodes = filter(stored.is_ours, loaded.graph.all_nodes())
    return loaded, verdicts, [stored.read_node(node, None).loop for node in nodes]


def launch(loop, gpu, dtypes, arrays, should_stop=lambda: False, offset=0):
    """Runs a `FusedLoop` on a stream of its own, and checks the bytes round each output."""
    streams = isinstance(gpu, Gpu)
    stream, held, outputs = gpu.create_stream() if streams else 0, [], {}

    def allocate(nbytes):
        held.append(gpu.allocate(nbytes + 2 * GUARD + offset, stream))
        gpu.fill(held[-1].ptr, 0x5A, nbytes + 2 * GUARD + offset, stream)
        return held[-1].ptr + GUARD + offset

    def output(k, shape):
        assert k not in outputs
        array = np.empty(shape, dtypes[k])
        outputs[k] = array, allocate(array.nbytes)
        return outputs[k][1]

    try:
        inputs = [(allocate(x.nbytes), x.shape) for x in arrays]
        for (address, _), x in zip(inputs, arrays, strict=True):
            gpu.copy(address, (x := np.ascontiguousarray(x)).ctypes.data, x.nbytes, stream)
        if not streams and not offset:
            fenced = [between_unmapped_pages(x, at_end=next(SIDES)) for x in arrays]
            inputs = [(x.ctypes.data, x.shape) for x in fenced]
        replay(loop, stream, inputs, len(dtypes), output, should_stop)
        results = []
        for array, address in (outputs[k] for k in range(len(dtypes))):
            raw = np.empty(array.nbytes + 2 * GUARD, np.uint8)
            gpu.download(raw, address - GUARD, stream)
            assert (raw[:GUARD] == 0x5A).all() and (raw[-GUARD:] == 0x5A).all()
            results.append(raw[GUARD:-GUARD].view(array.dtype).reshape(array.shape))
        return results
    finally:
        gpu.synchronize(stream)
        held.clear()
        if streams:
            gpu.destroy_stream(stream)


class Only:
    """A back end, less all candidates but one."""

    def __init__(self, backend, name):
        self._backend, self._name, self.alignment = backend, name, backend.alignment

    def candidates(self, *args):
        found = self._backend.candidates(*args)
        return {self._name: found.get(self._name, "not offered")} if self._name else found


class Fused:
    """A model whose loops must all fuse. ONNX's reference runs the nodes round them.

    With no `gpu`, the loops run in the interpreter. `only` names the one candidate to offer.
    """

    def __init__(self, model, gpu=None, only=None, **options):
        loaded, verdicts, self.stored = wrapped(model)
        assert verdicts and all(verdict.fused for verdict in verdicts), verdicts
        self.loops = {}

        def run(loop, arrays):
            inner = ir.from_proto(onnx.load_from_string(loop))
            if gpu is None:
                lowered, sizes = StoredLoop(loop).for_shapes([x.shape for x in arrays])
                return interpret(lowered.program, sizes, arrays)
            if loop not in self.loops:
                self.loops[loop] = FusedLoop(loop, gpu, Only(backend_for(gpu), only), force=True)
            dtypes = [value.dtype.numpy() for value in inner.graph.outputs]
            return launch(self.loops[loop], gpu, dtypes, arrays, **options)

        for node in filter(stored.is_ours, loaded.graph.all_nodes()):
            number = self.stored.index(stored.read_node(node, None).loop)
            node.attributes.clear()
            node.attributes["number"] = ir.AttrInt64("number", number)
        loops = self.stored

        class EPContext(OpRun):
            op_domain = "com.microsoft"

            def _run(self, *arrays, number):
                return tuple(run(loops[number], [np.asarray(x) for x in arrays]))

        self._evaluator = ReferenceEvaluator(io.to_proto(loaded), new_ops=[EPContext])

    def __call__(self, *inputs):
        return evaluate(self._evaluator, inputs)

    @property
    def scopes(self):
        return [loop.latest and loop.latest.scope for loop in self.loops.values()]


def on_every_candidate(model, device, *inputs):
    """Yields the name and the results of each candidate that takes the model's one loop."""
    loaded, _, (loop,) = wrapped(model)
    feeds = {x.name: np.asarray(y) for x, y in zip(loaded.graph.inputs, inputs, strict=False)}
    (sized,) = input_shapes(loaded, feeds).values()
    offered = offers(backend_for(device), *parse_loop(loop).for_shapes(sized.shapes))
    for name in [offer.name for offer in offered if offer.candidate and offer.name != "wide grid"]:
        yield name, Fused(model, device, name)(*inputs)


def evaluate(evaluator, inputs):
    feeds = dict(zip(evaluator.input_names, map(np.asarray, inputs), strict=False))
    with np.errstate(all="ignore"):
        try:
            return evaluator.run(None, feeds)
        except TypeError as error:  # The reference wraps some errors of an operator's.
            raise (error.__cause__ or error) from None


def stock(model, *inputs):
    """The answer of ORT's CPU provider."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [value.name for value in session.get_inputs()]
    return session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))


def assert_same(results, expected, names=None, rtol=1e-4, atol=1e-5):
    """Integers must be exact. Half precision may be out by a few units in the last place."""
    names = names or range(len(expected))
    for name, got, want in zip(names, results, map(np.asarray, expected), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), name
        if got.dtype.kind in "biu":
            np.testing.assert_array_equal(got, want, err_msg=str(name))
            continue
        loose = {"float16": 4e-3, "bfloat16": 3e-2}.get(got.dtype.name, 0)
        got, want = got.astype(float), want.astype(float)
        np.testing.assert_allclose(got, want, max(rtol, loose), max(atol, loose), err_msg=str(name))


def planned(model, *inputs, limits=LARGE, force=False, **options):
    """What a GPU would do with a model's one loop: the candidate, and its launches.

    An input may be given as just its shape. Nothing runs.
    """
    loaded, _, (loop,) = wrapped(model)
    arrays = (np.broadcast_to(np.float32(0), x) if isinstance(x, tuple) else x for x in inputs)
    feeds = {x.name: np.asarray(y) for x, y in zip(loaded.graph.inputs, arrays, strict=False)}
    for x in loaded.graph.inputs[len(inputs) :]:
        feeds[x.name] = np.broadcast_to(np.zeros((), x.dtype.numpy()), x.shape.numpy())
    (sized,) = input_shapes(loaded, feeds).values()
    lowered, sizes = parse_loop(loop).for_shapes(sized.shapes)
    backend = CudaBackend(limits, **options)
    chosen = choose(backend, lowered, sizes, force=force)
    return chosen, preview.launches(backend, limits, lowered, chosen, sizes)
