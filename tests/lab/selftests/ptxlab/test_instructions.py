"""Single instructions against exact Python arithmetic, and library functions against numpy."""

import math
from fractions import Fraction

import numpy as np
import pytest

from tests.lab.selftests.ptxlab.support import build, noise, run

N = 2048


def apply(op, result, *sources):
    """Run one PTX instruction over arrays."""
    out = np.zeros(len(sources[0]), result)
    kinds = {2: ("short", "h"), 4: ("int", "r"), 8: ("long long", "l")}
    params = ", ".join(f"{kinds[a.itemsize][0]}* p{j}" for j, a in enumerate((out, *sources)))
    slots = ", ".join(f"%{j}" for j in range(len(sources) + 1))
    reads = ", ".join(f'"{kinds[a.itemsize][1]}"(p{j}[i])' for j, a in enumerate(sources, 1))
    body = f'asm("{op} {slots};" : "={kinds[out.itemsize][1]}"(p0[i]) : {reads});'
    run(build(params, body), len(out) // 32, 32, out, *sources)
    return out


def integers(kind, seed):
    """Noise, mixed with the values where mistakes hide. "n" is a bit count."""
    rng = np.random.default_rng(seed)
    if kind == "n":
        return rng.integers(0, 70, N).astype("u4")
    top = 1 << 8 * int(kind[1]) - 1
    edges = np.array([0, 1, 2, top - 1, top, 2 * top - 1], f"u{kind[1]}").view(kind)
    return np.where(rng.random(N) < 0.3, rng.choice(edges, N), noise(N, kind, seed))


def quotient(a, b):
    return math.trunc(Fraction(a, b)) if b else -1


def field(a, start, length, signed):
    value = a >> start & (1 << length) - 1
    return value - (value >> length - 1 << length) if signed and length else value


def permute(a, b, select):
    picks = [((b << 32 | a) >> 8 * (select >> n & 7) & 255, select >> n & 8) for n in (0, 4, 8, 12)]
    return int.from_bytes(bytes((x >> 7) * 255 if sign else x for x, sign in picks), "little")


@pytest.mark.parametrize(
    ("op", "kinds", "model"),
    [
        ("mul.hi.u32", "u4 u4 u4", lambda a, b: a * b >> 32),
        ("mul.hi.s16", "i2 i2 i2", lambda a, b: a * b >> 16),
        ("mul.hi.u64", "u8 u8 u8", lambda a, b: a * b >> 64),
        ("mad.hi.s64", "i8 i8 i8 i8", lambda a, b, c: (a * b >> 64) + c),
        ("mad.wide.s32", "i8 i4 i4 i8", lambda a, b, c: a * b + c),
        ("mul.wide.u16", "u4 u2 u2", lambda a, b: a * b),
        ("div.s32", "i4 i4 i4", quotient),
        ("div.u64", "u8 u8 u8", quotient),
        ("rem.s64", "i8 i8 i8", lambda a, b: a - b * quotient(a, b) if b else -1),
        ("rem.u32", "u4 u4 u4", lambda a, b: a % b if b else -1),
        ("min.s16", "i2 i2 i2", min),
        ("shl.b32", "u4 u4 n", lambda a, n: a << n),
        ("shr.s32", "i4 i4 n", lambda a, n: a >> n),
        ("shr.u64", "u8 u8 n", lambda a, n: a >> n),
        ("shf.l.wrap.b32", "u4 u4 u4 n", lambda a, b, n: (b << 32 | a) << n % 32 >> 32),
        ("shf.r.clamp.b32", "u4 u4 u4 n", lambda a, b, n: (b << 32 | a) >> min(n, 32)),
        ("bfe.u32", "u4 u4 n n", lambda a, p, n: field(a, p, n, False)),
        ("bfe.s32", "i4 i4 n n", lambda a, p, n: field(a, p, n, True)),
        ("bfe.s64", "i8 i8 n n", lambda a, p, n: field(a, p, n, True)),
        ("bfi.b64", "u8 u8 u8 n n", lambda a, b, p, n: b ^ (b ^ a << p) & (1 << n) - 1 << p),
        ("bfi.b32", "u4 u4 u4 n n", lambda a, b, p, n: b ^ (b ^ a << p) & (1 << n) - 1 << p),
        ("bmsk.clamp.b32", "u4 n n", lambda p, n: (1 << n) - 1 << p),
        ("prmt.b32", "u4 u4 u4 u4", permute),
        ("prmt.b32.f4e", "u4 u4 u4 u4", lambda a, b, c: (b << 32 | a) >> c % 4 * 8),
        ("clz.b64", "u4 u8", lambda a: 64 - a.bit_length()),
        ("bfind.s32", "i4 i4", lambda a: max(a, ~a).bit_length() - 1),
        ("popc.b32", "u4 u4", int.bit_count),
        ("brev.b32", "u4 u4", lambda a: int(f"{a:032b}"[::-1], 2)),
        ("cvt.s64.s8", "i8 i4", lambda a: (a + 128) % 256 - 128),
        ("cvt.u8.s32", "u4 i4", lambda a: a % 256),
        ("cvt.sat.u16.s32", "u2 i4", lambda a: min(max(a, 0), 65535)),
    ],
)
def test_integer(op, kinds, model):
    result, *kinds = kinds.split()
    sources = [integers(kind, seed) for seed, kind in enumerate(kinds)]
    got = apply(op, f"u{result[1]}", *sources)
    rows = zip(*(s.tolist() for s in sources), strict=True)
    assert got.tolist() == [model(*row) % 256**got.itemsize for row in rows]


def test_carries():
    body = """asm("{.reg .u32 x; add.cc.u32 x, %1, %2; madc.hi.cc.u32 x, %1, %2, %3;"
        "addc.u32 %0, 0, 0; sub.cc.u32 x, %1, %2; subc.u32 %0, %0, 0;}"
        : "=r"(d[i]) : "r"(a[i]), "r"(b[i]), "r"(c[i]));"""
    sources, d = [integers("u4", seed) for seed in range(3)], np.zeros(N, "i4")
    run(build("int* a, int* b, int* c, int* d", body), N // 32, 32, *sources, d)
    a, b, c = (s.astype("u8") for s in sources)
    assert (d == ((a * b >> 32) + c + (a + b >> 32) >> 32).astype("i4") - (a < b)).all()


def rounded(exact, kind, mode):
    info = np.finfo(kind)
    size = exact.numerator.bit_length() - exact.denominator.bit_length()
    size -= abs(exact) < Fraction(2) ** size
    unit = Fraction(2) ** (max(size, info.minexp) - info.nmant)
    whole = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode](exact / unit)
    if abs(whole * unit) <= float(info.max):
        return float(whole * unit)
    away = mode in ("rn", "rp" if exact > 0 else "rm")
    return math.copysign(math.inf if away else info.max, whole)


ROUNDED = [
    ("add.{}.f32", "f4 f4 f4", lambda a, b: a + b),
    ("mul.{}.f32", "f4 f4 f4", lambda a, b: a * b),
    ("div.{}.f32", "f4 f4 f4", lambda a, b: a / b),
    ("fma.{}.f32", "f4 f4 f4 f4", lambda a, b, c: a * b + c),
    ("add.{}.f64", "f8 f8 f8", lambda a, b: a + b),
    ("fma.rn.f64", "f8 f8 f8 f8", lambda a, b, c: a * b + c),
    ("fma.rn.f16", "f2 f2 f2 f2", lambda a, b, c: a * b + c),
    ("cvt.{}.f16.f32", "f2 f4", Fraction),
    ("cvt.{}.f32.f64", "f4 f8", Fraction),
    ("cvt.{}.f32.s64", "f4 i8", Fraction),
    ("cvt.{}.f32.u32", "f4 u4", Fraction),
]


@pytest.mark.parametrize(
    ("op", "kinds", "model", "mode"),
    [(*c, mode) for c in ROUNDED for mode in ("rn", "rz", "rm", "rp") if mode in c[0].format(mode)],
)
def test_rounding(op, kinds, model, mode):
    result, *kinds = kinds.split()
    rng, sources = np.random.default_rng(0), []
    for seed, kind in enumerate(kinds):
        span = {"f2": 7, "f4": 80, "f8": 160}.get(kind, 1)
        values = rng.uniform(1, 2, N) * 2.0 ** np.rint(span * rng.uniform(-1, 1, N) ** 5)
        signed = (values * rng.choice([-1, 1], N)).astype(kind if kind[0] == "f" else "f8")
        sources.append(signed if kind[0] == "f" else integers(kind, seed))
    if len(sources) == 3:  # cancellation, where an unfused multiply-add gives zero
        sources[2][:99] = -sources[0][:99] / 2**4 * np.clip(sources[1][:99], -9, 9) * 2**4
    rows = zip(*(map(Fraction, s.tolist()) for s in sources), strict=True)
    expected = [rounded(model(*row), result, mode) for row in rows]
    assert apply(op.format(mode), result, *sources).tolist() == expected


def test_special_floats():
    x = np.resize(np.float32([np.nan, np.inf, -3e9, 2.5, -3.5, 1e-40, -0.0, 0.25]), 32)
    top = 2**31 - 1
    assert apply("cvt.rni.s32.f32", "i4", x)[:8].tolist() == [0, top, ~top, 2, -4, 0, 0, 0]
    assert apply("cvt.rpi.u32.f32", "u4", x)[:8].tolist() == [0, 2**32 - 1, 0, 3, 0, 1, 0, 1]
    assert apply("cvt.ftz.sat.f32.f32", "f4", x)[:8].tolist() == [0, 1, 0, 1, 0, 0, 0, 0.25]
    assert apply("max.f32", "f4", x, np.zeros(32, "f4"))[[0, 6]].tobytes() == bytes(8)
    pairs = np.resize(np.float16([2, 0, np.nan, 3]), 64).view("u4"), np.ones(64, "f2").view("u4")
    assert apply("set.gt.f16x2.f16x2", "u4", *pairs)[:2].tolist() == [0x3C00, 0x3C00_0000]
    assert apply("set.gtu.u32.f16x2", "u4", *pairs)[:2].tolist() == [0xFFFF, 0xFFFF_FFFF]
    assert apply("cvt.rn.bf16.f32", "u2", x)[:4].tolist() == [0x7FFF, 0x7F80, 0xCF33, 0x4020]


@pytest.mark.parametrize(("kind", "suffix", "ulps"), [("float", "f", 4), ("double", "", 3)])
@pytest.mark.parametrize(
    "name", "exp expm1 log log1p tanh sin cos tan atan sqrt cbrt erf floor round".split()
)
def test_math_library(name, kind, suffix, ulps):
    x = np.random.default_rng(0).normal(0, 4, N).astype("f4" if suffix else "f8")
    x[:200] *= 1e6 if name in ("sin", "cos", "tan") else 1e-3
    x = np.abs(x) if name in ("log", "log1p", "sqrt") else x
    expected = np.array(
        [round(v) if name == "round" else getattr(math, name)(v) for v in x.tolist()]
    )
    run(build(f"{kind}* x", f"x[i] = {name}{suffix}(x[i]);"), N // 128, 128, x)
    np.testing.assert_allclose(x, expected, rtol=ulps * np.finfo(x.dtype).eps)


@pytest.mark.parametrize(
    ("expression", "model"),
    [
        ("__shfl_sync(~0u, t, 11, 8)", lambda t: t // 8 * 8 + 3),
        ("__shfl_up_sync(~0u, t, 3, 16)", lambda t: t - 3 * (t % 16 >= 3)),
        ("__shfl_down_sync(~0u, t, 5)", lambda t: t + 5 * (t % 32 < 27)),
        ("__shfl_xor_sync(~0u, (long long)t << 32, 9) >> 32", lambda t: t ^ 9),
        ("t & 1 ? __ballot_sync(0xAAAAAAAA, t < 36) >> 28 : 0", lambda t: (t & 1) * (t < 32) * 10),
        ("__all_sync(~0u, t < 40) + 2 * __any_sync(~0u, t == 40)", lambda t: 1 + t // 32),
        ("__reduce_add_sync(0xFu << (t & 28), t)", lambda t: t // 4 * 16 + 6),
        ("__syncthreads_or(t == 3) + 2 * __syncthreads_and(t)", lambda t: 1),
        ("atomicAdd(a + 64 + t % 2, 3)", lambda t: t // 2 * 3),
        ("atomicCAS(a + 64, 0, t + 7)", lambda t: 7 * (t > 0)),
        ("majority(t, t >> 1, 21)", lambda t: t & t >> 1 | 21 & (t | t >> 1)),
        ("__high2float(__hmul2(__floats2half2_rn(1, t), __float2half2_rn(3)))", lambda t: 3 * t),
    ],
)
def test_across_lanes(expression, model):
    prelude = """__device__ int majority(int a, int b, int c) {
        asm("lop3.b32 %0, %0, %1, %2, 0xE8;" : "+r"(a) : "r"(b), "r"(c)); return a; }"""
    prelude += "\n#include <cuda_fp16.h>" * ("half" in expression)
    run(build("int* a", f"a[t] = {expression};", prelude), 1, 64, a := np.zeros(66, "i4"))
    assert a[:64].tolist() == [model(t) for t in range(64)]
