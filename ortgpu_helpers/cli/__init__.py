"""The `ortgpu-helpers` command. Each subcommand's module loads only when it is run."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from .. import __version__

FATAL_ONLY = 4  # ONNX Runtime's quietest log level
_SIGNALLED = 128  # Shells report a process that a signal ended as this plus the signal's number.

_COMMANDS = {
    "demo": "Build a Loop and a Scan model, run them, check them, and say what ran where.",
    "run": "Run a model on inputs from files.",
    "check": "Run folders in ONNX's test layout, and compare the outputs.",
    "explain": "Say what each Loop and Scan will do, and why.",
    "optimize": "Save the model with its loops rewritten, as plain ONNX.",
    "compile": "Compile a model's loops ahead of time. It needs NVRTC, but no GPU.",
    "bench": "Time a model beside stock ONNX Runtime, and check that they agree.",
    "doctor": "Say what is installed, what is missing, and the command that mends it.",
}


def _positive(text: str) -> int:
    """Parse a flag's value that must be 1 or more."""
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    """Return the parser of all subcommands."""
    parser = argparse.ArgumentParser(
        prog="ortgpu-helpers",
        description="Run ONNX Loop and Scan fast on NVIDIA GPUs.",
        epilog="Start with `ortgpu-helpers demo`. If something is amiss, `ortgpu-helpers doctor`.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    group = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {
        name: group.add_parser(name, help=text, description=text)
        for name, text in _COMMANDS.items()
    }

    def add(names: str, *flags: str, **settings: object) -> None:
        """Give one argument to each of the subcommands that `names` lists."""
        for name in names.split():
            commands[name].add_argument(*flags, **settings)  # type: ignore[arg-type]

    add(
        "run explain optimize compile bench",
        "model",
        type=Path,
        metavar="MODEL",
        help="an ONNX file",
    )
    add(
        "check",
        "folders",
        type=Path,
        nargs="+",
        metavar="DIR",
        help="holds model.onnx and test_data_set_N/, or folders that do",
    )
    add(
        "run explain bench",
        "--inputs",
        nargs="+",
        action="extend",
        default=[],
        metavar="IN",
        help="an .npz by input name; .npy or .pb files in order or as NAME=FILE; a folder of .pb",
    )
    add("run", "-o", "--output", type=Path, metavar="OUT.npz", help="where to save the outputs")
    add(
        "optimize compile",
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="OUT",
        help="the file to write",
    )
    add(
        "demo run check explain bench doctor",
        "--device",
        default="auto",
        help="auto (the default), cuda, cuda:N, cpu or emulator",
    )
    add(
        "demo run check explain compile bench",
        "--loops",
        choices=("auto", "fused", "helpers"),
        default="auto",
        help="auto: the fastest way that is right; fused: one kernel a loop, or an error; "
        "helpers: step by step",
    )
    commands["demo"].set_defaults(loops=None)
    add(
        "run check explain compile bench",
        "--no-optimize",
        dest="optimize",
        action="store_false",
        help="do not rewrite the loops",
    )
    add("check bench", "--rtol", type=float, help="default: 1e-3, or 1e-2 for narrower floats")
    add("check bench", "--atol", type=float, help="default: 1e-4, or 1e-2 for narrower floats")
    add("explain", "--source", action="store_true", help="print each fused loop's source")
    add(
        "explain",
        "--stages",
        action="store_true",
        help="print its lowered form, the candidates with their estimates, and the winner",
    )
    add("explain", "--arch", metavar="sm_XY", help="default: the GPU present, else sm_90")
    add(
        "compile",
        "--arch",
        nargs="+",
        action="extend",
        metavar="sm_XY",
        help="default: the GPU present, else sm_75 sm_80 sm_86 sm_90 sm_100 sm_120",
    )
    add(
        "compile",
        "--no-embed",
        dest="embed",
        action="store_false",
        help="write contexts to side files",
    )
    add(
        "compile",
        "--external-initializers",
        metavar="FILE",
        help="a file beside OUT for the weights",
    )
    add("bench", "--runs", type=_positive, default=20, help="timed runs of each (default: 20)")
    add(
        "explain bench",
        "--dim",
        action="append",
        default=[],
        metavar="NAME=N",
        help="with no --inputs, the size of a named axis or the value of an integer input",
    )
    add(" ".join(commands), "--json", action="store_true", help="print JSON in place of text")
    add(" ".join(commands), "--debug", action="store_true", help="show ORT's log, and tracebacks")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand that `argv` names, and return the exit status."""
    args = _parser().parse_args(argv)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        if args.command not in ("doctor", "optimize") and not args.debug:
            from ..ort.loader import runtime

            runtime().set_default_logger_severity(FATAL_ONLY)  # Its errors reach us as exceptions.
        status: int = import_module(f".{args.command}", __name__).main(args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return _SIGNALLED + signal.SIGINT
    except BrokenPipeError:
        # Python would otherwise fail once more, as it flushes the stream at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SIGNALLED + signal.SIGPIPE
    except Exception as error:
        if args.debug:
            raise
        from .output import describe

        print(f"ortgpu-helpers: error: {describe(error)}", file=sys.stderr)
        return 1
