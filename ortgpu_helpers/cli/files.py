"""Reads a model's inputs from files, and writes its outputs: .npz, .npy and ONNX's .pb.

A `meta` is ONNX Runtime's (ORT's) description of one input or output: its name, type and shape.
"""

import re
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from ..device import system
from ..graph.io.weights import location_of
from ..session.ml_dtypes_feeds import is_ml_dtype, tensor_dtype


def _wants(metas: Sequence[Any]) -> str:
    """Return the sentence that ends an error about inputs."""
    inputs = (f"{m.name!r}: {tensor_dtype(m.type) or m.type} {m.shape}" for m in metas)
    return f"The model wants {'; '.join(inputs) or 'no inputs'}."


def read_pb(path: Path, kind: str = "tensor") -> Any:
    """Read a .pb file. `kind` is ORT's name of its type, as the file does not say that."""
    data = path.read_bytes()
    try:
        if kind.startswith("seq"):
            return numpy_helper.to_list(onnx.SequenceProto.FromString(data))
        if kind.startswith("optional"):
            return numpy_helper.to_optional(onnx.OptionalProto.FromString(data))
        return numpy_helper.to_array(onnx.TensorProto.FromString(data), str(path.parent))
    except (DecodeError, TypeError, ValueError, KeyError) as error:
        raise ValueError(f"{str(path)!r} does not hold an ONNX {kind}: {error}") from None


def numbered(folder: Path, stem: str) -> list[Path]:
    """Return a folder's `stem_0`, `stem_1` and so on, with or without `.pb`, in order."""
    by_number = {}
    for path in folder.iterdir():
        if match := re.fullmatch(rf"{stem}_([0-9]+)(\.pb)?", path.name):
            by_number[int(match[1])] = path
    return [by_number[number] for number in sorted(by_number)]


def _read_numpy(path: Path) -> Any:
    """Return the array of an .npy file, or a dict of those in an .npz file."""
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"{str(path)!r} is not an .npy or .npz file of plain arrays, or is damaged: {error}"
        ) from None


def _input_named_by(path: Path, metas: Mapping[str, Any]) -> str | None:
    """Return the input whose name a file holds or has, or None."""
    names = [path.stem]
    if path.suffix.lower() == ".pb":
        with suppress(DecodeError):
            names.insert(0, onnx.TensorProto.FromString(path.read_bytes()).name)
    return next((name for name in names if name in metas), None)


def _split(item: str) -> tuple[str, Path]:
    """Split `NAME=FILE` into its parts. A plain path has the name ""."""
    name, _, file = item.rpartition("=")
    return (name, Path(file)) if name and not Path(item).exists() else ("", Path(item))


def touched_by(given: Sequence[str]) -> set[Path]:
    """Return the files of these `--inputs`. A folder's expected outputs count too."""
    paths: set[Path] = set()
    for _, path in map(_split, given):
        paths |= {*numbered(path, "input"), *numbered(path, "output")} if path.is_dir() else {path}
    for path in [path for path in paths if path.suffix.lower() == ".pb"]:
        with suppress(DecodeError, OSError):
            if location := location_of(onnx.TensorProto.FromString(path.read_bytes())):
                paths.add(path.parent / location)
    return paths


def read_inputs(session: Any, given: Sequence[str]) -> dict[str, Any]:
    """Return the feeds that `--inputs` names, checked against what the session wants."""
    required = session.get_inputs()
    metas = {meta.name: meta for meta in (*required, *session.get_overridable_initializers())}
    feeds: dict[str, Any] = {}
    for name, path in _input_files(given, metas):
        name = name or next((meta.name for meta in required if meta.name not in feeds), "")
        if path.suffix.lower() == ".pb":
            content = read_pb(path, metas[name].type if name in metas else "tensor")
        else:
            content = _read_numpy(path)
        arrays = content if isinstance(content, dict) else {name: content}
        for key, array in arrays.items():
            if key in feeds:
                raise ValueError(f"{str(path)!r} gives input {key!r} twice. {_wants(required)}")
            if key not in metas:
                problem = repr(key) if key else "too many"
                raise ValueError(f"{str(path)!r} gives input {problem}. {_wants(required)}")
            feeds[key] = _checked(array, metas[key], required)
    if missing := [m.name for m in required if m.name not in feeds and "optional" not in m.type]:
        raise ValueError(f"inputs {missing} are missing from --inputs. {_wants(required)}")
    return feeds


def _input_files(given: Sequence[str], metas: Mapping[str, Any]) -> list[tuple[str | None, Path]]:
    """Return each file with the name of its input, if that is known.

    Files that name no input come last, as they fill in order the inputs that the others leave.
    """
    named: list[tuple[str | None, Path]] = []
    unnamed: list[tuple[str | None, Path]] = []
    for given_name, given_path in map(_split, given):
        is_data_set = not given_name and given_path.is_dir()
        for path in numbered(given_path, "input") if is_data_set else [given_path]:
            name = given_name or _input_named_by(path, metas)
            if name or path.suffix.lower() == ".npz":
                named.append((name, path))
            else:
                unnamed.append((None, path))
    return named + unnamed


def _checked(value: Any, meta: Any, required: Sequence[Any]) -> Any:
    """Undo what saving did to an array's type. Raises `ValueError` if it does not fit its input."""
    wanted = tensor_dtype(meta.type)
    if wanted is None:
        return value
    array = np.asarray(value)
    if wanted.hasobject and array.dtype.kind in "US":
        array = np.asarray(np.char.decode(array) if array.dtype.kind == "S" else array, object)
    elif is_ml_dtype(wanted) and array.dtype == f"V{wanted.itemsize}":
        array = array.view(wanted)  # NumPy saves bfloat16 and float8 as plain bytes.
    elif not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder())
    # ORT shows an unknown rank as it does a scalar.
    sizes = zip(array.shape, meta.shape, strict=False)
    fits = not meta.shape or (
        array.ndim == len(meta.shape) and all(a == b or not isinstance(b, int) for a, b in sizes)
    )
    if array.dtype != wanted or not fits:
        raise ValueError(
            f"input {meta.name!r} is {array.dtype} {list(array.shape)}. {_wants(required)}"
        )
    return array


def flatten(name: str, value: Any) -> dict[str, Any]:
    """Return an output's arrays by name: NAME.0, NAME.1 for a sequence, and NAME.KEY for a map."""
    if isinstance(value, list | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for key, item in items for k, v in flatten(f"{name}.{key}", item).items()}
    return {} if value is None else {name: np.asarray(value)}


def check_writable(path: Path) -> None:
    """Raise `OSError` for a path that cannot be a file, before any work is spent on it."""
    if not path.absolute().parent.is_dir():
        raise FileNotFoundError(f"cannot write {str(path)!r}: its folder does not exist")
    if path.exists() and not path.is_file():
        raise IsADirectoryError(f"cannot write {str(path)!r}: it exists and is not a file")


def write_npz(path: Path, arrays: Mapping[str, Any]) -> None:
    """Write the file whole or not at all. `numpy.savez` would take some names for its keywords."""
    with system.scratch_folder(path.parent) as scratch:
        staged = scratch / "outputs"
        with zipfile.ZipFile(staged, "w") as archive:
            for name, array in arrays.items():
                plain = array.astype(str) if array.dtype.hasobject else array
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, plain, allow_pickle=False)
        staged.replace(path)
