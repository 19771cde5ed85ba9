"""Takes a kernel's body and parameters, and gives its whole CUDA source.

    <headers, device functions and tables>
    extern "C" __global__ void __launch_bounds__(256, 1) fused_loop(<parameters>) {
      <body>
    }

A launch can pass only so many parameters. The rest go in a table in scratch, which small kernels
fill before the main kernel starts.
"""

from collections.abc import Sequence

from .. import cxx
from ..cxx import TYPES
from ..cxx.prelude import prelude
from ..ir import program
from ..ir.expr import Buffer
from ..ir.program import Block
from ..kernel import ENTRY, Parameter, Role
from .code import Code, preamble

OPTIONS = ("--fmad=false", "--ftz=false")
"""A multiply and an add of different nodes must round as in ORT, and denormals must survive."""
PARAMETER_BYTES = 8

_PLATFORM = """\
#define FUNCTION __device__ __forceinline__
#define SHARED_FUNCTION __device__ __noinline__"""


def headers(block: Block, tensor_cores: bool = False) -> list[str]:
    """Return the text of the headers that code for these statements needs."""
    names = ["group.cuh", "tensor.cuh"] if tensor_cores else ["group.cuh"]
    return [*prelude(block, _PLATFORM), *(cxx.header(name, str(__package__)) for name in names)]


def constant_tables(block: Block) -> list[str]:
    """Return the definitions of the constant tables that these statements read."""
    return [_constant_table(buffer) for buffer in program.buffers(block) if buffer.kind == "table"]


def _constant_table(buffer: Buffer) -> str:
    """Return the definition of a table in device memory, and of a pointer of its type to it."""
    name = buffer.name
    bits = cxx.table(buffer, "static __device__ const __align__(16)", f"{name}_bits")
    return f"{bits}\n#define {name} ((const {TYPES[buffer.dtype]}*){name}_bits)"


def entry_function(
    code: Code, parameters: Sequence[Parameter], threads: int, min_resident: int
) -> list[str]:
    """Return the lines of the kernel's own function, whose body is `code`."""
    declared = ",\n".join(f"    {_c_type(p, restrict=True)} {p.name}" for p in parameters)
    body = preamble(threads) + code.lines
    return [
        f'extern "C" __global__ void __launch_bounds__({threads}, {min_resident}) {ENTRY}(',
        f"{declared}) {{",
        *(line if line.startswith("#") else f"  {line}" for line in body),
        "}\n",
    ]


def parameter_macros(table: Parameter, parameters: Sequence[Parameter]) -> list[str]:
    """Return a macro for each parameter, which reads its value from the table."""
    return [
        f"#define {parameter.name} (({_c_type(parameter)})((const u64*){table.name})[{k}])"
        for k, parameter in enumerate(parameters)
    ]


def table_filler(start: int, count: int) -> str:
    """Return a kernel that takes a table and `count` parameters, and stores them from `start`."""
    names = "".join(f", Word a{k}" for k in range(count))
    stores = "".join(f"  to[{start + k}] = a{k};\n" for k in range(count))
    return (
        "using Word = unsigned long long;\n"
        f'extern "C" __global__ void {ENTRY}(Word* to{names}) {{\n{stores}}}\n'
    )


def _c_type(parameter: Parameter, restrict: bool = False) -> str:
    """Return a parameter's C++ type.

    `restrict` marks each pointer through which nothing is read that the kernel also writes.
    """
    buffer = parameter.buffer
    if buffer is None:
        types = {Role.NUMBER: "const i64", Role.SEED: "const i64", Role.STATUS: "Status*"}
        return types.get(parameter.role, "char*")
    pointer = f"{TYPES[buffer.dtype]}*"
    if buffer.kind == "input":
        pointer = f"const {pointer}"
    if restrict and buffer.kind != "local":
        pointer += " __restrict__"
    return pointer
