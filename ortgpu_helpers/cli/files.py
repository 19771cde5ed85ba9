"""A model's inputs and outputs as files: .npz, .npy and ONNX's .pb."""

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
from ..session.narrow import element_dtype


def dtype_of(meta: Any) -> np.dtype[Any] | None:
    """That of one of a session's inputs or outputs, if it is a tensor."""
    return element_dtype(meta.type) if meta.type.startswith("tensor(") else None


def _wants(metas: Sequence[Any]) -> str:
    each = (f"{m.name!r}: {dtype_of(m) or m.type} {m.shape}" for m in metas)
    return f"The model wants {'; '.join(each) or 'no inputs'}."


def read_pb(path: Path, kind: str = "tensor") -> Any:
    """`kind` is ORT's text for the type, as the file does not say what it holds."""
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
    """`stem_0`, `stem_1` and so on, in order."""
    found = {
        int(number[1]): path
        for path in folder.iterdir()
        if (number := re.fullmatch(rf"{stem}_([0-9]+)(\.pb)?", path.name))
    }
    return [found[number] for number in sorted(found)]


def _read_numpy(path: Path) -> Any:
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


def _own_name(path: Path, metas: Mapping[str, Any]) -> str | None:
    """The input that a file names: inside it, or by its own name."""
    names = [path.stem]
    if path.suffix.lower() == ".pb":
        with suppress(DecodeError):
            names.insert(0, onnx.TensorProto.FromString(path.read_bytes()).name)
    return next((name for name in names if name in metas), None)


def _split(item: str) -> tuple[str, Path]:
    """`NAME=FILE`, or a path."""
    name, _, file = item.rpartition("=")
    return (name, Path(file)) if name and not Path(item).exists() else ("", Path(item))


def touched_by(given: Sequence[str]) -> set[Path]:
    """The files of these inputs. A folder is a data set, whose expected outputs count too."""
    found: set[Path] = set()
    for _, path in map(_split, given):
        found |= {*numbered(path, "input"), *numbered(path, "output")} if path.is_dir() else {path}
    for path in [path for path in found if path.suffix.lower() == ".pb"]:
        with suppress(DecodeError, OSError):
            if location := location_of(onnx.TensorProto.FromString(path.read_bytes())):
                found.add(path.parent / location)
    return found


def read_inputs(session: Any, given: Sequence[str]) -> dict[str, Any]:
    required = session.get_inputs()
    metas = {meta.name: meta for meta in (*required, *session.get_overridable_initializers())}
    entries: list[tuple[str | None, Path]] = []
    for name, file in map(_split, given):
        if name:
            entries.append((name, file))
        else:
            paths = numbered(file, "input") if file.is_dir() else [file]
            entries += [(_own_name(path, metas), path) for path in paths]
    feeds: dict[str, Any] = {}
    # Files with no name fill, in order, the inputs that the others leave.
    for own, path in sorted(entries, key=lambda e: e[0] is None and e[1].suffix.lower() != ".npz"):
        key = own or next((meta.name for meta in required if meta.name not in feeds), "")
        if path.suffix.lower() == ".pb":
            value = read_pb(path, metas[key].type if key in metas else "tensor")
        else:
            value = _read_numpy(path)
        for name, array in (value if isinstance(value, dict) else {key: value}).items():
            if name not in metas or name in feeds:
                problem = (
                    f"{name!r} twice" if name in feeds else f"{name!r}" if name else "too many"
                )
                raise ValueError(f"{str(path)!r} gives input {problem}. {_wants(required)}")
            feeds[name] = _checked(array, metas[name], required)
    if missing := [m.name for m in required if m.name not in feeds and "optional" not in m.type]:
        raise ValueError(f"inputs {missing} are missing from --inputs. {_wants(required)}")
    return feeds


def _checked(value: Any, meta: Any, required: Sequence[Any]) -> Any:
    wanted = dtype_of(meta)
    if wanted is None:
        return value
    array = np.asarray(value)
    if wanted.hasobject and array.dtype.kind in "US":
        array = np.asarray(np.char.decode(array) if array.dtype.kind == "S" else array, object)
    elif wanted.isbuiltin == 2 and array.dtype == f"V{wanted.itemsize}":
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
    """A sequence's items become NAME.0, NAME.1 and so on, and a map's NAME.KEY."""
    if isinstance(value, list | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for key, item in items for k, v in flatten(f"{name}.{key}", item).items()}
    return {} if value is None else {name: np.asarray(value)}


def check_writable(path: Path) -> None:
    if not path.absolute().parent.is_dir():
        raise FileNotFoundError(f"cannot write {str(path)!r}: its folder does not exist")
    if path.exists() and not path.is_file():
        raise IsADirectoryError(f"cannot write {str(path)!r}: it exists and is not a file")


def write_npz(path: Path, arrays: Mapping[str, Any]) -> None:
    """Whole or not at all. `numpy.savez` would take some output names for its own keywords."""
    with system.scratch_folder(path.parent) as scratch:
        with zipfile.ZipFile(staged := scratch / "outputs", "w") as archive:
            for name, array in arrays.items():
                plain = array.astype(str) if array.dtype.hasobject else array
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, plain, allow_pickle=False)
        staged.replace(path)
