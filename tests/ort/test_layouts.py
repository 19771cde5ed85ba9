"""Python and the shim agree on every struct and constant that they share.

The C compiler checks each claim against the shim's own source. To cover a new struct, add a row to
`TWINS`.
"""

import ctypes
import os
import shlex
import subprocess
from typing import NamedTuple

import pytest

from ortgpu_helpers.device import counters, host
from ortgpu_helpers.device.native import DeviceLink, DriverTable
from ortgpu_helpers.fuse.kernel import STATUS
from ortgpu_helpers.fuse.runtime import executor, plan
from ortgpu_helpers.moves import host_plans, replay
from ortgpu_helpers.ort import slabs
from ortgpu_helpers.ort.capi import fields, native
from tests.support import ROOT


class Twin(NamedTuple):
    """A ctypes struct, and the C struct that must have the same members in the same places."""

    python: type
    file: str
    c_type: str
    c_members: dict | None = None  # for the fields that have another name in C
    is_prefix: bool = False  # C has further members, which Python never touches.


IN_LAUNCH = {
    name: f"launch.{name}"
    for name in ("kernel", "blocks", "threads", "shared_bytes", "cooperative")
}
TWINS = [
    Twin(fields.Api, "shim.h", "struct Api"),
    Twin(fields.Tensor, "shim.h", "struct Tensor"),
    Twin(fields.Copier, "copies.c", "struct Copier"),
    Twin(fields.Node, "run/node.c", "struct Node"),
    Twin(fields.Switch, "run/node.c", "struct Switch"),
    Twin(fields.Helper, "run/slots.c", "struct Helper"),
    Twin(fields.Allocator, "standalone/allocator.c", "struct Allocator"),
    Twin(fields.Stream, "standalone/streams.c", "struct Stream", is_prefix=True),
    Twin(slabs.Slab, "run/scratch.h", "struct Slab"),
    Twin(DriverTable, "run/run.h", "struct Driver"),
    Twin(DeviceLink, "run/run.h", "struct Link"),
    Twin(executor.Executor, "run/run.h", "struct Run"),
    Twin(executor.SpanStatus, "run/run.h", "struct SpanStatus"),
    Twin(plan.PlanHeader, "run/run.h", "struct Plan"),
    Twin(plan.OutputHeader, "run/executor.c", "struct Output"),
    Twin(plan.CallHeader, "run/executor.c", "struct Call", IN_LAUNCH),
    Twin(replay._StepHeader, "run/slots.c", "struct Step", IN_LAUNCH),
    Twin(host._Settings, "moves/moves.h", "struct Settings"),
    Twin(host_plans._Axis, "moves/moves.h", "struct Axis"),
    Twin(host_plans._Group, "moves/moves.h", "struct Group"),
    Twin(host_plans._Plan, "moves/python.c", "struct Plan"),
    Twin(host_plans._InputLayout, "moves/python.c", "struct InputLayout"),
]


def field_names(struct):
    return [name for name, *_ in struct._fields_]


def claims_about(twin):
    """Return C expressions, each with the value that Python takes it to have."""
    claims = {} if twin.is_prefix else {f"sizeof({twin.c_type})": ctypes.sizeof(twin.python)}
    for name in field_names(twin.python):
        member, field = (twin.c_members or {}).get(name, name), getattr(twin.python, name)
        claims[f"offsetof({twin.c_type}, {member})"] = field.offset
        claims[f"sizeof((({twin.c_type}*)0)->{member})"] = field.size
    return claims


def objections(file, claims):
    """Return what the C compiler says against those claims, after it has read one of our files."""
    lines = [f'#include "{file}"']
    lines += [
        f'_Static_assert({c} == {value}, "{c} is not {value}");' for c, value in claims.items()
    ]
    compiler = shlex.split(os.environ.get("CC", "cc"))
    command = [*compiler, "-fsyntax-only", "-I", ROOT / "ortgpu_helpers/native", "-x", "c", "-"]
    result = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True)
    return result.stderr if result.returncode else ""


@pytest.mark.parametrize("twin", TWINS, ids=lambda twin: twin.c_type)
def test_a_struct_is_laid_out_alike_on_both_sides(twin):
    assert objections(twin.file, claims_about(twin)) == ""


def test_two_fields_that_change_places_are_noticed():
    class Swapped(ctypes.Structure):
        _fields_ = fields.Switch._fields_[::-1]

    claims = claims_about(Twin(Swapped, "run/node.c", "struct Switch"))
    assert "offsetof(struct Switch, sources) is not 0" in objections("run/node.c", claims)


CONSTANTS = {
    "gate.c": {"SLOTS": native.SLOTS, **{f"RETURNS_{x.name}": x.value for x in native.Returns}},
    "run/cache.c": {"offsetof(struct Cache, latest)": 0},
    "run/scratch.h": {"SLABS": slabs.Slabs._length_},
    "run/run.h": {
        **{f"AREA_{area.name}": area.value for area in plan.Area},
        "AREAS": plan.FIRST_INPUT,
        **{f"AREA_{area.name} - FIRST_SCRATCH_AREA": k for k, area in enumerate(plan.SCRATCH)},
        **{f"EVENT_{x.upper()}": k for k, x in enumerate(field_names(counters.NativeCounts))},
        **{f"offsetof(struct Place, {name})": 8 * k for k, name in enumerate(plan.Place._fields)},
        **{
            f"offsetof(struct SpanStatus, {name})": STATUS.fields[name][1]
            for name in field_names(executor.SpanStatus)
        },
    },
}


@pytest.mark.parametrize("file", CONSTANTS)
def test_constants_are_the_same_on_both_sides(file):
    assert objections(file, CONSTANTS[file]) == ""


@pytest.mark.parametrize("members", [{"fused_node": 1}, {"fused_node": 1, "source": 2}])
def test_a_field_that_is_left_out_or_misspelt_is_an_error(members):
    class Kernel(native.Struct):
        layout = "OrtKernelImpl"

    struct = Kernel()
    with pytest.raises(TypeError, match=r"Switch has the fields \['fused_node', 'sources'\]"):
        struct.set_fields(fields.Switch, **members)
    struct.release()
