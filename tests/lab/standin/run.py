"""Run a program on the stand-in CUDA libraries: python run.py -- COMMAND [ARGUMENT...]"""

import os
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE / "python"))


def main(command: list[str]) -> None:
    from standin import build

    if not command:
        raise SystemExit(__doc__)
    libraries = build.libraries()
    nvrtc = [f.parent for site in sys.path for f in Path(site).glob("nvidia/*/lib/libnvrtc.so.13")]
    paths = {
        "LD_LIBRARY_PATH": [libraries, *nvrtc],
        "PYTHONPATH": [HERE / "python", HERE.parent],
        "PATH": [Path(sys.executable).parent],  # The libraries fit this environment's packages.
    }
    for name, folders in paths.items():
        os.environ[name] = os.pathsep.join(map(str, filter(None, [*folders, os.getenv(name)])))
    os.environ.update(
        STANDIN_LIBRARIES=str(libraries),
        CUPY_COMPILE_WITH_PTX="1",
        CUPY_ACCELERATORS="",  # CUB's kernels are precompiled.
        CUPY_CACHE_DIR=str(build.cache() / "cupy"),
    )
    if "CUDA_HOME" not in os.environ and Path("/usr/local/cuda").is_dir():
        # CuPy's last resort for headers is to look beside libcudart, which is now ours.
        os.environ.setdefault("CUDA_PATH", "/usr/local/cuda")
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1 + (sys.argv[1:2] == ["--"]) :])
