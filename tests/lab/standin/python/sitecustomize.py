"""Python imports this at start-up, which wires every interpreter under `run.py`."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

import standin
from standin import build, cupy_bridge, kernels

if "STANDIN_LIBRARIES" in os.environ:
    # Loaded first, they own their sonames even if NVIDIA's wheels are preloaded by path later.
    for name in build.LIBRARIES:
        standin.library(name)
    kernels.install()
    sys.meta_path.insert(0, cupy_bridge.Finder())

# This file hides any other `sitecustomize`, so run that one too.
others = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
if (spec := PathFinder.find_spec(__name__, others)) and spec.loader:
    spec.loader.exec_module(module_from_spec(spec))
