"""A bad call names the argument and its values, and writes nothing."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ortgpu_helpers import raw

MEMORY = np.arange(4096, dtype=np.uint16)
SRC, DST = MEMORY.ctypes.data, MEMORY.ctypes.data + 4096
GOOD = {
    "transpose": {"src": SRC, "dst": DST, "shape": (2, 3), "axes": (1, 0), "itemsize": 4},
    "concatenate": {
        "srcs": [SRC, SRC + 64],
        "dst": DST,
        "shapes": [(2, 3), (2, 1)],
        "axis": 1,
        "itemsize": 4,
    },
    "stack": {"srcs": [SRC, SRC + 64], "dst": DST, "nbytes": 8},
}
MANY = [SRC] * 99
BAD = [
    ("transpose", {"axes": (0, 0)}, ValueError, r"axes \(0, 0\) is not a permutation.*\(2, 3\)"),
    ("transpose", {"axes": [0, 2]}, ValueError, r"axes \(0, 2\)"),
    ("transpose", {"axes": (-3, 0)}, ValueError, r"axes \(-3, 0\)"),
    ("transpose", {"axes": (0,)}, ValueError, r"axes \(0,\)"),
    ("transpose", {"axes": "ab"}, TypeError, "axes must be a sequence of integers, not 'ab'"),
    ("transpose", {"shape": (2, -3)}, ValueError, r"shape \(2, -3\) has a negative size"),
    ("transpose", {"shape": (2.5, 3)}, TypeError, r"shape must be .*2\.5"),
    ("transpose", {"shape": (1,) * 33}, ValueError, "33 axes, but the limit is 32"),
    ("transpose", {"shape": (1 << 40, 1 << 40)}, ValueError, "the limit is 1,099,511,627,776"),
    ("transpose", {"itemsize": 0}, ValueError, "itemsize must be at least 1, not 0"),
    ("transpose", {"itemsize": None}, TypeError, "itemsize must be an integer, not None"),
    ("transpose", {"src_strides": (4,)}, ValueError, r"src_strides \(4,\) does not match"),
    ("transpose", {"src_strides": (1 << 70, 4)}, ValueError, "src_strides .* the limit"),
    ("transpose", {"src": 0}, ValueError, "src is a null pointer"),
    ("transpose", {"dst": 0}, ValueError, "dst is a null pointer"),
    ("transpose", {"src": -8}, ValueError, "src is -0x8"),
    ("transpose", {"dst": 1 << 64}, ValueError, "dst is 0x10000000000000000"),
    ("transpose", {"src": MEMORY}, TypeError, "src must be an integer"),
    ("transpose", {"dst": SRC + 23}, ValueError, "overlaps src"),
    ("transpose", {"src": DST + 24, "src_strides": (-1, 4)}, ValueError, "overlaps src"),
    ("transpose", {"src": 8, "src_strides": (-12, 4)}, ValueError, "have no address"),
    ("concatenate", {"axis": 2}, ValueError, r"axis 2 is out of range .*\(2, 3\)"),
    ("concatenate", {"axis": 0}, ValueError, r"input 1 has shape \(2, 1\) but input 0 has \(2, 3"),
    ("concatenate", {"axis": 0.5}, TypeError, "axis must be an integer"),
    ("concatenate", {"shapes": [(2, 3), (2,)]}, ValueError, r"input 1 has shape \(2,\)"),
    ("concatenate", {"shapes": [(), ()]}, ValueError, "axis 1 is out of range"),
    ("concatenate", {"shapes": [2, 3]}, TypeError, r"shapes\[0\] must be"),
    ("concatenate", {"shapes": None}, TypeError, "shapes must be"),
    ("concatenate", {"shapes": [], "srcs": []}, ValueError, "at least one input"),
    ("concatenate", {"srcs": [SRC]}, ValueError, "srcs has 1 addresses, but shapes has 2"),
    ("concatenate", {"src_strides": [None]}, ValueError, "src_strides has 1 entries"),
    ("concatenate", {"src_strides": [None, [4]]}, ValueError, r"src_strides\[1\] \(4,\)"),
    ("concatenate", {"shapes": [(2, 0), (2, 1)], "srcs": [0, 0]}, ValueError, r"srcs\[1\] is a nu"),
    ("concatenate", {"srcs": [SRC, DST + 31]}, ValueError, r"overlaps srcs\[1\]"),
    ("stack", {"nbytes": -1}, ValueError, "nbytes must not be negative, but it is -1"),
    ("stack", {"nbytes": 1 << 40}, ValueError, "the limit is"),
    ("stack", {"srcs": SRC}, TypeError, "srcs must be a sequence"),
    ("stack", {"srcs": bytes(16)}, TypeError, "srcs must be a sequence"),
    ("stack", {"srcs": np.ones(2)}, TypeError, "not float64"),
    ("stack", {"srcs": [SRC, None]}, TypeError, r"srcs\[1\] must be an integer"),
    ("stack", {"srcs": [SRC, -1]}, ValueError, r"srcs\[1\] is -0x1"),
    ("stack", {"srcs": np.array([*MANY, -1])}, ValueError, r"srcs\[99\] is 0xffff"),
    ("stack", {"srcs": [*MANY, 0]}, ValueError, r"srcs\[99\] is a null pointer"),
    ("stack", {"srcs": [*MANY, DST - 7]}, ValueError, r"overlaps srcs\[99\]"),
]


@pytest.mark.parametrize(("op", "change", "error", "message"), BAD)
def test_a_bad_call_is_refused(op, change, error, message):
    arguments = GOOD[op] | change
    with pytest.raises(error, match=message):
        getattr(raw, f"plan_{op}")(**arguments)
    for name in ("cpu", "emulator"):
        with pytest.raises(error, match=message):
            getattr(raw, op)(**arguments, device=name)
    assert (np.arange(4096) == MEMORY).all()


@settings(max_examples=200)
@given(
    others=st.sampled_from([0, 1, 50]),
    length=st.integers(1, 9),
    stride=st.integers(-3, 3),
    distance=st.integers(-30, 90),
)
def test_overlap_is_judged_to_the_byte(others, length, stride, distance):
    """Another input spans many more bytes. Its bounds must not be applied to the last input."""
    srcs = [SRC] * others + [SRC, DST + distance]
    shapes, strides = [(1,)] * others + [(2,), (length,)], [None] * others + [(1000,), (stride,)]
    ends = distance, distance + (length - 1) * stride
    if min(ends) < others + 2 + length and max(ends) >= 0:
        with pytest.raises(ValueError, match=rf"overlaps srcs\[{others + 1}\]"):
            raw.plan_concatenate(srcs, DST, shapes, 0, 1, src_strides=strides)
    else:
        assert raw.plan_concatenate(srcs, DST, shapes, 0, 1, src_strides=strides).launches


@pytest.mark.parametrize("name", ["cpu", "emulator"])
def test_empty_arrays_need_no_address(name):
    raw.transpose(0, 0, (3, 0), None, 4, device=name)
    raw.concatenate([0, 0], 0, [(0, 2), (0, 1 << 70)], 1, 4, device=name)
    raw.stack([0, 0], 0, 0, device=name)
    raw.stack([], 0, 8, device=name)
    out = np.zeros(3, np.uint16)
    raw.concatenate([0, SRC + 2], out.ctypes.data, [[0], [3]], 0, 2, device=name)
    assert out.tolist() == [1, 2, 3]


@pytest.mark.parametrize("name", ["cpu", "emulator"])
def test_numpy_integers_lists_and_scalars_will_do(name):
    out = np.zeros(7, np.uint16)
    dst = np.uint64(out.ctypes.data)
    raw.transpose(np.int64(SRC), dst, np.array([2, 3]), [-1, 0], np.int8(2), device=name)
    raw.transpose(SRC + 18, dst + 12, (), (), 2, device=name)
    assert out.tolist() == [0, 3, 1, 4, 2, 5, 9]
