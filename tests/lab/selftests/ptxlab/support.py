"""Short ways to run a kernel from a test."""

import numpy as np
from ptxlab import Memory, Module, compile, launch


def noise(shape, dtype, seed=0):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(seed).bytes(size), dtype).reshape(shape)


def build(params, body, prelude=""):
    """A module whose kernel `k` starts with `t`, the thread, and `i`, its global index."""
    start = "int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;"
    return Module(compile(f'{prelude}\nextern "C" __global__ void k({params}) {{{start}{body}}}'))


def run(module, grid, block, *args, memory=None, **options):
    """Launch `k`. Arrays are copied to aligned memory, passed by address, and copied back."""
    memory = memory or Memory()
    copies = {id(a): memory.copy(a, a.flags.writeable) for a in args if isinstance(a, np.ndarray)}
    passed = [copies[id(a)].ctypes.data if id(a) in copies else a for a in args]
    report = launch(module, "k", grid, block, passed, memory=memory, **options)
    for array in args:
        if id(array) in copies and array.flags.writeable:
            array[...] = copies[id(array)]
    return report
