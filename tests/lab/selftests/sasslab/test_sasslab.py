"""Hand-written listings check the arithmetic. Compiled kernels check the decoding."""

import shutil

import pytest
import sasslab
from sasslab import LEVELS


def kernel(*lines):
    """Each line is a label, or (text, stall, scoreboard written, mask of those waited for)."""
    text, at = ".text.k:\n", 0
    for line in lines:
        if isinstance(line, str):
            text += f"{line}:\n"
            continue
        body, stall, writes, waits = line
        word = (stall | writes << 5 | 7 << 8 | waits << 11) << 41
        text += f"    /*{at:04x}*/  {body} ;  /* 0x{0:016x} */\n      /* 0x{word:016x} */\n"
        at += 16
    return sasslab.parse(text)[0]


def plain(text, stall=4):
    return text, stall, 7, 0


def once_round(k, trips=None, avoid=()):
    return [k.code[at] for at in k.path(k.loops()[0], trips or {}, avoid)]


LOAD = ("LDG.E R0, desc[UR4][R2.64]", 1, 0, 0)
USE = ("FADD R1, R1, R0", 4, 7, 1)
ADVANCE = plain("IADD3 R2, R2, 0x4, RZ")
BACK = plain("@P0 BRA `(.L_x_0)", 5)


def test_a_load_that_is_used_at_once_costs_a_round_trip():
    path = once_round(kernel(".L_x_0", LOAD, ADVANCE, USE, BACK))
    assert sasslab.latency_bound(path, 470) == (470 + 4 + 5, {0: 465})


def test_a_load_made_an_iteration_ahead_hides_behind_enough_work():
    work = [plain("FFMA R5, R5, R5, R5", 10)] * 30
    path = once_round(kernel(".L_x_0", USE, LOAD, ADVANCE, *work, BACK))
    assert sasslab.latency_bound(path, 260)[0] == 314
    assert sasslab.latency_bound(path, 470)[0] == 474


def test_an_unchanging_address_hits_l1_unless_there_is_a_fence():
    again = plain("IMAD.WIDE R2, R8, 0x4, R10")
    path = once_round(kernel(".L_x_0", again, LOAD, USE, BACK))
    assert sasslab.invariant_loads(path).total() == 1
    assert sasslab.latency_bound(path, 470)[0] == 4 + LEVELS["L1"] + 9
    path = once_round(kernel(".L_x_0", again, LOAD, USE, plain("MEMBAR.SC.GPU"), BACK))
    assert sasslab.latency_bound(path, 470)[0] == 4 + 470 + 13


def test_inner_loops_repeat_and_slow_paths_are_passed_by():
    k = kernel(
        ".L_x_0", plain("@P1 BRA `(.L_x_1)"), plain("CALL.REL.NOINC `(divide)"),
        ".L_x_1", plain("FMUL R1, R1, R1"), plain("@P2 BRA `(.L_x_1)"),
        plain("@P3 BRA `(.L_x_2)"), plain("STL [R1], R0"),
        ".L_x_2", BACK,
    )  # fmt: skip
    opcodes = [i.opcode for i in once_round(k, {0x20: 3})]
    assert opcodes == ["BRA", *["FMUL", "BRA"] * 3, "BRA", "STL", "BRA"]
    assert "STL" not in [i.opcode for i in once_round(k, avoid=[0x50])]


def test_the_busiest_pipe_bounds_many_warps():
    path = once_round(kernel(".L_x_0", plain("MUFU.EX2 R0, R0"), BACK))
    assert sasslab.pipe_bound(path, 16) == (32, "special")


@pytest.fixture
def report(tmp_path, capsys):
    nvrtc = pytest.importorskip("ortgpu_helpers.device.nvrtc")
    if not (nvrtc.available() and shutil.which("nvdisasm") and shutil.which("cuobjdump")):
        pytest.skip("needs NVRTC, nvdisasm and cuobjdump")

    def run(step, before=""):
        (file := tmp_path / "k.cu").write_text(
            'extern "C" __global__ void k(float* a, int n) { float x = a[0]; int j = n;\n'
            f"{before}\n#pragma unroll 1\nfor (int t = 0; t < n; ++t) {{ {step} }} a[0] = x + j; }}"
        )
        assert sasslab.main([str(file)]) == 0
        return capsys.readouterr().out

    return run


def test_a_chain_of_multiply_adds_takes_four_cycles_each(report):
    text = report("x = x * x + 1;" * 100)
    assert "fp32 100" in text and "A bound is not a time" in text
    assert 400 <= int(text.split("stall counts alone: ")[1].split()[0]) <= 430


def test_dependent_loads_are_exposed_and_independent_ones_overlap(report):
    assert "exposed: 3.00" in report("j = a[j]; j = a[j]; j = a[j];")
    assert "exposed: 1.00" in report("x += a[t] * a[t + n] * a[t + 2 * n];")


def test_barriers_divisions_and_local_memory_are_counted(report):
    text = report("__syncthreads(); j = t / j; x += own[j]; own[t] = x;", "float own[99] = {};")
    assert "barriers 1;" in text and "integer divisions 1" in text and "(spills) 2" in text


def test_bad_input_is_refused_in_words(tmp_path, capsys):
    (file := tmp_path / "k.cubin").write_bytes(b"nothing")
    assert sasslab.main([str(file)]) == 1
    assert capsys.readouterr().err.startswith("sasslab: cuobjdump")
