"""Check the positions in ort/capi/abi.py against ONNX Runtime's headers.

Usage: check_abi.py INCLUDE_FOLDER. It gives the C compiler one static assertion for each position.
"""

import os
import runpy
import subprocess
import sys
from pathlib import Path

ABI = runpy.run_path(str(Path(__file__).parent.parent / "ortgpu_helpers/ort/capi/abi.py"))


def main(folder: Path) -> int:
    header = next(folder.rglob("onnxruntime_c_api.h"))
    checks = [
        f'_Static_assert(offsetof({struct}, {member}) == {index} * sizeof(void*), "{member}");'
        for struct, members in (ABI["FUNCTIONS"] | ABI["STRUCTS"]).items()
        for member, index in members.items()
    ]
    checks += [f'_Static_assert(sizeof({s}) <= 64 * sizeof(void*), "{s}");' for s in ABI["STRUCTS"]]
    checks.append(f'_Static_assert(ORT_API_VERSION >= {ABI["VERSION"]}, "too old a header");')
    source = "\n".join(["#include <stddef.h>", f"#include <{header.name}>", *checks])
    command = [os.environ.get("CC", "cc"), "-fsyntax-only", f"-I{header.parent}", "-x", "c", "-"]
    status = subprocess.run(command, input=source, text=True).returncode
    print(f"{len(checks)} positions and sizes {'do NOT all' if status else 'all'} match {header}")
    return status


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
