"""A candidate's kernels on a device, with all that its plans share whatever the shapes."""

from ctypes import c_size_t

from ... import symbolic as sym
from ...device.base import Device
from ..backend import Backend, Candidate, Lowered
from ..ir import program
from ..ir.expr import TRUE, Buffer
from ..ir.formulas import compiled
from ..ir.program import Assign, Block, If, NotFusable, Program
from ..ir.shapes import room, varies
from ..kernel import ENTRY, KernelSource, Role
from ..passes import work
from .plan import INPUTS, Area, Areas, Place

_SIZED = Role.NUMBER, Role.WORK, Role.PACKED


class LoadedKernel:
    def __init__(self, device: Device, source: KernelSource) -> None:
        kernel, parameters = device.load(source.text, source.options, ENTRY), source.parameters
        self.source, self.handle = source, kernel.handle
        self.resident = kernel.resident_blocks(source.threads, source.shared_bytes)
        self.amounts = compiled(p.amount if p.role in _SIZED else 0 for p in parameters)
        bases = [
            {Role.NUMBER: Area.NONE, Role.SEED: Area.SEED, Role.INPUT: INPUTS + p.number}.get(
                p.role
            )
            for p in parameters
        ]
        self.arguments = [n for base in bases for n in (int(base or 0), 0)]
        """As a `PlannedLaunch` has them, once the offsets are the amounts."""
        self.unplaced = [(k, p) for k, p in enumerate(parameters) if bases[k] is None]


class LoadedOutput:
    def __init__(self, whole: Program, k: int, buffer: Buffer) -> None:
        self.itemsize, self.grows = int(buffer.dtype.itemsize), any(map(varies, buffer.shape))
        self.shape, self.room = compiled(buffer.shape), room(buffer)
        self.place = Place(INPUTS + len(whole.inputs) + k)
        self.input = Place(INPUTS + whole.inputs.index(buffer)) if buffer.kind == "input" else None
        """Where it is, if it passes through unchanged."""


class Loaded:
    def __init__(
        self, device: Device, backend: Backend, lowered: Lowered, chosen: Candidate
    ) -> None:
        self.device, self.lowered, self.candidate = device, lowered, chosen
        self.alignment, whole = backend.alignment, lowered.program
        kernels = [LoadedKernel(device, source) for source in chosen.kernels]
        self.kernels = [kernel for kernel in kernels if not kernel.source.once]
        self.packers = [kernel for kernel in kernels if kernel.source.once]
        self.outputs = [LoadedOutput(whole, k, x) for k, x in enumerate(whole.outputs)]
        self.input_bytes = compiled(buffer.nbytes for buffer in whole.inputs)
        self.step_bytes = {
            k: sym.product(x.shape[1:]) * int(x.dtype.itemsize)
            for k, x in enumerate(whole.outputs)
            if x in whole.stacked
        }
        self.faults = list(whole.faults.values())
        self.stops = whole.loop.go != TRUE
        self.fuel_needed = work.fuel_needed(whole.loop.body)
        self.reports = bool(self.stops or self.fuel_needed != 0 or self.faults)
        self.may_be_unfit = may_be_unfit(whole)
        self.fit_follows_from_shapes = not self.stops and _fit_ignores_data(whole)
        self.foresees = not self.stops or all(_is_linear(n) for x in whole.outputs for n in x.shape)
        roles = {p.role for kernel in self.kernels for p in kernel.source.parameters}
        self.has_status, self.seeded = Role.STATUS in roles, Role.SEED in roles
        self.packed_areas = Areas()
        self.packed: object = None
        """What holds the PACKED area, once the `packers` have filled it."""
        self.packed_address = c_size_t()


def may_be_unfit(whole: Program) -> bool:
    """Whether some step of a run may show that the program does not hold for it."""
    return bool(whole.conditions) or any(f.error is NotFusable for f in whole.faults.values())


def _is_linear(size: sym.Int) -> bool:
    """In the number of steps, as each growing size is."""
    for atoms, _ in () if isinstance(size, int) else size.terms:
        moving = [atom for atom in atoms if varies(sym.of(atom))]
        if len(moving) > 1 or not all(isinstance(atom, sym.Symbol) for atom in moving):
            return False
    return True


def _fit_ignores_data(whole: Program) -> bool:
    """Whether no value has a say in a fault that makes the loop unfit."""

    def ignores(block: Block, always: bool) -> bool:
        for found in block:
            sure = always and not any(program.loads(found))
            if isinstance(found, Assign):
                fault = whole.faults.get(found.target)
                if fault and fault.error is NotFusable and not sure:
                    return False
            elif not ignores(
                found.then + found.otherwise if isinstance(found, If) else found.body, sure
            ):
                return False
        return True

    return ignores(whole.block, True)
