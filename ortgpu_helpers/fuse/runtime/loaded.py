"""Loads a candidate's kernels on a device, and works out what all of its plans share.

Nothing here depends on a run's sizes. Each size is kept as a compiled formula, so that planning for
new shapes only evaluates those.
"""

from ctypes import c_size_t

from ... import symbolic as sym
from ...device.base import Device, Memory
from ..ir.expr import Buffer
from ..ir.formulas import compiled
from ..ir.program import Program
from ..ir.shapes import capacity_bytes, varies
from ..kernel import ENTRY, KernelSource, Parameter, Role
from ..outline import Executable
from .plan import FIRST_INPUT, Area, AreaLayout, Place

_ROLES_WITH_AMOUNT = Role.NUMBER, Role.WORK, Role.PACKED


def _fixed_base(parameter: Parameter) -> int | None:
    """Return the base of a parameter's place if it is the same in every plan, or else None."""
    match parameter.role:
        case Role.NUMBER:
            return int(Area.NONE)
        case Role.SEED:
            return int(Area.SEED)
        case Role.INPUT:
            return FIRST_INPUT + parameter.number
    return None


class LoadedKernel:
    """One compiled kernel, with a template of its arguments."""

    def __init__(self, device: Device, source: KernelSource) -> None:
        kernel = device.load(source.text, source.options, ENTRY)
        self.source = source
        self.handle = kernel.handle
        self.resident_blocks = kernel.resident_blocks(source.threads, source.shared_bytes)
        self.amounts = compiled(
            parameter.amount if parameter.role in _ROLES_WITH_AMOUNT else 0
            for parameter in source.parameters
        )
        """Gives each number's value, and the bytes behind each pointer to scratch."""
        self.argument_template: list[int] = []
        """A base and an offset for each parameter. A plan puts the amounts in as the offsets."""
        self.unplaced: list[tuple[int, Parameter]] = []
        """The parameters, by position, whose places each plan has to find for itself."""
        for position, parameter in enumerate(source.parameters):
            base = _fixed_base(parameter)
            self.argument_template += base or 0, 0
            if base is None:
                self.unplaced.append((position, parameter))


class LoadedOutput:
    """One output of the node, with its shape as a formula."""

    def __init__(self, program: Program, number: int, buffer: Buffer) -> None:
        self.itemsize = int(buffer.dtype.itemsize)
        self.grows = any(map(varies, buffer.shape))
        self.shape = compiled(buffer.shape)
        self.capacity = capacity_bytes(buffer)
        """The most bytes that it takes in one launch."""
        self.place = Place(FIRST_INPUT + len(program.inputs) + number)
        self.passed_input: Place | None = None
        """The place of the input that this output only repeats, if it does so."""
        if buffer.kind == "input":
            self.passed_input = Place(FIRST_INPUT + program.inputs.index(buffer))


class LoadedCandidate:
    """A candidate whose kernels are ready to launch. Making one compiles any that are new."""

    def __init__(self, device: Device, executable: Executable) -> None:
        self.device, self.executable = device, executable
        outline = executable.outline
        self.lowered = outline.lowered
        program = self.lowered.program

        kernels = [LoadedKernel(device, source) for source in executable.kernels]
        self.kernels = [kernel for kernel in kernels if not kernel.source.once]
        roles = {p.role for kernel in self.kernels for p in kernel.source.parameters}
        self.has_status = Role.STATUS in roles
        self.draws_numbers = Role.SEED in roles

        self.packers = [kernel for kernel in kernels if kernel.source.once]
        """The kernels that copy constant inputs into the PACKED area, before the first run."""
        self.packed_areas = AreaLayout()
        self.packed_memory: Memory | None = None
        self.packed_address = c_size_t()
        """The shim reads this word, which is 0 until the PACKED area is full."""

        self.input_bytes = compiled(buffer.nbytes for buffer in program.inputs)
        self.outputs = [
            LoadedOutput(program, number, buffer) for number, buffer in enumerate(program.outputs)
        ]
        self.step_bytes = {
            number: sym.product(buffer.shape[1:]) * int(buffer.dtype.itemsize)
            for number, buffer in enumerate(program.outputs)
            if buffer in program.stacked
        }
        """The bytes that one step adds to each scan output, by the output's number."""

        self.faults = list(program.faults.values())
        self.stops, self.may_be_unfit = outline.stops, outline.may_be_unfit
        self.reports = bool(self.stops or outline.fuel_needed != 0 or self.faults)
        """Whether the host must read the status after a launch."""
        self.foresees = not self.stops or all(
            _is_linear_in_steps(size) for buffer in program.outputs for size in buffer.shape
        )
        """Whether the shim can work out the outputs' shapes from the number of steps taken."""


def _is_linear_in_steps(size: sym.Int) -> bool:
    """Return whether a size is `a + b * steps`, as each growing size is."""
    if isinstance(size, int):
        return True
    for atoms, _ in size.terms:
        varying = [atom for atom in atoms if varies(sym.of(atom))]
        if len(varying) > 1 or not all(isinstance(atom, sym.Symbol) for atom in varying):
            return False
    return True
